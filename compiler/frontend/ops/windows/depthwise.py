"""Depthwise convolutions, in which each channel has filters of its own, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.frontend.ops import lengths as n
from compiler.frontend.ops.windows.bands import Strided, folded, tapped
from compiler.ir.building import along, moved, pointwise, stretchable
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Amount, Tensor
from compiler.ir.operations import apply_to_tensors, cast_tensor


@dataclass(frozen=True)
class Filtering:
    """How a convolution's filters slide along an axis of `size`."""

    size: Amount
    taps: Amount
    step: int
    padding: int
    spacing: int

    def band(self) -> Strided:
        reach = n.times(n.minus(self.taps, 1), self.spacing)
        room = n.minus(n.plus(self.size, 2 * self.padding - 1 + self.step), reach)
        return Strided(n.over(room, self.step), self.taps, self.step, self.spacing, -self.padding)

    def covering(self) -> Strided:
        """The result that each tap carries each position into."""
        return Strided(self.size, self.taps, 1, -self.spacing, self.padding, dilation=self.step)


def _patches(x: Tensor, axes: Sequence[Filtering], filters: int) -> Tensor:
    """The taps under each result, for so many `filters` to a channel."""
    if filters > 1:
        x = apply_to_tensors("stretch", [x], x.dtype, [1], [filters])
    return tapped(x, [each.band() for each in axes])


def _spread(weight: Tensor) -> Tensor:
    """A weight of channels by 1 by taps, with its axes placed like those of an image's taps."""
    return moved("broadcast", moved("squeeze", weight, [1]), [0, *range(2, weight.rank)])


def convolved(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    axes: Sequence[Filtering],
    filters: int,
    dtype: DataType,
) -> Tensor:
    terms = pointwise("mul", _patches(x, axes, filters), _spread(weight))
    return folded(
        "window_sum", terms, len(axes), dtype, *([along(bias, 1, x.rank)] if bias else [])
    )


def input_gradient(
    grad: Tensor, weight: Tensor, axes: Sequence[Filtering], filters: int, dtype: DataType
) -> Tensor:
    terms = pointwise("mul", tapped(grad, [each.covering() for each in axes]), _spread(weight))
    if filters == 1:
        return folded("window_sum", terms, len(axes), dtype)
    terms = Strided(terms.shape[1] // filters, filters, filters).gathered(terms, 1, 0.0)
    return folded("window_sum", terms, len(axes) + 1, dtype)


def weight_gradient(
    grad: Tensor, x: Tensor, axes: Sequence[Filtering], filters: int, dtype: DataType
) -> Tensor:
    """The sum is taken for each image first, so that all of them keep the GPU busy."""
    spread = moved("broadcast", stretchable(grad), range(grad.rank, grad.rank + len(axes)))
    each = moved("sum", pointwise("mul", _patches(x, axes, filters), spread), range(2, grad.rank))
    each = apply_to_tensors("segment_set", [each], each.dtype)
    return moved("broadcast", cast_tensor(moved("sum", each, [0]), dtype), [1])
