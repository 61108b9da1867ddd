"""Work on many tensors: planned once, launched once, and in an order that keeps every old value."""

import copy
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler import fuse, ops
from compiler.errors import InputError, ProgramError, ScheduleError
from compiler.frontend.torch_backend import summary
from compiler.runtime.counters import TOTALS
from tests.tensors import randn
from tests.torch_backend.comparing import strict


def launches(function, *arguments):
    before = TOTALS.launches
    function(*arguments)
    return TOTALS.launches - before


def adamw(rate, weights, grads, state, front=ops):
    norm = front.sqrt(front.sum(front.cat([front.sum(g * g)[None] for g in grads], 0)))
    for w, g, m, v, step in zip(weights, grads, *state.values(), strict=True):
        step += 1
        m += 0.1 * (g / norm - m)
        v += 0.01 * ((g / norm) ** 2 - v)
        w -= rate * (0.1 * w + m / (1 - 0.9**step) / (front.sqrt(v / (1 - 0.99**step)) + 1e-8))
    return norm


def adamw_arguments(count, extra, device):
    shapes = [(17 + extra + 3 * n, 40)[: 1 + n % 2] for n in range(count)]
    weights, grads, means, squares = (
        [randn(*s, device=device) + n for s in shapes] for n in range(4)
    )
    steps = [torch.tensor(float(n), device=device) for n in range(count)]
    return [0.01, weights, grads, {"m": means, "v": [v * v for v in squares], "steps": steps}]


def test_a_clipped_adamw_step_is_a_few_launches_at_any_sizes(device):
    fused = fuse(lambda *given: adamw(*given))
    for extra in (0, 1, 6):  # from the second on, the sizes are symbols
        ours = adamw_arguments(40, extra, device)
        theirs = copy.deepcopy(ours)
        assert launches(fused, *ours) <= 6
        adamw(*theirs, front=torch)
        torch.testing.assert_close((fused(*ours), ours), (adamw(*theirs, front=torch), theirs))
    assert "for 40 tensors at once" in str(fused.explain(*ours))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
def test_a_compiled_optimizer_is_a_few_launches(kind, device):
    def stepper():
        weights = [randn(3 + n, *[5] * (n % 3), device=device).requires_grad_() for n in range(12)]
        for each in weights:
            each.grad = each.detach().sin()
        optimizer = kind(weights, foreach=True)

        def step():
            torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            optimizer.step()

        return weights, step

    (ours, step), (theirs, eager) = stepper(), stepper()
    step = strict(step)
    for _ in range(2):
        count, _ = launches(step), eager()
    torch.testing.assert_close(ours, theirs)
    assert count <= 5
    assert not any(graph.left for graph in summary().graphs[-2:])


def test_parts_that_are_not_flat_share_launches_where_their_kernels_are_equal(device):
    rows = [randn(20 + n, 64, device=device) for n in range(10)]
    fused = fuse(lambda rows: [ops.softmax(x, 1) for x in rows])
    torch.testing.assert_close(fused(rows), [x.softmax(1) for x in rows])
    assert launches(fused, rows) < 4


def test_merged_reductions_may_have_clusters_and_a_second_kernel(device):
    rows = [randn(2, 30_000 + 1000 * n, device=device) for n in range(8)]
    fused = fuse(lambda rows: [ops.sum(x) for x in rows])
    split = fused.with_params({0: {"threads": 64, "cluster": 2, "split": 2}})
    torch.testing.assert_close(split(rows), [x.sum() for x in rows], rtol=1e-4, atol=1e-3)
    assert launches(split, rows) == 2
    with pytest.raises(ScheduleError, match="for segment 1"):
        fused.with_params({1: {"threads": 64}})(rows)


def test_more_arguments_than_one_launch_takes_go_in_two():
    arrays = [np.full(2 + n % 5, n, np.float32) for n in range(1100)]
    fused = fuse(lambda arrays: [x + 1 for x in arrays])
    assert [x[-1] for x in fused(arrays)] == list(range(1, 1101))
    assert launches(fused, arrays) == 2


