"""The bands of pools and convolutions, and the folds over the taps of several bands at once."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.ir.building import counting, looked_up, moved, operand_of, pointwise
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Amount, Scalar, Tensor
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.sizes import is_symbolic

_MOST_AT_ONCE = 32  # taps of a sum whose weights factor by axis; more go one axis at a time


@dataclass(frozen=True)
class Strided:
    """Tap t of result i reads position `i * step + t * spacing + offset`.

    That is a position after each element has been repeated `stretch` times, or spread out with
    `dilation - 1` gaps.
    """

    count: Amount
    taps: Amount
    step: int = 1
    spacing: int = 1
    offset: Amount = 0
    stretch: int = 1
    dilation: int = 1
    weights: Tensor | None = None  # for each result and tap

    def gathered(self, x: Tensor, dim: int, fill: Number) -> Tensor:
        outside = operand_of(fill, x.dtype)
        if self.stretch > 1:
            x = apply_to_tensors("stretch", [x], x.dtype, [dim], [self.stretch])
        if self.dilation > 1:
            x = apply_to_tensors("dilate", [x, outside], x.dtype, [dim], [self.dilation])
        amounts = [self.count, self.taps, self.step, self.spacing, self.offset]
        return apply_to_tensors("unfold", [x, outside], x.dtype, [dim], amounts)


@dataclass(frozen=True)
class Listed:
    """Tap t of result i reads `positions[i, t]`, where `is_used` says so if it is given."""

    positions: Tensor
    taps: Amount
    is_used: Tensor | None = None
    weights: Tensor | None = None

    def gathered(self, x: Tensor, dim: int, fill: Number) -> Tensor:
        positions = cast_tensor(self.positions, DataType.Int32)
        if self.is_used:
            positions = pointwise("where", self.is_used, positions, 0)
        places = dim, x.rank, x.rank + 1
        taps = looked_up(moved("broadcast", x, [x.rank]), placed(positions, *places), dim)
        return (
            pointwise("where", placed(self.is_used, *places), taps, fill) if self.is_used else taps
        )


Band = Strided | Listed


def placed(table: Tensor, dim: int, tap: int, rank: int) -> Tensor:
    """A table of results by taps, as those two axes of `rank`."""
    return moved("broadcast", table, [axis for axis in range(rank) if axis not in (dim, tap)])


def grid(count: Amount, taps: Amount) -> tuple[Tensor, Tensor]:
    """The numbers of some results, as a column, and of their taps, as a row."""
    return counting(count, 0, 2), counting(taps, 1, 2)


def tapped(x: Tensor, bands: Sequence[Band], fill: Number = -0.0) -> Tensor:
    """An image with a band for each of its last axes, whose taps become as many new ones.

    The default fill is the one that a compiler can leave out of a sum.
    """
    for dim, band in enumerate(bands, x.rank - len(bands)):
        x = band.gathered(x, dim, fill)
    return x


def folded(
    name: str, terms: Tensor, axes: int, dtype: DataType, *initial: Tensor | Scalar
) -> Tensor:
    """The window with this name, over the last `axes` of its terms."""
    if name == "window_sum" and not initial:
        initial = (Scalar(terms.dtype, 0),)
    return apply_to_tensors(name, [terms, *initial], dtype, range(terms.rank - axes, terms.rank))


def weighted_sum(
    x: Tensor, bands: Sequence[Band], dtype: DataType, scale: Tensor | None = None
) -> Tensor:
    """The sum over the bands' taps, times their weights and a `scale` for each result."""
    first, taps = x.rank - len(bands), [each.taps for each in bands]
    is_weighted = any(each.weights for each in bands)
    is_known = not any(isinstance(each, Scalar) or is_symbolic(each) for each in taps)
    if is_weighted and len(bands) > 1 and not (is_known and math.prod(taps) <= _MOST_AT_ONCE):  # type: ignore[arg-type]
        assert scale is None
        terms = bands[0].gathered(x, first, -0.0)
        x = folded(
            "window_sum", _times(terms, [_weights(bands[0], first, x.rank, terms.rank)]), 1, x.dtype
        )
        return weighted_sum(x, bands[1:], dtype)
    terms = tapped(x, bands)
    factors = [_weights(band, first + k, x.rank + k, terms.rank) for k, band in enumerate(bands)]
    spread = scale and moved("broadcast", scale, range(scale.rank, scale.rank + len(bands)))
    return folded("window_sum", _times(terms, [*factors, spread]), len(bands), dtype)


def _weights(band: Band, dim: int, tap: int, rank: int) -> Tensor | None:
    return band.weights and placed(band.weights, dim, tap, rank)


def _times(terms: Tensor, factors: Sequence[Tensor | None]) -> Tensor:
    """The terms times the product of the factors, which are far smaller."""
    if not (given := [each for each in factors if each]):
        return terms
    return pointwise("mul", terms, functools.reduce(functools.partial(pointwise, "mul"), given))
