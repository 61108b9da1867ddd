"""Scans, selections and scatters, at the sizes at which each changes its method."""

from dataclasses import replace

import pytest
import torch

from autotune.workloads.suites import suites
from compiler import fuse, ops
from compiler.errors import OutOfRangeError
from compiler.heuristics.problem import H100
from compiler.pipeline import plan
from compiler.runtime.build.recipes import cubin_recipe
from compiler.runtime.counters import TOTALS
from tests.tensors import randn
from tests.torch_backend.comparing import (
    assert_gradients_like_eager,
    assert_like_eager,
    left_to_pytorch,
)


def whole(*shape, below=5, device):
    generator = torch.Generator().manual_seed(sum(shape) + below)
    return torch.randint(below, shape, generator=generator).to(device)


def schedulers(function, *arguments):
    return [each.scheduler for each in function.explain(*arguments).segments]


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((3, 300), 1), ((2, 150_001), 1), ((9000, 24), 0), ((2, 1100, 7), 1)],
    ids=str,
)
@pytest.mark.parametrize("is_reversed", [False, True])
def test_a_scan_is_one_segment_with_what_is_around_it(shape, dim, is_reversed, device):
    def function(a, b, front=ops):
        turn = (lambda x: front.flip(x, [dim])) if is_reversed else (lambda x: x)
        return turn(front.cumsum(turn(a * b), dim)) - a

    fused, a = fuse(lambda a, b: function(a, b)), whole(*shape, device=device).float()
    torch.testing.assert_close(fused(a, a - 2), function(a, a - 2, torch), rtol=0, atol=0)
    assert schedulers(fused, a, a) == ["scan"]


@pytest.mark.parametrize("shape", [(2, 8, 2, 2), (3, 40, 5, 7)], ids=str)
def test_a_scan_of_flattened_axes_goes_in_their_order_and_not_in_memorys(shape, device):
    x = whole(*shape, device=device).contiguous(memory_format=torch.channels_last)
    found = fuse(lambda x: ops.cumsum(x.reshape(shape[0], -1), 1))(x)
    assert torch.equal(found, x.flatten(1).cumsum(1))


def test_sorts_of_the_lengths_in_one_bucket_share_a_plan(device):
    fused = fuse(lambda x: ops.sort(x, 1))
    for length in (10, 100, 101):
        x = randn(3, length, device=device)
        torch.testing.assert_close(fused(x), tuple(x.sort(1)))
    assert "s0 >= 101" not in fused.explain(x).guards


def test_a_narrow_scan_accumulates_in_float32(device):
    ones = torch.ones(5000, dtype=torch.bfloat16, device=device)
    assert torch.equal(fuse(lambda x: ops.cumsum(x, 0))(ones), ones.float().cumsum(0).bfloat16())


def test_logcumsumexp_takes_infinities_and_large_terms(device):
    x = randn(4, 700, device=device) * 300
    x[0, :400], x[1, 350], x[2, 10] = -torch.inf, torch.inf, torch.nan
    found = fuse(lambda x: ops.logcumsumexp(x, 1))(x)
    torch.testing.assert_close(found.cpu(), x.cpu().logcumsumexp(1), equal_nan=True)


@pytest.mark.parametrize(
    ("length", "k"), [(128, 8), (60, 6), (1000, 1000), (9001, 5), (50_257, 50)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64])
@pytest.mark.parametrize("largest", [True, False])
def test_top_k_keeps_ties_in_order_and_calls_no_library(length, k, dtype, largest, device):
    x = (whole(3, length, below=200, device=device) - 100).to(dtype)
    if dtype.is_floating_point:
        x[0, 7::50], x[1, 3], x[1, 4], x[2, :-3] = torch.nan, -0.0, torch.inf, -torch.inf
    fused = fuse(lambda x: ops.topk(x, k, 1, largest))
    expected = [each[:, :k] for each in x.cpu().sort(dim=1, descending=largest, stable=True)]
    torch.testing.assert_close(
        [each.cpu() for each in fused(x)], expected, rtol=0, atol=0, equal_nan=True
    )
    assert not any(each.fallback for each in fused.explain(x).segments)


def test_a_router_is_one_kernel(device):
    @fuse
    def routed(logits):
        shares, experts = ops.topk(ops.softmax(logits, 1), 8)
        return shares / ops.sum(shares, 1, True), experts

    logits = randn(33, 128, device=device)
    shares, experts = logits.softmax(1).topk(8)
    torch.testing.assert_close(routed(logits), (shares / shares.sum(1, True), experts))
    assert schedulers(routed, logits) == ["selection"]


