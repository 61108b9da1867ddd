"""The suite `blocks`: the parts of a transformer in which other work lies between matmuls.

They are written as transformers and peft write them, in bfloat16.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from autotune.workloads.layers import Subject

_SEQUENCES, _RANK = 2, 16


@dataclass(frozen=True)
class Sizes:
    tokens: int
    hidden: int
    inner: int  # of the MLP
    head: int  # the width of one
    key_heads: int
    vocabulary: int


SIZES = {
    "1b": Sizes(4096, 2048, 8192, 64, 8, 128256),  # Llama 3.2 1B
    "8b": Sizes(2048, 4096, 14336, 128, 8, 128256),  # Llama 3 8B
}
_SMALL = Sizes(48, 128, 192, 32, 2, 250)


class RMSNorm(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + 1e-6)).to(x.dtype)


class SwiGLU(nn.Module):  # type: ignore[misc]
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.gate_up = nn.Linear(sizes.hidden, 2 * sizes.inner, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.gate_up(x).chunk(2, -1)
        return functional.silu(gate) * up


class Heads(nn.Module):  # type: ignore[misc]
    """RMSNorm, the three projections and RoPE."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.norm, self.head = RMSNorm(sizes.hidden), sizes.head
        widths = sizes.hidden, *[sizes.key_heads * sizes.head] * 2
        self.q, self.k, self.v = (nn.Linear(sizes.hidden, each, bias=False) for each in widths)
        rates = 500_000 ** -(torch.arange(0, sizes.head, 2) / sizes.head)
        angles = torch.outer(torch.arange(sizes.tokens // _SEQUENCES), rates).repeat(1, 2)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x, shape = self.norm(x), (*x.shape[:2], -1, self.head)
        q, k, v = (each(x).view(shape).transpose(1, 2) for each in (self.q, self.k, self.v))
        return self._rotated(q), self._rotated(k), v

    def _rotated(self, x: torch.Tensor) -> torch.Tensor:
        first, second = x[..., : self.head // 2], x[..., self.head // 2 :]
        return x * self.cos + torch.cat((-second, first), -1) * self.sin


class Mlp(nn.Module):  # type: ignore[misc]
    """Attention's output projection, a residual, RMSNorm and a gated MLP."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.out, self.norm = nn.Linear(sizes.hidden, sizes.hidden, False), RMSNorm(sizes.hidden)
        self.gate, self.up = (nn.Linear(sizes.hidden, sizes.inner, False) for _ in range(2))
        self.down = nn.Linear(sizes.inner, sizes.hidden, False)
        self.residual = nn.Parameter(
            torch.randn(_SEQUENCES, sizes.tokens // _SEQUENCES, sizes.hidden)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.residual + self.out(x)
        x = self.norm(hidden)
        return hidden + self.down(functional.silu(self.gate(x)) * self.up(x))


class Lora(nn.Module):  # type: ignore[misc]
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.base = nn.Linear(sizes.hidden, sizes.hidden, False).requires_grad_(False)
        self.a, self.b = (
            nn.Linear(sizes.hidden, _RANK, False),
            nn.Linear(_RANK, sizes.hidden, False),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.b(self.a(x)) * 2.0


class Loss(nn.Module):  # type: ignore[misc]
    """The vocabulary's linear and cross-entropy."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head = nn.Linear(sizes.hidden, sizes.vocabulary, False)
        self.labels = nn.Buffer(torch.randint(sizes.vocabulary, (sizes.tokens,)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self.head(x).float().flatten(0, 1), self.labels)


def _ligers_loss(module: Loss, x: torch.Tensor) -> torch.Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(x.flatten(0, 1), module.head.weight, module.labels)


_KINDS: dict[str, Callable[[Sizes], nn.Module]] = {
    "swiglu": SwiGLU,
    "rope": Heads,
    "mlp": Mlp,
    "lora": Lora,
    "loss": Loss,
}


def make(kind: str, model: str, is_training: bool, device: str, is_small: bool) -> Subject:
    sizes = _SMALL if is_small else SIZES[model]
    with torch.device(device):
        module = _KINDS[kind](sizes).to(torch.bfloat16)
        x = torch.randn(_SEQUENCES, sizes.tokens // _SEQUENCES, sizes.hidden, dtype=torch.bfloat16)
    return Subject(
        module,
        x.requires_grad_(is_training),
        is_training,
        f"{sizes.tokens:,} tokens, {sizes.hidden:,} wide",
        is_large=kind == "loss",
        by_liger=_ligers_loss if kind == "loss" else None,
    )
