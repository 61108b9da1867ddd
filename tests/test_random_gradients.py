"""Random programs in PyTorch's spellings: their gradients under `fuse` must be autograd's."""

import random

import pytest
import torch
from torch.nn import functional

from tests.frontend.test_gradients import assert_like_eager, leaf


def _written(x, y):
    made = x.clone()
    made[1:, ::2] = y[:-1, ::2].sin()
    made[0] += y[-1]
    return made


def _spread(x):
    return torch.arange(x.shape[0], device=x.device) * 2 % max(x.shape[0] - 1, 1)


# Each takes two matrices of one shape, and gives a third. None makes a tie, where any share of the
# gradient would be right and rounding would decide.
STEPS = [
    lambda x, y: x + y,
    lambda x, y: x * y.tanh(),
    lambda x, y: x / (1 + y * y),
    lambda x, y: x - y[0],
    lambda x, y: x * y[:, -1:].sigmoid(),
    lambda x, y: torch.where(x > 0.123, x.cos(), y),
    lambda x, y: functional.gelu(x) + y.clamp(-0.456, 0.789),
    lambda x, y: x - y.mean(0),
    lambda x, y: x * y.var().add(1).rsqrt(),
    lambda x, y: x + y.amax(1, True),
    lambda x, y: x.softmax(0) + y.logsumexp(1, True),
    lambda x, y: functional.layer_norm(x, x.shape[1:], y[0], y[-1], 0.1),
    lambda x, y: x.cumsum(1) / 4 + y.sigmoid().cumprod(0),
    lambda x, y: (x @ y.T).tanh() @ y / 4,
    lambda x, y: functional.scaled_dot_product_attention(x[None], y[None], y[None])[0] + x,
    lambda x, y: x.T.reshape(x.shape) + y.flip(0),
    lambda x, y: torch.cat([x[:, 2:], y[:, :2]], 1),
    lambda x, y: functional.pad(x[1:, :-1], (1, 0, 0, 1)) + y.roll(2, 1),
    lambda x, y: x[_spread(x)] + y,
    lambda x, y: x.index_add(0, _spread(x), y),
    lambda x, y: functional.conv2d(x[None], y[None, None, :3, :3] / 4, padding=1)[0],
    lambda x, y: functional.avg_pool2d(x[None], 3, 1, 1)[0] - y,
    _written,
]


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_has_pytorchs_gradients(seed, device):
    draw = random.Random(seed)
    steps = tuple(
        (draw.choice(STEPS), -draw.randint(1, 2), draw.randrange(3 + count))
        for count in range(draw.randint(2, 6))
    )

    def program(*values):
        for step, first, second in steps:
            values += (step(values[first], values[second]),)
        return values[-1], values[-2].sum(0)

    shape = draw.choice([3, 8, 17]), draw.choice([4, 9, 32])
    leaves = [leaf(*shape, device=device), leaf(*shape[::-1], device=device, seed=1).T]
    constant = leaf(*shape, device=device, seed=2).detach()
    assert_like_eager(program, constant, *leaves)
