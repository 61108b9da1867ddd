"""Keeps a call's writes to its arguments from changing what it reads of other arguments.

Each call compares the arguments' address ranges. One that is only read, and may share memory with
a written one, is read through a copy.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from types import SimpleNamespace

import numpy as np

from compiler.errors import InputError
from compiler.ir.array_spec import ArraySpec
from compiler.runtime.arrays import Array, Library

_MOST_WORK = 100_000  # for NumPy's exact test, which can take exponential time
_REMEMBERED = 64  # sets of addresses that were found to be apart
_NONE: frozenset[int] = frozenset()


class OverlapCheck:
    """Finds, for each call of a program, the arguments that it must read through copies."""

    def __init__(
        self,
        arrays: Mapping[int, ArraySpec | None],
        written: Set[int],
        library: Library,
        is_read_after: Callable[[int, int], bool],
    ) -> None:
        """Takes the array arguments and their layouts, and those that are `written`, by position.

        `is_read_after` takes the positions of an argument and of a written one, and says whether
        the first is read after the second is written. A copy would then give other results than
        eager code does, so a call in which they share an element raises an error.
        """
        self._arrays, self._written, self._library = list(arrays), written, library
        self._address = library.address_reader()
        self._is_read_after = functools.cache(is_read_after)
        fixed = {n: spec for n, spec in arrays.items() if spec and not spec.symbols}
        self._ranges = {n: spec.byte_range for n, spec in fixed.items() if all(spec.shape)}
        self._varying = [place for place in arrays if place not in self._ranges]
        self._apart: set[object] = set()

    @property
    def is_needed(self) -> bool:
        return bool(self._written) and len(self._arrays) > 1

    def __call__(self, arguments: Sequence[Array]) -> frozenset[int]:
        """The positions of the arguments to copy for this call."""
        starts = (*map(self._address, map(arguments.__getitem__, self._arrays)),)
        varying = {place: self._library.byte_range(arguments[place]) for place in self._varying}
        if (key := (starts, *varying.values())) in self._apart:
            return _NONE
        bounds = zip(
            self._arrays, starts, map((self._ranges | varying).get, self._arrays), strict=True
        )
        ranges = ((start + own[0], start + own[1], n) for n, start, own in bounds if own and own[1])
        copied = set()
        for pair in _overlapping(ranges):
            for other, target in (pair, pair[::-1]):
                if target in self._written:
                    copied.add(other)
                    if other in self._written or self._is_read_after(other, target):
                        self._require_apart(target, other, arguments)
        if not copied:
            self._apart = self._apart | {key} if len(self._apart) < _REMEMBERED else {key}
        return frozenset(copied - self._written)

    def _require_apart(self, target: int, other: int, arguments: Sequence[Array]) -> None:
        """Raises `InputError` if two arguments share an element, or if that is too hard to tell.

        Overlapping ranges do not prove it: the column blocks of one matrix share no element.
        """
        outlines = (self._outline(arguments[place]) for place in (target, other))
        try:
            is_shared = np.shares_memory(*outlines, max_work=_MOST_WORK)  # type: ignore[arg-type, misc, unused-ignore]
        except np.exceptions.TooHardError:
            is_shared = True
        if is_shared:
            raise InputError(
                f"argument {target} is updated in place, and shares memory with argument {other}, "
                "which is then read or updated too: pass a copy of one"
            )

    def _outline(self, array: Array) -> np.ndarray[tuple[int, ...], np.dtype[np.generic]]:
        """A NumPy array at the same addresses. It is never read, so they may be a GPU's."""
        interface = {
            "shape": tuple(array.shape),
            "strides": tuple(stride * array.itemsize for stride in self._library.strides(array)),
            "typestr": f"|V{array.itemsize}",
            "data": (self._address(array), True),
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def _overlapping(ranges: Iterable[tuple[int, int, int]]) -> Iterator[tuple[int, int]]:
    """Yields the numbers of each pair of ranges that overlap. A range is (start, end, number)."""
    ordered = sorted(ranges)
    for place, (_, end, first) in enumerate(ordered):
        for later in range(place + 1, len(ordered)):
            start, _, second = ordered[later]
            if start >= end:
                break
            yield first, second
