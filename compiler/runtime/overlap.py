"""Tells whether an input that is updated in place may share memory with another input."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from compiler.errors import InputError
from compiler.ir.graph import Fusion, span_of
from compiler.passes.concretize import ArraySpec
from compiler.runtime.arguments import Call

_MOST_WORK = 100_000  # for NumPy's exact test, which can take exponential time


def overlap_check(
    fusion: Fusion, call: Call, is_read_after: Callable[[int, int], bool]
) -> Callable[[Sequence[object]], bool] | None:
    """A test of address ranges for each call of this kind, or None if none is needed.

    Updating from copies lets every read see the old values. The test raises where that would not
    do: if two inputs that share an element are both written, or one is read after the other is.
    """
    targets = set(fusion.updates().values())
    specs = {
        place: spec
        for place, spec in enumerate(call.arguments)
        if isinstance(spec, ArraySpec) and 0 not in spec.shape
    }
    if not targets or len(specs) < 2:
        return None
    ranges = [(place, *byte_range(spec)) for place, spec in specs.items()]
    written = {place for place in specs if fusion.inputs[place] in targets}
    address, is_read_after = call.library.address_reader(), functools.cache(is_read_after)

    def overlaps(arguments: Sequence[object]) -> bool:
        starts = {place: address(arguments[place]) for place in specs}
        found = False
        for pair in overlapping((starts[n] + low, starts[n] + high, n) for n, low, high in ranges):
            for read, target in (pair, pair[::-1]):
                if target in written:
                    found = True
                    if read in written or is_read_after(read, target):
                        _require_apart(target, read, specs, starts)
        return found

    return overlaps


def overlapping(ranges: Iterable[tuple[int, int, int]]) -> Iterator[tuple[int, int]]:
    """Each range is a start, an end and a number. Gives the numbers of each two that overlap."""
    ordered = sorted(ranges)
    for place, (_, end, first) in enumerate(ordered):
        for later in range(place + 1, len(ordered)):
            start, _, second = ordered[later]
            if start >= end:
                break
            yield first, second


def byte_range(spec: ArraySpec) -> tuple[int, int]:
    """From the address of its first element."""
    low, high = span_of(spec.shape, spec.strides)
    return low * spec.dtype.itemsize, high * spec.dtype.itemsize


def _require_apart(
    target: int, other: int, specs: dict[int, ArraySpec], starts: dict[int, int]
) -> None:
    """Ranges also overlap for the column blocks of one matrix, which share no element."""

    def outline(place: int) -> np.ndarray[tuple[int, ...], np.dtype[np.generic]]:
        """An array that is never read, so its memory may be a GPU's."""
        spec, itemsize = specs[place], specs[place].dtype.itemsize
        interface = {
            "shape": spec.shape,
            "strides": tuple(stride * itemsize for stride in spec.strides),
            "typestr": f"<u{itemsize}",
            "data": (starts[place], True),
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    try:
        is_shared = np.shares_memory(outline(target), outline(other), max_work=_MOST_WORK)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        is_shared = True
    if is_shared:
        raise InputError(
            f"argument {target} is updated in place, and shares memory with argument {other}, "
            "which is then read or updated too: pass a copy of one"
        )
