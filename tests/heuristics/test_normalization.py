"""Every way of tiling a reduction or a normalization must give PyTorch's values."""

import functools
import math
import re

import pytest
import torch
from hypothesis import assume, given, note
from hypothesis import strategies as st
from torch.nn import functional

from autotune.workloads.workload import dense
from compiler import FusionError, counters, fuse, ops
from compiler.heuristics.problem import Target
from compiler.heuristics.registry import accepting
from compiler.heuristics.schedulers.reduction.rows import Rows
from compiler.heuristics.schedulers.reduction.tiling import is_peeled
from compiler.runtime.arguments import describe_call
from compiler.runtime.arrays import as_dtype
from tests.heuristics.test_accuracy import standardized
from tests.tensors import H100, cubin_of, laid_out, problem_for, problems_for, randn, target_of

TOKENS = [6, 0, 3, 3, 1]
OLDER = Target("older", "sm_86", 82, 6 * 2**20, 99 * 1024, has_clusters=False)


def others(x, dims):
    return [axis for axis in range(x.ndim) if axis not in dims]


class Ours:
    sum, max, min, tanh = ops.sum, ops.max, ops.min, ops.tanh
    exp, rsqrt, where, var_mean = ops.exp, ops.rsqrt, ops.where, ops.var_mean


class Theirs:
    sum, max, min = torch.sum, torch.amax, torch.amin
    exp, rsqrt, where, tanh = torch.exp, torch.rsqrt, torch.where, torch.tanh

    def var_mean(x, dims, correction, keepdim):  # noqa: N805
        return torch.var_mean(x, dims, correction=correction, keepdim=keepdim)


def sums(on, x, y, w, dims):
    return on.sum(x * y, dims), on.max(x + w, dims, True) * 2, on.min(y, dims), x - y


def moments(on, x, y, w, dims):
    return on.var_mean(x + y, dims, 0, False)


def softmax(on, x, y, w, dims):
    scaled = x * w * 0.125
    powers = on.exp(scaled - on.max(scaled, dims, True))
    return (powers / on.sum(powers, dims, True),)


def layer_norm(on, x, y, w, dims):
    total = x + y
    variance, mean = on.var_mean(total, dims, 0, True)
    return (total - mean) * on.rsqrt(variance + 1) * w, total, mean


def three_levels(on, x, y, w, dims):
    """No sweep of this one can go online."""
    above = on.where(x > on.min(x, dims, True), x, y)
    below = on.where(above < on.max(above, dims, True), y, w)
    return (x * on.sum(below, dims, True),)


def activated(on, x, y, w, dims):
    """Its activation is long enough to stay in registers between the passes."""
    between = on.tanh((x - on.max(x, dims, True)) * w + y)
    return (between * on.rsqrt(on.sum(between * between, dims, True) + 1),)


def backward(on, x, y, w, dims):
    dx = y * w - x * on.sum(x * y * w, dims, True) - on.sum(y, dims, True)
    columns = others(x, dims) or dims
    return dx, on.sum(x * y, columns) * 2, on.sum(y, columns)


def in_place(on, x, y, w, dims):
    y += x
    return (y * on.sum(y * y, dims, True),)


PROGRAMS = [sums, moments, softmax, layer_norm, three_levels, activated, backward, in_place]
SIZES = [5, 8, 32, 1, 2, 24, 67, 136, 523, 1024]


def draw_point(draw, space):
    small = {"threads": [4, 1, 32, 64, 2, 160, 96], "rows": [1, 2, 8, 32], "split": [0, 0, 1, 4]}
    return {k.name: draw(st.sampled_from(small.get(k.name, k.values))) for k in space.knobs}


