"""Traces attention with symbolic sizes to the kernels that plan nothing for a new size.

cuDNN, which PyTorch prefers on Hopper, takes tens of milliseconds to plan each shape that it meets.
Flash and efficient attention do not. Fixed sizes are planned once, and keep PyTorch's choice.

PyTorch's flags for enabling each kernel are shared by all threads, so they are only read.
"""

from __future__ import annotations

import math
from contextlib import AbstractContextManager

import torch
from torch._meta_registrations import alloc_with_matching_layout
from torch.backends import cuda
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.nn.attention import SDPBackend

from compiler.frontend.torch_backend.dispatch import COMPOSITE, traced_by
from compiler.nested import Nested

aten = torch.ops.aten

_ATTENTION = aten.scaled_dot_product_attention.default
_BIAS_ALIGNMENT = 8  # elements, which efficient attention needs of each row


def without_planning() -> AbstractContextManager[None]:
    """Has `scaled_dot_product_attention` traced by `_attention`, within this block."""
    return traced_by(_ATTENTION, _attention)


def encoder_layer(x: torch.Tensor, width: int, heads: int, *rest: Nested) -> Nested:
    """Decomposes the op that `nn.TransformerEncoderLayer` is in inference, if a size is symbolic.

    Its own kernel chooses an attention at each call, unless there is a mask.
    """
    qkv, projection, (is_gelu, is_norm_first, eps) = rest[0:2], rest[2:4], rest[4:7]
    norms, up, down, masks = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15], rest[15:16]
    if not _is_symbolic(x) or any(each is not None for each in masks):
        return NotImplemented

    def attend(y: torch.Tensor) -> torch.Tensor:
        split = functional.linear(y, *qkv).unflatten(-1, (3, heads, width // heads))
        operands = split.permute(2, 0, 3, 1, 4).unbind()
        with disable_proxy_modes_tracing():  # PyTorch ranks its kernels at its first attention
            _ATTENTION._op_dk(COMPOSITE, *operands)
        mixed = _attention(*operands)
        return functional.linear(mixed.transpose(1, 2).flatten(2), *projection)

    def feed_forward(y: torch.Tensor) -> torch.Tensor:
        activation = functional.gelu if is_gelu else functional.relu
        return functional.linear(activation(functional.linear(y, *up)), *down)

    y = x
    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if is_norm_first:
            y = y + block(functional.layer_norm(y, (width,), weight, bias, eps))
        else:
            y = functional.layer_norm(y + block(y), (width,), weight, bias, eps)
    return _with_strides_of(torch.empty_like(x), y)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """PyTorch's attention, but by flash or efficient attention where it would plan or go slowly."""
    operands, settings = (query, key, value, attn_mask), (dropout_p, is_causal)

    def by_pytorch() -> torch.Tensor:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return _ATTENTION._op_dk(COMPOSITE, *operands, *settings, **options)

    # `sdpa_kernel` disables every kernel that it is not given, and no one lists this one.
    is_users_choice = not torch._C._get_overrideable_sdp_enabled()
    # Efficient attention would need another mask rounded to the query's dtype.
    is_mask_exact = attn_mask is None or attn_mask.dtype in (torch.bool, query.dtype)
    if is_users_choice or not is_mask_exact or not any(map(_is_symbolic, operands)):
        return by_pytorch()

    params = cuda.SDPAParams(*operands, *settings, enable_gqa)
    own = _pytorchs_choice(params)
    if own is SDPBackend.CUDNN_ATTENTION:
        like = alloc_with_matching_layout(query, (*query.shape[:-1], value.shape[-1]))
    elif own is SDPBackend.MATH and enable_gqa and query.ndim == key.ndim == value.ndim == 4:
        like = query.new_empty((*query.shape[:-1], value.shape[-1]))
    else:
        return by_pytorch()

    if own is SDPBackend.CUDNN_ATTENTION and cuda.can_use_flash_attention(params):
        flash = aten._scaled_dot_product_flash_attention.default
        return _with_strides_of(like, flash(query, key, value, *settings, scale=scale)[0])
    if enable_gqa:
        key, value = (_with_heads(each, query.shape[1]) for each in (key, value))
    ungrouped = cuda.SDPAParams(query, key, value, attn_mask, *settings, False)
    if not cuda.can_use_efficient_attention(ungrouped):
        return by_pytorch()
    bias = None if attn_mask is None else _bias(attn_mask, query, key)
    is_trained = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in operands
    )
    efficient = aten._scaled_dot_product_efficient_attention.default
    result = efficient(query, key, value, bias, is_trained, *settings, scale=scale)[0]
    return _with_strides_of(like, result)


def _is_symbolic(tensor: torch.Tensor | None) -> bool:
    sizes = () if tensor is None or tensor.is_nested else tensor.shape
    return any(isinstance(each, torch.SymInt) and each.node.expr.free_symbols for each in sizes)


def _pytorchs_choice(params: cuda.SDPAParams) -> SDPBackend | None:
    """The first GPU kernel in PyTorch's order of priority that is enabled and can take a call."""
    if not params.query.is_cuda:
        return None
    can_use = {
        SDPBackend.CUDNN_ATTENTION: cuda.can_use_cudnn_attention,
        SDPBackend.FLASH_ATTENTION: cuda.can_use_flash_attention,
        SDPBackend.EFFICIENT_ATTENTION: cuda.can_use_efficient_attention,
        SDPBackend.MATH: lambda _: cuda.math_sdp_enabled(),
    }
    order = torch._C._get_sdp_priority_order()
    ranked = (each for number in order for each in can_use if int(each) == number)
    return next((each for each in ranked if can_use[each](params)), None)


def _with_heads(grouped: torch.Tensor, heads: int) -> torch.Tensor:
    """Keys or values, with each head repeated for the queries of its group."""
    batch, own, length, width = grouped.shape
    repeated = grouped.unsqueeze(2).expand(batch, own, heads // own, length, width)
    return repeated.reshape(batch, heads, length, width)


def _bias(mask: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """A mask as efficient attention takes it: added to the scores, 4-d, and with aligned rows."""
    length = key.shape[2]
    if mask.dtype is torch.bool:
        never = torch.scalar_tensor(-math.inf, dtype=query.dtype, device=query.device)
        mask = torch.where(mask, 0.0, never)
    mask = mask.expand(*mask.shape[:-1], length)
    steps = (mask.storage_offset(), *mask.stride()[:-1])
    conditions = (mask.stride(-1) == 1, *(each % _BIAS_ALIGNMENT == 0 for each in steps))
    if not all(map(statically_known_true, conditions)):
        # Never by 0, or the trace would guard on whether it pads.
        padded = functional.pad(mask, (0, _BIAS_ALIGNMENT - length % _BIAS_ALIGNMENT))
        mask = padded.contiguous()[..., :length]
    return mask.expand(*query.shape[:-1], length)


def _with_strides_of(like: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """A result in the layout that Dynamo traced the user's views of it with."""
    pairs = zip(like.shape, like.stride(), result.stride(), strict=True)
    is_alike = (statically_known_true(n == 1) or statically_known_true(a == b) for n, a, b in pairs)
    if all(is_alike):
        return result
    # Only the first has a gradient, and only the second is allowed in a decomposition.
    return like.copy_(result) if result.requires_grad else aten.copy.default(like, result)
