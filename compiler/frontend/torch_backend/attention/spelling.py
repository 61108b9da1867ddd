"""Attention in PyTorch's plain ops, and whether a kernel would take them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from compiler.frontend.torch_backend.attention.sizes import hint
from compiler.heuristics.problem import HOST
from compiler.heuristics.schedulers.attention.generated import why_beyond
from compiler.ir.ops.attention import MOST_WIDTH
from compiler.ir.strides import order_of, same_strides
from compiler.nested import Nested
from compiler.runtime.cuda import cuda_device

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_NARROW = 64  # the widest float32 heads whose tiles fit on any GPU


def has_kernel(like: torch.Tensor, scores: Sequence[Nested], widths: Sequence[Nested]) -> bool:
    """Whether the compiler has a kernel for scores of this shape, from heads of these widths."""
    (*batch, queries, keys), widths = map(hint, scores), [*map(hint, widths)]
    shape = math.prod(batch), queries, keys
    is_usual = like.dtype in _DTYPES and (like.is_cpu or like.is_cuda)
    if not is_usual or not all((*shape, *widths)) or max(widths) > MOST_WIDTH:
        return False
    target = cuda_device(like.device.index).target if like.is_cuda else HOST
    # The tiles are not known yet, so this takes only those that are sure to fit.
    is_roomy = target.arch in (None, "sm_90a") or like.itemsize == 2 or max(widths) <= _NARROW
    return is_roomy and not why_beyond(target, shape, widths)


def as_matrices(operand: torch.Tensor, batch: Sequence[Nested]) -> torch.Tensor:
    """An operand with one matrix for each member of a batch, whose last axis may be more heads."""
    if operand.ndim > 2 and batch and operand.shape[-3] != batch[-1] and operand.shape[-3] != 1:
        *outer, heads, length, width = operand.shape
        repeated = operand.unsqueeze(-3).expand(*outer, heads, batch[-1] // heads, length, width)
        operand = repeated.flatten(-4, -3)
    if operand.shape[:-2] != tuple(batch):
        operand = operand.expand(*batch, *operand.shape[-2:])
    return operand.reshape(-1, *operand.shape[-2:])


class _Products(torch.autograd.Function):  # type: ignore[misc]
    """`a @ b.mT`. PyTorch's own gradient of b would lie transposed in memory."""

    @staticmethod
    def forward(ctx: Nested, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(a, b)
        return torch.bmm(a, b.mT)

    @staticmethod
    def backward(ctx: Nested, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (a, b), (wants_a, wants_b) = ctx.saved_tensors, ctx.needs_input_grad
        return torch.bmm(grad, b) if wants_a else None, torch.bmm(grad.mT, a) if wants_b else None


def scores_of(
    query: torch.Tensor, key: torch.Tensor, batch: Sequence[Nested], scale: Nested
) -> torch.Tensor:
    products = _Products.apply(as_matrices(query, batch), as_matrices(key, batch))
    wide = products.view(*batch, *products.shape[1:]).to(
        torch.promote_types(query.dtype, torch.float32)
    )
    return wide * scale


def mixed(weights: torch.Tensor, value: torch.Tensor, strides: Sequence[Nested]) -> torch.Tensor:
    """`weights @ value`, in the order in memory that Dynamo traced the user's views with."""
    batch = weights.shape[:-2]
    result = torch.bmm(as_matrices(weights.to(value.dtype), batch), as_matrices(value, batch))
    result = result.view(*batch, *result.shape[1:])
    shape, own, wanted = ([*map(hint, each)] for each in (result.shape, result.stride(), strides))
    if same_strides(shape, own, wanted):
        return result
    order = order_of(wanted)
    return result.permute(order).contiguous().permute([*map(order.index, range(result.ndim))])