def draw_case(draw, device):
    shape = draw(st.lists(st.sampled_from(SIZES), min_size=1, max_size=4))
    while math.prod(shape) > 20_000:
        shape.pop(0)
    axes = range(len(shape))
    dims = sorted(draw(st.sets(st.sampled_from(axes), min_size=1)))
    order = draw(st.just(axes) | st.permutations(axes))
    gaps = [draw(st.sampled_from([0, 0, 0, 1, 8])) for _ in range(2)]
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float64]))
    x = laid_out(shape, order, *gaps, dtype=dtype, device=device)
    y = laid_out(shape, draw(st.sampled_from([order, order, axes])), dtype=dtype, device=device)
    own = [size if axis in dims else 1 for axis, size in enumerate(shape)]
    return x, y.neg_(), laid_out(own, axes, dtype=dtype, device=device), dims


def in_float32(program, dims, dtype):
    wide = torch.promote_types(dtype, torch.float32)

    def function(x, y, w):
        widened = (each if program is in_place else each.to(wide) for each in (x, y, w))
        return program(Ours, *widened, dims)

    return function


@given(data=st.data())
def test_any_tiling_of_any_axes_and_layout_gives_pytorchs_values(device, data):
    program = data.draw(st.sampled_from(PROGRAMS))
    x, y, w, dims = draw_case(data.draw, device)
    assume(program is not in_place or x.dtype != torch.bfloat16)
    function = in_float32(program, dims, x.dtype)
    assume(len(fuse(function).explain(x, y, w).segments) == 1)
    problem = problem_for(function, x, y, w, target=target_of(device))
    space = accepting(problem)[0].space(problem)
    point = draw_point(data.draw, space)
    if point.get("hold", "nothing") != "nothing" and space.why_invalid(point):
        point["split"] = 0
    params = {} if space.why_invalid(point) else {0: point}
    note((x.shape, x.stride(), y.stride(), dims, params))

    copies = [each.to(torch.float64, copy=True) for each in (x, y, w)]
    expected = program(Theirs, *copies, dims)
    for result, wanted in zip(fuse(function).with_params(params)(x, y, w), expected, strict=True):
        torch.testing.assert_close(result.double(), wanted, rtol=2e-5, atol=2e-5)
    assert torch.equal(y.double(), copies[1])


@given(data=st.data())
def test_the_rule_and_the_search_fit_an_h100_and_an_older_gpu_at_any_size(data):
    program = data.draw(st.sampled_from(PROGRAMS))
    shape = data.draw(
        st.lists(st.sampled_from([*SIZES, 4099, 2**16, 2**18]), min_size=1, max_size=3)
    )
    assume(math.prod(shape) <= 2**33)
    dims = sorted(data.draw(st.sets(st.sampled_from(range(len(shape))), min_size=1)))
    dtype = data.draw(st.sampled_from([torch.bfloat16, torch.float64]))
    target, x = data.draw(st.sampled_from([H100, OLDER])), dense(*shape, dtype=as_dtype(dtype))
    function = in_float32(program, dims, dtype)
    for problem in problems_for(function, [x] * 3, target):
        scheduler = accepting(problem)[0]
        space, rule = scheduler.space(problem), scheduler.default(problem)
        assert space.why_invalid(rule) is None
        for point in (rule, data.draw(st.sampled_from([rule, *space.points()]))):
            for kernel in scheduler.schedule(problem, point).kernels:
                assert kernel.shared_bytes <= target.shared_bytes
                assert kernel.cluster == 1 or target.has_clusters


