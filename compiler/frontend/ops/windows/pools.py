"""Max and average pools, with fixed or adaptive windows, and their gradients."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from compiler.frontend.ops import lengths as n
from compiler.frontend.ops.windows.bands import (
    Band,
    Listed,
    Strided,
    folded,
    grid,
    placed,
    tapped,
    weighted_sum,
)
from compiler.ir.building import along, counting, operand_of, pointwise
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Amount, Tensor
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.ops.reductions import lowest
from compiler.ir.sizes import is_size, typical


@dataclass(frozen=True)
class Sliding:
    """Windows that slide along an axis of `size`."""

    size: Amount
    taps: int
    step: int
    padding: int = 0
    spacing: int = 1
    rounds_up: bool = False  # whether a last window may reach past the padding
    counts_padding: bool = True  # whether an average does

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.spacing + 1

    @property
    def count(self) -> Amount:
        room = n.plus(self.size, 2 * self.padding - self.span + self.step)
        if not self.rounds_up:
            return n.over(room, self.step)
        starts = n.over_rounded_up(n.plus(self.size, self.padding), self.step)
        return n.lesser(n.over_rounded_up(room, self.step), starts)

    def band(self) -> Band:
        return Strided(self.count, self.taps, self.step, self.spacing, -self.padding)

    def covering(self) -> Strided:
        """The windows over each position."""
        if self.spacing > 1 or self.taps % self.step:
            return Strided(self.size, self.taps, 1, -self.spacing, self.padding, dilation=self.step)
        return Strided(self.size, self.taps // self.step, 1, -self.step, self.padding, self.step)

    def start(self, windows: Tensor) -> Tensor:
        return pointwise("sub", pointwise("mul", windows, self.step), self.padding)

    def first_taps(self) -> Tensor:
        """Each window's first tap that does not lie in the padding before the image."""
        before = pointwise("maximum", pointwise("neg", self.start(counting(self.count))), 0)
        return pointwise("div", pointwise("add", before, self.spacing - 1), self.spacing)

    def covering_taps(self) -> Tensor:
        """For each position, which tap it is of each window in its `covering`."""
        band = self.covering()
        positions, slots = grid(self.size, band.taps)
        if band.stretch == 1:
            return slots
        phases = pointwise("mod", pointwise("add", positions, self.padding), self.step)
        return pointwise("add", phases, pointwise("mul", slots, self.step))

    def lengths(self) -> Tensor:
        """What each window's sum is divided by."""
        if self.counts_padding and not self.rounds_up:
            taps = operand_of(self.taps, DataType.Int32)
            return apply_to_tensors("full", [taps], taps.dtype, (), [1])
        starts, beyond = self.start(counting(self.count)), self.padding * self.counts_padding
        ends = pointwise(
            "minimum", pointwise("add", starts, self.taps), n.as_scalar(n.plus(self.size, beyond))
        )
        return pointwise("sub", ends, pointwise("maximum", starts, -beyond))


@dataclass(frozen=True)
class Adaptive:
    """`count` windows that cover an axis of `size` as evenly as they can."""

    size: Amount
    count: Amount
    spacing = 1

    @staticmethod
    def of(size: Amount, count: Amount) -> Sliding | Adaptive:
        taps = n.whole_ratio(size, count)
        return Sliding(size, taps, taps) if taps else Adaptive(size, count)

    @property
    def taps(self) -> Amount:
        return n.fixed(n.lesser(n.plus(n.over_rounded_up(self.size, self.count), 1), self.size))

    def band(self) -> Band:
        windows, taps = grid(self.count, self.taps)
        positions = pointwise("add", self.start(windows), taps)
        return Listed(positions, self.taps, pointwise("lt", positions, self._end(windows)))

    def covering(self) -> Band:
        return Adaptive(self.count, self.size).band()

    def start(self, windows: Tensor) -> Tensor:
        return self._scaled(windows, 0)

    def lengths(self) -> Tensor:
        windows = counting(self.count)
        return pointwise("sub", self._end(windows), self.start(windows))

    def _end(self, windows: Tensor) -> Tensor:
        return self._scaled(pointwise("add", windows, 1), n.minus(self.count, 1))

    def _scaled(self, windows: Tensor, extra: Amount) -> Tensor:
        """`(windows * size + extra) // count`, in 32 bits if that is enough."""
        most = n.times(n.plus(self.size, 1), self.count)
        is_small = is_size(most) and typical(most) < 2**30 and most < 2**31
        wide = cast_tensor(windows, DataType.Int32 if is_small else DataType.Int)
        size, extra, count = map(n.as_scalar, (self.size, extra, self.count))
        total = pointwise("add", pointwise("mul", wide, size), extra)
        return cast_tensor(pointwise("div", total, count), DataType.Int32)


Axis = Sliding | Adaptive


