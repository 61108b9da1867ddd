"""Programs that models run and no suite has. They widen the sweeps that defaults learn from."""

from __future__ import annotations

import math

from autotune.workloads.normalizations import (
    EPSILON,
    layer_norm,
    mean_over,
    rms_norm,
    standardized,
    widened,
)
from compiler import DataType, ops
from compiler.frontend.traced import Traced


def add(x: Traced, y: Traced) -> Traced:
    return x + y


def narrowed(x: Traced) -> Traced:
    return x.to(DataType.BFloat16)


def silu_gate_backward(grad: Traced, gate: Traced, up: Traced) -> tuple[Traced, Traced]:
    opening = ops.sigmoid(gate)
    return grad * up * opening * (1 + gate * (1 - opening)), grad * gate * opening


def packed_gate(both: Traced) -> Traced:
    half = both.shape[1] // 2
    return ops.silu(both[:, :half]) * both[:, half:]


def masked_fill(x: Traced, mask: Traced) -> Traced:
    return ops.where(mask, x, -1e4)


def merged_heads(x: Traced) -> Traced:
    return x.permute(0, 2, 1, 3).contiguous()


def repeated_heads(x: Traced, times: tuple[int]) -> Traced:
    return ops.expand(x[:, :, None], [*x.shape[:2], *times, *x.shape[2:]]).contiguous()


def embedded(table: Traced, ids: Traced, positions: Traced) -> Traced:
    return ops.embedding_fwd(ids, table) + positions


def dropout(x: Traced, rate: float) -> tuple[Traced, Traced]:
    keep = ops.uniform(0, 1, x.shape) >= rate
    return x * keep * (1 / (1 - rate)), keep


def to_channels_first(x: Traced, bias: Traced) -> Traced:
    return (x + bias).permute(0, 3, 1, 2).contiguous()


def tokens_onto_image(tokens: Traced, image: Traced) -> Traced:
    return image + tokens.permute(0, 2, 1).reshape(*image.shape)


def narrowed_and_transposed(x: Traced) -> Traced:
    return narrowed(x).T.contiguous()


def transposed_keys(keys: Traced, scale: float) -> Traced:
    return (keys * scale).permute(0, 2, 1).contiguous()


def transposed_gate(gate: Traced, up: Traced) -> Traced:
    return (ops.silu(gate) * up).T.contiguous()


def peak(x: Traced, dims: tuple[int]) -> Traced:
    return ops.max(ops.abs(x), dims)


def squared_norm(x: Traced) -> Traced:
    return ops.sum(widened(x) * x, [0, 1])


def mean_squared_error(x: Traced, target: Traced) -> Traced:
    error = widened(x) - target
    return mean_over(error * error, [0, 1])


def dot(x: Traced, y: Traced, dims: tuple[int]) -> Traced:
    return ops.sum(widened(x) * y, dims)


def masked_mean(tokens: Traced, mask: Traced) -> Traced:
    return mean_over(widened(tokens) * mask[:, :, None], [1]).to(tokens.dtype)


def logsumexp(x: Traced) -> Traced:
    top = ops.max(widened(x), -1, True)
    return top + ops.log(ops.sum(ops.exp(x - top), -1, True))


def mixed_experts(outputs: Traced, weights: Traced) -> Traced:
    return ops.sum(widened(outputs) * weights[:, :, None], 1).to(outputs.dtype)


def unit_length(x: Traced) -> Traced:
    return (x * ops.rsqrt(ops.sum(widened(x) * x, -1, True) + EPSILON)).to(x.dtype)


def log_softmax(x: Traced) -> Traced:
    return (x - logsumexp(x)).to(x.dtype)


def log_softmax_backward(grad: Traced, y: Traced) -> Traced:
    return (grad - ops.exp(y) * ops.sum(widened(grad), -1, True)).to(y.dtype)


def modulated_norm(x: Traced, scale: Traced, shift: Traced) -> Traced:
    return layer_norm(x, 1 + scale, shift)


def add_layer_norm(x: Traced, residual: Traced, weight: Traced, bias: Traced) -> tuple[Traced, ...]:
    total = widened(x) + residual
    unit, mean, rstd = standardized(total, [-1])
    return (unit * weight + bias).to(x.dtype), total.to(x.dtype), mean, rstd


def _image_norm(x: Traced, weight: Traced, bias: Traced, dims: list[int]) -> Traced:
    unit, _, _ = standardized(widened(x), dims)
    return (unit * weight[:, None, None] + bias[:, None, None]).to(x.dtype)


def channel_norm(x: Traced, weight: Traced, bias: Traced) -> Traced:
    return _image_norm(x, weight, bias, [1])


def instance_norm(x: Traced, weight: Traced, bias: Traced) -> Traced:
    return _image_norm(x, weight, bias, [2, 3])


def scaled_to_its_peak(x: Traced) -> tuple[Traced, Traced]:
    scale = ops.max(ops.abs(widened(x)), -1, True) + EPSILON
    return (x * ops.reciprocal(scale)).to(x.dtype), scale


def biased_softmax(scores: Traced, bias: Traced, scale: float) -> Traced:
    return ops.softmax(scores * scale + bias, -1)


def embedded_norm(table: Traced, ids: Traced, weight: Traced, bias: Traced) -> Traced:
    return layer_norm(ops.embedding_fwd(ids, table) * math.sqrt(table.shape[1]), weight, bias)


def gated_rms_norm(x: Traced, gate: Traced, weight: Traced) -> Traced:
    return rms_norm(x * ops.silu(gate), weight)


def linear_relu(x: Traced, w: Traced, bias: Traced) -> Traced:
    return ops.relu(ops.linear(x, w, bias))


def wide_logits(x: Traced, w: Traced) -> Traced:
    return widened(ops.linear(x, w))


def attention_scores(queries: Traced, keys: Traced, scale: float) -> Traced:
    return (queries @ keys.permute(0, 2, 1)) * scale


def shifted_linear(x: Traced, w: Traced, scale: Traced, shift: Traced) -> Traced:
    return ops.linear(x * scale + shift, w)


def gated_linear(gate: Traced, up: Traced, w: Traced) -> Traced:
    return ops.linear(ops.silu(gate) * up, w)


def narrowed_linear(x: Traced, w: Traced) -> Traced:
    """A linear layer whose weight is first cast to the input's dtype, as under autocast."""
    return ops.linear(x, w.to(x.dtype))


def logits(x: Traced, table: Traced) -> Traced:
    return ops.linear(x, table)


def added_logits(x: Traced, table: Traced, others: Traced) -> Traced:
    return ops.linear(x, table) + others


def times_rows(x: Traced, table: Traced) -> Traced:
    return x @ table