def _total(front, values):
    return sum(front.sum(each) for each in values)


def _each_adds(targets, values):
    for target, value in zip(targets, values, strict=True):
        target += value


# Each takes a front end, the arrays, their counters and the latest values, and gives new values.
STEPS = {
    "scale": lambda f, xs, ns, vs: [v * 2 for v in vs],
    "read": lambda f, xs, ns, vs: [v - x for v, x in zip(vs, xs, strict=True)],
    "own sum": lambda f, xs, ns, vs: [v - f.sum(v) for v in vs],
    "total": lambda f, xs, ns, vs: [v - t for t in [_total(f, vs)] for v in vs],
    "neighbour's first": lambda f, xs, ns, vs: [v + xs[n - 1][0, 0] for n, v in enumerate(vs)],
    "neighbour's sum": lambda f, xs, ns, vs: [v + f.sum(vs[n - 1]) for n, v in enumerate(vs)],
    "scan": lambda f, xs, ns, vs: [f.cumsum(v, 1) for v in vs],
    "read counters": lambda f, xs, ns, vs: [v + ns[n - 1] for n, v in enumerate(vs)],
    "update": lambda f, xs, ns, vs: _each_adds(xs, vs) or vs,
    "count": lambda f, xs, ns, vs: _each_adds(ns, [1] * len(ns)) or vs,
    "count on": lambda f, xs, ns, vs: _each_adds(ns, [n + 1 for n in (*ns[1:], ns[0])]) or vs,
    "count sums": lambda f, xs, ns, vs: _each_adds(ns, [f.sum(v) for v in vs]) or vs,
}


@settings(max_examples=settings().max_examples // 2)
@given(
    steps=st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=5),
    widths=st.lists(st.sampled_from([2, 8, 9, 700]), min_size=8, max_size=11),
    is_transposed=st.booleans(),
)
def test_any_steps_over_many_tensors_do_as_eager_does(steps, widths, is_transposed, device):
    def function(arrays, counters, front=ops):
        values = [x + 1 for x in arrays]
        for name in steps:
            values = STEPS[name](front, arrays, counters, values)
        return [v.T for v in values[::5]], values

    arrays = [(randn(3, width, device=device) * 4).long() + n for n, width in enumerate(widths)]
    arrays = [x.T.contiguous().T for x in arrays] if is_transposed else arrays
    ours = arrays, [torch.tensor(n, device=device) for n in range(len(widths))]
    theirs = copy.deepcopy(ours)
    found = fuse(lambda *given: function(*given))(*ours)
    torch.testing.assert_close((found, ours), (function(*theirs, torch), theirs), check_stride=True)


Pair = namedtuple("Pair", "weight scale")


def test_arrays_come_in_nested_lists_tuples_and_dicts():
    @fuse
    def function(layers, *, options):
        return {name: x.weight * x.scale + options["bias"][0] for name, x in layers.items()}

    x = np.arange(3.0)
    for names, scale in (("ab", 2), ("ba", 3), ("c", 4), ("ab", 5)):
        layers = {name: Pair(x + n, scale) for n, name in enumerate(names)}
        found = function(layers, options={"bias": [x], "mode": "unused"})
        assert list(found) == list(names)
        np.testing.assert_array_equal(
            [*found.values()], [(x + n) * scale + x for n in range(len(names))]
        )
    with pytest.raises(InputError, match="cannot take this set"):
        function({"a": Pair(x, {1})}, options={"bias": [x]})


def replace_item(state):
    state["m"] = state["m"] * 2
    return state["m"]


def count(state):
    state["step"] += 1
    return state["m"] * 2


@pytest.mark.parametrize("function", [replace_item, count, lambda state: state["all"].pop() * 2])
def test_a_change_to_a_container_that_the_caller_would_not_see_is_refused(function):
    with pytest.raises(ProgramError, match="cannot change a list, a dict or an object"):
        fuse(function)({"m": np.ones(2), "step": 0, "all": [np.ones(2)]})
