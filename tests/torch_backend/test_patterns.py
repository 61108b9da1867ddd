"""Patterns that are replaced before gradients are taken."""

import math
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from compiler.frontend.torch_backend import patterns, summary
from tests.tensors import randn
from tests.torch_backend.comparing import assert_gradients_like_eager, assert_like_eager


def spelled_gelu(x):
    inner = math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))
    return 0.5 * x * (1.0 + torch.tanh(inner))


def weighted_softplus(x, weight):
    return torch.log(torch.exp(x) + 1) * weight


class WeightedSoftplus(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x.exp().log1p() * weight

    @staticmethod
    def backward(context, grad):
        x, weight = context.saved_tensors
        return grad * weight * x.sigmoid(), grad * x.exp().log1p()


@pytest.fixture
def softplus_rewrite(monkeypatch):
    def is_elementwise(x, weight):
        return isinstance(weight, torch.Tensor) and x.shape == weight.shape

    rewrite = patterns.Rewrite(weighted_softplus, torch.log, is_elementwise, WeightedSoftplus.apply)
    monkeypatch.setattr(patterns, "REWRITES", [rewrite])


def test_a_replacements_own_backward_pass_is_traced(softplus_rewrite, device):
    assert_gradients_like_eager(weighted_softplus, *(randn(9, device=device) for _ in range(2)))
    forward, backward = summary().graphs
    assert "aten.log" not in forward.fused
    assert "aten.sigmoid" in backward.fused
    assert "aten.div" not in backward.fused  # which the gradient of `log` has


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: weighted_softplus(x, w[0]),
        lambda x, w: weighted_softplus(x, 2.0) + w,
        lambda x, w: (torch.log((inner := torch.exp(x)) + 1) * w, inner),
    ],
    ids=["the condition fails", "an operand is a number", "an intermediate is used"],
)
def test_a_pattern_stays_where_its_replacement_would_be_wrong(function, softplus_rewrite):
    assert_gradients_like_eager(function, randn(9), randn(9))
    assert "aten.log" in summary().graphs[0].fused


def test_one_match_may_feed_another():
    assert_gradients_like_eager(lambda x: spelled_gelu(spelled_gelu(x)), randn(9))
    assert summary().graphs[0].fused == {"aten.gelu": 2}


def test_a_pattern_is_replaced_within_a_checkpointed_region():
    assert_gradients_like_eager(
        lambda x: checkpoint(spelled_gelu, x, use_reentrant=False), randn(9)
    )
    assert summary().graphs[0].fused == {"aten.gelu": 1}


def test_a_replacement_keeps_the_patterns_dtype_under_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        x = randn(9, device=device).bfloat16()
        assert_like_eager(spelled_gelu, x, atol=0.02, rtol=0.02)


def test_a_graph_without_the_rare_call_is_not_searched():
    with mock.patch.object(patterns, "SubgraphMatcher") as matcher:
        assert_like_eager(lambda x: 0.5 * x * (1.0 + x), randn(9))
    matcher.assert_not_called()
