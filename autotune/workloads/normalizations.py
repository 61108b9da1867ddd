"""Normalizations and their backward passes, each followed by the same as PyTorch computes it.

A backward pass takes what the forward one saved. Its peer is the op that autograd would call.
"""

from __future__ import annotations

import math

from autotune.workloads.programs import functional, torch
from compiler import DataType, ops
from compiler.frontend.traced import Traced
from compiler.runtime.arrays import Array

EPSILON = 1e-5
Gradients = tuple[Traced, ...]


def widened(x: Traced) -> Traced:
    return x.to(DataType.Float)


def mean_over(x: Traced, dims: list[int]) -> Traced:
    return ops.sum(x, dims, True) * (1 / math.prod(x.shape[dim] for dim in dims))


def standardized(x: Traced, dims: list[int]) -> tuple[Traced, Traced, Traced]:
    """`x` at zero mean and unit variance over `dims`, with its mean and reciprocal deviation."""
    variance, mean = ops.var_mean(x, dims, 0, True)
    rstd = ops.rsqrt(variance + EPSILON)
    return (x - mean) * rstd, mean, rstd


def _through_standardizing(grad: Traced, unit: Traced, rstd: Traced, dims: list[int]) -> Traced:
    return (grad - mean_over(grad, dims) - unit * mean_over(grad * unit, dims)) * rstd


def layer_norm(x: Traced, weight: Traced, bias: Traced) -> Traced:
    unit, _, _ = standardized(widened(x), [-1])
    return (unit * weight + bias).to(x.dtype)


def torch_layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    return functional().layer_norm(x, weight.shape, weight, bias, EPSILON)


def layer_norm_backward(
    grad: Traced, x: Traced, weight: Traced, mean: Traced, rstd: Traced
) -> Gradients:
    dy, unit = widened(grad), (x - mean) * rstd
    dx = _through_standardizing(dy * weight, unit, rstd, [-1])
    return tuple(each.to(x.dtype) for each in (dx, ops.sum(dy * unit, 0), ops.sum(dy, 0)))


def torch_layer_norm_backward(grad: Array, x: Array, weight: Array, *saved: Array) -> Array:
    backward = torch().ops.aten.native_layer_norm_backward
    return backward(grad, x, weight.shape, *saved, weight, weight, [True] * 3)


def rms_norm(x: Traced, weight: Traced) -> Traced:
    wide = widened(x)
    return (wide * ops.rsqrt(mean_over(wide * wide, [-1]) + EPSILON) * weight).to(x.dtype)


def torch_rms_norm(x: Array, weight: Array) -> Array:
    return functional().rms_norm(x, weight.shape, weight, EPSILON)


def _rms_gradients(grad: Traced, x: Traced, weight: Traced, rstd: Traced) -> tuple[Traced, Traced]:
    dy, unit = widened(grad), x * rstd
    scaled = dy * weight
    return (scaled - unit * mean_over(scaled * unit, [-1])) * rstd, ops.sum(dy * unit, 0)


def rms_norm_backward(grad: Traced, x: Traced, weight: Traced, rstd: Traced) -> Gradients:
    return tuple(each.to(x.dtype) for each in _rms_gradients(grad, x, weight, rstd))


def torch_rms_norm_backward(grad: Array, x: Array, weight: Array, rstd: Array) -> Array:
    if x.is_cuda and not torch().compiler.is_compiling():  # no other case has the fused op
        backward = torch().ops.aten._fused_rms_norm_backward
        return backward(grad, x, weight.shape, rstd, weight, [True] * 2)
    unit, scaled = x * rstd, grad.float() * weight
    dx = (scaled - unit * (scaled * unit).mean(-1, True)) * rstd
    return dx.to(x.dtype), (grad * unit).sum(0).to(x.dtype)


def add_rms_norm(x: Traced, residual: Traced, weight: Traced) -> tuple[Traced, Traced]:
    total = (x + residual).to(x.dtype)
    return rms_norm(total, weight), total


def torch_add_rms_norm(x: Array, residual: Array, weight: Array) -> Array:
    total = x + residual
    return torch_rms_norm(total, weight), total


def add_rms_norm_backward(
    grad: Traced, residual_grad: Traced, total: Traced, weight: Traced, rstd: Traced
) -> Gradients:
    dx, dw = _rms_gradients(grad, total, weight, rstd)
    return (dx + residual_grad).to(total.dtype), dw.to(total.dtype)


def torch_add_rms_norm_backward(grad: Array, residual_grad: Array, *others: Array) -> Array:
    dx, dw = torch_rms_norm_backward(grad, *others)
    return dx + residual_grad, dw


