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