@st.composite
def regroupings(draw, shape):
    """The same elements, with some neighbouring axes merged and perhaps one split."""
    sizes = [1]
    for size in shape:
        sizes += [size] if draw(st.booleans()) else [sizes.pop() * size]
    place = draw(st.integers(0, len(sizes) - 1))
    factor = math.gcd(sizes[place], draw(st.sampled_from([1, 2, 8])))
    return [*sizes[:place], sizes[place] // factor, factor, *sizes[place + 1 :]]


@given(data=st.data())
def test_reshapes_around_reductions_whose_sizes_coincide_with_the_tiling(device, data):
    draw = data.draw
    middle = draw(st.lists(st.sampled_from([4, 8, 2, 16, 1]), min_size=3, max_size=4))
    axes = st.sets(st.sampled_from(range(len(middle))[::-1]), min_size=1, max_size=2).map(sorted)
    first, second = draw(axes), draw(axes)
    stored, last = draw(regroupings(middle)), draw(regroupings(middle))
    kept = draw(regroupings([size for axis, size in enumerate(middle) if axis not in first]))
    chosen = draw(st.lists(st.integers(0, 3), min_size=1, max_size=3, unique=True))

    def program(on, x):
        x = x.reshape(*middle)
        peak = on.max(x, first, True)
        powers = on.exp(x - peak)
        total = on.sum(powers, first, True)
        again = powers / total * on.sum(powers / total, second, True)
        results = total.reshape(*kept), (x - peak).reshape(*last), again.reshape(*last)
        return [(*results, on.sum(x, second))[place] for place in chosen]

    x, params = randn(*stored, device=device), {}
    function = functools.partial(program, Ours)
    specs = describe_call([x]).arguments
    for number, problem in enumerate(problems_for(function, specs, target_of(device))):
        space = accepting(problem)[0].space(problem)
        if any(knob.name == "split" for knob in space.knobs):
            alike = {name: draw(st.sampled_from(middle)) for name in ("threads", "rows")}
            point = draw_point(draw, space) | {"split": 0} | alike
            params |= {} if space.why_invalid(point) else {number: point}
    results = fuse(function).with_params(params)(x)
    for result, wanted in zip(results, program(Theirs, x.double()), strict=True):
        torch.testing.assert_close(result.double(), wanted, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("shape", [(32, 16, 64), (6, 8, 64), (4, 4, 33)], ids=str)
def test_leading_axes_are_flattened_after_a_reduction_in_its_kernel(shape, device):
    x = randn(*shape, device=device)
    function = fuse(
        lambda x: (ops.sum(x, -1).reshape(-1), ops.softmax(x, -1).reshape(-1, shape[2]))
    )
    expected = x.sum(-1).flatten(), x.softmax(-1).flatten(0, 1)
    torch.testing.assert_close(function.with_params({0: {"rows": shape[1]}})(x), expected)
    assert len(function.explain(x).segments) == 1


@pytest.mark.parametrize("shape", [(1, 9), (9, 1), (1, 1)], ids=str)
def test_a_reduction_over_one_element_feeds_another(shape, device):
    x = randn(*shape, device=device)
    result = fuse(lambda x: ops.softmax(ops.softmax(x, 0) * x, 1))(x)
    torch.testing.assert_close(result, (x.softmax(0) * x).softmax(1))


def only_segment(function, *arguments):
    (segment,) = fuse(function).explain(*arguments).segments
    return segment


def launches(function, params, *arguments):
    before = counters().launches
    fuse(function).with_params({0: params})(*arguments)
    return counters().launches - before


def rule_on_an_h100(function, *specs):
    (problem,) = problems_for(function, specs)
    scheduler = accepting(problem)[0]
    return scheduler.NAME, scheduler.default(problem)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((65536, 32), {"hold": "registers", "threads": 2, "cluster": 1}),
        ((8192, 4096), {"hold": "registers", "rows": 1, "cluster": 1}),
        ((1024, 20000), {"hold": "shared", "cluster": 1}),
        ((1024, 262144), {"hold": "shared", "cluster": 8}),
        ((1024, 2**21), {"hold": "nothing", "split": 0}),
        ((2, 2**24), {"hold": "nothing", "cluster": 1}),
    ],
    ids=str,
)
def test_a_longer_row_is_held_further_from_the_threads(shape, expected):
    name, params = rule_on_an_h100(lambda x: ops.softmax(x, 1), dense(*shape))
    assert name == "normalization"
    assert params.items() >= expected.items()


def test_a_small_output_is_split_and_a_large_one_is_not():
    assert rule_on_an_h100(ops.sum, dense(2**26))[1]["split"] > 0
    assert rule_on_an_h100(lambda x: ops.sum(x, 1), dense(2**13, 2**13))[1]["split"] == 0


