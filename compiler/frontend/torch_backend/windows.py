"""ATen's pools, resampling, depthwise convolutions and padding, with their gradients.

Each takes ATen's own arguments. A gradient reads only the sizes of the forward op's input.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from compiler.frontend.ops.windows import depthwise, pools
from compiler.frontend.ops.windows.bands import Strided, folded
from compiler.frontend.ops.windows.operators import each_axis, sliding
from compiler.frontend.ops.windows.resampling import (
    WEIGHTED,
    Resampling,
    resampled,
    resampling_gradient,
)
from compiler.frontend.torch_backend.formulas import sliced
from compiler.frontend.torch_backend.own_ops import tap_type
from compiler.frontend.traced import Traced, ops
from compiler.frontend.traced.shapes import sizes
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Tensor, as_tensor
from compiler.ir.operations import cast_tensor
from compiler.ir.ops.windows import MOST_TAPS
from compiler.ir.sizes import example, is_symbolic
from compiler.nested import Nested
from compiler.runtime.arrays import as_dtype

Formula = Callable[..., Nested]


def _wide(x: Traced) -> Tensor:
    return cast_tensor(as_tensor(x._operand.value), x.dtype.widened)


def winning_taps(x: Traced, kernel: Sequence[int], *settings: Nested) -> tuple[Traced, ...]:
    """`fusetune.winning_taps`: a max pool, with the number of each maximum's tap."""
    axes = sliding(sizes(x)[-len(kernel) :], kernel, *settings)
    stored = cast_tensor(as_tensor(x._operand.rounded), x.dtype.widened)
    counter = as_dtype(tap_type(kernel))
    return tuple(map(ops._result, pools.max_pool(stored, axes, x.dtype, counter)))


def gradient_by_taps(
    grad: Traced, x: Traced, taps: Traced, kernel: Sequence[int], *settings: Nested
) -> Traced:
    axes = sliding(sizes(x)[-len(kernel) :], kernel, *settings)
    won = cast_tensor(as_tensor(taps._operand.value), DataType.Int32)
    return ops._result(pools.gradient_by_taps(_wide(grad), won, axes, grad.dtype))


def max_pool_gradient(rank: int) -> Formula:
    def gradient(grad: Traced, x: Traced, *settings: Nested) -> Traced:
        axes, positions = sliding(sizes(x)[-rank:], *settings[:-1]), settings[-1]._operand.value
        return ops._result(pools.gradient_by_positions(_wide(grad), positions, axes, grad.dtype))

    return gradient


def average_pool_gradient(rank: int) -> Formula:
    def gradient(grad: Traced, x: Traced, *settings: Nested) -> Traced:
        kernel, stride, padding, ceil_mode, counts_padding, divisor = settings
        axes = sliding(sizes(x)[-rank:], kernel, stride, padding, 1, ceil_mode, counts_padding)
        return ops._result(pools.average_pool_gradient(_wide(grad), axes, grad.dtype, divisor))

    return gradient


def adaptive_gradient(rank: int) -> Formula:
    """The formula for the gradient of an adaptive average pool, or with positions a max pool."""

    def gradient(grad: Traced, x: Traced, positions: Traced | None = None) -> Traced:
        axes = list(map(pools.Adaptive.of, sizes(x)[-rank:], sizes(grad)[-rank:]))
        if positions is None:
            return ops._result(pools.average_pool_gradient(_wide(grad), axes, grad.dtype))
        won = as_tensor(positions._operand.value)
        return ops._result(pools.gradient_by_positions(_wide(grad), won, axes, grad.dtype))

    return gradient


def _resamplings(
    mode: str,
    x: Traced,
    old: Sequence[int],
    new: Sequence[int],
    settings: Sequence[Nested],
    named: Nested,
) -> list[Resampling]:
    """The axes of an upsampling op, whose arguments end in any `align_corners` and factors."""
    aligns, factors = (settings[0], settings[1:]) if mode in WEIGHTED else (False, settings)
    factors = [*factors, *named.values(), *[None] * len(new)]
    precision = x.dtype.widened if mode in WEIGHTED else Resampling.dtype
    axes = zip(old[2:], new, factors, strict=False)
    return [
        Resampling(size, count, mode, factor or None, aligns, precision)
        for size, count, factor in axes
    ]


def upsampled(mode: str) -> Formula:
    def formula(x: Traced, shape: Sequence[int], *settings: Nested, **named: Nested) -> Traced:
        image = _wide(x) if mode in WEIGHTED else as_tensor(x._operand.rounded)
        return ops._result(
            resampled(image, _resamplings(mode, x, sizes(x), shape, settings, named), x.dtype)
        )

    return formula


