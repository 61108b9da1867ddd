"""8-bit floats and quantized weights through the backend, by hand and by torchao."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from autotune.workloads import layers
from compiler.frontend.torch_backend import summary
from compiler.passes import regroup
from tests.matmul_cutlass.running import assert_exact
from tests.matmul_cutlass.test_float8 import E4M3, E5M2, operands
from tests.matmul_mma.running import favour_packed
from tests.torch_backend.comparing import left_to_pytorch, strict


def distance(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


@pytest.mark.parametrize("is_fast", [False, True])
@pytest.mark.parametrize("scaling", ["tensors", "rows"])
@pytest.mark.parametrize("rows", [16, 160])
def test_scaled_mm(rows, scaling, is_fast, hopper):
    def bare(a, b, of_a, of_b, bias):
        return torch._scaled_mm(a, b, of_a, of_b, bias, None, torch.bfloat16, is_fast)

    arguments, expected = operands(scaling, hopper, (E5M2, E4M3), (rows, 48, 64))
    bias = torch.randint(-9, 9, (48,)).to(hopper, torch.bfloat16)
    assert_exact(strict(bare)(*arguments, bias), expected + bias)
    assert_exact(
        strict(lambda *given: bare(*given).relu())(*arguments, bias), (expected + bias).relu()
    )


@pytest.mark.parametrize("scaling", ["blocks", "blocks_of_rows"])
def test_scales_for_blocks_by_recipes(scaling, device):
    kinds = functional.ScalingType
    (a, b, of_a, of_b), expected = operands(scaling, device, sizes=(256, 384, 512))
    of_a, recipe = of_a.T.contiguous().T, kinds.BlockWise128x128
    if scaling == "blocks_of_rows":
        of_b, recipe = of_b.contiguous().T, kinds.BlockWise1x128

    def bare(a, b, of_a, of_b):
        return functional.scaled_mm(a, b, of_a, kinds.BlockWise1x128, of_b, recipe)

    if device == "cuda":  # the CPU has no such op
        assert_exact(bare(a, b, of_a, of_b), expected)
    assert_exact(strict(bare)(a, b, of_a, of_b), expected)
    assert_exact(strict(lambda *given: -bare(*given))(a, b, of_a, of_b), -expected)


def quantize(x, dim):
    scale = x.abs().amax(dim, True).float().clamp(min=1e-12) / 448
    return (x / scale).clamp(-448, 448).to(E4M3), scale


@pytest.mark.parametrize("norm", [functional.rms_norm, functional.layer_norm])
@pytest.mark.parametrize("length", [1024, 128])
def test_a_norm_scales_and_quantizes_in_one_kernel(length, norm, device):
    def normed(x):
        return quantize(norm(x, (1024,)).view(6, -1, length), -1)

    x = torch.randn(6, 1024, device=device) + 3
    (values, scales), (wanted, wanted_scales) = strict(normed)(x), normed(x)
    torch.testing.assert_close(scales, wanted_scales)
    assert (values.float() != wanted.float()).float().mean() < 0.005
    assert summary().graphs[-1].kernels == 1


def test_a_quantized_gate_is_one_matmuls_epilogue(hopper, fewest_segments):
    def gated(a, of_a, gate, of_gate, up, of_up):
        gate, up = (
            torch._scaled_mm(a, w, of_a, own, out_dtype=torch.bfloat16)
            for w, own in ((gate, of_gate), (up, of_up))
        )
        return quantize(gate.relu() * up, -1)

    (a, b, of_a, of_b), both = operands("rows", hopper, sizes=(80, 256, 32))
    pieces = (each for n in (0, 128) for each in (b[:, n : n + 128], of_b[:, n : n + 128].clone()))
    values, scales = strict(gated)(a, of_a, *pieces)
    gate, up = both.bfloat16().double().chunk(2, 1)
    assert distance(values.double() * scales, gate.relu() * up) < 0.03
    assert summary().graphs[-1].kernels <= 3


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_torchao_trains_in_float8(recipe, device, as_if_large, monkeypatch):
    pytest.importorskip("torchao")
    monkeypatch.setattr(regroup, "_WORK_OF_A_LAUNCH", 2)
    subject = layers.make(f"float8/{recipe}_1b/training", device, is_small=True)
    gradient = torch.randn_like(subject.input)
    found, expected = (
        subject.step(each, subject.input, gradient)
        for each in (strict(subject.module), subject.module)
    )
    assert distance(found[0], expected[0]) < 0.02
    assert max(map(distance, found, expected)) < 0.12  # a last bit may tip any value's rounding


def test_int8_weights_are_scaled_before_float16_sums_could_overflow(device):
    x, scales = (
        torch.full(shape, n).to(device, torch.half)
        for shape, n in (((3, 1024), 2), ((32,), 2**-10))
    )
    weights = torch.full((32, 1024), 100, dtype=torch.int8, device=device)
    assert_exact(
        strict(torch._weight_int8pack_mm)(x, weights, scales), torch.full_like(x[:, :32], 200)
    )


@pytest.mark.parametrize(("start", "stays_packed"), [(0, True), (8, False)])
def test_awq_fields_that_a_counter_puts_in_order(start, stays_packed, device, planned, monkeypatch):
    def unpacked(words):
        fields = (words[:, :, None] >> torch.arange(0, 32, 4, device=device)).to(torch.int8)
        columns = torch.arange(256, dtype=torch.int32, device=device)
        columns = (columns + start) % 256 if start else columns
        return fields.flatten(1)[:, columns.view(-1, 8)[:, [0, 4, 1, 5, 2, 6, 3, 7]].view(-1)] & 15

    def weight(w, zeros, scales):
        zeros, scales = (each.repeat_interleave(64, 0) for each in (unpacked(zeros), scales))
        return (unpacked(w) - zeros) * scales

    w, zeros = (torch.randint(-(2**31), 2**31, (n, 32)).to(device, torch.int32) for n in (512, 8))
    x, scales = torch.randint(-2, 3, (3, 512)), 2.0 ** torch.randint(-2, 1, (8, 256))
    x, scales = x.to(device, torch.half), scales.to(device, torch.half)
    favour_packed(monkeypatch)
    result = strict(lambda x, *others: x @ weight(*others))(x, w, zeros, scales)
    assert_exact(result, x.double() @ weight(w, zeros, scales).double())
    kernels = (kernel for each in planned for kernel in each.program.kernels)
    assert any("ft::packed<" in each.source for each in kernels) == stays_packed


@pytest.mark.parametrize("kind", ["int8", "int8_groups", "int4_groups", "float8"])
def test_torchao_weights_are_widened_in_the_matmul(kind, device):
    ao = pytest.importorskip("torchao.quantization")
    config = {
        "int8": ao.Int8WeightOnlyConfig(),
        "int8_groups": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(64)),
        "int4_groups": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "float8": ao.Float8WeightOnlyConfig(),
    }[kind]
    module = nn.Sequential(nn.Linear(256, 96), nn.ReLU()).to(device, torch.bfloat16)
    ao.quantize_(module, config)
    x = torch.randn(3, 256).to(device, torch.bfloat16)
    with torch.no_grad():
        assert distance(strict(module)(x), module(x)) < 0.01
    assert not left_to_pytorch()
    assert summary().graphs[-1].kernels == 1