@pytest.mark.parametrize("hold", ["registers", "shared"])
@pytest.mark.parametrize("program", [softmax, layer_norm, three_levels, backward])
def test_a_held_input_is_read_in_one_place(program, hold):
    x, function = randn(8, 512), in_float32(program, [1], torch.float32)
    params = {"hold": hold, "threads": 128, "rows": 1, "unroll": 1}
    (segment,) = fuse(function).with_params({0: params}).explain(x, x, x[:1]).segments
    assert len(re.findall(r"(?:load<4>\(|copy_async\(.*, )T0 \+", segment.source)) == 1


@pytest.mark.parametrize("preload", [0, 1])
def test_weights_are_loaded_before_the_first_barrier_only_if_preloaded(preload, device):
    x, weight = randn(3, 515, device=device), randn(515, device=device)
    params = {"hold": "registers", "threads": 64, "rows": 1, "preload": preload}
    fused = fuse(lambda x, weight: x / ops.max(x, 1, True) * weight).with_params({0: params})
    (segment,) = fused.explain(x, weight).segments
    before, after = segment.source.split('extern "C"')[1].split("__syncthreads", 1)
    assert ("= T1[" in before, "= T1[" in after) == (bool(preload), not preload)
    torch.testing.assert_close(fused(x, weight), x / x.amax(1, True) * weight)


def test_weights_are_preloaded_by_default_only_where_rows_are_few():
    def scaled(x, weight):
        return x / ops.max(x, 1, True) * weight

    assert rule_on_an_h100(scaled, dense(16, 4096), dense(4096))[1]["preload"] == 1
    assert rule_on_an_h100(scaled, dense(8192, 4096), dense(4096))[1]["preload"] == 0


def test_a_variance_and_a_log_sum_exp_take_one_sweep():
    def log_sum_exp(x):
        peak = ops.max(x, 1, True)
        return ops.log(ops.sum(ops.exp(x - peak), 1, True)) + peak

    x = randn(3, 5000)
    for function, expected in [
        (log_sum_exp, x.logsumexp(1, True)),
        (lambda x: ops.var(x, 1), x.var(1)),
    ]:
        segment = only_segment(function, x)
        assert (segment.scheduler, segment.source.count("for (index_t i0")) == ("reduction", 1)
        torch.testing.assert_close(fuse(function)(x), expected)


def test_a_split_takes_a_launch_for_each_sweep_and_each_set_of_partial_results():
    x, split = randn(2, 5000), {"threads": 32, "split": 4}
    assert launches(lambda x: ops.sum(x, 1), split, x) == 2
    assert launches(lambda x: ops.softmax(x, 1), split | {"hold": "nothing"}, x) == 3
    assert launches(lambda x: ops.argmax(x, 1), split | {"hold": "nothing"}, x) == 4


@pytest.mark.parametrize("target", [H100, OLDER], ids=["hopper", "older"])
@pytest.mark.parametrize("shape", [(4096, 512), (2, 2**24)], ids=str)
def test_a_kernel_that_starts_early_waits_before_it_touches_memory(shape, target):
    (problem,) = problems_for(lambda x: ops.softmax(x, 1), [dense(*shape)], target)
    scheduler = accepting(problem)[0]
    for kernel in scheduler.schedule(problem, scheduler.default(problem)).kernels:
        head, body = kernel.source.split('extern "C"')[1].split(") {\n", 1)
        is_waiting = "wait_for_prior_launch" in re.split(r"\bT\d", body)[0]
        may_hoist_loads = "__restrict__" in head
        assert kernel.is_dependent_launch == is_waiting == (not may_hoist_loads) == (target is H100)