def dropout_add_layer_norm(
    x: Traced, residual: Traced, weight: Traced, bias: Traced, rate: float
) -> tuple[Traced, Traced, Traced]:
    keep = ops.uniform(0, 1, x.shape) >= rate
    total = (x * keep * (1 / (1 - rate)) + residual).to(x.dtype)
    return layer_norm(total, weight, bias), total, keep


def torch_dropout_add_layer_norm(
    x: Array, residual: Array, weight: Array, bias: Array, rate: float
) -> Array:
    if rate:
        dropped, keep = torch().native_dropout(x, rate, True)
    else:  # `F.dropout` skips this too, since the GPU's kernel would drop about one in 2²⁵
        dropped, keep = x, torch().ones_like(x, dtype=torch().bool)
    total = dropped + residual
    return torch_layer_norm(total, weight, bias), total, keep


def dropout_add_layer_norm_backward(
    grad: Traced, keep: Traced, rate: float, *others: Traced
) -> Gradients:
    dx, dw, db = layer_norm_backward(grad, *others)
    return dx * keep * (1 / (1 - rate)), dx, dw, db


def torch_dropout_add_layer_norm_backward(
    grad: Array, keep: Array, rate: float, *others: Array
) -> Array:
    dx, dw, db = torch_layer_norm_backward(grad, *others)
    return torch().ops.aten.native_dropout_backward(dx, keep, 1 / (1 - rate)), dx, dw, db


def batch_norm(x: Traced, weight: Traced, bias: Traced) -> tuple[Traced, Traced, Traced]:
    unit, mean, rstd = standardized(widened(x), [0, 2, 3])
    y = unit * weight[:, None, None] + bias[:, None, None]
    return y.to(x.dtype), mean.reshape(-1), rstd.reshape(-1)


def torch_batch_norm(x: Array, weight: Array, bias: Array) -> Array:
    return torch().native_batch_norm(x, weight, bias, None, None, True, 0.0, EPSILON)


def batch_norm_backward(
    grad: Traced, x: Traced, weight: Traced, mean: Traced, rstd: Traced
) -> Gradients:
    weight, mean, rstd = (each[:, None, None] for each in (weight, mean, rstd))
    dy, unit, share = widened(grad), (x - mean) * rstd, x.shape[1] / math.prod(x.shape)
    dw, db = (ops.sum(each, [0, 2, 3], True) for each in (dy * unit, dy))
    dx = (dy - db * share - unit * (dw * share)) * (weight * rstd)
    return dx.to(x.dtype), dw.reshape(-1), db.reshape(-1)


def torch_batch_norm_backward(grad: Array, x: Array, weight: Array, *saved: Array) -> Array:
    backward = torch().ops.aten.native_batch_norm_backward
    return backward(grad, x, weight, None, None, *saved, True, EPSILON, [True] * 3)


def _grouped(x: Traced, groups: int) -> Traced:
    return x.reshape(x.shape[0], groups, -1)


def group_norm_silu(x: Traced, weight: Traced, bias: Traced, groups: tuple[int]) -> Traced:
    unit, _, _ = standardized(widened(_grouped(x, *groups)), [-1])
    y = unit.reshape(*x.shape) * weight[:, None, None] + bias[:, None, None]
    return ops.silu(y).to(x.dtype)


def torch_group_norm_silu(x: Array, weight: Array, bias: Array, groups: tuple[int]) -> Array:
    return functional().silu(functional().group_norm(x, *groups, weight, bias, EPSILON))


