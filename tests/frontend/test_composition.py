"""A fused function as a part of a PyTorch program: compiled, exported, mapped and pickled."""

import collections
import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from compiler import FusionError, counters, fuse
from tests.frontend import test_gradients
from tests.frontend.test_gradients import assert_like_eager


def leaf(*shape, **others):
    return test_gradients.leaf(*shape, dtype=torch.float32, **others)


def norm(x, weight, epsilon=1e-5):
    return x * torch.rsqrt((x * x).mean(-1, True) + epsilon) * weight


fused_norm = fuse(norm)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.linear = nn.Parameter(leaf(8)), nn.Linear(8, 8)
        self.activation, self.parts = functional.gelu, 2

    def plain(self, x):
        return self.activation(self.linear(norm(x, self.weight))).chunk(self.parts, -1)[0]

    @fuse
    def forward(self, x):
        return self.plain(x)


def assert_block_is_right(called, block, x):
    """Compares the results, and the gradients of the argument and of the parameters."""
    given = x, *block.parameters()
    assert_like_eager(lambda x, *_: block.plain(x), *given, fused=lambda x, *_: called(x))


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def test_a_method_trains_its_modules_parameters_and_follows_its_attributes(device):
    block, x = Block().to(device), leaf(5, 8, device=device)
    assert_block_is_right(block, block, x)
    block.activation, block.parts = torch.tanh, 4
    assert_block_is_right(block, block, x)


@pytest.mark.parametrize("value", [0, 0.5, "text", (1,)])
def test_a_method_may_not_change_an_attribute_since_the_change_would_be_lost(value):
    class Counting:
        @fuse
        def __call__(self, x):
            self.count += value * 2 or 1
            return x + 1

    (counting := Counting()).count = value
    with pytest.raises(FusionError, match="cannot change"):
        counting(leaf(2))


def test_pytorchs_own_methods_and_functions_may_be_fused():
    for each in (nn.Linear(8, 3).forward, functional.normalize):
        assert_like_eager(each, leaf(5, 8))


@pytest.mark.parametrize("again", [copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e))])
def test_a_copy_or_a_pickle_runs_the_same(again):
    block, x = again(Block()), leaf(5, 8)
    assert_block_is_right(block, block, x)
    assert_like_eager(norm, x, leaf(8), fused=again(fused_norm))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "fusetune", "inductor"])
def test_no_backend_breaks_its_graph(backend, device):
    if (backend, device) == ("inductor", "cpu"):
        pytest.skip("Inductor's builds for the CPU take a minute")

    def program(inner):
        return lambda x, weight, epsilon: inner(x + 1, weight, epsilon).sin()

    compiled = torch.compile(program(fused_norm), backend=backend, fullgraph=True)
    for rows, epsilon in ((5, 0.1), (7, 0.2), (9, 0.3)):
        arguments = leaf(rows, 8, device=device), leaf(8, device=device), epsilon
        assert_like_eager(program(norm), *arguments, fused=compiled)


def test_a_module_with_a_fused_method_compiles_whole(device):
    block = Block().to(device)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    assert_block_is_right(compiled, block, leaf(5, 8, device=device))


def test_our_backend_fuses_it_with_its_neighbours():
    compiled = torch.compile(lambda x, w: fused_norm(x + 1, w).sin(), backend="fusetune")
    x, weight = leaf(5, 8).detach(), leaf(8).detach()
    before = counters().launches
    torch.testing.assert_close(compiled(x, weight), norm(x + 1, weight).sin())
    assert counters().launches == before + 1


Pair = collections.namedtuple("Pair", "total flipped")
SCALE = 2.0


@fuse
def packed(given, *, shape):
    return {
        "scaled": given["x"] * SCALE,
        "pair": Pair(sum(given["all"]).reshape(shape), given["x"].T),
    }


def test_a_compiled_call_takes_containers_and_follows_a_global(monkeypatch):
    compiled = torch.compile(
        lambda x: packed({"x": x, "all": [x, x]}, shape=(-1,)), backend="aot_eager", fullgraph=True
    )
    x = leaf(5, 8)
    for scale in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        expected = {"scaled": x * scale, "pair": Pair(2 * x.flatten(), x.T)}
        torch.testing.assert_close(compiled(x), expected)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_takes_other_sizes(strict, device):
    block, file = Block().to(device), io.BytesIO()
    sizes = [{0: torch.export.Dim("rows", min=2, max=999)}]
    program = torch.export.export(
        block, (leaf(5, 8, device=device),), dynamic_shapes=sizes, strict=strict
    )
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_like_eager(block.plain, leaf(9, 8, device=device), fused=loaded)


TRANSFORMS = {
    "vmap": lambda f: torch.vmap(f, (1, None)),
    "nested vmap": lambda f: torch.vmap(torch.vmap(f, (0, None)), (0, None)),
    "checkpoint": lambda f: lambda *given: checkpoint(f, *given, use_reentrant=False),
}


@pytest.mark.parametrize("case", TRANSFORMS)
def test_a_transformed_call_has_pytorchs_gradients(case, device):
    plain, fused = map(TRANSFORMS[case], (norm, fused_norm))
    assert_like_eager(plain, leaf(5, 3, 8, device=device), leaf(8, device=device), fused=fused)


def test_gradients_for_each_sample_are_pytorchs(device):
    def each_sample(function):
        gradient = torch.func.grad(lambda weight, x: function(x, weight).square().sum())
        return torch.vmap(gradient, (None, 0))(weight, x)

    weight, x = leaf(8, device=device).detach(), leaf(3, 5, 8, device=device).detach()
    torch.testing.assert_close(each_sample(fused_norm), each_sample(norm))
