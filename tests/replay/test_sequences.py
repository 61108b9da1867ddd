"""Random sequences of calls, writes, frees, sizes and backward passes, with replay and without."""

import copy

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from compiler import fuse, ops
from compiler.launch import stretches
from compiler.runtime.replay import SETTING, stretch

WIDTH = 32
ROWS = (6, 5, 8, 7)


class Block(nn.Module):
    """It has matmuls, attention, a convolution, a scan, dropout, and a buffer that it updates."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.convolution, self.out = nn.Conv1d(WIDTH, WIDTH, 1), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("total", torch.zeros(WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x))[None, None].chunk(3, -1)
        y = x + functional.scaled_dot_product_attention(q, k, v)[0, 0]
        z = functional.dropout(functional.gelu(self.out(y)), 0.25).sinc()
        self.total.add_(z.detach().mean(0))
        w = self.convolution(z.softmax(-1).T[None])[0].T
        return w * torch.rand_like(w), z[1:], y.sum()


def chain(x, weight, total, scale):
    y = ops.matmul(ops.tanh(x), weight) * scale
    z = y - ops.sum(y, 0, keepdim=True)
    total += ops.sum(ops.cumsum(z, 1), 0)
    return ops.matmul(z, weight), ops.permute(z, [1, 0])


class Player:
    """Carries out actions on one copy of a program, and keeps all that they give."""

    def __init__(self, call, module):
        self.call, self.module = call, module

    def play(self, actions, state):
        self.module.load_state_dict(state)
        self.module.zero_grad()
        torch.manual_seed(0)
        self.results, self.pending, self.junk = [], [], []
        self.x = self.draw(ROWS[0])
        for name, number in actions:
            getattr(self, name)(number)
        self.results += [each.grad for each in self.module.parameters() if each.grad is not None]
        return self.results + list(self.module.buffers())

    def draw(self, rows):
        like = self.module.total
        return torch.randn(rows, WIDTH, device=like.device, dtype=like.dtype)

    def keep(self, number):
        outputs = self.call(self.x.clone() if number % 2 else self.x, number)
        self.results += outputs
        self.pending += [outputs[0]] * outputs[0].requires_grad

    def drop(self, number):
        """Takes several steps whose results go, so that their addresses come again."""
        for _ in range(3 + number):
            self.keep(0)
            self.backward(len(self.pending) - 1)
            self.results[-3:] = [each.detach().sum().item() for each in self.results[-3:]]

    def backward(self, number):
        if self.pending:
            self.pending.pop(number % len(self.pending)).square().sum().backward()

    def zero_grad(self, number):
        grads = [each.grad for each in self.module.parameters() if each.grad is not None]
        self.results += [each if number % 2 else each.clone() for each in grads]
        self.module.zero_grad()

    def resize(self, number):
        self.x = self.draw(ROWS[number])

    def write(self, number):
        self.pending.clear()  # whose saved tensors this may change
        with torch.no_grad():
            tensors = [each for each in self.results if isinstance(each, torch.Tensor)]
            [self.x, self.module.out.weight, self.module.total, *tensors[-1:], self.x][number].mul_(
                0.5
            )

    def replace(self, number):
        self.pending.clear()
        parameter = list(self.module.parameters())[2 * number]
        parameter.data = parameter.data * 0.9

    def allocate(self, number):
        """Takes and spoils free memory, which a graph might wrongly still use."""
        like = self.module.total
        self.junk += [like.new_full((rows * WIDTH,), float("nan")) for rows in ROWS * 2]
        del self.junk[: 4 * number]


def compiled(module, replays):
    function = torch.compile(
        module, backend="fusetune", options={"strict": True, "cudagraphs": replays}, dynamic=True
    )
    return lambda x, number: function(x)


def fused(module, replays):
    function = fuse(lambda *arguments: chain(*arguments))

    def call(x, number):
        with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
            patch.setenv(SETTING, str(int(replays)))
            return (*function(x, module.out.weight, module.total, 0.5 + number // 3), x)

    return call


names = "keep keep drop drop backward zero_grad resize write replace allocate"
actions = st.lists(st.tuples(st.sampled_from(names.split()), st.integers(0, 3)), min_size=5)


@pytest.mark.parametrize("frontend", [compiled, fused])
@pytest.mark.parametrize("most_bytes", [stretches.MOST_BYTES, 6000], ids=["whole", "cut short"])
@pytest.mark.parametrize("horizon", [1, 10**9], ids=["staged", "bound"])
def test_replay_changes_no_result(device, frontend, most_bytes, horizon, replays, monkeypatch):
    monkeypatch.setattr(stretches, "MOST_BYTES", most_bytes)
    monkeypatch.setattr(stretch, "_HORIZON", horizon)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    module = Block().to(device, torch.float32 if device == "cpu" else torch.bfloat16)
    state, twin = copy.deepcopy(module.state_dict()), copy.deepcopy(module)
    ours, plain = Player(frontend(module, True), module), Player(frontend(twin, False), twin)

    @settings(max_examples=max(settings().max_examples // 10, 1))
    @given(actions)
    @example(
        [(name, 3) for name in ["drop", "zero_grad", "drop", "allocate", "keep", "write", "drop"]]
    )
    def check(actions):
        before = len(replays)
        expected = plain.play(actions, state)
        assert len(replays) == before
        torch.testing.assert_close(ours.play(actions, state), expected, rtol=0, atol=0)

    check()
    assert replays
