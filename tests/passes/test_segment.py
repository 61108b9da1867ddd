import tracemalloc

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from compiler import counters, fuse, ops
from tests.tensors import laid_out, randn

STEPS = {
    "add": (lambda a, b: a + b,) * 2,
    "negate": (lambda a, b: -a,) * 2,
    "transpose": (lambda a, b: a.T,) * 2,
    "product": (lambda a, b: (a @ b.T) if a.shape[1] == b.shape[1] else a.T @ a,) * 2,
    "sum": (lambda a, b: ops.sum(a, [1], keepdim=True), lambda a, b: a.sum(1, keepdim=True)),
}


@given(data=st.data())
def test_any_graph_is_cut_into_segments_that_give_its_values(device, data):
    picks = st.integers(0, 99)
    steps = data.draw(st.lists(st.tuples(st.sampled_from(list(STEPS)), picks, picks), max_size=7))
    wanted = data.draw(st.lists(picks, max_size=3))

    def graph(x, y, side):
        values = [x, y]
        for name, a, b in steps:
            values.append(STEPS[name][int(side)](values[a % len(values)], values[b % len(values)]))
        return [values[-1], *(values[pick % len(values)] for pick in wanted)]

    x = laid_out((4, 4), [0, 1], dtype=torch.float64, device=device)
    y = laid_out((1, 4), [1, 0], padding=1, dtype=torch.float64, device=device)
    torch.testing.assert_close(fuse(graph)(x, y, False), graph(x, y, True))


def test_elementwise_work_on_each_side_of_a_product_is_one_kernel():
    mlp = fuse(lambda x, w, b: ops.gelu(ops.linear(ops.relu(x) + 1, w, b)) * 2)
    x, w, b = randn(5, 8), randn(6, 8), randn(6)
    segments = mlp.explain(x, w, b).segments
    assert [(s.scheduler, s.ops) for s in segments] == [
        ("pointwise", ("relu", "add")),
        ("expr_eval", ("linear",)),
        ("pointwise", ("gelu", "mul")),
    ]
    before = counters().launches
    functional = torch.nn.functional
    expected = functional.gelu(functional.linear(x.relu() + 1, w, b)) * 2
    torch.testing.assert_close(mlp(x, w, b), expected)
    assert counters().launches == before + 3


def test_a_view_of_an_input_shares_its_memory(device):
    x, before = randn(3, 5, device=device), counters().launches
    view = fuse(lambda x: x.T[None])(x)
    assert (view.data_ptr(), view.shape) == (x.data_ptr(), (1, 5, 3))
    assert counters().launches == before


def test_an_empty_result_launches_nothing(device):
    double, x = fuse(lambda x: x * 2), randn(0, 5, device=device)
    before = counters()
    assert double(x).shape == (0, 5)
    assert double.explain(x).segments[0].scheduler == "no_op"
    assert counters() == before


def schedulers(function, *arguments):
    return [each.scheduler for each in fuse(function).explain(*arguments).segments]


def large(*shape):
    """An array that `explain` can plan for, and that takes no memory."""
    return np.zeros(shape, np.float32)


def test_outputs_of_different_shapes_and_an_empty_one_share_a_kernel(device):
    def program(x, y):
        return x + y, y * 2, (x * 3)[:, :0], -x[0, 0], x.T[1:] - 1

    x, y = randn(33, 70, device=device), randn(70, device=device)
    torch.testing.assert_close(fuse(program)(x, y), program(x, y))
    assert schedulers(program, x, y) == ["pointwise"]


def test_branches_that_meet_after_a_product_make_no_cycle_and_no_spare_kernel():
    def program(x, w):
        hidden = x + 1
        return hidden * 2, (hidden @ w) + hidden, (x @ w.T) - 1, w + 1

    x, w = randn(5, 8), randn(8, 8)
    torch.testing.assert_close(fuse(program)(x, w), program(x, w))
    assert schedulers(program, x, w) == ["pointwise", "expr_eval", "expr_eval", "pointwise"]


def test_reductions_over_unrelated_axes_are_two_kernels_and_a_pad_of_one_is_a_third(device):
    def program(x):
        return ops.pad(ops.sum(x, 0), [1, 2], 7.0), ops.max(x, 1)

    x = randn(9, 30, 10, device=device)
    expected = torch.nn.functional.pad(x.sum(0), [1, 2], value=7), x.amax(1)
    torch.testing.assert_close(fuse(program)(x), expected)
    assert schedulers(program, x) == ["reduction", "reduction", "pointwise"]


def test_segment_set_asks_for_a_boundary():
    assert schedulers(lambda x: ops.segment_set(x + 1) * 2, randn(4)) == ["pointwise"] * 2


def test_cheap_work_is_done_again_and_a_sum_of_many_inputs_is_kept():
    def adds_in_last_segment(count):
        def program(*parts):
            total = sum(parts[1:], parts[0])
            return total - ops.sum(total, 0) * ops.sum(total, 1, True)

        segments = fuse(program).explain(*[large(512, 256)] * count).segments
        return segments[-1].ops.count("add")

    assert (adds_in_last_segment(2), adds_in_last_segment(6)) == (1, 0)


def test_long_arithmetic_on_a_table_gets_a_kernel_only_if_that_saves_time():
    def program(x, angles):
        return x * ops.cos(ops.tanh(angles))

    assert len(schedulers(program, large(4096, 64, 128), large(64, 128))) == 2
    assert len(schedulers(program, large(4, 64, 128), large(64, 128))) == 1
    assert len(schedulers(lambda x, t: x * (t + 1), large(4096, 64, 128), large(64, 128))) == 1


def test_a_repeated_stencil_and_repeated_shuffles_are_cut_before_their_indices_explode():
    def program(x):
        for _ in range(12):
            x = (x[1:] + x[:-1]).T.reshape(x.shape[0] - 1, -1)
        return x

    x = laid_out((20, 6), [0, 1], dtype=torch.int64)
    assert torch.equal(fuse(program)(x), program(x))
    assert 1 < len(schedulers(program, x)) <= 4


def test_more_inputs_than_one_kernel_takes():
    parts = [np.full(3, n, np.int64) for n in range(300)]
    assert fuse(lambda *parts: sum(parts))(*parts).tolist() == [299 * 150] * 3


def test_each_intermediate_is_freed_after_its_last_use():
    @fuse
    def chain(x):
        for _ in range(12):
            x = ops.segment_set(x + 1)
        return x

    x = np.zeros(2**18, np.float32)
    chain(x)
    tracemalloc.start()
    try:
        assert chain(x)[0] == 12
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2.5 * x.nbytes