@pytest.mark.parametrize(
    "params",
    [
        {"hold": "registers", "threads": 160, "vector": 4},
        {"hold": "registers", "threads": 96, "cluster": 2, "preload": 1},
        {"hold": "shared", "threads": 8, "unroll": 2},
        {"hold": "shared", "threads": 96, "unroll": 1, "cluster": 2},
        {"hold": "nothing", "threads": 32, "split": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("program", [softmax, layer_norm])
@pytest.mark.parametrize("gap", [0, 2])
def test_long_rows_that_start_anywhere_in_a_cache_line(gap, program, params, device):
    whole = randn(33, 4099 + gap, device=device)
    whole[:, 4099:] = math.nan
    x, w = whole[:, :4099], randn(1, 4099, device=device)
    plain = {"rows": 1, "vector": 4, "cluster": 1, "split": 0}
    results = fuse(in_float32(program, [1], x.dtype)).with_params({0: plain | params})(x, x, w)
    expected = program(Theirs, x.double(), x.double(), w.double(), [1])
    torch.testing.assert_close([each.double() for each in results], expected, rtol=2e-5, atol=2e-5)


def test_a_row_is_updated_in_place_after_many_turns_of_filling(device):
    x, y = randn(3, 2048, device=device), randn(3, 2048, device=device) * 2
    params = {"hold": "shared", "threads": 8, "rows": 1, "unroll": 2, "cluster": 1}
    copy = y.clone()
    expected = in_place(Theirs, x, copy, x, [1])
    results = fuse(in_float32(in_place, [1], x.dtype)).with_params({0: params})(x, y, x)
    torch.testing.assert_close((*results, y), (*expected, copy))


def test_a_split_row_whose_deviations_are_summed_but_not_squared(device):
    def drifts(x):
        return x * ops.sum(x - ops.sum(x, 1, True) / 4000, 1, True)

    x, split = randn(2, 5000, device=device), {"threads": 32, "split": 4, "hold": "nothing"}
    expected = x * (x.double() - x.double().sum(1, True) / 4000).sum(1, True)
    result = fuse(drifts).with_params({0: split})(x)
    torch.testing.assert_close(result.double(), expected, rtol=1e-4, atol=1e-3)


def test_the_source_of_several_launches_builds_as_one_file():
    split = {0: {"threads": 32, "split": 4, "cluster": 2, "hold": "nothing"}}
    (segment,) = fuse(standardized).with_params(split).explain(randn(2, 5000)).segments
    assert cubin_of(segment.source).startswith(b"\x7fELF")


@pytest.mark.parametrize("grouped", [(4, 3, -1), (12, -1), (4, 3, 2, 5, 8)], ids=str)
def test_a_group_norm_is_one_kernel_however_it_is_reshaped(grouped, device):
    def group_norm(x, weight):
        parts, dims = x.reshape(*grouped), [-1] if -1 in grouped else [2, 3, 4]
        variance, mean = ops.var_mean(parts, dims, 0, True)
        unit = (parts - mean) * ops.rsqrt(variance + 1e-5)
        return unit.reshape(*x.shape) * weight[:, None, None]

    weight = randn(6, device=device)
    for layout in (torch.contiguous_format, torch.channels_last):
        x = randn(4, 6, 5, 8, device=device).contiguous(memory_format=layout)
        torch.testing.assert_close(fuse(group_norm)(x, weight), functional.group_norm(x, 3, weight))
        assert only_segment(group_norm, x, weight).scheduler == "normalization"


@pytest.mark.parametrize("split", [0, 4])
def test_a_batch_norm_updates_its_running_mean_in_the_same_segment(split, device):
    def batch_norm(x, running):
        variance, mean = ops.var_mean(x, [0], 0)
        running += (mean - running) * 0.1
        return (x - mean) * ops.rsqrt(variance + 1e-5)

    x, running = randn(300, 24, device=device), randn(24, device=device)
    theirs, params = running.clone(), {"hold": "nothing", "threads": 8, "split": split}
    expected = functional.batch_norm(x, theirs, torch.ones_like(theirs), training=True)
    assert only_segment(batch_norm, x, running).fallback is None
    result = fuse(batch_norm).with_params({0: params})(x, running)
    torch.testing.assert_close((result, running), (expected, theirs))


def test_a_residual_is_updated_in_place_by_the_kernel_that_normalizes_it():
    function = in_float32(in_place, [1], torch.float32)
    assert only_segment(function, randn(4, 64), randn(4, 64).clone(), randn(1, 64)).fallback is None


@pytest.mark.parametrize("hold", ["registers", "shared", "nothing"])
def test_a_gathered_row_and_a_dropped_one_are_normalized(hold, device):
    def program(table, tokens):
        keep = ops.uniform(0, 1, [len(TOKENS), 200], rng_seed=3, rng_offset=0) > 0.5
        return standardized(table[tokens] * keep), keep

    table, tokens = randn(7, 200, device=device), torch.tensor(TOKENS, device=device)
    result, keep = fuse(program).with_params({0: {"hold": hold}})(table, tokens)
    assert 0.4 < keep.float().mean() < 0.6
    torch.testing.assert_close(result, functional.layer_norm(table[tokens] * keep, [200]))


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"threads": 1024, "rows": 2}, "over the 1,024"),
        ({"threads": 2, "hold": "registers"}, "elements in registers"),
        ({"cluster": 1, "hold": "shared"}, "bytes in shared memory"),
        ({"split": 2, "hold": "shared"}, "cannot be persistent"),
    ],
)
def test_a_tiling_that_does_not_fit_says_why(params, cause):
    with pytest.raises(FusionError, match=cause):
        fuse(standardized).with_params({0: params}).explain(randn(1, 100_000))


