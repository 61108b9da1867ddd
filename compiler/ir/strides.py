"""Makes and compares the strides of arrays. All of them count elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from compiler.ir.sizes import example, round_up, typical

Strides: TypeAlias = tuple[int, ...]

_LINE_BYTES, _SECTOR_BYTES, _LEAST_BYTES = 128, 32, 16


def order_of(strides: Sequence[int]) -> tuple[int, ...]:
    """The axes in their order in memory, from the outermost. This records no guard."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -example(strides[axis])))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Strides:
    """The strides with no gaps, for axes in this order from the outermost, or else row-major."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def same_strides(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two arrays' strides are equal, apart from axes of size 1, where a stride is moot."""
    return all(a == b or size == 1 for size, a, b in zip(shape, first, second, strict=True))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return same_strides(shape, strides, dense_strides(shape, order_of(strides)))


def padded_length(length: int, itemsize: int) -> int:
    """The stride to give rows that we lay out for TMA: a whole number of cache lines.

    A short row is only given whole sectors, or the least that TMA takes, if lines would add over a
    third to it.
    """
    size = typical(length) * itemsize
    unit = _LINE_BYTES
    if 3 * round_up(size, _LINE_BYTES) > 4 * round_up(size, _SECTOR_BYTES):
        unit = _LEAST_BYTES if size <= _LEAST_BYTES else _SECTOR_BYTES
    return round_up(length, unit // itemsize)
