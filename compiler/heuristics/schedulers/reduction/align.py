"""Pairs a tensor's axes with those of a reduction, across permutations and reshapes.

Any pairing gives right values, or else lowering refuses it. A good one lets each thread find in
its own registers the row that it needs.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from compiler.ir.access import feeding_axes, reshape_groups
from compiler.ir.domain import Axes, AxisPairs, IterDomain, LoopDomain, real_axes
from compiler.ir.graph import Fusion, Tensor

Alignment = tuple[LoopDomain, AxisPairs]  # fresh loops, and the one for each axis of the reduction


class Aligner:
    def __init__(self, fusion: Fusion) -> None:
        self._parents: AxisPairs = {}  # axes that feed each other lead to the same one
        for op in fusion.operations():
            for place in (n for n, value in enumerate(op.inputs) if isinstance(value, Tensor)):
                for axis, fed in feeding_axes(op, place).items():
                    if axis.size == fed.size and self._origin(fed) is not self._origin(axis):
                        self._parents[self._origin(fed)] = self._origin(axis)

    def align(self, tensor: Tensor, wanted: Axes, unwanted: Axes = ()) -> Alignment | None:
        """Axes that feed each other are paired first, and the rest as by a reshape."""
        loop = LoopDomain.over(tensor.logical)
        own = real_axes(tensor.logical)
        ours, theirs = self._by_origin(own), self._by_origin((*wanted, *unwanted))
        pairs = {theirs[origin]: axis for origin, axis in ours.items() if origin in theirs}
        if any(axis in pairs for axis in unwanted):
            return None
        old = tuple(axis for axis in own if axis not in pairs.values())
        new = tuple(axis for axis in wanted if axis not in pairs)
        for mine, others in reshape_groups(old, new):
            made = _regroup(loop, old[mine], new[others])
            if made is None:
                return None
            pairs.update(zip(new[others], made, strict=True))
        return loop, pairs

    def _origin(self, axis: IterDomain) -> IterDomain:
        while axis in self._parents:
            parent = self._parents[axis]
            self._parents[axis] = self._parents.get(parent, parent)  # so that chains stay short
            axis = parent
        return axis

    def _by_origin(self, axes: Sequence[IterDomain]) -> AxisPairs:
        """In x + x.T both axes have one origin, which then tells nothing."""
        counts = Counter(map(self._origin, axes))
        return {self._origin(axis): axis for axis in axes if counts[self._origin(axis)] == 1}


def _regroup(loop: LoopDomain, old: Axes, new: Axes) -> list[IterDomain] | None:
    sizes = [axis.known_size for axis in new]
    if math.prod(axis.known_size for axis in old) != math.prod(sizes) or bool(old) != bool(new):
        return None
    if len(old) == len(new) <= 1:
        return list(old)
    if 0 in sizes or len({axis.is_reduction() for axis in old}) > 1:
        return None
    made = [loop.merge_axes(old)]
    for size in sizes[:0:-1]:
        made[:1] = loop.split_axis(made[0], size)
    return made
