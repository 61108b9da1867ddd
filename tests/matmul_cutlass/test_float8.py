"""Matmuls of 8-bit floats, held to float64 matmuls of the same quantized operands."""

import pytest
import torch

from compiler import DataType, FusionDefinition, fuse, ops
from compiler.errors import DTypeError, MissingError, ShapeError
from tests.matmul_cutlass.running import NARROW, SMALL, WIDE, assert_exact, run_fused, tile
from tests.matmul_mma.running import SLICED, SQUARE

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
TALL = tile(256, 128, 64, 1, 2, "cooperative")
SQUARED = tile(128, 128, 64, 2, 1, "cooperative")
WAYS = {
    "square": SQUARED,
    "small": SMALL,
    "swapped": NARROW | {"swap_operands": 1},
    "split": SMALL | {"split_k": 2},
    "mma": SQUARE,
    "mma_sliced": SLICED,
}
M, N, K = 150, 272, 400
# The lines of A and of B that share a scale, and the elements along K.
SCALINGS = {
    "tensors": (None, None, None),
    "rows": (1, 1, None),
    "tensor_and_rows": (None, 1, None),
    "blocks": (1, 128, 128),
    "blocks_of_rows": (1, 1, 128),
    "blocks_first": (128, 1, 128),
    "bands": (128, 128, None),
}


