"""Decomposes the ops that PyTorch's own layers are in inference, which hide their attention."""

from __future__ import annotations

import torch
from torch.nn import functional

from compiler.frontend.torch_backend.attention.sizes import hint
from compiler.frontend.torch_backend.attention.spelling import has_kernel, mixed, scores_of
from compiler.nested import Nested

_PADDING = 1  # the `mask_type` of a mask over the keys of each sequence


def encoder_layer(x: torch.Tensor, width: int, heads: int, *rest: Nested) -> Nested:
    """`nn.TransformerEncoderLayer`."""
    weights, (is_gelu, is_norm_first, eps), masking = rest[0:4], rest[4:7], rest[15:]
    norms, up, down = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15]
    if not _has_kernel(x, x, heads):
        return NotImplemented

    def attend(y: torch.Tensor) -> torch.Tensor:
        return _attended((y, y, y), heads, weights, *masking)[0]

    def feed_forward(y: torch.Tensor) -> torch.Tensor:
        activation = functional.gelu if is_gelu else functional.relu
        return functional.linear(activation(functional.linear(y, *up)), *down)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if is_norm_first:
            x = x + block(functional.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x


def multi_head_attention(*args: Nested) -> Nested:
    """`nn.MultiheadAttention`, whose weights are then dropped if nothing uses them."""
    operands, heads, weights = args[:3], args[4], args[5:9]
    mask, needs_weights, averages, mask_type = args[9:] + (None, True, True, None)[len(args) - 9 :]
    if not _has_kernel(operands[0], operands[1], heads):
        return NotImplemented
    result, shares = _attended(operands, heads, weights, mask, mask_type)
    return result, (shares.mean(1) if averages else shares) if needs_weights else None


def _has_kernel(query: torch.Tensor, key: torch.Tensor, heads: int) -> bool:
    if query.is_nested or query.ndim != 3:
        return False
    batch, length, width = query.shape
    return has_kernel(query, (batch, heads, length, key.shape[1]), [hint(width) // heads] * 2)


def _attended(
    operands: Nested,
    heads: int,
    weights: Nested,
    mask: torch.Tensor | None = None,
    mask_type: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The layer's result, and its probabilities. As in the ops' own kernels, any mask is a bool."""
    if operands[0] is operands[1] is operands[2]:
        projected = functional.linear(operands[0], *weights[:2]).chunk(3, -1)
    else:
        projected = map(functional.linear, operands, weights[0].chunk(3), weights[1].chunk(3))
    query, key, value = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in projected)
    scores = scores_of(query, key, query.shape[:2], int(query.shape[-1]) ** -0.5)
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _PADDING and mask.ndim == 2 else mask
        scores = scores.masked_fill(hidden.bool(), -torch.inf)
    shares = scores.softmax(-1).to(query.dtype)
    result = mixed(shares, value, query.new_empty(query.shape).stride()).transpose(1, 2).flatten(2)
    return functional.linear(result, *weights[2:]), shares
