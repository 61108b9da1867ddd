"""The suite `experts`: a layer of many small experts with its router, as transformers writes it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from autotune.workloads.layers import Subject


@dataclass(frozen=True)
class Sizes:
    tokens: int
    hidden: int
    inner: int  # of one expert
    experts: int
    chosen: int = 8  # for each token


SIZES = {
    "32": Sizes(8192, 1024, 512, 32),  # Granite 3 1B-A400M
    "64": Sizes(8192, 2048, 1024, 64),  # OLMoE 1B-7B
    "128": Sizes(8192, 2048, 768, 128),  # Qwen3 30B-A3B
}
_SMALL = Sizes(48, 64, 32, 8, 2)


class Experts(nn.Module):  # type: ignore[misc]
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        hidden, inner, count = sizes.hidden, sizes.inner, sizes.experts
        self.chosen, self.router = sizes.chosen, nn.Linear(hidden, count, bias=False)
        self.gate_up = nn.Parameter(torch.randn(count, 2 * inner, hidden) * hidden**-0.5)
        self.down = nn.Parameter(torch.randn(count, hidden, inner) * inner**-0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shares, experts = self.router(x).softmax(-1, torch.float32).topk(self.chosen)
        shares = (shares / shares.sum(-1, True)).to(x.dtype)
        experts, order = experts.flatten().sort()
        count = len(self.down)
        sizes = torch.histc(experts.int() if x.is_cuda else experts.float(), count, 0, count - 1)
        offsets = sizes.cumsum(0, dtype=torch.int32)

        gate, up = torch._grouped_mm(x[order // self.chosen], self.gate_up.mT, offsets).chunk(2, -1)
        rows = torch._grouped_mm(functional.silu(gate) * up, self.down.mT, offsets)
        rows = torch.empty_like(rows).index_copy_(0, order, rows)
        return (rows.view(*shares.shape, -1) * shares[..., None]).sum(1)


def make(count: str, is_training: bool, device: str, is_small: bool) -> Subject:
    sizes = _SMALL if is_small else SIZES[count]
    with torch.device(device):
        module = Experts(sizes).to(torch.bfloat16)
        x = torch.randn(sizes.tokens, sizes.hidden, dtype=torch.bfloat16)
    description = f"{sizes.tokens:,} tokens, {sizes.hidden:,} wide, experts of {sizes.inner:,}"
    return Subject(module, x.requires_grad_(is_training), is_training, description, is_large=True)
