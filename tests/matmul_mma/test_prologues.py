"""Work on an operand happens inside the product's kernel."""

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st

from autotune.workloads import quantized
from compiler import DataType, FusionDefinition, counters, fuse, ops
from tests.matmul_cutlass.running import assert_exact, dense, matrix, product_of
from tests.matmul_mma.running import SLICED, SQUARE, TILES, explained, run_mma
from tests.tensors import laid_out, randn

DTYPES = [torch.bfloat16, torch.half]


def assert_rounded_once(result, expected):
    """For sums that float32 does not hold exactly."""
    rtol = torch.finfo(result.dtype).eps
    torch.testing.assert_close(
        result.double(), expected, rtol=rtol, atol=1e-5 * expected.abs().max()
    )


def every_byte(rows, columns, dtype, device):
    values = torch.randperm(rows * columns, generator=torch.Generator().manual_seed(0))
    return values.reshape(rows, columns).to(dtype).to(device)


def test_untuned_a_small_product_with_its_prologues_and_epilogue_is_one_segment(device):
    def program(a, b, bias):
        return ops.relu(ops.linear(a * 2, b + 1, bias - 3))

    a, b, bias = (dense(*shape, device=device) for shape in [(37, 75), (50, 75), (50,)])
    (only,) = fuse(program).explain(a, b, bias).segments
    assert (only.scheduler, only.params["kernel"], only.fallback) == ("matmul", "mma", None)
    before = counters().launches
    assert_exact(fuse(program)(a, b, bias), product_of(a * 2, (b + 1).T, bias - 3).relu())
    assert counters().launches == before + 1


def test_a_prologue_gives_the_same_before_and_after_a_transpose(device):
    a, b = dense(40, 24, device=device), dense(16, 24, device=device)
    programs = (lambda a, b: a @ ops.sin(b).T, lambda a, b: a @ ops.sin(b.T))
    first, second = (run_mma(each, a, b) for each in programs)
    assert_exact(first, second)
    assert all(".trans" not in explained(each, a, b).source for each in programs)
    assert_rounded_once(first, a.double() @ b.float().sin().bfloat16().double().T)


