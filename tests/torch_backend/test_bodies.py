"""The bodies of `torch.cond`, `while_loop` and nested regions, which are compiled as graphs."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch._higher_order_ops import map as map_rows

from compiler.frontend import torch_backend
from compiler.frontend.torch_backend import summary
from compiler.frontend.torch_backend.graph import CompiledGraph
from tests.tensors import randn
from tests.torch_backend.comparing import assert_gradients_like_eager, assert_like_eager, strict


def bodies(role):
    return [each for each in summary().graphs if each.part and each.role == role]


def branch(x, w):
    return torch.cond(x.sum() > 0, lambda: (x @ w).sin(), lambda: x.cos() * w[0]) * 2


@torch.compiler.nested_compile_region
def layer(x, w):
    return x + F.gelu(F.layer_norm(x, (8,)) @ w)


def layers(x, *weights):
    for w in weights:
        x = layer(x, w)
    return x


def loop(x, w, count):
    def step(n, y):
        return n + 1, (y @ w).tanh() + 1

    return torch.while_loop(lambda n, y: n < count, step, (torch.zeros_like(count), x))[1] * 2


def test_both_branches_are_compiled_forward_and_backward(device):
    compiled, w = strict(branch, fullgraph=True), randn(8, 8, device=device)
    for sign in (1, -1):
        x = randn(4, 8, device=device).abs() * sign
        assert_gradients_like_eager(branch, x, w, compiled=compiled)
    assert [each.part for each in bodies("forward") + bodies("backward")] == [
        "a body of 1 cond"
    ] * 4
    assert summary().fused_share == 1
    assert ("cond", "it runs its compiled bodies") in summary().graphs[-1].left
    assert "forward, a body of 1 cond: " in str(summary())


def test_equal_branches_of_several_layers_are_compiled_once():
    def two_layers(x, w):
        for _ in range(2):
            x = torch.cond(w.sum() > 0, torch.sin, torch.cos, (x + 1,))
        return x

    assert_like_eager(two_layers, randn(4, 8).abs(), randn(8, 8))
    assert [each.part for each in bodies("inference")] == ["a body of 2 cond"]


def test_a_branch_that_has_not_run_is_not_in_the_summary():
    assert_like_eager(branch, randn(4, 8).abs(), randn(8, 8))
    assert ["aten.sin" in each.fused for each in bodies("inference")] == [True]


def test_a_region_is_compiled_once_for_all_its_layers(device):
    x, weights = randn(4, 8, device=device), [randn(8, 8, device=device) / 4 for _ in range(5)]
    assert_like_eager(layers, x, *weights)
    assert_gradients_like_eager(layers, x, *weights, atol=1e-4, rtol=1e-4)
    for role in ("inference", "forward", "backward"):
        assert [each.part for each in bodies(role)] == ["a body of 5 invoke_subgraph"]
    assert summary().fused_share == 1


@pytest.mark.parametrize("function", [branch, lambda x, w: layer(layer(x, w), w)])
def test_a_body_takes_dynamic_sizes(function, device):
    compiled, w = strict(function, fullgraph=True), randn(8, 8, device=device) / 4
    for rows in (3, 5, 6):
        x = randn(rows, 8, device=device)
        assert_gradients_like_eager(function, x, w, compiled=compiled, atol=1e-4, rtol=1e-4)
    assert summary().fused_share == 1


@pytest.mark.parametrize("counts_on_cpu", [False, True])
def test_a_loop_and_its_condition_are_compiled(counts_on_cpu, device):
    compiled, x, w = strict(loop, fullgraph=True), randn(4, 8, device=device), randn(8, 8)
    for turns in (0, 3):
        count = torch.tensor(turns, device="cpu" if counts_on_cpu else device)
        assert_like_eager(loop, x, w.to(device), count, compiled=compiled)
    assert ["aten.tanh" in each.fused for each in bodies("inference")] == [False, True]


def test_a_loop_has_eagers_gradients(device):
    def unrolled(x, w):
        for _ in range(3):
            x = (x @ w).tanh() + 1
        return x * 2

    compiled, count = strict(loop, fullgraph=True), torch.tensor(3, device=device)
    x, w = randn(4, 8, device=device), randn(8, 8, device=device) / 4
    assert_gradients_like_eager(unrolled, x, w, compiled=lambda *given: compiled(*given, count))
    assert any("aten.tanh_backward" in each.fused for each in bodies("backward"))


def test_a_bodys_results_have_eagers_strides_and_memory_of_their_own(device):
    @torch.compiler.nested_compile_region
    def region(x):
        return x.t() * 2, x.t() * 2, x.clone()

    def program(x):
        a, b, c = region(x + 1)
        return a, b, c.cumsum(0), (c * 3).t(), a.t().view(-1) + 1

    assert_like_eager(program, randn(4, 6, device=device))


def test_a_region_may_write_to_its_operand(device):
    @torch.compiler.nested_compile_region
    def region(x, y):
        x.add_(y)
        return x.sin()

    with torch.no_grad():
        x, y = randn(8, device=device), randn(8, device=device)
        assert_like_eager(lambda x, y: region(x, y) + region(x, y) * x, x, y)
    assert all("aten.sin" in each.fused for each in bodies("inference"))
    assert summary().fused_share == 1


def test_each_call_of_a_region_has_its_own_sizes_from_data(device):
    @torch.compiler.nested_compile_region
    def region(x):
        return x[x > 0].sin().exp().sum()

    def program(x):
        return region(x) + x[x < 0].cos().sum() * region(x + 5)

    with mock.patch.object(torch_backend, "CompiledGraph", wraps=CompiledGraph) as compiled:
        assert_gradients_like_eager(program, randn(9, device=device), atol=1e-3, rtol=1e-3)
    for call in compiled.call_args_list:
        traced = (node.meta.get("val") for node in call.args[0].graph.find_nodes(op="placeholder"))
        symbols = [str(each) for each in traced if isinstance(each, torch.SymInt)]
        assert len(symbols) == len(set(symbols))


def test_bodies_within_bodies_are_compiled(device):
    def nested(x, w):
        return torch.cond(w.sum() > 0, branch, lambda x, w: x.exp(), (x, w))

    assert_gradients_like_eager(
        nested, randn(4, 8, device=device), randn(8, 8, device=device).abs()
    )
    assert len(bodies("forward")) == 2
    assert summary().fused_share == 1


def test_the_summary_counts_the_bodies_that_pytorch_runs():
    assert_like_eager(lambda x: map_rows(lambda row: row.sin(), x) + 1, randn(3, 8))
    assert summary().fused_share == 0.5
    assert ("aten.sin", "it is in a higher-order op's body") in summary().graphs[-1].left