def quantized(rows, depth, lines, along, device, dtype=E4M3):
    """Small whole numbers and powers of two, so that even 14 bits hold each sum exactly."""
    values = torch.randint(-2, 3, (rows, depth)).double()
    lines, along = lines or rows, along or depth
    scales = 2.0 ** torch.randint(-2, 2, (-(-rows // lines), -(-depth // along)))
    spread = scales.repeat_interleave(lines, 0).repeat_interleave(along, 1)[:rows, :depth]
    return values.to(device, dtype), scales.float().to(device), (values * spread).to(device)


def operands(scaling, device, dtypes=(E4M3, E4M3), sizes=(M, N, K)):
    (of_a, of_b, along), (m, n, k) = SCALINGS[scaling], sizes
    a, scale_a, wide_a = quantized(m, k, of_a, along, device, dtypes[0])
    b, scale_b, wide_b = quantized(n, k, of_b, along, device, dtypes[1])
    return (a, b.T, scale_a, scale_b.T), wide_a @ wide_b.T


def scaled(a, b, scale_a, scale_b, bias=None):
    return ops.scaled_mm(a, b, scale_a, scale_b, bias=bias)[0]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_each_kind_of_scale_on_each_kernel(scaling, way, hopper):
    arguments, expected = operands(scaling, hopper)
    bias = torch.randint(-9, 9, (N,)).to(hopper, torch.bfloat16)
    assert_exact(run_fused(scaled, *arguments, bias, params=WAYS[way]), expected + bias)


@pytest.mark.parametrize("way", ["small", "swapped", "mma"])
def test_the_two_kinds_of_float_mix(way, hopper):
    arguments, expected = operands("rows", hopper, (E5M2, E4M3))
    assert_exact(run_fused(scaled, *arguments, params=WAYS[way]), expected)


@pytest.mark.parametrize("scaling", ["rows", "blocks", "blocks_of_rows"])
@pytest.mark.parametrize("width", [256, 272])
def test_a_gate_is_an_epilogue(width, scaling, hopper):
    def gated(*arguments):
        both = scaled(*arguments)
        return both[:, :width] * both[:, width:]

    arguments, expected = operands(scaling, hopper, sizes=(M, 2 * width, K))
    fused = fuse(gated).with_params({0: SQUARED})
    assert len(fused.explain(*arguments).segments) == 1
    rounded = expected.bfloat16().double()
    assert_exact(fused(*arguments), rounded[:, :width] * rounded[:, width:])


@pytest.mark.parametrize("way", ["square", "small", "mma"])
@pytest.mark.parametrize("scaling", ["tensors", "rows"])
def test_matmuls_of_one_input_are_joined(scaling, way, hopper, fewest_segments):
    def gated(a, of_a, gate, of_gate, up, of_up):
        return scaled(a, gate, of_a, of_gate) * scaled(a, up, of_a, of_up)

    (a, gate, of_a, of_gate), expected = operands(scaling, hopper, sizes=(M, 128, K))
    up, of_up, wide = quantized(128, K, SCALINGS[scaling][1], None, hopper)
    arguments = a, of_a, gate, of_gate, up.T, of_up.T
    fused = fuse(gated).with_params({1: WAYS[way]})
    assert [each.scheduler for each in fused.explain(*arguments).segments][1:] == ["matmul"]
    other = (a.double() * of_a) @ wide.T
    assert_exact(fused(*arguments), expected.bfloat16().double() * other.bfloat16().double())


def test_sums_stay_on_tensor_cores_only_where_that_is_allowed(hopper):
    arguments, expected = operands("rows", hopper)
    fast = fuse(lambda *given: ops.scaled_mm(*given, fast_accum=True)[0]).with_params({0: WIDE})
    assert "Summing = 0" in fast.explain(*arguments).segments[0].source
    assert_exact(fast(*arguments), expected)
    exact = fuse(scaled).with_params({0: TALL})
    assert "Summing = 1" in exact.explain(*arguments).segments[0].source
    assert_exact(exact(*arguments), expected)


def test_a_long_sum_of_like_signs_keeps_its_small_terms(hopper):
    a, one = (torch.rand(64, 8192) * 8).to(hopper, E4M3), torch.ones((), device=hopper)

    def wide(a, one):
        return ops.scaled_mm(a, a.T, one, one, dtype=torch.float32)[0]

    result = run_fused(wide, a, one, params=SMALL)
    torch.testing.assert_close(result.double(), a.double() @ a.double().T, rtol=2**-10, atol=0)


@pytest.mark.parametrize("way", ["small", "mma"])
@pytest.mark.parametrize("size", [1e30, 1e-30, float("inf")])
def test_scales_that_overflow(size, way, hopper):
    (a, b, scale_a, scale_b), _ = operands("rows", hopper)
    scale_a[::2], scale_b[:, ::3] = size, 1e20
    expected = (a.double() @ b.double() * scale_a * scale_b).bfloat16()
    result = run_fused(scaled, a, b, scale_a, scale_b, params=WAYS[way])
    torch.testing.assert_close(result, expected, equal_nan=True)
    assert size < 1 or result.isinf().any()


SPELLINGS = {
    "direct": lambda a, b, s, t: ((a @ b) * s * t).to(torch.bfloat16),
    "16_bits": lambda a, b, s, t: (a.to(torch.bfloat16) @ b.T.to(torch.bfloat16).T) * s * t,
    "float32": lambda a, b, s, t: (a.to(s.dtype) @ b.to(s.dtype) * s * t).to(torch.bfloat16),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_plain_matmul_that_is_then_scaled(spelling, hopper):
    arguments, expected = operands("rows", hopper)
    fused = fuse(SPELLINGS[spelling]).with_params({0: SMALL})
    (only,) = fused.explain(*arguments).segments
    assert "float_e4m3_t" in only.source
    assert_exact(fused(*arguments), expected)


def test_a_float32_result_of_widened_operands_stays_exact(hopper):
    (a, b, *_), _ = operands("rows", hopper)
    fused = fuse(lambda a, b: a.to(torch.float32) @ b.to(torch.float32))
    assert "matmul" not in [each.scheduler for each in fused.explain(a, b).segments]


@pytest.mark.parametrize("kernel", ["cutlass", "mma"])
def test_any_layout_and_alignment(kernel, hopper):
    (a, b, *scales), expected = operands("blocks", hopper, sizes=(37, 51, 261))
    params = SMALL if kernel == "cutlass" else SQUARE
    fused = fuse(scaled).with_params({0: params})
    assert_exact(fused(a.T.contiguous().T, b.contiguous(), *scales), expected)


def test_a_large_one_on_the_host_is_widened_for_the_library():
    arguments, expected = operands("blocks", "cpu", sizes=(1024, 512, 640))
    assert "widened to float32" in str(fuse(scaled).explain(*arguments))
    assert_exact(fuse(scaled)(*arguments), expected)


def test_a_definition_takes_alpha_beta_and_a_whole_bias(device):
    (a, b, *scales), expected = operands("rows", device)
    bias, alpha = torch.randint(-9, 9, (M, N)).to(device, torch.bfloat16), torch.tensor(0.5)
    arguments = [a, b, *scales, alpha.to(device), bias, 4 * alpha.to(device)]
    with FusionDefinition() as fd:
        out, *others = fd.ops.scaled_mm(*map(fd.from_pytorch, arguments), DataType.Float)
        fd.add_output(out)
    assert others == [None, None]
    assert_exact(fd.execute(arguments)[0], 0.5 * expected + 2 * bias)


def test_bad_operands_are_refused():
    (a, b, scale_a, scale_b), _ = operands("rows", "cpu")
    with pytest.raises(DTypeError, match="multiplies float8_e4m3fn or float8_e5m2"):
        fuse(scaled)(a.bfloat16(), b, scale_a, scale_b)
    with pytest.raises(ShapeError, match="one for each row or each block of 128"):
        fuse(scaled)(a, b, scale_a[:7], scale_b)
    with pytest.raises(ShapeError, match="one for each column"):
        fuse(scaled)(a, b, scale_a, scale_b[0])
    with pytest.raises(MissingError, match="no block scales or gamma"):
        fuse(lambda *given: ops.scaled_mm(*given, output_gamma=True)[0])(a, b, scale_a, scale_b)
