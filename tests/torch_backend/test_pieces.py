"""Graphs with sizes that depend on data, which are compiled in pieces."""

import weakref

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch.fx.experimental.proxy_tensor import make_fx

from compiler.frontend.torch_backend import summary, tracing
from compiler.frontend.torch_backend.graph import CompiledGraph
from compiler.frontend.torch_backend.options import Options
from tests.tensors import randn
from tests.torch_backend.comparing import (
    assert_gradients_like_eager,
    assert_like_eager,
    strict,
)


def with_positives(count, device, rows=6):
    """Rows of which so many start with a positive number."""
    x = randn(rows, 4, device=device)
    x[:, 0] = torch.where(torch.randperm(rows) < count, 1, -1).to(device) * (x[:, 0].abs() + 0.1)
    return x


def chosen(x):
    return x[x[:, 0] > 0]


def count_of(x):
    count = (x[:, 0] > 0).sum().item()
    torch._check(count >= 0)
    torch._check(count <= x.shape[0])
    return count


def experts(x):
    result = torch.zeros_like(x)
    for routed in (x[:, 0] > 0, x[:, 0] < 0):
        (rows,) = torch.where(routed)
        result = result.index_add(0, rows, F.silu(x[rows] @ x[:4]))
    return result


PROGRAMS = {
    "a mask": (2, lambda x: (chosen(x * 2).exp() + x[0]).softmax(1)),
    "a sum over the chosen": (2, lambda x: chosen(x).square().sum(0) + x),
    "nonzero": (2, lambda x: x[(x[:, 0] > 0).nonzero()[:, 0]].sin()),
    "a slice to an item": (2, lambda x: x[: count_of(x)].cos() * 2),
    "a range to an item": (2, lambda x: torch.arange(2 * count_of(x), device=x.device) * x[0, 0]),
    "two masks at once": (2, lambda x: torch.cat([chosen(x), chosen(-x)]).exp()),
    "a mask of a mask": (3, lambda x: chosen(chosen(x).flip(1) * 2).tanh()),
    "a size from two pieces before": (
        3,
        lambda x: ((y := chosen(x) * 2), chosen(-x).exp().sum() * y),
    ),
    "results of each piece": (2, lambda x: ((y := x.t() * 2), y[1:], chosen(x).t() + 1, y.t())),
    "experts": (3, experts),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_ops_on_sizes_from_data_are_fused(name, device):
    pieces, function = PROGRAMS[name]
    compiled = strict(function, fullgraph=True)
    assert_like_eager(function, with_positives(3, device), compiled=compiled)
    assert [each.part for each in summary().graphs] == [
        f"piece {number + 1} of {pieces}" for number in range(pieces)
    ]
    assert summary().fused_share == 1
    for count in (0, 1, 6, 2):
        assert_like_eager(function, with_positives(count, device), compiled=compiled)


@pytest.mark.parametrize("name", PROGRAMS)
def test_pieces_have_eagers_gradients(name, device):
    function = PROGRAMS[name][1]
    compiled = strict(function, fullgraph=True)
    for count in (0, 1, 3):
        x = with_positives(count, device)
        assert_gradients_like_eager(function, x, compiled=compiled, atol=1e-4, rtol=1e-3)


def test_a_later_piece_gets_dynamos_own_symbols_too(device):
    def program(x):
        flat = x.flatten().cumsum(0)  # whose size is no symbol, but a multiple of one
        return chosen(x).exp().sum() * flat

    compiled = strict(program, fullgraph=True)
    for rows in (5, 6, 7):
        assert_like_eager(program, with_positives(3, device, rows), compiled=compiled)
    assert "aten.mul" in summary().graphs[-1].fused


def test_unique_values_and_their_counts_are_fused(device):
    def program(x):
        values, places, counts = torch.unique(x, return_inverse=True, return_counts=True)
        return values * counts, places + 1

    assert_like_eager(program, torch.randint(5, (20,), device=device))
    assert summary().graphs[-1].fused == {"aten.mul": 1, "aten.add": 1}


def test_a_row_that_an_item_selects_is_fused(device):
    def program(x):
        return x[x[:, 0].argmax().item()].exp() + 1

    compiled = strict(program, fullgraph=True)
    for _ in range(3):
        assert_like_eager(program, with_positives(1, device), compiled=compiled)
    assert summary().fused_share == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.max().item() + (x > 0).sum().item(),
        lambda x: (x[(mask := x > 0)], (x * 2)[mask].digamma().view(-1, 1), x + 1),
    ],
    ids=["items that size nothing", "sizes that only PyTorch's calls have"],
)
def test_a_graph_stays_whole_where_a_cut_gains_nothing(function, device):
    assert_like_eager(function, with_positives(3, device))
    assert [each.part for each in summary().graphs] == [None]