def test_a_sum_that_reads_no_rows_walks_them_as_its_output_lies(device):
    def smoothed(x, target):
        weights = ops.where(ops.iota(x.shape[1]) == target, 0.9, 0.1)
        return weights - ops.exp(x) * ops.sum(weights, 1, keepdim=True)

    x, target = randn(40, 300, device=device), torch.arange(40, device=device)[:, None]
    weights = torch.nn.functional.one_hot(target[:, 0], 300) * 0.8 + 0.1
    torch.testing.assert_close(fuse(smoothed)(x, target), weights - x.exp() * 30.8)
    assert Rows.of(problem_for(smoothed, x, target).fusion).is_inner


@pytest.mark.parametrize("hold", ["registers", "shared"])
def test_columns_are_summed_where_a_block_needs_no_loop_over_its_rows(hold, device):
    def program(x):
        swapped = ops.cat([-x[1:], x[:1]], 0)  # two rows in every launch
        centred = swapped - ops.max(swapped, 1, True)
        return centred, ops.sum(centred * swapped, 0)

    x = randn(2, 64, device=device)
    swapped = torch.stack([-x[1], x[0]])
    centred = swapped - swapped.amax(1, True)
    result = fuse(program).with_params({0: {"hold": hold}})(x)
    torch.testing.assert_close(result, (centred, (centred * swapped).sum(0)))


@pytest.mark.parametrize(
    ("count", "length", "params"),
    [
        (3, 131, {"threads": 32, "vector": 8}),  # fewer rows than blocks
        (77, 523, {"threads": 32, "vector": 8, "hold": "shared"}),
        (203, 130, {"threads": 8, "rows": 4, "vector": 4, "preload": 1}),
        (41, 1027, {"threads": 64, "vector": 8, "cluster": 2}),
    ],
)
def test_misaligned_rows_are_summed_both_ways_in_whole_vectors(count, length, params, device):
    x, y = (randn(count, length, device=device).bfloat16() for _ in range(2))
    w = randn(1, length, device=device).bfloat16()
    function = in_float32(backward, [1], x.dtype)
    assert is_peeled(Rows.of(problem_for(function, x, y, w).fusion), params["vector"])
    results = fuse(function).with_params({0: {"rows": 1, "hold": "registers", **params}})(x, y, w)
    expected = backward(Theirs, x.double(), y.double(), w.double(), [1])
    torch.testing.assert_close([r.double() for r in results], list(expected), rtol=1e-4, atol=1e-3)


def test_a_long_activation_between_two_passes_is_computed_once():
    x = randn(64, 183)
    function = fuse(in_float32(activated, [1], x.dtype)).with_params({0: {"hold": "registers"}})
    (segment,) = function.explain(x, x, x[:1]).segments
    assert segment.source.count("= tanh(") == 1
