"""Epilogues that reduce, into partial results that a second launch finishes."""

import pytest
import torch

from compiler import DataType, counters, fuse, ops
from tests.matmul_cutlass.running import WAYS, assert_exact, dense, matrix, product_of

each_way = pytest.mark.parametrize("way", WAYS)
some_ways = pytest.mark.parametrize("way", ["wide", "small", "mma"])
pytestmark = pytest.mark.usefixtures("fewest_segments")


def run_as_one_segment(function, way, *arguments):
    fused = fuse(function).with_params({0: WAYS[way]})
    assert [each.scheduler for each in fused.explain(*arguments).segments] == ["matmul"]
    return fused(*arguments)


def wide(x):
    return ops.cast(x, DataType.Float)


@each_way
@pytest.mark.parametrize("dims", [[2], [0, 1]], ids=["rows", "columns"])
def test_a_sum_of_squares_beside_a_residual(dims, way, hopper):
    def program(x, w, residual):
        total = ops.cast(ops.clamp(ops.linear(x, w), -9, 9) + residual, DataType.BFloat16)
        return total, ops.sum(wide(total) * wide(total), dims)

    x, w, residual = (dense(*s, device=hopper) for s in [(3, 47, 392), (264, 392), (3, 47, 264)])
    total, squares = run_as_one_segment(program, way, x, w, residual)
    expected = product_of(x, w.T).clamp(-9, 9) + residual.double()
    assert_exact(total, expected)
    assert_exact(squares, expected.square().sum(dims))


@pytest.mark.parametrize("way", ["wide", "pingpong"])
@pytest.mark.parametrize("dim", [0, 1])
def test_gelus_gradient_and_its_sums_in_a_loop_over_parts(dim, way, hopper):
    def program(grad, w, before):
        through = (grad @ w) * ops.gelu_derivative(wide(before))
        return ops.cast(through, DataType.BFloat16), ops.sum(through, [dim])

    grad, w, before = (matrix(*s, device=hopper) for s in [(300, 72), (72, 392), (300, 392)])
    through, sums = run_as_one_segment(program, way, grad, w, before)
    expected = torch.ops.aten.gelu_backward(product_of(grad, w), before.double())
    torch.testing.assert_close(through, expected.bfloat16())
    torch.testing.assert_close(sums, expected.sum(dim).float(), rtol=1e-5, atol=1e-3)


@some_ways
def test_a_matmul_that_is_only_reduced_is_never_stored(way, hopper):
    def program(x, w):
        logits = wide(x @ w.T) / 64
        peak = ops.max(logits, [1])
        return peak + ops.log(ops.sum(ops.exp(logits - peak[:, None]), [1]))

    x, w, before = (
        matrix(70, 72, device=hopper),
        matrix(531, 72, device=hopper),
        counters().launches,
    )
    found = run_as_one_segment(program, way, x, w)
    assert counters().launches == before + 2
    torch.testing.assert_close(found, (product_of(x, w.T) / 64).logsumexp(1).float())


@some_ways
def test_the_mean_and_variance_of_columns_far_from_zero(way, hopper):
    x, w = matrix(300, 72, device=hopper), matrix(88, 72, device=hopper)
    found = run_as_one_segment(lambda x, w: ops.var_mean(wide(x @ w.T) + 1e6, [0], 0), way, x, w)
    expected = torch.var_mean(product_of(x, w.T) + 1e6, 0, correction=0)
    torch.testing.assert_close(
        tuple(found), tuple(each.float() for each in expected), rtol=1e-5, atol=0
    )


@some_ways
@pytest.mark.parametrize("dims", [[2], [1], [0, 2], [0, 1], [0, 1, 2]], ids=str)
def test_maxima_of_a_batch_of_matmuls(dims, way, hopper):
    a, b = dense(3, 70, 72, device=hopper), dense(3, 72, 40, device=hopper)
    found = run_as_one_segment(lambda a, b: ops.max(-ops.abs(a @ b) - 1, dims), way, a, b)
    assert_exact(found, (-product_of(a, b).abs() - 1).amax(dims))


def test_a_convolution_leaves_the_statistics_of_its_channels(hopper):
    def program(images, filters):
        result = ops.conv2d(images, filters, padding=1)
        return result, ops.sum(wide(result), [0, 2, 3])

    images, filters = (
        dense(*s, device=hopper).permute(0, 3, 1, 2) for s in [(2, 9, 9, 16), (24, 3, 3, 16)]
    )
    fused = fuse(program).with_params(
        {0: {"tile_m": 64, "tile_n": 32, "schedule": "pingpong", "split_k": 1}}
    )
    assert [each.scheduler for each in fused.explain(images, filters).segments] == ["convolution"]
    expected = torch.conv2d(images.double(), filters.double(), padding=1).bfloat16().double()
    for pair in zip(fused(images, filters), (expected, expected.sum([0, 2, 3])), strict=True):
        assert_exact(*pair)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("way", ["wide", "pingpong", "mma"])
@pytest.mark.parametrize("dims", [[1], [0]], ids=["rows", "columns"])
def test_every_run_gives_the_same_bits(dims, way, hopper):
    """There are more tiles than SMs, and the terms are not whole, so their order would show."""
    torch.manual_seed(0)
    x, w = (torch.randn(rows, 392, dtype=torch.bfloat16, device=hopper) for rows in (4001, 2056))
    fused = fuse(lambda x, w: ops.sum(ops.sin(wide(x @ w.T)), dims)).with_params({0: WAYS[way]})
    first = fused(x, w)
    assert all(torch.equal(fused(x, w), first) for _ in range(20))
