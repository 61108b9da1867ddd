"""Nearest, linear and cubic resampling, with PyTorch's positions and weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.frontend.ops import lengths as n
from compiler.frontend.ops.windows.bands import Band, Listed, Strided, grid, weighted_sum
from compiler.ir.building import counting, looked_up, pointwise
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Amount, Scalar, Tensor, Value
from compiler.ir.operations import apply_to_tensors, cast_tensor, compute

_MOST_STRETCH = 16  # up to which PyTorch's float32 arithmetic finds the exact positions
WEIGHTED = ("linear", "cubic")  # the modes whose samples are sums
# Keys's kernel with a = -0.75, as in PyTorch, for distances up to 1 and for those from 1 to 2.
_CUBICS = ((1.25, -2.25, 0.0, 1.0), (-0.75, 3.75, -6.0, 3.0))


@dataclass(frozen=True)
class Resampling:
    """How an axis of `size` becomes one of `count`."""

    size: Amount
    count: Amount
    mode: str  # "nearest", "nearest-exact", "linear" or "cubic"
    factor: float | None = None  # which places the samples, if it is given, in place of the sizes
    aligns_corners: bool = False
    dtype: DataType = DataType.Float  # of the positions and the weights

    @property
    def is_weighted(self) -> bool:
        return self.mode in WEIGHTED

    @property
    def stretch(self) -> int | None:
        """The whole number by which the axis grows, if its samples then repeat with that period."""
        ratio = n.whole_ratio(self.count, self.size)
        if isinstance(self.size, Scalar) and self.factor and self.factor == int(self.factor):
            ratio = int(self.factor)
        is_even = ratio == 1 or (self.factor in (None, ratio) and not self.aligns_corners)
        return ratio if ratio and ratio <= _MOST_STRETCH and is_even else None

    def band(self) -> Band:
        """The two taps of a linear sample, or the four of a cubic one."""
        if self.mode == "cubic":
            positions, weights = self._cubic_tap(*grid(self.count, 4))
            return Listed(positions, 4, weights=weights)
        results, taps = grid(self.count, 2)
        if stretch := self.stretch:
            weights = self._shares(self._upper_share(results, stretch), pointwise("eq", taps, 1))
            return Strided(self.count, 2, 1, stretch, -(stretch // 2), stretch, weights=weights)
        lower, share = self._lower_and_share(results)
        positions = pointwise("minimum", pointwise("add", lower, taps), self._last)
        return Listed(positions, 2, weights=self._shares(share, pointwise("eq", taps, 1)))

    def covering(self) -> Band:
        """The results that each position goes into."""
        if self.mode == "cubic":
            return self._cubic_covering()
        is_linear = self.mode == "linear"
        if (stretch := self.stretch) and not is_linear:
            return Strided(self.size, stretch, stretch)
        if stretch:
            (positions, taps), offset = grid(self.size, 2 * stretch), stretch // 2 - stretch
            results = pointwise(
                "add", pointwise("mul", positions, stretch), pointwise("add", taps, offset)
            )
            weights = self._shares(
                self._upper_share(results, stretch), pointwise("lt", taps, stretch)
            )
            return Strided(self.size, 2 * stretch, stretch, 1, offset, weights=weights)
        count = self._most_results(1 + is_linear)
        positions, taps = grid(self.size, count)
        results = pointwise(
            "add", self._first_result(pointwise("sub", positions, int(is_linear))), taps
        )
        lower, share = self._lower_and_share(results)
        is_inside = pointwise("lt", results, n.as_scalar(self.count))
        is_used = pointwise("logical_and", is_inside, pointwise("le", lower, positions))
        weights = self._shares(share, pointwise("lt", lower, positions))
        weights = pointwise("where", pointwise("eq", lower, self._last), 1.0, weights)
        return Listed(results, count, is_used, weights if is_linear else None)

    def _cubic_tap(self, results: Tensor, taps: Tensor | int) -> tuple[Tensor, Tensor]:
        """The position and the weight of a cubic sample's tap. An end stands for all beyond it."""
        place = self._place(results)
        position = pointwise("add", cast_tensor(pointwise("floor", place), DataType.Int32), taps)
        position = pointwise("sub", position, 1)
        distance = pointwise("abs", pointwise("sub", cast_tensor(position, self.dtype), place))
        near, far = (_polynomial(distance, each) for each in _CUBICS)
        inside = pointwise("minimum", pointwise("maximum", position, 0), self._last)
        return inside, pointwise("where", pointwise("le", distance, 1.0), near, far)

    def _cubic_covering(self) -> Band:
        positions, taps = grid(self.size, count := self._most_results(4))
        results = pointwise("add", self._first_result(pointwise("sub", positions, 2)), taps)
        own = [self._cubic_tap(results, tap) for tap in range(4)]
        shares = (pointwise("where", pointwise("eq", at, positions), w, 0.0) for at, w in own)
        is_inside = pointwise("lt", results, n.as_scalar(self.count))
        is_used = pointwise("logical_and", is_inside, pointwise("le", own[0][0], positions))
        weights = functools.reduce(functools.partial(pointwise, "add"), shares)
        return Listed(results, count, is_used, weights)

    def nearest(self, x: Tensor, dim: int) -> Tensor:
        if stretch := self.stretch:
            return apply_to_tensors("stretch", [x], x.dtype, [dim], [stretch]) if stretch > 1 else x
        return looked_up(x, self._lower_and_share(counting(self.count))[0], dim)

    @property
    def _last(self) -> Scalar:
        return n.as_scalar(n.minus(self.size, 1))

    @property
    def _scale(self) -> Value:
        """The distance between two samples."""
        if self.factor and not self.aligns_corners:
            return Scalar(self.dtype, float(self.dtype.numpy.type(1 / self.factor)))
        size, count = (n.minus(each, int(self.aligns_corners)) for each in (self.size, self.count))
        gaps = n.as_scalar(n.greater(count, 1), self.dtype)
        return compute("truediv", n.as_scalar(n.times(size, n.lesser(count, 1)), self.dtype), gaps)

    @property
    def _centres(self) -> tuple[float, float]:
        """What is added to a result's number before it is scaled, and taken off afterward."""
        if self.mode == "nearest" or self.aligns_corners:
            return 0.0, 0.0
        return 0.5, 0.5 if self.is_weighted else 0.0

    def _place(self, results: Tensor) -> Tensor:
        """Where each result's sample lies. The first few may lie before the first position."""
        before, after = self._centres
        centres = pointwise("add", cast_tensor(results, self.dtype), before)
        return pointwise("sub", pointwise("mul", centres, self._scale), after)

    def _lower_and_share(self, results: Tensor) -> tuple[Tensor, Tensor]:
        """The position at or below each sample, and the sample's distance from that."""
        place = pointwise("maximum", self._place(results), 0.0)
        lower = pointwise("minimum", cast_tensor(place, DataType.Int32), self._last)
        return lower, pointwise(
            "minimum", pointwise("sub", place, cast_tensor(lower, self.dtype)), 1.0
        )

    def _upper_share(self, results: Tensor, stretch: int) -> Tensor:
        """The weight of each result's upper tap. A tap outside the axis has none."""
        shifted = pointwise("sub", results, stretch // 2)
        phase = pointwise("mod", pointwise("add", shifted, stretch), stretch)
        if stretch.bit_count() == 1:  # in which form the compiler sees that it is a constant
            phase = pointwise("bitwise_and", shifted, stretch - 1)
        middle = pointwise("add", cast_tensor(phase, self.dtype), 0.5 * (1 - stretch % 2))
        is_last = pointwise("ge", shifted, n.as_scalar(n.minus(self.count, stretch)))
        share = pointwise("where", is_last, 0.0, pointwise("mul", middle, 1 / stretch))
        return pointwise("where", pointwise("lt", shifted, 0), 1.0, share)

    def _shares(self, upper: Tensor, is_upper: Tensor) -> Tensor:
        return pointwise("where", is_upper, upper, pointwise("sub", 1.0, upper))

    def _most_results(self, reach: int) -> Amount:
        """A bound on the samples within so many positions, with a margin for their rounding."""
        if self.factor and not self.aligns_corners:
            return math.floor(reach * self.factor * 1.001) + 1
        size, count = (n.minus(each, int(self.aligns_corners)) for each in (self.size, self.count))
        most = n.over(n.times(count, 1001 * reach), n.times(n.greater(size, 1), 1000))
        return n.fixed(n.lesser(n.plus(most, 1), self.count))

    def _first_result(self, positions: Tensor) -> Tensor:
        """The first result whose sample is not below each position: a low guess, and then steps."""
        before, after = self._centres
        place = pointwise("add", cast_tensor(positions, self.dtype), after)
        place = pointwise(
            "truediv", place, compute("maximum", self._scale, Scalar(self.dtype, 2.0**-20))
        )
        guess = pointwise(
            "maximum", cast_tensor(pointwise("sub", place, before + 0.5), DataType.Int32), 0
        )
        first = guess
        for step in range(3):
            place = self._place(pointwise("add", guess, step))
            is_below = pointwise("lt", place, cast_tensor(positions, self.dtype))
            first = pointwise("add", first, cast_tensor(is_below, DataType.Int32))
        return first


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """A polynomial whose coefficients start with the highest power's, by Horner's rule."""
    total = pointwise("add", pointwise("mul", x, coefficients[0]), coefficients[1])
    for each in coefficients[2:]:
        total = pointwise("add", pointwise("mul", total, x), each)
    return total


def resampled(x: Tensor, axes: Sequence[Resampling], dtype: DataType) -> Tensor:
    # An image that keeps its size is copied, so that no weight of 0 makes NaN of an infinity.
    is_copy = all(each.stretch == 1 and each.factor in (None, 1) for each in axes)
    if axes[0].is_weighted and not is_copy:
        return weighted_sum(x, [each.band() for each in axes], dtype)
    for dim, axis in enumerate(axes, x.rank - len(axes)):
        x = axis.nearest(x, dim)
    return cast_tensor(apply_to_tensors("set", [x], x.dtype), dtype)


def resampling_gradient(grad: Tensor, axes: Sequence[Resampling], dtype: DataType) -> Tensor:
    return weighted_sum(grad, [each.covering() for each in axes], dtype)