# Places, entries, columns, and the scheduler that the sizes lead to.
SCATTERS = [
    (50, 10, 8, "window"),
    (500, 40_000, 1, "tabulation"),
    (700, 1900, 16, "ragged"),
    (20_011, 70_001, 1, "ragged"),
    (900, 5000, 75, "ragged"),
]


@pytest.mark.parametrize(("places", "count", "width", "scheduler"), SCATTERS)
@pytest.mark.parametrize("is_hot", [False, True])
def test_a_scatter_add_is_exact_on_whole_numbers_and_repeats_its_bits(
    places, count, width, scheduler, is_hot, device
):
    index = whole(count, below=places, device=device)
    index = index.where(index % 4 == 0, 7) if is_hot else index
    x, values = (whole(n, width, device=device).float() for n in (places, count))
    fused = fuse(lambda x, index, values: ops.index_add(x, 0, index, values * 2))
    assert torch.equal(fused(x, index, values), x.index_add(0, index, values * 2))
    assert scheduler in schedulers(fused, x, index, values)
    values = randn(count, width, device=device)
    assert torch.equal(fused(x, index, values), fused(x, index, values))


@pytest.mark.parametrize(("places", "count", "width", "_"), SCATTERS)
def test_a_scatter_reports_an_index_that_is_out_of_range(places, count, width, _):
    index = torch.zeros(count, dtype=torch.int64)
    index[-1] = places
    with pytest.raises(OutOfRangeError, match=f"of size {places}"):
        fuse(lambda x, i, v: ops.index_add(x, 0, i, v))(
            randn(places, width), index, randn(count, width)
        )


def test_the_last_of_many_writes_to_a_place_stays(device):
    x, index, values = randn(300, 8), whole(5000, below=200, device="cpu"), randn(5000, 8)
    expected = x.numpy().copy()
    expected[index.numpy()] = values.numpy()
    found = fuse(lambda x, i, v: ops.index_copy(x, 0, i, v))(
        *(t.to(device) for t in (x, index, values))
    )
    assert found.tolist() == expected.tolist()


def test_a_write_of_a_few_rows_is_one_launch_that_computes_them(device):
    def write(cache, position, key):
        cache[:, :, position] = key * 2

    arguments = (
        randn(2, 3, 50, 8, device=device),
        torch.tensor([7], device=device),
        randn(2, 3, 1, 8, device=device),
    )
    before = TOTALS.launches
    assert_like_eager(write, *arguments)
    assert (TOTALS.launches - before, left_to_pytorch()) == (1, set())


@pytest.mark.parametrize("count", [15, 1500])
def test_an_addition_in_place_sums_equal_indices(count, device):
    index, values = (
        whole(count, below=count // 4, device=device),
        whole(count, 8, device=device).float(),
    )
    assert_like_eager(
        lambda x, i, v: x.index_add_(0, i, v).sum(),
        whole(30_000, 8, device=device).float(),
        index,
        values,
    )
    assert not left_to_pytorch()


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags_and_their_gradients_are_generated(mode, device):
    def pooled(weight, index, offsets):
        return torch.nn.functional.embedding_bag(index, weight, offsets, mode=mode, padding_idx=3)

    offsets = torch.tensor([0, 5, 5, 60], device=device)
    assert_gradients_like_eager(
        pooled,
        randn(3000, 8, device=device),
        whole(900, below=40, device=device),
        offsets,
        rtol=1e-2,
        atol=1e-2,
    )
    assert not left_to_pytorch(2)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90a", "sm_120"])
def test_each_kind_of_kernel_builds_for_a_gpu(arch):
    names = "flat_cumsum odd_router_top6 position_embedding_gradient row_scatter_add histogram"
    names += " replaced_rows adaptive_pool depthwise_weight_gradient odd_clipping"
    target = replace(H100, arch=arch, has_clusters=arch != "sm_75")
    for workload in (w for suite in suites().values() for w in suite if w.name in names.split()):
        planned = plan(workload.fusion, workload.arguments, target, {}, lambda _: False)
        for kernel in planned.program.kernels:
            assert cubin_recipe(kernel, arch).build().startswith(b"\x7fELF")


def test_a_histogram_counts_as_pytorchs_does(device):
    x = whole(50_000, below=1000, device=device) / 128 - 4
    assert torch.equal(fuse(lambda x: ops.histc(x, 64, -2, 2))(x), x.histc(64, -2, 2))
