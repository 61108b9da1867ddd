"""Attention by itself, as users of FlexAttention and of `scaled_dot_product_attention` write it.

The queries are a module's input, and the keys and the values its parameters, so a training step
gives all three gradients.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from autotune.workloads.layers import Subject

# By their length: the batch, the heads and a head's width.
_SIZES = {512: (24, 12, 64), 2048: (4, 16, 128), 4096: (2, 8, 128), 8192: (2, 8, 64)}
_SMALL = (2, 2, 160, 16)
_CAP, _DOCUMENTS = 50, 6


class Plain(nn.Module):  # type: ignore[misc]
    """SDPA, with any mask."""

    def __init__(self, query: Tensor, mask: Tensor | None = None, is_causal: bool = False) -> None:
        super().__init__()
        self.key, self.value = (nn.Parameter(torch.randn_like(query)) for _ in range(2))
        self.register_buffer("mask", mask)
        self.is_causal = is_causal

    def forward(self, query: Tensor) -> Tensor:
        operands = query, self.key, self.value, self.mask
        return functional.scaled_dot_product_attention(*operands, is_causal=self.is_causal)


class Capped(Plain):
    """Causal attention with a soft cap, by hand, since SDPA cannot express it."""

    def forward(self, query: Tensor) -> Tensor:
        scores = _capped(query @ self.key.mT / math.sqrt(query.shape[-1]))
        return scores.masked_fill_(~self.mask, -math.inf).softmax(-1) @ self.value


class Flex(nn.Module):  # type: ignore[misc]
    """FlexAttention, on the keys and the values of another module."""

    def __init__(
        self,
        plain: Plain,
        score_mod: Callable[..., Tensor] | None,
        mask_mod: Callable[..., Tensor] | None,
    ) -> None:
        super().__init__()
        self.key, self.value, self.score_mod = plain.key, plain.value, score_mod
        length, device = plain.key.shape[2], plain.key.device
        self.blocks = mask_mod and create_block_mask(mask_mod, None, None, length, length, device)

    def forward(self, query: Tensor) -> Tensor:
        return flex_attention(query, self.key, self.value, self.score_mod, self.blocks)


def make(kind: str, length: int, is_training: bool, device: str, is_small: bool) -> Subject:
    batch, heads, width = _SIZES[length]
    shape = _SMALL if is_small else (batch, heads, length, width)
    with torch.device(device):
        query = torch.randn(shape, dtype=torch.bfloat16)
        module, plain = _KINDS[kind](query)
    plain.requires_grad_(is_training)
    # On the CPU, PyTorch refuses FlexAttention's gradients.
    module = plain if is_training and device == "cpu" else module
    return Subject(
        module,
        query.requires_grad_(is_training),
        is_training,
        "x".join(map(str, shape)),
        is_large=True,
        uncompiled=plain,
        has_sdpa=not isinstance(plain, Capped),
    )


def _capped(scores: Tensor) -> Tensor:
    return _CAP * torch.tanh(scores / _CAP)


def _causal(b: object, h: object, i: Tensor, j: Tensor) -> Tensor:
    return i >= j


def _dense(mask_mod: Callable[..., Tensor], query: Tensor) -> Tensor:
    places = torch.arange(query.shape[2])
    return mask_mod(0, 0, places[:, None], places)


def _bias(query: Tensor) -> tuple[nn.Module, Plain]:
    _, heads, length, _ = query.shape
    plain = Plain(query, bias := torch.randn(1, heads, length, length, dtype=query.dtype))
    bias = bias[0]
    return Flex(plain, lambda score, b, h, i, j: score + bias[h, i, j], None), plain


def _cap(query: Tensor) -> tuple[nn.Module, Plain]:
    plain = Capped(query, _dense(_causal, query))
    return Flex(plain, lambda score, *_: _capped(score), _causal), plain


def _alibi(query: Tensor) -> tuple[nn.Module, Plain]:
    heads, places = query.shape[1], torch.arange(query.shape[2])
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1) / heads)
    bias = (slopes.view(1, -1, 1, 1) * (places - places[:, None])).to(query.dtype)
    plain = Plain(query, bias.masked_fill_(~_dense(_causal, query), -math.inf))
    return Flex(plain, lambda score, b, h, i, j: score + slopes[h] * (j - i), _causal), plain


def _window(query: Tensor) -> tuple[nn.Module, Plain]:
    size = min(max(query.shape[2] // 8, 256), query.shape[2] // 2)
    return _masked(query, lambda b, h, i, j: (i >= j) & (i - j < size))


def _documents(query: Tensor) -> tuple[nn.Module, Plain]:
    numbers = (torch.randperm(query.shape[2]) < _DOCUMENTS - 1).cumsum(0)
    return _masked(query, lambda b, h, i, j: (i >= j) & (numbers[i] == numbers[j]))


def _masked(query: Tensor, mask_mod: Callable[..., Tensor]) -> tuple[nn.Module, Plain]:
    plain = Plain(query, _dense(mask_mod, query))
    return Flex(plain, None, mask_mod), plain


def _padded(query: Tensor) -> tuple[nn.Module, Plain]:
    batch, _, length, _ = query.shape
    lengths = torch.linspace(length, length // 2, batch).view(-1, 1, 1, 1)
    return _twice(Plain(query, torch.arange(length) < lengths))


def _twice(plain: Plain) -> tuple[nn.Module, Plain]:
    return plain, plain


# Each gives the module that is compiled, and the one that eager runs.
_KINDS: dict[str, Callable[[Tensor], tuple[nn.Module, Plain]]] = {
    "bias": _bias,
    "cap": _cap,
    "window": _window,
    "alibi": _alibi,
    "documents": _documents,
    "plain": lambda query: _twice(Plain(query)),
    "causal": lambda query: _twice(Plain(query, is_causal=True)),
    "padded": _padded,
}
