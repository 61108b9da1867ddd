"""The passes that only large tensors are worth: what they plan, and that values stay PyTorch's."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from autotune.workloads import normalizations as norms
from autotune.workloads.memory_bound_suites import channels_last
from autotune.workloads.workload import dense
from compiler import DataType, fuse, ops
from compiler.frontend.fuse import trace
from compiler.heuristics.problem import H100
from compiler.pipeline import plan
from tests.tensors import laid_out, randn

IMAGES = dense(64, 128, 32, 32)
CHANNELS_LAST = channels_last(*IMAGES.shape)


def planned(function, *specs):
    return plan(trace(function, specs).fusion, specs, H100, {}, lambda _: True)


def schedulers(function, *specs):
    return [each.scheduler for each in planned(function, *specs).choices]


def stored(function, *specs):
    """The dtype and size of each tensor that a kernel writes."""
    return [(t.dtype, t.size) for each in planned(function, *specs).segments for t in each.outputs]


def pooled_to_channels_first(x):
    return ops.stride_order(ops.max_pool2d(ops.relu(x), 2), [3, 2, 1, 0])


def normalized_to_channels_first(x):
    return ops.stride_order(norms.standardized(x, [2, 3])[0], [3, 2, 1, 0])


def summed_across_layouts(x, y):
    return ops.sum(x * y, [2, 3])


def variance_of_channels(x):
    return ops.var_mean(x, [0, 2, 3])


def elu_then_norm_then_transpose(x):
    y = ops.where(x > 0, x, ops.expm1(x))
    return ops.max_pool2d(y - ops.sum(y, [3], True), 2)


def pooled_and_summed(x, y):
    total = ops.stride_order(ops.avg_pool2d(x, 3, 1, 1) * y, [3, 0, 2, 1])
    return total, ops.sum(total, [0, 2, 3])


def summed_both_ways(x, y, z):
    shared = ops.tanh(x)
    return ops.sum(shared * x, [3]), ops.sum(shared * y * z, [1])


def projected_to_channels_last(x, w):
    return ops.stride_order(ops.relu(ops.linear(x, w)), [3, 0, 2, 1])


def crossings(function, *specs):
    """The large tensors that a reduction's or a window's kernel moves across its grain."""
    made, found = planned(function, *specs), []
    for segment, choice in zip(made.segments, made.choices, strict=True):
        stored = (*segment.fusion.inputs, *segment.fusion.outputs)
        images = [t for t in stored if getattr(t, "shape", ()) == IMAGES.shape]
        if choice.scheduler != "transpose" and len({t.strides for t in images}) > 1:
            found.append(choice.scheduler)
    return found


@pytest.mark.parametrize("function", [pooled_and_summed, summed_both_ways, summed_across_layouts])
def test_only_a_transposing_kernel_has_images_in_two_layouts(function):
    for specs in itertools.product([IMAGES, CHANNELS_LAST], repeat=function.__code__.co_argcount):
        assert not crossings(function, *specs)


def test_an_epilogue_does_not_store_across_both_of_its_matmuls_axes():
    assert schedulers(projected_to_channels_last, IMAGES, dense(32, 32))[1:] == ["transpose"]


def test_a_normalized_image_is_no_statistic_of_the_pool_after_it():
    def pooled(x):
        return ops.max_pool2d(norms.standardized(x, [0, 2, 3])[0], 3, 2, 1)

    assert (DataType.Float, math.prod(IMAGES.shape)) not in stored(pooled, CHANNELS_LAST)


def test_overlapping_windows_are_gathered_without_tiles():
    x, w = dense(12, 8, 256, 256), dense(7, 8, 3, 3)
    fold, *_ = planned(lambda x, w: ops.conv2d(x, w, padding=1), x, w).program.kernels
    assert fold.fusion.outputs[0].shape == (12, 256, 256, 32)
    assert not fold.shared_bytes


def test_one_element_of_each_row_is_no_transposed_read():
    def loss(x, targets):
        return ops.log(ops.sum(ops.exp(x), [1], True)) - ops.take_along_axis(x, targets, 1)

    assert schedulers(loss, dense(4096, 8192), dense(4096, 1, dtype=DataType.Int)) == ["reduction"]


def test_a_window_reads_an_activation_that_is_stored_in_any_case():
    def both(x, w):
        y = ops.silu(x)
        return y, ops.conv2d(y, w, stride=2, padding=1, groups=128)

    specs = (dense(*shape, dtype=DataType.Float) for shape in (IMAGES.shape, (128, 1, 3, 3)))
    *_, window = planned(both, *specs).segments
    assert "silu" not in {op.name for op in window.fusion.operations()}


def test_patches_are_transposed_along_the_image_and_not_along_their_sides(device):
    def tokens(x):
        patches = ops.permute(x.reshape(-1, 128, 16, 2, 16, 2), [0, 3, 5, 2, 4, 1])
        return ops.stride_order(patches, [5, 4, 3, 2, 1, 0])

    (choice,) = planned(tokens, IMAGES).choices
    assert (choice.scheduler, choice.params["tile_in"] > 2) == ("transpose", True)
    x = randn(2, 128, 32, 32, device=device)
    expected = x.reshape(2, 128, 16, 2, 16, 2).permute(0, 3, 5, 2, 4, 1)
    assert torch.equal(fuse(tokens).with_params({0: choice.params})(x), expected)


def test_a_window_is_tiled_for_its_own_nest_beside_a_larger_one():
    def both(x, w):
        return ops.relu(x), ops.conv2d(ops.relu(x), w, stride=2, padding=3, groups=192)

    specs = dense(2, 192, 75, 75), dense(192, 1, 7, 7)
    alone = planned(lambda x, w: both(x, w)[1], *specs)
    assert planned(both, *specs).choices[0].params == alone.choices[0].params


@pytest.mark.parametrize("function", [pooled_to_channels_first, normalized_to_channels_first])
def test_a_result_in_another_layout_is_transposed_in_tiles(function):
    assert schedulers(function, CHANNELS_LAST)[-1] == "transpose"


def test_a_reduction_gets_its_operands_in_one_layout():
    assert schedulers(summed_across_layouts, IMAGES, CHANNELS_LAST) == ["transpose", "reduction"]


def test_small_images_are_first_reduced_over_their_batch():
    first, *_ = stored(variance_of_channels, dense(256, 512, 7, 7))
    assert first == (DataType.Float, 512 * 7 * 7)


def test_a_mask_is_not_stored_for_a_kernel_that_reads_its_operand():
    assert DataType.Bool not in dict(stored(elu_then_norm_then_transpose, CHANNELS_LAST))


def test_a_norms_scale_is_computed_once_for_each_row():
    *_, last = planned(normalized_to_channels_first, CHANNELS_LAST).segments
    assert "rsqrt" not in {op.name for op in last.fusion.operations()}


def test_a_scale_that_is_returned_too_is_computed_once_for_each_row():
    def with_its_scale(x):
        variance, mean = ops.var_mean(x, [3], 0, True)
        scale = ops.rsqrt(variance + 1e-5)
        return (x - mean) * scale, scale

    images = replace(channels_last(96, 35, 128, 111), dtype=DataType.Float)
    *_, last = planned(with_its_scale, images).segments
    assert "rsqrt" not in {op.name for op in last.fusion.operations()}


def test_repeated_gathers_take_a_kernel_for_a_few_steps_at_a_time():
    def smoothed(u, p):
        for _ in range(12):
            u = (u + ops.index_select(u, p, 0)) / 2
        return u

    made = planned(smoothed, dense(2**20, dtype=DataType.Float), dense(2**20, dtype=DataType.Int))
    assert max(len(kernel.source) for kernel in made.program.kernels) < 20_000
    u, p = randn(50), torch.randperm(50, generator=torch.Generator().manual_seed(0))
    expected = u
    for _ in range(12):
        expected = (expected + expected[p]) / 2
    torch.testing.assert_close(fuse(smoothed)(u, p), expected)


def test_each_part_of_a_long_concatenation_is_written_by_itself(device):
    parts = [randn(16, 8 + 4 * n, 16, 16, device=device) for n in range(7)]
    fused = fuse(lambda *parts: ops.relu(ops.cat(parts, 1)))
    torch.testing.assert_close(fused(*parts), torch.cat(parts, 1).relu())
    (kernel,) = planned(lambda *p: ops.cat(p, 1), *[dense(16, 16, 16, 16)] * 7).program.kernels
    assert len(kernel.fusion.outputs) == 7


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_the_values_are_pytorchs(order, device):
    x, y = laid_out((18, 10, 6, 4), order, device=device), randn(18, 10, 6, 4, device=device)
    elu, pool = torch.nn.functional.elu(x), torch.nn.functional.max_pool2d
    product = torch.nn.functional.avg_pool2d(y, 3, 1, 1) * x
    cases = [
        (pooled_to_channels_first, [x], pool(x.relu(), 2)),
        (normalized_to_channels_first, [x], torch.nn.functional.instance_norm(x)),
        (summed_across_layouts, [x, y], (x * y).sum([2, 3])),
        (variance_of_channels, [x + 1e3], torch.var_mean(x + 1e3, [0, 2, 3])),
        (elu_then_norm_then_transpose, [x], pool(elu - elu.sum(3, True), 2)),
        (pooled_and_summed, [y, x], (product, product.sum([0, 2, 3]))),
        (summed_both_ways, [y, x, x], ((y.tanh() * y).sum(3), (y.tanh() * x * x).sum(1))),
        (projected_to_channels_last, [x, y[0, 0]], (x @ y[0, 0].T).relu()),
    ]
    for function, arguments, expected in cases:
        torch.testing.assert_close(fuse(function)(*arguments), expected, rtol=1e-4, atol=1e-4)


def test_a_window_of_many_taps_keeps_its_channels_last(device):
    x = laid_out((2, 8, 20, 20), (0, 2, 3, 1), device=device)
    result, expected = fuse(lambda x: ops.max_pool2d(x, 9))(x), torch.max_pool2d(x, 9)
    assert (torch.equal(result, expected), result.stride()) == (True, expected.stride())


def test_a_padded_pool_of_the_sum_of_a_pool(device):
    def nested(on, total, x):
        return on.max_pool1d(total(on.avg_pool1d(x, 2), [2], True), 3, 1, 1)

    x = randn(13, 3, 16, device=device)
    expected = nested(torch.nn.functional, torch.sum, x)
    torch.testing.assert_close(fuse(lambda x: nested(ops, ops.sum, x))(x), expected)


def test_a_transpose_leaves_a_windows_taps_where_they_are(device):
    def pooled(x, y):
        return ops.stride_order(ops.avg_pool2d(x, 3, 1, 1) + y, [3, 2, 1, 0])

    x, y = (laid_out((2, 16, 9, 9), (0, 2, 3, 1), offset=n, device=device) for n in (0, 4))
    expected = torch.nn.functional.avg_pool2d(x, 3, 1, 1) + y
    torch.testing.assert_close(fuse(pooled).with_params({0: {"tile_in": 16}})(x, y), expected)


def test_a_division_by_a_rows_sum_is_rounded_as_a_true_one(device):
    x, divisors = randn(300, 257, device=device), randn(300, 1, device=device) * 1e3
    divisors[:4, 0] = torch.tensor([0.0, torch.inf, 1e-38, 3e38])
    result = fuse(lambda x, d: x / d)(x, divisors)
    assert torch.equal(result[4:], (x / divisors)[4:])
    torch.testing.assert_close(result, x / divisors, rtol=2e-7, atol=1e-44)


def test_a_reshape_there_and_back_hides_no_transpose(device):
    def by_instance(x, means):
        merged = x.reshape(1, -1, *x.shape[2:]) - means[:, None, None]
        return ops.stride_order(merged.reshape(*x.shape), [3, 2, 1, 0])

    assert schedulers(by_instance, CHANNELS_LAST, dense(64 * 128)) == ["transpose"]
    for images, channels in [(3, 14), (5, 9), (4, 4), (2, 70)]:
        x = laid_out((images, channels, 4, 7), (0, 2, 3, 1), device=device)
        means = randn(images * channels, device=device)
        torch.testing.assert_close(fuse(by_instance)(x, means), x - means.view(images, -1, 1, 1))


def test_a_reduction_reads_a_concatenation_of_many_parts_from_memory():
    def totals(*parts):
        return ops.sum(ops.cat(parts, 1), [0, 2, 3])

    part = channels_last(64, 32, 14, 14)
    assert schedulers(totals, *[part] * 3) == ["reduction"]
    assert schedulers(totals, *[part] * 9) == ["pointwise", "reduction"]


def test_a_variance_of_few_terms_reads_them_once_though_it_is_moved():
    def moved(x):
        return ops.relu(ops.var_mean(x, [1], 1, True)[0].permute(0, 2, 1))

    assert schedulers(moved, dense(91, 6, 49152)) == ["reduction"]


@pytest.mark.parametrize(("width", "kernels"), [(173, 2), (176, 1)])
def test_a_rows_many_operands_are_in_no_unaligned_epilogue(width, kernels):
    def normalized(x, w, mean, scale, shift):
        return (ops.linear(x, w).reshape(32, 96, 108, width) - mean) * scale + shift

    specs = dense(32 * 96 * 108, 16), dense(width, 16), *[dense(96, 1, 1)] * 3
    assert len(schedulers(normalized, *specs)) == kernels


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_a_pool_of_flat_planes_loads_patches(order, device):
    def pooled(x):
        return ops.max_pool2d(ops.relu(x.reshape(4, -1)).reshape(4, 16, 24, 20), 3, 1, 1)

    x = laid_out((4, 16, 480), order, device=device)
    tiled = fuse(pooled).with_params({0: {"vector": 2, "rows": 4, "planes": 2}})
    assert "_patch[" in tiled.explain(x).segments[0].source
    expected = torch.nn.functional.max_pool2d(x.relu().reshape(4, 16, 24, 20), 3, 1, 1)
    assert torch.equal(tiled(x), expected)


@pytest.mark.usefixtures("as_if_large")
def test_a_statistic_is_lifted_out_of_an_update_in_place(device):
    def program(library, x):
        total = library.sum(x[:50] * x[:50], [0])
        x *= library.tanh(library.rsqrt(total + library.exp(total * -0.1)))

    x = randn(70, 12, device=device)
    fused, own = fuse(lambda x: program(ops, x)), x.clone()
    first, last = fused.explain(own).segments
    assert ("tanh" in first.ops, "update" in last.ops) == (True, True)
    fused(own), program(torch, x)
    torch.testing.assert_close(own, x)
