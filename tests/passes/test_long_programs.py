"""How programs with several products and normalizations are cut, up to a whole Llama layer."""

import pytest
import torch

from autotune.workloads.llama_layer import LAYERS, Layer, define, in_pytorch
from autotune.workloads.workload import dense
from compiler import DataType, fuse, ops, pipeline
from compiler.frontend.fuse import trace
from compiler.heuristics.problem import H100
from compiler.runtime.build.recipes import cubin_recipe
from compiler.runtime.explanation import explain
from tests.tensors import problems_for, randn


@pytest.mark.parametrize(("dtype", "error"), [(DataType.BFloat16, 0.015), (DataType.Float, 1e-5)])
def test_a_llama_layer_gives_pytorchs_values_and_gradients(dtype, error, device):
    layer, generator = Layer(2, 9, 64, 96, 4, 2, dtype), torch.Generator().manual_seed(0)
    inputs = [
        torch.empty_strided(each.shape, each.strides).normal_(generator=generator)
        for each in layer.arguments()
    ]
    inputs = [(x / 8 if x.ndim == 2 else x).to(device, getattr(torch, dtype.value)) for x in inputs]
    expected = in_pytorch(*(each.double() for each in inputs))
    for result, wanted in zip(define(layer).execute(inputs), expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, inputs[0].dtype)
        assert (result - wanted).norm() < error * wanted.norm()


@pytest.fixture
def planned(empty_home):
    """For an H100, with every CUTLASS mainloop built or none."""

    def plan(fusion, arguments, is_built, params=()):
        return pipeline.plan(fusion, arguments, H100, dict(params), is_built=lambda _: is_built)

    return plan


def test_a_llama_layer_does_its_gate_once_and_builds_for_an_h100(planned):
    layer = LAYERS["llama_1b_layer"]
    for is_built, kernel in [(True, "cutlass"), (False, "library")]:
        plan = planned(define(layer)._fusion, layer.arguments(), is_built)
        segments = explain(plan).segments
        assert [each.params["kernel"] for each in segments if "exp" in each.ops] == [kernel]
        assert sum(each.scheduler not in ("matmul", "expr_eval") for each in segments) <= 6
    for kernel in plan.program.kernels:
        assert cubin_recipe(kernel, "sm_90a").build().startswith(b"\x7fELF")


def residual_norm(x, w, residual):
    total = (residual + ops.linear(x, w)).to(x.dtype)
    return total * ops.rsqrt(ops.sum(total * total, -1, keepdim=True)), total


def test_an_epilogue_joins_the_next_kernel_until_its_product_is_built(planned):
    arguments = dense(4096, 4096), dense(4096, 4096), dense(4096, 4096)
    fusion = trace(residual_norm, arguments).fusion
    built, bare = (planned(fusion, arguments, is_built) for is_built in (True, False))
    assert ["add" in each.ops for each in explain(built).segments] == [True, False]
    product, rest = explain(bare).segments
    assert (product.ops, rest.scheduler) == (("linear",), "normalization")
    assert bare.awaited == built.program.mainloops
    assert "which is not built" in product.fallback
    assert "no matmul's epilogue" in rest.fallback

    by_hand = planned(fusion, arguments, False, {1: {**rest.params, "vector": 2}})
    assert [each.ops for each in explain(by_hand).segments] == [product.ops, rest.ops]
    tiled = planned(fusion, arguments, False, {0: built.choices[0].params})
    assert "add" in explain(tiled).segments[0].ops


def test_a_tile_goes_to_the_product_that_explain_shows_at_its_index(planned):
    layer = LAYERS["llama_1b_layer"]
    fusion, arguments = define(layer)._fusion, layer.arguments()
    plan = planned(fusion, arguments, False)
    index = max(n for n, choice in enumerate(plan.choices) if choice.awaits)
    tiled = planned(fusion, arguments, False, {index: {"tile_m": 128, "tile_n": 128}})
    assert tiled.choices[index].origin == "manual"
    shapes = ([each.shape for each in p.segments[index].inputs] for p in (plan, tiled))
    assert set(next(shapes)) <= set(next(shapes))  # it may gain an epilogue, which reads more
    assert len(tiled.segments) == len(plan.segments)


def test_an_epilogue_that_nothing_reads_joins_a_kernel_with_the_same_input(planned):
    layer = LAYERS["llama_1b_layer"]
    program = planned(define(layer)._fusion, layer.arguments(), False).program
    assert len(program.kernels) == 7


def test_large_unrelated_reductions_are_kernels_of_their_own():
    def apart(x, y):
        return ops.sum(x, 1), ops.max(y, 1)

    def together(x, y):
        return x * ops.sum(x, 1, True) + y * ops.max(y, 1, True)

    small, large = [dense(64, 256)] * 2, [dense(8192, 4096)] * 2
    cases = (apart, small), (apart, large), (together, large)
    assert [len(problems_for(*each)) for each in cases] == [1, 2, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_short_sum_that_is_then_moved_needs_no_kernel_of_its_own(dtype, device):
    def joined(x):
        total = ops.sum(x, 2)
        return total.permute(0, 2, 1, 3).reshape(2 * 130, -1)

    x = randn(2, 130, 4, 3, 64).mul(8).round().to(device, dtype).permute(0, 2, 3, 1, 4)
    fused = fuse(joined)
    assert [each.scheduler for each in fused.explain(x).segments] == ["pointwise"]
    torch.testing.assert_close(fused(x), x.sum(2).permute(0, 2, 1, 3).reshape(260, -1))
    (bare,) = fuse(lambda x: ops.sum(x, 2)).explain(x).segments
    assert bare.scheduler == "reduction"
