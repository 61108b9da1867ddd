"""A graph with Dynamo's symbols is planned once, and fuses all that it does at fixed sizes."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from compiler import pipeline
from compiler.frontend.torch_backend import failures, importer, summary
from tests.torch_backend.comparing import (
    assert_gradients_like_eager,
    assert_like_eager,
    left_to_pytorch,
    strict,
)


def attention(x):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
    scores = (heads @ heads.mT / 2).masked_fill(~mask, -math.inf)
    return (scores.softmax(-1) @ heads).transpose(1, 2).flatten(2)


def next_token_loss(x):
    labels = x.detach().argmax(-1)
    return functional.cross_entropy(x[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def windows(x):
    padded = functional.pad(x, (0, 0, 0, -x.shape[1] % 4 + 4))
    return padded.unflatten(1, (-1, 4)).mean(2)[:, : math.ceil(x.shape[1] / 4)]


def written(x):
    y = x * 2
    y[:, 1:-1] += x[:, 2:]
    y[:, -1] = x[:, x.shape[1] // 2]
    return y


def image(x):
    planes = functional.batch_norm(x[:, None] * x[:, None, :, :1], None, None, training=True)
    return functional.max_pool2d(planes, 3, 2, 1) + functional.group_norm(x, 1).mean()


def positions(x):
    later = torch.arange(x.shape[1], 2 * x.shape[1], device=x.device)
    return x + later[:, None].to(x.dtype) / x.shape[0]


PROGRAMS = [
    attention,
    next_token_loss,
    windows,
    written,
    image,
    lambda x: functional.layer_norm(x.mT, x.shape[1:2]) * x.shape[1] ** -0.5,
    lambda x: torch.cat([x.flip(1), *x.chunk(2, 1)], 1)[:, ::2].var(1),
    positions,
    lambda x: (x.cumsum(1)[:, 1:] * x[:, :-1]).sum((0, 1)),
    lambda x: functional.pad(x * torch.full_like(x, 1 / x.shape[1]), (1, 1), value=x.shape[0] / 8),
    lambda x: x.repeat(1, 2, 1)[:, x.shape[1] - 3 :].tanh(),
]


@pytest.fixture
def graphs_read(monkeypatch):
    modules, read = [], importer.import_graph
    monkeypatch.setattr(
        importer, "import_graph", lambda *given: modules.append(given[0]) or read(*given)
    )
    return modules


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_graph_is_read_once_and_leaves_nothing_more_to_pytorch(function, device, graphs_read):
    def check(batch, length):
        x = torch.randn(batch, length, 8, dtype=torch.float64, device=device)
        assert_gradients_like_eager(function, x, compiled=compiled)

    compiled = strict(function)
    check(2, 10)
    left = left_to_pytorch(graphs=2)
    for sizes in [(3, 37), (3, 33), (5, 41), (3, 45)]:
        check(*sizes)
    assert len(graphs_read) == len(set(graphs_read))
    assert left_to_pytorch(graphs=2) == left


def test_arithmetic_on_a_size_cuts_no_kernel_in_two(device):
    def centred(x):
        mean = x.sum(1, keepdim=True)
        y = x - mean * torch.full_like(mean, 1 / x.shape[1])
        return y / (y * y * x.shape[1] ** -0.5).sum(1, keepdim=True)

    compiled = torch.compile(centred, backend="fusetune", dynamic=True, options={"strict": True})
    assert_like_eager(centred, torch.randn(5, 37, device=device), compiled=compiled)
    (graph,) = summary().graphs
    assert (graph.launches, graph.left) == (1, {})


def test_sizes_that_were_equal_by_chance_come_apart(device, graphs_read):
    def outer(a, b):
        return (a[:, None] * b).sin()

    compiled = torch.compile(outer, backend="fusetune", options={"strict": True})
    for m, n in [(3, 4), (20, 20), (21, 21), (21, 22), (23, 21), (22, 22)]:
        a, b = (torch.randn(each, device=device) for each in (m, n))
        assert_like_eager(outer, a, b, compiled=compiled)
    assert len(graphs_read) == 3


def test_layers_with_a_cache_of_their_own_are_planned_once(device, monkeypatch):
    def step(x, *caches):
        grown = []
        for cache in caches:
            grown.append(torch.cat([cache, x[None].tanh()]))
            x = grown[-1].sinc()[-1].clone()
        return grown

    lowered, lower = [], pipeline.region_fusion
    monkeypatch.setattr(
        pipeline, "region_fusion", lambda *given: lowered.append(0) or lower(*given)
    )
    counts, compiled = [], strict(step)
    for length in (5, 17, 18):
        caches = [torch.randn(length, 8, device=device) for _ in range(6)]
        assert_like_eager(step, torch.randn(8, device=device), *caches, compiled=compiled)
        counts.append(len(lowered))
    assert counts == [2, 4, 4]  # the first layer's region, and that of the others


@pytest.mark.parametrize("stage", ["region_fusion", "plan"])
def test_a_fusion_that_fails_runs_in_pytorch_at_any_size(stage, device, monkeypatch, empty_home):
    def scaled(x):
        return (x + torch.ones_like(x)).reshape(x.shape[0] * 2, -1) * x.shape[0]

    monkeypatch.setattr(failures, "_warned", set())
    monkeypatch.setattr(pipeline, stage, lambda *_: 1 / 0)
    compiled = torch.compile(scaled, backend="fusetune", dynamic=True)
    with pytest.warns(UserWarning, match="PyTorch runs it"):
        assert_like_eager(scaled, torch.randn(5, 8, device=device), compiled=compiled)
    assert_like_eager(scaled, torch.randn(7, 8, device=device), compiled=compiled)
    assert summary().fused_share == 0


def test_a_convolutions_layout_follows_the_batch_and_the_image(device, graphs_read):
    layers = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1)
    model = nn.Sequential(*layers).to(device, torch.bfloat16)
    compiled = strict(model)
    for batch, side in [(2, 6), (3, 10), (4, 9), (5, 12)]:
        x = torch.randn(batch, 8, side, side + 1, device=device, dtype=torch.bfloat16)
        results = [each(x.requires_grad_()) for each in (compiled, model)]
        gradients = [torch.autograd.grad(each.square().sum(), x)[0] for each in results]
        for found, expected in (results, gradients):
            assert (found - expected).norm() < 0.05 * expected.norm()
    assert len(graphs_read) == 4


def test_factors_whose_sizes_are_equal_but_spelled_otherwise_are_summed(device):
    """In GroupNorm's gradient, the channels are 2 * (s0 // 2) in one, and s0 in the other."""

    def scaled(x, w):
        return torch.nn.functional.group_norm(x * w[:, None, None], 2)

    x, w = torch.randn(3, 8, 5, 7, device=device), torch.randn(8, device=device)
    compiled = strict(scaled, dynamic=True)
    assert_gradients_like_eager(scaled, x, w, compiled=compiled, rtol=1e-3, atol=1e-3)
