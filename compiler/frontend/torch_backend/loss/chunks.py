"""Takes a linear's cross-entropy chunk by chunk, with its gradients.

Computing the logits again in the backward pass would be a fourth matmul beside three. So the
forward pass takes the gradients of the summed loss, and the backward pass only scales them.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.nn import functional

from compiler.frontend.torch_backend.loss.chunk import loss_chunk
from compiler.ir.sizes import ceil_div, ceil_power, round_up
from compiler.nested import Nested

CHUNK_BYTES = 2**29  # of logits
_FEWEST_ROWS = 1024  # in a chunk, since each reads and writes all of the weight's gradient
_ROWS, _CLASSES = 128, 64  # a chunk's sizes are multiples of these
_MOST_ROUNDINGS = 4  # of the weight's gradient to 16 bits, which keep it within twice eager's error


@dataclass(frozen=True)
class Loss:
    """All of a loss but its tensors. `inner` and `outer` are those of chunk.py."""

    ignored: int
    smoothing: float
    is_mean: bool
    inner: float
    outer: float | None


def chunk_count(rows: Nested, classes: int, itemsize: int) -> int:
    """How many chunks the logits need. If `rows` varies, this guards that they are enough.

    The count is then a power of two, so that a longer input is seldom traced again.
    """
    most = max(CHUNK_BYTES // (classes * itemsize), _FEWEST_ROWS)
    if isinstance(rows, int):
        return ceil_div(rows, most)
    count = ceil_power(ceil_div(rows.node.hint, most))
    is_within = rows <= count * most and rows >= 2 * count
    return count if is_within else 1


def linear_cross_entropy(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    target: torch.Tensor,
    class_weights: torch.Tensor | None,
    loss: Loss,
    count: int,
) -> torch.Tensor:
    """The loss of the rows of `x` in float32, from `count` chunks."""
    classes, target = len(weight), target.reshape(-1)
    if class_weights is None:
        class_weights = x.new_ones(classes)
    is_counted, class_weights = target != loss.ignored, class_weights.float()
    # The gather is also what reports a label that is out of range.
    shares = class_weights.index_select(0, torch.where(is_counted, target, 0)) * is_counted
    soft = is_counted * (loss.smoothing / classes) if loss.smoothing else None
    by_row = torch.where(is_counted, target, -1), shares * (1 - loss.smoothing), soft
    if spare := round_up(classes, _CLASSES) - classes if classes % 8 else 0:
        weight = functional.pad(weight, (0, 0, 0, spare))
        bias = None if bias is None else functional.pad(bias, (0, spare))
    wanted = [
        torch.is_grad_enabled() and t is not None and t.requires_grad for t in (x, weight, bias)
    ]
    total = _Summed.apply(x, weight, bias, class_weights, loss, count, wanted, *by_row)
    if not loss.is_mean:
        return total
    # With no row to count, the mean is NaN and its gradients are 0.
    is_any = is_counted.any()
    return torch.where(is_any, total / torch.where(is_any, shares.sum(), 1), torch.nan)


class _Summed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Nested, *arguments: Nested) -> torch.Tensor:
        x, weight, bias, class_weights, loss, count, ctx.wanted, *by_row = arguments
        (rows, _), (wants_x, wants_weight, wants_bias) = x.shape, ctx.wanted
        size = round_up(ceil_div(rows, count), _ROWS) if isinstance(rows, int) else rows // count
        count = ceil_div(rows, size) if isinstance(rows, int) else count
        settings = loss.inner, loss.outer, count > _MOST_ROUNDINGS, ctx.wanted
        losses, of_x, of_weight, of_bias = [], [], None, []
        for number in range(count):
            own = slice(number * size, (number + 1) * size if number + 1 < count else None)
            target, hard, soft = (None if each is None else each[own] for each in by_row)
            tensors = x[own], weight, bias, target, hard, soft, class_weights, of_weight
            results = loss_chunk(*tensors, *settings)
            losses.append(results.pop(0))
            of_x += [results.pop(0)] if wants_x else []
            of_weight = results.pop(0) if wants_weight else None
            of_bias += results
        ctx.dtype = x.dtype
        ctx.save_for_backward(
            torch.cat(of_x) if wants_x else None,
            of_weight,
            torch.stack(of_bias).sum(0) if wants_bias else None,
        )
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Nested, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        scaled = (t if t is None else (t.float() * grad).to(ctx.dtype) for t in ctx.saved_tensors)
        return *scaled, *[None] * 7
