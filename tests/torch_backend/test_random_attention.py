"""Seeded random spellings of attention, at sizes that coincide and in any layout."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch.utils.checkpoint import checkpoint

from tests.torch_backend.comparing import strict

CHANGES = (
    lambda scores, bias, mask: scores + bias,
    lambda scores, bias, mask: scores.tanh() * 3 - bias,
    lambda scores, bias, mask: scores.masked_fill(~mask, -math.inf),
    lambda scores, bias, mask: scores + ~mask * -1e9,
    lambda scores, bias, mask: torch.where(mask, scores, -1e4),
)


def in_any_order(shape, draw):
    order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.4 else range(len(shape))
    return torch.randn([shape[axis] for axis in order]).permute([*map(order.index, sorted(order))])


def program(draw):
    changes, turned = draw.sample(CHANGES, draw.randrange(3)), [draw.random() < 0.3 for _ in "abc"]
    is_masked_after = draw.random() < 0.3

    def by_hand(q, k, v, bias, mask):
        scores = ((k @ q.mT).mT if turned[0] else q @ k.mT) / 3
        for change in changes:
            scores = change(scores, bias, mask)
        weights = scores.mT.softmax(-2).mT if turned[1] else scores.softmax(-1)
        weights = weights * mask if is_masked_after else weights
        return (v.mT @ weights.mT).mT if turned[2] else weights @ v

    def by_sdpa(q, k, v, bias, mask):
        return F.scaled_dot_product_attention(q, k, v, mask if is_masked_after else bias)

    own = draw.choice([by_hand, by_hand, by_sdpa])
    return functools.partial(checkpoint, own, use_reentrant=False) if draw.random() < 0.2 else own


@pytest.mark.parametrize("seed", range(16))
def test_the_result_and_the_gradients_are_float64s(seed, device):
    draw = random.Random(seed)
    rows, columns, width, outputs = draw.choices([1, 2, 8, 8, 33, 70], k=4)
    batch = draw.choice([(), (3,), (2, 3), (2, 2, 2)])

    def stretched(*shape):
        return [draw.choice([size, size, 1]) for size in shape]

    shared = stretched(*batch)
    shapes = (*batch, rows, width), (*shared, columns, width), (*shared, columns, outputs)
    tensors = [in_any_order(s, draw) for s in (*shapes, stretched(*batch, rows, columns))]
    mask = torch.rand(stretched(*batch, rows, columns)) < 0.8
    mask[..., 0] = True
    function, trained = program(draw), draw.choice([(0, 1, 2, 3), (0, 1, 2, 3), (0,), (2,), (1, 3)])

    def outcome(function, dtype):
        own = [t.to(device, dtype).requires_grad_(n in trained) for n, t in enumerate(tensors)]
        result = function(*own, mask.to(device))
        wanted = [own[n] for n in trained]
        found = torch.autograd.grad(result.sin().sum(), wanted, materialize_grads=True)
        return [each.detach().double() for each in (result, *found)]

    expected = outcome(function, torch.double)
    compiled = strict(function, dynamic=draw.random() < 0.25)
    torch.testing.assert_close(outcome(compiled, torch.float), expected, atol=3e-4, rtol=1e-3)