def group_norm_silu_backward(
    grad: Traced, x: Traced, weight: Traced, bias: Traced, mean: Traced, rstd: Traced
) -> Gradients:
    """The gradients of `group_norm_silu`.

    It needs four sums, and gets them all from two sums over each channel's pixels.
    """
    images, groups = mean.shape
    shape, share = (images, groups, x.shape[1] // groups, -1), images * groups / math.prod(x.shape)
    weight, bias = (each.reshape(groups, -1, 1) for each in (weight, bias))
    mean, rstd = mean[..., None, None], rstd[..., None, None]
    unit = (x.reshape(*shape) - mean) * rstd
    y = unit * weight + bias
    gate = ops.sigmoid(y)
    dy = grad.reshape(*shape) * gate * (1 + y * (1 - gate))
    dw, db = (ops.sum(each, -1, True) for each in (dy * unit, dy))
    along, level = (ops.sum(each * weight, 2, True) * share for each in (dw, db))
    dx = ((dy * weight - level - unit * along) * rstd).reshape(*x.shape)
    totals = (ops.sum(each, 0).reshape(-1) for each in (dw, db))
    return tuple(each.to(x.dtype) for each in (dx, *totals))


def torch_group_norm_silu_backward(
    grad: Array, x: Array, weight: Array, bias: Array, mean: Array, rstd: Array
) -> Array:
    aten, (images, groups), pixels = torch().ops.aten, mean.shape, math.prod(x.shape[2:])
    unit = (x.view(images, groups, -1) - mean[..., None]) * rstd[..., None]
    y = unit.view(x.shape) * weight[:, None, None] + bias[:, None, None]
    dy, sizes = aten.silu_backward(grad, y.to(x.dtype)), (images, x.shape[1], pixels, groups)
    saved = mean.to(x.dtype), rstd.to(x.dtype)
    return aten.native_group_norm_backward(dy, x, *saved, weight, *sizes, [True] * 3)


def softmax(x: Traced, dim: tuple[int]) -> Traced:
    return ops.softmax(x, *dim)


def torch_softmax(x: Array, dim: tuple[int]) -> Array:
    return x.softmax(*dim)


def masked_softmax(scores: Traced, mask: Traced, scale: float) -> Traced:
    return ops.softmax(ops.where(mask, scores * scale, -math.inf), -1)


def torch_masked_softmax(scores: Array, mask: Array, scale: float) -> Array:
    return torch().where(mask, scores * scale, -math.inf).softmax(-1)


def softmax_backward(grad: Traced, y: Traced, dim: tuple[int]) -> Traced:
    dy = widened(grad)
    return (y * (dy - ops.sum(dy * y, *dim, True))).to(y.dtype)


def torch_softmax_backward(grad: Array, y: Array, dim: tuple[int]) -> Array:
    return torch()._softmax_backward_data(grad, y, *dim, y.dtype)


def cross_entropy(logits: Traced, labels: Traced) -> Traced:
    x = widened(logits)
    peak = ops.max(x, -1, True)
    total = ops.sum(ops.exp(x - peak), -1, True)
    return (ops.log(total) + (peak - ops.take_along_axis(x, labels[:, None], 1)))[:, 0]


def torch_cross_entropy(logits: Array, labels: Array) -> Array:
    return functional().cross_entropy(logits.float(), labels, reduction="none")


def cross_entropy_with_gradient(logits: Traced, labels: Traced) -> tuple[Traced, Traced]:
    """The losses, and the gradient of their mean, as a training step computes both at once."""
    x, (tokens, words) = widened(logits), logits.shape
    peak = ops.max(x, -1, True)
    powers = ops.exp(x - peak)
    total = ops.sum(powers, -1, True)
    losses = ops.log(total) + (peak - ops.take_along_axis(x, labels[:, None], 1))
    is_label = ops.iota(words, dtype=DataType.Int32) == labels[:, None].to(DataType.Int32)
    gradient = (powers * ops.reciprocal(total) - is_label.to(DataType.Float)) * (1 / tokens)
    return losses[:, 0], gradient.to(logits.dtype)


def torch_cross_entropy_with_gradient(logits: Array, labels: Array) -> Array:
    logs = logits.float().log_softmax(-1)
    is_label = torch().arange(logits.shape[1], device=logits.device) == labels[:, None]
    gradient = (logs.exp() - is_label.float()) * (1 / len(logits))
    return -logs.gather(1, labels[:, None])[:, 0], gradient.to(logits.dtype)


def bias_gelu_backward(grad: Traced, x: Traced, bias: Traced) -> Gradients:
    z = widened(x) + bias
    below = 0.5 + 0.5 * ops.erf(z * math.sqrt(0.5))
    dx = grad * (below + z * ops.exp(z * z * -0.5) * (1 / math.sqrt(math.tau)))
    return dx.to(x.dtype), ops.sum(dx, 0).to(x.dtype)


def torch_bias_gelu_backward(grad: Array, x: Array, bias: Array) -> Array:
    dx = torch().ops.aten.gelu_backward(grad, x + bias)
    return dx, dx.sum(0)


def total(x: Traced, dims: tuple[int, ...]) -> Traced:
    return ops.sum(x, dims)


def torch_total(x: Array, dims: tuple[int, ...]) -> Array:
    return x.sum(dims)


def variance(x: Traced, dims: tuple[int, ...]) -> tuple[Traced, Traced]:
    return ops.var_mean(x, dims)


def torch_variance(x: Array, dims: tuple[int, ...]) -> Array:
    return torch().var_mean(x, dims)