@pytest.mark.parametrize("layout", ["TN", "NT"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("name", ["cos", "reciprocal"])
def test_the_padding_of_a_ragged_tile_stays_zero(name, dtype, layout, device):
    """Zeros would become 1 or infinity, on both sides."""
    a = matrix(19, 35, layout[0], dtype, padding=13, device=device).abs_().add_(1)
    b = matrix(35, 19, layout[1], dtype, padding=13, device=device).abs_().add_(1)

    def program(a, b):
        left, right = (getattr(ops, name)(each.to(DataType.BFloat16)) for each in (a, b))
        return left @ right

    left, right = (getattr(each.float(), name)().bfloat16().double() for each in (a, b))
    assert_rounded_once(run_mma(program, a, b), left @ right)


@pytest.mark.parametrize("params", [SLICED, SQUARE | {"split_k": 3}], ids=["sliced", "split"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("group", [None, 128, 48, 24])
def test_int8_weights_with_a_scale_for_each_channel_or_group(group, dtype, params, device):
    x, w = randn(5, 384, dtype=dtype, device=device), every_byte(40, 384, torch.int8, device)
    scales = randn(40, *[384 // (group or 1)] * bool(group), dtype=dtype, device=device) / 64
    program = quantized.per_group if group else quantized.per_channel
    weights = w.to(dtype) * scales.reshape(40, -1).repeat_interleave(group or 384, 1)
    assert_rounded_once(
        run_mma(program, x, w, scales, params=params), x.double() @ weights.double().T
    )
    # A group that splits the 16 of a matrix instruction is dequantized on its way to shared memory.
    assert ("ft::packed<" in explained(program, x, w, scales).source) == (group != 24)


@pytest.mark.parametrize("letter", "TN")
@pytest.mark.parametrize("kind", [torch.int8, torch.uint8], ids=str)
def test_every_byte_is_widened_exactly(kind, letter, device):
    w = every_byte(16, 16, kind, device)
    w, identity = w if letter == "T" else w.T, torch.eye(16, dtype=torch.bfloat16, device=device)
    assert_exact(run_mma(lambda x, w: x @ w.to(x.dtype), identity, w), w)
    assert_exact(run_mma(lambda x, w: w.to(x.dtype) @ x, identity, w), w)


def test_zero_points_float32_scales_and_a_run_time_factor(device):
    def program(x, w, zeros, scales, factor):
        groups = (w.reshape(3, 32, 48).to(DataType.Float) - zeros[:, None]) * scales[:, None]
        return x @ (groups * factor).reshape(96, 48).to(x.dtype)

    x, w = dense(7, 96, dtype=torch.half, device=device), every_byte(96, 48, torch.uint8, device)
    zeros, scales = every_byte(3, 48, torch.uint8, device), dense(3, 48, device=device).float()
    weights = (w.reshape(3, 32, 48).float() - zeros[:, None]) * scales[:, None] * 0.25
    expected = product_of(x, weights.reshape(96, 48).half())
    assert_exact(run_mma(program, x, w, zeros, scales, 0.25), expected)


def test_bytes_wrap_around_in_their_own_arithmetic(device):
    x, w = dense(3, 32, device=device), every_byte(32, 16, torch.int8, device)
    result = run_mma(lambda x, w: x @ (w * 3).to(DataType.UInt8).to(x.dtype), x, w)
    assert_exact(result, product_of(x, (w * 3).to(torch.uint8)))


def test_a_prologue_may_pad_join_and_gather(device):
    def program(a, b, table, rows):
        return ops.pad(ops.cat([a, b], 1), [2, 1], 3.0) @ ops.index_select(table, rows, 0)

    a, b, table = (dense(*shape, device=device) for shape in [(20, 13), (20, 24), (9, 24)])
    rows = torch.arange(40, device=device) * 7 % 9
    left = torch.nn.functional.pad(torch.cat([a, b], 1), [2, 1], value=3.0)
    assert_exact(run_mma(program, a, b, table, rows), product_of(left, table[rows]))


def test_one_prologue_feeds_both_operands_and_the_epilogue(device):
    def program(w):
        x = w.to(DataType.BFloat16)
        return x @ x.T + x

    w = dense(32, 32, dtype=torch.int8, device=device)
    assert_exact(run_mma(program, w), product_of(w.bfloat16(), w.T) + w)


def test_a_prologue_reads_an_input_before_it_is_updated(device):
    with FusionDefinition() as fd:
        a, b = (fd.define_tensor([-1, -1], dtype=DataType.BFloat16) for _ in range(2))
        fd.add_output(fd.ops.matmul(fd.ops.cast(fd.ops.neg(a), DataType.BFloat16), b), a)
    a, b = dense(136, 136, device=device), dense(136, 136, offset=8, device=device)
    expected = product_of(-a, b)
    fd.execute([a, b])
    assert_exact(a, expected)


# Each is a function of the operand and a second tensor, with that tensor's shape. All are exact.
PROLOGUES = {
    "none": (lambda x, _: x, lambda rows, columns: (1,)),
    "plus one": (lambda x, _: x + 1, lambda rows, columns: (1,)),
    "by rows": (lambda x, y: x * y, lambda rows, columns: (rows, 1)),
    "by columns": (lambda x, y: x - y, lambda rows, columns: (columns,)),
    "transposed term": (lambda x, y: x + y.T, lambda rows, columns: (columns, rows)),
}
EPILOGUES = {
    "none": lambda c, bias, residual: (c,),
    "bias": lambda c, bias, residual: (c + bias,),
    "residual and product": lambda c, bias, residual: (c, c - residual),
    "transposed": lambda c, bias, residual: (c.mT * 2,),
    "wide": lambda c, bias, residual: (c.to(torch.float32) + 0.5,),
}


@given(data=st.data())
def test_any_layout_prologue_epilogue_size_and_tile(data, device):
    def draw(values):
        return data.draw(st.sampled_from(list(values)))

    dtype, batch = draw(DTYPES), draw([(), (), (2,)])
    m, n, k = (draw([1, 8, 16]) * data.draw(st.integers(1, most)) for most in (9, 9, 20))

    def operand(batch, rows, columns):
        name, kind = draw(PROLOGUES), draw([dtype, dtype, torch.int8])
        order = [*range(len(batch)), *draw([(-2, -1), (-1, -2)])]
        gaps = {"padding": draw([0, 0, 16, 1, 16 - k % 16]), "offset": draw([0, 0, 0, 16, 1])}
        x = laid_out((*batch, rows, columns), order, dtype=kind, device=device, **gaps)
        function, shape = PROLOGUES[name]
        note(f"{name} of {kind} {x.shape} {x.stride()}")
        return function, x, dense(*shape(rows, columns), dtype=dtype, device=device).remainder(3)

    (left, a, for_a), (right, b, for_b) = operand(batch, m, k), operand(draw([batch, ()]), k, n)
    epilogue, bias = EPILOGUES[draw(EPILOGUES)], dense(n, dtype=dtype, device=device)
    residual = dense(*batch, m, n, dtype=dtype, device=device)
    params = draw(TILES) | {"split_k": draw([1, 1, 2, 5]), "cluster_k": draw([1, 1, 2, 3])}
    params["swap_operands"] = draw([0, 1])
    if torch.int8 in (a.dtype, b.dtype) and params["tile_n"] == 8:
        params["tile_n"] = 16

    def program(a, for_a, b, for_b, bias, residual):
        return epilogue(left(a.to(dtype), for_a) @ right(b.to(dtype), for_b), bias, residual)

    results = run_mma(program, a, for_a, b, for_b, bias, residual, params=params)
    c = product_of(left(a.to(dtype), for_a), right(b.to(dtype), for_b))
    for result, expected in zip(results, epilogue(c, bias, residual), strict=True):
        assert_exact(result, expected)