def test_inputs_are_updated_across_a_cut(device):
    def program(x, y):
        old, view = x.clone(), y.t()
        x.mul_(2)
        total = chosen(x).exp().sum()
        z = view * total
        y.add_(total)
        return old, z, x + y

    assert_like_eager(program, with_positives(3, device), randn(6, 4, device=device))


def test_an_item_of_an_input_is_read_before_the_input_is_written(device):
    def program(x, count):
        following = count + 1
        rows = chosen(x) * count.item()
        count.copy_(following)
        return rows

    assert_like_eager(program, with_positives(3, device), torch.tensor(2, device=device))


def test_a_cache_is_written_in_place_before_a_cut(device):
    def program(cache, rows, x):
        cache.index_copy_(0, rows, x[:2])
        return chosen(x * cache.abs().sum()).sin()

    rows = torch.tensor([7, 2], device=device)
    assert_like_eager(
        program, randn(9, 4, device=device), rows, with_positives(3, device), atol=1e-4, rtol=0
    )
    assert "aten.index_copy_" in summary().graphs[-2].fused


def test_each_piece_draws_its_own_numbers_and_the_backward_pass_agrees(device):
    def program(x, keep):
        return F.dropout(x, 0.5), F.dropout(x[keep], 0.5)

    x = torch.ones(2000, device=device, requires_grad=True)
    first, second = strict(program, fullgraph=True)(x, torch.ones_like(x, dtype=torch.bool))
    assert ((first > 0) & (second > 0)).float().mean().item() == pytest.approx(0.25, abs=0.05)
    (first.sum() + second.sum()).backward()
    torch.testing.assert_close(x.grad, (first + second).detach())


def test_a_failed_check_of_a_size_raises(device):
    def program(x):
        rows = chosen(x)
        torch._check(rows.shape[0] >= 2)
        return rows.exp()

    compiled = strict(program, fullgraph=True)
    assert_like_eager(program, with_positives(3, device), compiled=compiled)
    with pytest.raises(RuntimeError, match=">= 2"):
        compiled(with_positives(1, device))


def test_a_body_is_cut_too(device):
    def program(x):
        return torch.cond(x.sum() < 100, lambda: chosen(x).exp().sum(0), lambda: x.sum(0))

    assert_like_eager(program, with_positives(3, device))
    assert "piece 2 of 2 of a body of 1 cond" in [each.part for each in summary().graphs]
    assert summary().fused_share == 1


def test_an_argument_is_freed_before_the_next_piece_runs():
    module = make_fx(lambda x: [chosen(x * 2).exp()], tracing_mode="symbolic")(randn(6, 4))
    arguments, alive = [randn(6, 4)], []
    argument = weakref.ref(arguments[0])

    def compiler(piece, role, visible):
        compiled = CompiledGraph(piece, role, visible, Options(strict=True))
        return lambda operands: alive.append(argument() is not None) or compiled(operands)

    tracing.settings(compiler)["bw_compiler"](module, None)(arguments)
    assert alive == [True, False]
