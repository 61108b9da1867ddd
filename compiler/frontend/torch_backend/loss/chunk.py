"""`fusetune.loss_chunk`: the loss of some rows, and its gradients, from their hidden states.

The logits are `outer * tanh(inner * linear)`, or `inner * linear` if `outer` is None. A row's loss
is `hard * -log p[target] + soft * sum(class_weights * -log p)`, or 0 if its target is -1.
The weight may have more rows than there are classes, so that the logits' rows are aligned.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from compiler.frontend.traced import Traced, ops
from compiler.frontend.traced.shapes import count, sizes, wide
from compiler.ir.dtypes import DataType
from compiler.nested import Nested


class Chunk(NamedTuple):
    """The op's arguments, which are PyTorch's tensors or traced ones."""

    x: Nested
    weight: Nested
    bias: Nested
    target: Nested
    hard: Nested
    soft: Nested  # None without label smoothing
    class_weights: Nested
    weight_total: Nested  # the gradient from the chunks before, or None for the first
    inner: float
    outer: float | None
    total_is_wide: bool  # whether the weight's gradient is summed in float32
    wanted: Sequence[bool]  # which gradients to take: of x, the weight and the bias


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "fusetune::loss_chunk",
    mutates_args=(),
    schema="(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor hard, Tensor? soft,"
    " Tensor class_weights, Tensor? weight_total, float inner, float? outer, bool total_is_wide,"
    " bool[] wanted) -> Tensor[]",
)
def loss_chunk(*arguments: Nested) -> list[torch.Tensor]:
    """Each row's loss and then the `wanted` gradients of their sum, as PyTorch would take them."""
    own = Chunk(*arguments)
    slope: Nested = own.inner
    logits = torch.nn.functional.linear(own.x, own.weight, own.bias).float() * own.inner
    if own.outer is not None:
        logits, slope = own.outer * logits.tanh(), slope * own.outer * (1 - logits.tanh() ** 2)
    classes = len(own.class_weights)
    logs, columns = logits[:, :classes].log_softmax(1), torch.arange(classes, device=own.x.device)
    shares = torch.where(columns == own.target[:, None], own.hard[:, None], 0)
    shares = shares if own.soft is None else shares + own.soft[:, None] * own.class_weights
    change = torch.zeros_like(logits)
    change[:, :classes] = logs.exp() * shares.sum(1, True) - shares
    change = (change * slope).to(own.x.dtype)
    total = (change.T @ own.x).float() + (0 if own.weight_total is None else own.weight_total)
    total = total if own.total_is_wide else total.to(own.x.dtype)
    losses = -torch.where(shares == 0, 0, shares * logs).sum(1)
    return [losses, *_wanted(own, change @ own.weight, total, change.float().sum(0))]


@loss_chunk.register_fake  # type: ignore[untyped-decorator]
def _(*arguments: Nested) -> list[torch.Tensor]:
    own, new = Chunk(*arguments), arguments[0].new_empty
    total = new(own.weight.shape, dtype=torch.float32 if own.total_is_wide else None)
    losses, of_bias = (new(each.shape[0], dtype=torch.float32) for each in (own.x, own.weight))
    return [losses, *_wanted(own, new(own.x.shape), total, of_bias)]


def _wanted(own: Chunk, *gradients: Nested) -> list[Nested]:
    return [each for each, is_wanted in zip(gradients, own.wanted, strict=True) if is_wanted]


def formula(*arguments: Nested) -> list[Traced]:
    """The op in our own ops."""
    own = Chunk(*arguments)
    logits, slope = _logits(own)
    columns, weights = ops.iota(sizes(logits)[1], dtype=DataType.Int32), own.class_weights
    is_target, hard = columns == own.target.to(DataType.Int32)[:, None], own.hard
    terms = logits
    if sizes(weights) != sizes(logits)[1:]:
        terms = ops.where(columns < count(weights, None), logits, -math.inf)
        weights = ops.pad(weights, [0, sizes(logits)[1] - sizes(weights)[0]])
    peak = ops.max(terms, [1])
    # With these in kernels before it, the logits' gradient can be written over the logits.
    normalizer = ops.segment_set(peak + ops.log(ops.sum(ops.exp(terms - peak[:, None]), [1])))
    picked = _at_targets(own, logits, is_target) - normalizer
    picked = ops.segment_set(ops.where(own.target < 0, 0, picked))
    losses, total, at_target = -hard * picked, hard, hard * ops.expm1(picked)
    if own.soft is not None:
        mass = own.soft * ops.sum(own.class_weights)
        losses += mass * normalizer - own.soft * ops.sum(logits * weights, [1])
        total, at_target = total + mass, at_target + mass * ops.exp(picked)

    change = ops.exp(terms - normalizer[:, None]) * total[:, None]
    change = ops.where(is_target, at_target[:, None], change)
    change = change if own.soft is None else change - own.soft[:, None] * weights
    change = (change if slope is None else change * slope).to(own.x.dtype)
    of_weight = wide(change.T @ own.x)
    of_weight = of_weight if own.weight_total is None else of_weight + own.weight_total
    gradients = _wanted(own, change @ own.weight, of_weight, ops.sum(wide(change), [0]))
    return [ops.where(own.target < 0, 0, losses), *gradients]


def _at_targets(own: Chunk, logits: Traced, is_target: Traced) -> Traced:
    """Each row's logit at its target. Without gradients it is a sum, so that none is stored."""
    if not any(own.wanted):
        return ops.sum(ops.where(is_target, logits, 0), [1])
    return ops.take_along_axis(logits, ops.maximum(own.target, 0)[:, None], 1)[:, 0]


def _logits(own: Chunk) -> tuple[Traced, Traced | float | None]:
    """The logits in float32, and their slope in the linear's result unless that is 1."""
    logits = wide(ops.linear(own.x, own.weight, own.bias))
    logits = logits if own.inner == 1 else logits * own.inner
    if own.outer is None:
        return logits, None if own.inner == 1 else own.inner
    capped = ops.tanh(logits)
    return capped * own.outer, (1 - capped * capped) * (own.inner * own.outer)
