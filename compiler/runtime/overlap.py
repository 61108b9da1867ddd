"""Tells whether an input that is updated in place may share memory with another input."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from compiler.ir.graph import Fusion
from compiler.passes.concretize import ArraySpec
from compiler.runtime.arguments import Call


def overlap_check(fusion: Fusion, call: Call) -> Callable[[Sequence[object]], bool] | None:
    """A test for each call of this kind, or None if none is needed. It compares address ranges."""
    targets = set(fusion.updates().values())
    ranges = [
        (place, *_byte_range(spec), value in targets)
        for place, (value, spec) in enumerate(zip(fusion.inputs, call.arguments, strict=True))
        if isinstance(spec, ArraySpec) and 0 not in spec.shape
    ]
    if not targets or len(ranges) < 2:
        return None
    address = call.library.address_reader()

    def overlaps(arguments: Sequence[object]) -> bool:
        placed = []
        for place, low, high, is_written in ranges:
            start = address(arguments[place])
            placed.append((start + low, start + high, is_written))
        placed.sort()
        read_end = written_end = 0
        for low, high, is_written in placed:
            if low < written_end or (is_written and low < read_end):
                return True
            if is_written:
                written_end = high
            elif high > read_end:
                read_end = high
        return False

    return overlaps


def _byte_range(spec: ArraySpec) -> tuple[int, int]:
    reaches = [(size - 1) * stride for size, stride in zip(spec.shape, spec.strides, strict=True)]
    low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + 1
    return low * spec.dtype.itemsize, high * spec.dtype.itemsize
