"""A matmul of a few rows computes their norm in its own kernel."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from autotune.workloads.workload import dense as spec
from compiler import counters, fuse, ops
from compiler.heuristics.choose import by_rule
from compiler.heuristics.schedulers.matmul import cutlass, library
from tests.matmul_mma.running import SLICED, TILES, run_mma, tile
from tests.tensors import problems_for, randn
from tests.torch_backend.comparing import strict


def wide(x):
    return ops.cast(x, torch.float32)


def rms_norm(x, scale):
    mean = ops.sum(wide(x) * wide(x), -1, keepdim=True) / x.shape[-1]
    return ops.cast(wide(x) * ops.rsqrt(mean + 1e-6) * scale, x.dtype)


def layer_norm(x, scale):
    variance, mean = ops.var_mean(wide(x), -1, correction=0, keepdim=True)
    return ops.cast((wide(x) - mean) * ops.rsqrt(variance + 1e-6) * scale, x.dtype)


def softmax(x, scale):
    return ops.cast(ops.softmax(wide(x) * scale, -1), x.dtype)


NORMS = {
    rms_norm: lambda x, scale: functional.rms_norm(x, x.shape[-1:], scale, 1e-6),
    layer_norm: lambda x, scale: functional.layer_norm(x, x.shape[-1:], scale, eps=1e-6),
    softmax: lambda x, scale: (x * scale).softmax(-1),
}


def operands(rows, depth, columns, device):
    shapes = (*rows, depth), (depth,), (columns, depth)
    return [randn(*each, device=device).bfloat16() for each in shapes]


def expected(norm, x, scale, w):
    return NORMS[norm](x.double(), scale.double()).bfloat16().double() @ w.double().T


def assert_close(result, wanted):
    """An element of the norm may be rounded the other way, and so may the result."""
    torch.testing.assert_close(result.double(), wanted, rtol=2**-7, atol=2**-8 * wanted.abs().max())


def projected(norm):
    return lambda x, scale, w: ops.linear(norm(x, scale), w)


@given(
    norm=st.sampled_from(list(NORMS)),
    rows=st.sampled_from([(), (1,), (3,), (8,), (2, 5), (19,), (4, 1), (37,)]),
    depth=st.sampled_from([8, 72, 256, 776]),
    params=st.sampled_from([*TILES, tile((48, 8, 256), (16, 8, 64))]),
    division=st.sampled_from([{}, {"split_k": 2}, {"cluster_k": 2}]),
)
def test_any_tile_takes_any_norm(norm, rows, depth, params, division, device):
    arguments = operands(rows, depth, 40, device)
    result = run_mma(projected(norm), *arguments, params={**params, **division})
    assert_close(result, expected(norm, *arguments))


@pytest.mark.parametrize("norm", NORMS)
def test_rows_too_long_for_registers_are_read_again(norm, device):
    arguments = operands((2,), 9000, 24, device)
    assert_close(run_mma(projected(norm), *arguments, params=SLICED), expected(norm, *arguments))


def test_the_norm_may_be_the_second_operand(device):
    x, scale, w = operands((5,), 64, 48, device)
    result = run_mma(lambda x, scale, w: w @ rms_norm(x, scale).T, x, scale, w)
    assert_close(result, expected(rms_norm, x, scale, w).T)


def test_a_norm_with_a_gated_pair_of_matmuls_is_one_launch(device):
    @fuse
    def gated(x, scale, gate, up):
        normed = rms_norm(x, scale)
        return ops.silu(ops.linear(normed, gate)) * ops.linear(normed, up)

    x, scale, w = operands((2,), 128, 128, device)
    before, result = counters().launches, gated(x, scale, w[:64], w[64:])
    assert counters().launches == before + 1
    gate, up = expected(rms_norm, x, scale, w).bfloat16().chunk(2, -1)
    assert_close(result, functional.silu(gate).double() * up)


def test_the_number_of_rows_may_vary(device):
    fused = fuse(projected(layer_norm))
    for rows in (3, 5, 6, 7, 11, 13, 40, 700, 2):
        arguments = operands((rows,), 64, 32, device)
        assert_close(fused(*arguments), expected(layer_norm, *arguments))


def test_the_length_of_the_rows_may_vary(device):
    fused = fuse(projected(rms_norm))
    for depth in (64, 80, 96, 104, 100, 272, 72):
        arguments = operands((3,), depth, 32, device)
        assert_close(fused(*arguments), expected(rms_norm, *arguments))


def test_rows_that_are_read_one_element_at_a_time(device):
    x, scale, w = operands((3,), 128, 40, device)
    arguments = x[:, ::2], scale[:64], w[:, :64]
    assert_close(run_mma(projected(softmax), *arguments), expected(softmax, *arguments))


def test_the_library_has_the_norm_computed_first(device):
    arguments = operands((3,), 72, 40, device)
    fused = fuse(projected(rms_norm)).with_params({0: {"kernel": "library"}})
    assert_close(fused(*arguments), expected(rms_norm, *arguments))


def test_an_input_that_the_epilogue_updates_is_normalized_first(device):
    @fuse
    def step(x, scale, w):
        x += ops.linear(rms_norm(x, scale), w)

    x, scale, w = operands((2,), 256, 256, device)
    wanted = x + expected(rms_norm, x, scale, w)
    step(x, scale, w)
    assert_close(x, wanted)


@pytest.mark.parametrize("also", [lambda normed, y: y + normed, lambda normed, y: (y, normed)])
def test_a_norm_that_is_needed_again_keeps_its_kernel(also, device):
    @fuse
    def program(x, scale, w):
        normed = rms_norm(x, scale)
        return also(normed, ops.linear(normed, w))

    segments = program.explain(*operands((2,), 64, 64, device)).segments
    assert segments[0].scheduler == "normalization"


@pytest.mark.parametrize(("rows", "is_fused"), [(1, True), (4, True), (64, False), (4096, False)])
def test_only_a_few_rows_are_normalized_by_every_block(rows, is_fused):
    problems = problems_for(projected(rms_norm), [spec(rows, 2048), spec(2048), spec(3072, 2048)])
    assert (by_rule(problems[0]).scheduler == "matmul") == is_fused
    assert len(problems) == 2 - is_fused


def test_the_tuner_also_tries_the_norm_apart_before_other_kernels():
    (problem,) = problems_for(projected(rms_norm), [spec(2, 1032), spec(1032), spec(3072, 1032)])
    for scheduler in (cutlass, library):
        params = next(iter(scheduler.space(problem).baselines()))
        norm, *_ = scheduler.schedule(problem, params).kernels
        assert norm.fusion.outputs[0].shape == (2, 1032)


def test_a_compiled_layer_norm_joins_the_linear_after_it(device):
    model = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 48), torch.nn.GELU())
    model, x = model.to(device, torch.bfloat16), randn(2, 1, 64, device=device).bfloat16()
    with torch.no_grad():
        before, result = counters().launches, strict(model)(x)
        assert counters().launches == before + 1
        assert_close(result, model(x).double())


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("width", [448, 1024, 1536, 2624, 3648, 5504, 8192, 9728, 11008, 14336])
def test_the_rules_tiles_for_a_gated_pair_on_an_h100(rows, width, device):
    def gated(x, scale, gate, up):
        normed = layer_norm(x, scale)
        return ops.linear(normed, gate) * ops.linear(normed, up)

    depth = 1032
    *_, problem = problems_for(gated, [spec(rows, depth), spec(depth), *[spec(width, depth)] * 2])
    columns = width if device == "cuda" else 320
    x, scale, w = operands((rows,), depth, 2 * columns, device)
    result = run_mma(gated, x, scale, *w.chunk(2), params=by_rule(problem).params)
    assert_close(
        result, expected(layer_norm, x, scale, w).bfloat16().double().view(rows, 2, -1).prod(1)
    )
