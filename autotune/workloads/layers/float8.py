"""The suite `float8`: a Llama's MLP block, whose linears torchao has converted to 8-bit floats.

Each step quantizes all its operands, the weights among them.
"""

from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from autotune.workloads.layers import Subject
from autotune.workloads.layers.blocks import SIZES, RMSNorm

_TOKENS = 8192


class Mlp(nn.Module):  # type: ignore[misc]
    """RMSNorm, a gated MLP and a residual."""

    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.norm, self.down = RMSNorm(hidden), nn.Linear(inner, hidden, False)
        self.gate, self.up = (nn.Linear(hidden, inner, False) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


def make(recipe: str, model: str, is_training: bool, device: str, is_small: bool) -> Subject:
    sizes = SIZES[model]
    tokens, hidden, inner = (64, 128, 192) if is_small else (_TOKENS, sizes.hidden, sizes.inner)
    with torch.device(device):
        module = Mlp(hidden, inner).to(torch.bfloat16)
        x = torch.randn(2, tokens // 2, hidden, dtype=torch.bfloat16)
    module = convert_to_float8_training(module, config=Float8LinearConfig.from_recipe_name(recipe))
    description = f"{tokens:,} tokens, {hidden:,} wide"
    return Subject(module, x.requires_grad_(is_training), is_training, description, is_large=True)
