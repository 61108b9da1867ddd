"""ATen's softmax, LayerNorm and BatchNorm, forward and backward.

PyTorch has decompositions of these, but tracing one for each layer is much of a first call's time.
"""

from __future__ import annotations

from collections.abc import Sequence

from compiler.frontend.traced import Traced, ops
from compiler.frontend.traced.shapes import along, count, reshaped, sizes, wide

Results = tuple[Traced | None, ...]


def softmax(x: Traced, dim: int, half_to_float: bool) -> Traced:
    return ops.softmax(wide(x) if half_to_float else x, dim)


def softmax_backward(grad: Traced, shares: Traced, dim: int, input_dtype: object) -> Traced:
    grad, shares = wide(grad), wide(shares)
    return shares * (grad - ops.sum(grad * shares, dim, keepdim=True))


def layer_norm(
    x: Traced, shape: Sequence[int], weight: Traced | None, bias: Traced | None, eps: float
) -> Results:
    variance, mean = ops.var_mean(x := wide(x), _last(x, shape), 0, keepdim=True)
    rstd = ops.rsqrt(variance + eps)
    return _affine((x - mean) * rstd, weight, bias), mean, rstd


def layer_norm_backward(
    grad: Traced,
    x: Traced,
    shape: Sequence[int],
    mean: Traced,
    rstd: Traced,
    weight: Traced | None,
    bias: Traced | None,
    wanted: Sequence[bool],
) -> Results:
    inner, outer = _last(x, shape), list(range(x.ndim - len(shape)))
    grad, normal = wide(grad), (wide(x) - wide(mean)) * wide(rstd)
    weighted, length = _affine(grad, weight, None), count(x, inner)
    drift, slope = (ops.sum(each, inner, True) / length for each in (weighted, weighted * normal))
    totals = (ops.sum(each, outer) if outer else each for each in (grad * normal, grad))
    return (weighted - drift - normal * slope) * wide(rstd), *totals


def batch_norm(
    x: Traced,
    weight: Traced | None,
    bias: Traced | None,
    running_mean: Traced | None,
    running_variance: Traced | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    """BatchNorm: the output, the mean and rstd that it used, and the next running statistics."""
    x, dims = wide(x), _all_but_channels(x)
    if not training:
        assert running_mean is not None
        assert running_variance is not None
        rstd = ops.rsqrt(wide(running_variance) + eps)
        output = _by_channel(x, wide(running_mean), rstd, weight, bias)
        return output, running_mean, rstd, running_mean, running_variance
    variance, mean = ops.var_mean(x, dims, 0, keepdim=True)
    variance, mean = (reshaped(each, sizes(x)[1:2]) for each in (variance, mean))
    rstd = ops.rsqrt(variance + eps)
    unbiased = variance * ops.truediv(count(x, dims), count(x, dims) - 1)
    following = (
        None if old is None else new * momentum + wide(old) * (1 - momentum)
        for old, new in ((running_mean, mean), (running_variance, unbiased))
    )
    return _by_channel(x, mean, rstd, weight, bias), mean, rstd, *following


def batch_norm_backward(
    grad: Traced,
    x: Traced,
    weight: Traced | None,
    running_mean: Traced,
    running_variance: Traced,
    mean: Traced,
    rstd: Traced,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
    in_two_steps: bool = False,
) -> Results:
    """The gradients of BatchNorm's input, weight and bias.

    With `in_two_steps`, the sums get a segment of their own, which may store `grad` for the second
    segment to read.
    """
    if not training:
        mean, rstd = running_mean, ops.rsqrt(wide(running_variance) + eps)
    grad, mean, rstd, dims = wide(grad), wide(mean), wide(rstd), _all_but_channels(x)
    centred = wide(x) - along(mean, 1, x.ndim)
    total, moment = ops.sum(grad, dims), ops.sum(grad * centred, dims)
    if training:
        drift, slope = total / count(x, dims), moment * rstd * rstd / count(x, dims)
        if in_two_steps:
            drift, slope = ops.segment_set(drift), ops.segment_set(slope)
        grad = grad - along(drift, 1, x.ndim) - centred * along(slope, 1, x.ndim)
    return grad * along(_affine(rstd, weight, None), 1, x.ndim), moment * rstd, total


def _by_channel(
    x: Traced, mean: Traced, rstd: Traced, weight: Traced | None, bias: Traced | None
) -> Traced:
    scale = along(_affine(rstd, weight, None), 1, x.ndim)
    shift = None if bias is None else along(bias, 1, x.ndim)
    return _affine(x - along(mean, 1, x.ndim), scale, shift)


def _affine(x: Traced, weight: Traced | None, bias: Traced | None) -> Traced:
    x = x if weight is None else x * wide(weight)
    return x if bias is None else x + wide(bias)


def _last(x: Traced, shape: Sequence[int]) -> list[int]:
    return list(range(x.ndim - len(shape), x.ndim))


def _all_but_channels(x: Traced) -> list[int]:
    return [0, *range(2, x.ndim)]