def upsampling_gradient(mode: str) -> Formula:
    def formula(
        grad: Traced, new: Nested, old: Nested, *settings: Nested, **named: Nested
    ) -> Traced:
        axes = _resamplings(mode, grad, old, new, settings, named)
        return ops._result(resampling_gradient(_wide(grad), axes, grad.dtype))

    return formula


def why_unevenly_scaled(grad: Tensor, new: Nested, old: Nested, *settings: Nested) -> str | None:
    """Why a resampling's gradient stays PyTorch's: its factors reach less far than its sizes do."""
    factors = [each for each in settings if not isinstance(each, bool)]
    for count, size, factor in zip(new, old[2:], factors, strict=False):
        if factor and (
            not isinstance(factor, float) or example(count) > example(size) * factor + 1e-3
        ):
            return "its scale factors disagree with its sizes"
    return None


def why_not_floats(x: Tensor, *_: Nested, **__: Nested) -> str | None:
    return None if x.dtype.is_floating else "its operand is not of real floats"


def why_not_depthwise(x: Tensor, weight: Tensor, is_transposed: bool, groups: int) -> str | None:
    taps = math.prod(weight.shape[2:])
    if is_transposed or groups == 1 or weight.shape[1] != 1 or is_symbolic(groups):
        return "it is neither depthwise, nor a plain matmul of windows"
    if is_symbolic(taps) or taps * (weight.shape[0] // groups) > MOST_TAPS:
        return f"a channel has over {MOST_TAPS} taps"
    return why_not_floats(x)


def convolved(x: Traced, weight: Traced, bias: Traced | None, *settings: Nested) -> Traced:
    stride, padding, dilation, _, _, groups = settings
    return ops._conv(x.ndim - 2, x, weight, bias, stride, padding, dilation, groups)


def dense(x: Traced, weight: Traced, bias: None, *settings: Nested) -> Traced:
    return ops._conv(x.ndim - 2, x, weight, bias, *settings)


def convolution_gradients(
    grad: Traced, x: Traced, weight: Traced, *settings: Nested
) -> list[Traced | None]:
    _, stride, padding, dilation, _, _, groups, wanted = settings
    rank, filters = x.ndim - 2, int(sizes(weight)[0] // groups)
    own = (each_axis("a setting", each, rank, least=0) for each in (stride, padding, dilation))
    taps = map(int, sizes(weight)[2:])
    axes = [depthwise.Filtering(*each) for each in zip(sizes(x)[2:], taps, *own, strict=True)]
    of_input = wanted[0] and depthwise.input_gradient(
        _wide(grad), _wide(weight), axes, filters, x.dtype
    )
    of_weight = wanted[1] and depthwise.weight_gradient(
        _wide(grad), _wide(x), axes, filters, weight.dtype
    )
    assert not wanted[2], "a decomposition takes the bias's gradient"
    return [*(ops._result(each) if each else None for each in (of_input, of_weight)), None]


def _padded_axes(x: Traced, widths: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each padded axis, with its widths before and after."""
    axes = zip(reversed(range(x.ndim)), widths[::2], widths[1::2], strict=False)
    return [(dim, before, after) for dim, before, after in axes if (before, after) != (0, 0)]


def padding_gradient(is_reflected: bool) -> Formula:
    """The formula that adds the gradient of each border to that of the elements that it copies."""

    def formula(grad: Traced, x: Traced, widths: Sequence[int]) -> Traced:
        grad = grad.to(grad.dtype.widened)
        for dim, before, after in _padded_axes(x, widths):
            size, others = sizes(x)[dim], [0, 0] * (x.ndim - 1 - dim)
            total = ops.pad(grad, [*others, -before, -after])
            if before > 0:
                border = sliced(grad, dim, 0, before)
                border, first = (
                    (ops.flip(border, dim), 1) if is_reflected else (_summed(border, dim), 0)
                )
                total = total + ops.pad(border, [*others, first, size - first - sizes(border)[dim]])
            if after > 0:
                border = sliced(grad, dim, before + size)
                border, last = (
                    (ops.flip(border, dim), 1) if is_reflected else (_summed(border, dim), 0)
                )
                total = total + ops.pad(border, [*others, size - last - sizes(border)[dim], last])
            grad = total
        return grad

    return formula


def why_cropped(*args: Nested) -> str | None:
    return "it crops an axis" if any(width < 0 for width in args[-1]) else None


def _summed(border: Traced, dim: int) -> Traced:
    """The sum across a border, which is short, and so needs no kernel of its own."""
    width, whole = sizes(border)[dim], _wide(border)
    if is_symbolic(width):
        return ops.sum(border, dim, keepdim=True)
    return ops._result(
        folded("window_sum", Strided(1, width).gathered(whole, dim, 0.0), 1, whole.dtype)
    )