def max_pool(
    x: Tensor, axes: Sequence[Axis], dtype: DataType, tap_type: DataType = DataType.Int32
) -> tuple[Tensor, Tensor]:
    """The maximum of each window, and the number of the tap that has it."""
    terms = tapped(x, [each.band() for each in axes], lowest(x.dtype))
    peaks = folded("window_max", terms, len(axes), dtype)
    taps = folded("window_argmax", terms, len(axes), tap_type)
    if any(isinstance(each, Sliding) and each.padding for each in axes):
        # If a window has nothing but -inf, tap 0 wins, and may lie in the padding.
        firsts = (
            along(each.first_taps(), dim, x.rank)  # type: ignore[union-attr]
            for dim, each in enumerate(axes, x.rank - len(axes))
        )
        taps = pointwise("maximum", taps, cast_tensor(_numbered(firsts, axes), tap_type))
    return peaks, taps


def _numbered(taps: Iterable[Tensor], axes: Sequence[Axis]) -> Tensor:
    """The number of a tap in its window, from its number along each axis."""
    (number, _), *others = zip(taps, axes, strict=True)
    for tap, axis in others:
        number = pointwise("add", pointwise("mul", number, n.as_scalar(axis.taps)), tap)
    return number


def positions_of(taps: Tensor, axes: Sequence[Axis]) -> Tensor:
    """The position in its image, with the pooled axes flattened, of each window's winning tap."""
    position, stride = None, n.plus(1, 0)
    for dim, axis in zip(reversed(range(taps.rank)), reversed(axes), strict=False):
        count = n.as_scalar(axis.taps)
        tap, taps = pointwise("mod", taps, count), pointwise("div", taps, count)
        start = along(axis.start(counting(axis.count)), dim, taps.rank)
        own = pointwise("add", start, pointwise("mul", tap, axis.spacing))
        own = pointwise("mul", cast_tensor(own, DataType.Int), n.as_scalar(stride))
        position, stride = (
            pointwise("add", position, own) if position else own,
            n.times(stride, axis.size),
        )
    assert position is not None
    return position


def gradient_by_taps(
    grad: Tensor, taps: Tensor, axes: Sequence[Sliding], dtype: DataType
) -> Tensor:
    """A max pool's gradient, from the number of each window's winning tap."""
    first, rank = grad.rank - len(axes), grad.rank + len(axes)
    own = (placed(e.covering_taps(), first + k, grad.rank + k, rank) for k, e in enumerate(axes))
    return _of_won_windows(grad, taps, _numbered(own, axes), axes, dtype)


def gradient_by_positions(
    grad: Tensor, positions: Tensor, axes: Sequence[Axis], dtype: DataType
) -> Tensor:
    """A max pool's gradient, from what `positions_of` gives."""
    shape = [*[1] * (grad.rank - len(axes)), *(each.size for each in axes), *[1] * len(axes)]
    own, area = (
        apply_to_tensors("iota", [], DataType.Int, (), shape),
        functools.reduce(n.times, shape),
    )
    if is_size(area) and typical(area) < 2**30 and area < 2**31:
        own, positions = cast_tensor(own, DataType.Int32), cast_tensor(positions, DataType.Int32)
    return _of_won_windows(grad, positions, own, axes, dtype)


def _of_won_windows(
    grad: Tensor, winners: Tensor, own: Tensor, axes: Sequence[Axis], dtype: DataType
) -> Tensor:
    """Each element sums the gradients of the windows over it whose winner is its `own` number."""
    bands = [each.covering() for each in axes]
    is_won = pointwise("eq", tapped(winners, bands, -1), own)
    return folded(
        "window_sum", pointwise("where", is_won, tapped(grad, bands), -0.0), len(axes), dtype
    )


def _shares(axes: Sequence[Axis], rank: int, dtype: DataType, divisor: int | None) -> Tensor:
    """What each window's elements count for in its average."""
    if divisor is not None:
        return apply_to_tensors("full", [operand_of(1 / divisor, dtype)], dtype, (), [1] * rank)
    lengths = (along(each.lengths(), dim, rank) for dim, each in enumerate(axes, rank - len(axes)))
    shares = (pointwise("reciprocal", cast_tensor(each, dtype)) for each in lengths)
    return functools.reduce(functools.partial(pointwise, "mul"), shares)


def average_pool(
    x: Tensor, axes: Sequence[Axis], dtype: DataType, divisor: int | None = None
) -> Tensor:
    return weighted_sum(
        x, [each.band() for each in axes], dtype, _shares(axes, x.rank, x.dtype, divisor)
    )


def average_pool_gradient(
    grad: Tensor, axes: Sequence[Axis], dtype: DataType, divisor: int | None = None
) -> Tensor:
    shared = pointwise("mul", grad, _shares(axes, grad.rank, grad.dtype, divisor))
    return weighted_sum(shared, [each.covering() for each in axes], dtype)
