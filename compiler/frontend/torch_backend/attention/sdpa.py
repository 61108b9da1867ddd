"""Traces `scaled_dot_product_attention` to plain ops, wherever our kernel is the one to run it.

PyTorch keeps long, plain attention, where cuDNN or FlashAttention is at the limit. But cuDNN takes
tens of milliseconds to plan each shape that it meets. So on Hopper, where PyTorch prefers it, it
keeps only fixed sizes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.nn import functional

from compiler.frontend.torch_backend.attention.sizes import hint
from compiler.frontend.torch_backend.attention.spelling import has_kernel, mixed, scores_of
from compiler.frontend.torch_backend.dispatch import COMPOSITE, traced_by
from compiler.nested import Nested

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
# The higher-order ops whose bodies become part of the graph, and so have their gradients rewritten.
_INLINED = ("tag_activation_checkpoint", "autograd_function_apply", "wrap", "flex_attention")
_FEW_QUERIES = 16
_SHORT, _NARROW = 256, 128  # cuDNN is slower than our kernel with fewer keys, or with wider heads


@contextmanager
def spelled_out(module: fx.GraphModule) -> Iterator[None]:
    """Has the op traced by `_attention` within this block, for one of Dynamo's graphs."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    targets = (node.target for graph in graphs for node in graph.nodes)
    bodies = (t for t in targets if isinstance(t, torch._ops.HigherOrderOperator))
    may_train = all(each.name() in _INLINED for each in bodies)

    def attention(*args: Nested, **kwargs: Nested) -> torch.Tensor:
        needs_gradients = any(getattr(each, "requires_grad", False) for each in args)
        is_transformed = torch._C._functorch.peek_interpreter_stack() is not None
        if is_transformed or (needs_gradients and not may_train):
            return _ATTENTION._op_dk(COMPOSITE, *args, **kwargs)
        return _attention(*args, **kwargs)

    with traced_by(_ATTENTION, attention):
        yield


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
    def by_pytorch(*operands: torch.Tensor | None) -> torch.Tensor:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return _ATTENTION._op_dk(COMPOSITE, *operands, dropout_p, is_causal, **options)

    operands = query, key, value, attn_mask
    if not _is_ours(*operands):
        return by_pytorch(*operands)
    # This checks the arguments too. It takes stand-ins, since a tensor remembers the sizes that are
    # worked out for it, and these are not traced.
    with disable_proxy_modes_tracing():
        like = by_pytorch(*(t if t is None else _stand_in(t) for t in operands))
    scores = scores_of(
        query,
        key,
        _batch(query, key, value),
        hint(query.shape[-1]) ** -0.5 if scale is None else scale,
    )
    if attn_mask is not None:
        is_bool = attn_mask.dtype is torch.bool
        scores = torch.where(attn_mask, scores, -math.inf) if is_bool else scores + attn_mask
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = torch.where(rows[:, None] >= columns, scores, -math.inf)
    # Our own softmax tells gradients.py that eager saves the result too, as its kernels do.
    if "ScaledDotProduct" in type(like.grad_fn).__name__:
        weights = torch.ops.fusetune.softmax(scores, -1, True)[0]
    else:
        weights = torch._safe_softmax(scores, -1)
    return mixed(
        functional.dropout(weights, dropout_p) if dropout_p else weights, value, like.stride()
    )


def _stand_in(operand: torch.Tensor) -> torch.Tensor:
    """A tensor for which PyTorch picks the same kernel, and so the same layout of its result.

    No op may take the operand itself, or a view of a written tensor would be made again, untraced.
    """
    own = torch.empty_strided(
        operand.shape, operand.stride(), dtype=operand.dtype, device=operand.device
    )
    return own.requires_grad_(operand.requires_grad)


def _batch(*operands: torch.Tensor) -> list[Nested]:
    """The result's axes before its matrices. The queries have the most heads."""
    axes = itertools.zip_longest(
        *(each.shape[-3::-1] for each in operands if each.ndim > 2), fillvalue=1
    )
    return [max((n for n in sizes if hint(n) != 1), key=hint, default=1) for sizes in axes][::-1]


def _is_ours(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
) -> bool:
    operands = [each for each in (query, key, value, mask) if each is not None]
    # `sdpa_kernel` disables every kernel that it is not given, and no one lists this one.
    is_users_choice = not torch._C._get_overrideable_sdp_enabled()
    if is_users_choice or any(each.is_nested or each.ndim < 2 for each in operands[:3]):
        return False
    scores = *_batch(query, key, value), query.shape[-2], key.shape[-2]
    widths = int(query.shape[-1]), int(value.shape[-1])
    if hint(key.shape[-2]) < 2 or not has_kernel(query, scores, widths):
        return False
    if mask is not None or not query.is_cuda or hint(query.shape[-2]) <= _FEW_QUERIES:
        return True
    sizes = (size for each in operands for size in each.shape)
    varies = any(isinstance(each, torch.SymInt) and each.node.expr.free_symbols for each in sizes)
    is_hopper = torch.cuda.get_device_capability(query.device)[0] == 9
    gains = hint(key.shape[-2]) <= _SHORT or hint(query.shape[-1]) > _NARROW
    return is_hopper and query.itemsize == 2 and (varies or gains)
