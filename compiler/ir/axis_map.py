"""The axis map, which says how the axes of a segment's tensors correspond, and so what may fuse.

`AxisMap` pairs a tensor's axes with a reference's, across permutations and reshapes. That gives
every tensor an index in the same loop variables. `Reads` then follows those indices back through
the ops, to check that a thread needs only what it has computed itself.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from compiler.ir.access import feeding_axes, reshape_groups
from compiler.ir.domain import Axes, AxisPairs, IterDomain, LoopDomain, real_axes
from compiler.ir.elements import Element, plan_elements
from compiler.ir.graph import Operation, Tensor
from compiler.ir.solver import Solution, flatten

Alignment = tuple[LoopDomain, AxisPairs]  # a loop domain, and its loop for each reference axis


class AxisMap:
    """A union-find of axes, which unites each axis with those of its size that it feeds."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self._parents: AxisPairs = {}  # the root of each tree is the origin of its axes
        for op in operations:
            for place in (n for n, value in enumerate(op.inputs) if isinstance(value, Tensor)):
                for axis, fed in feeding_axes(op, place).items():
                    if axis.size == fed.size:
                        self._unite(axis, fed)

    def align(self, tensor: Tensor, wanted: Axes, unwanted: Axes = ()) -> Alignment | None:
        """Makes a loop domain for a tensor, with one loop for each of the `wanted` axes.

        Axes that feed each other are paired first, and the rest in their order, as by a reshape.
        Returns None if that fails, or if the tensor has one of the `unwanted` axes.
        """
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

    def are_united(self, first: IterDomain, second: IterDomain) -> bool:
        return self._origin(first) is self._origin(second)

    def _unite(self, first: IterDomain, second: IterDomain) -> None:
        if (kept := self._origin(first)) is not (joining := self._origin(second)):
            self._parents[joining] = kept

    def _origin(self, axis: IterDomain) -> IterDomain:
        while axis in self._parents:
            parent = self._parents[axis]
            self._parents[axis] = self._parents.get(parent, parent)  # so that chains stay short
            axis = parent
        return axis

    def _by_origin(self, axes: Sequence[IterDomain]) -> AxisPairs:
        """Maps each origin to its axis. It leaves out an origin of several axes, as in x + x.T."""
        origins = list(map(self._origin, axes))
        return {o: axis for o, axis in zip(origins, axes, strict=True) if origins.count(o) == 1}


class Reads:
    """The elements of each tensor that are read in one iteration of a shared loop nest.

    Comparing a reader's index with its producer's shows whether one thread does both, and so
    whether the tensor can stay in registers. Where it cannot, the segmenter has to cut.
    """

    def __init__(self, positions: Mapping[Tensor, Solution]) -> None:
        """`positions` gives the element that the iteration computes of each tensor in the nest."""
        self._positions, shared = positions, Solution({})
        for position in positions.values():
            shared.indices.update(position.indices)
            shared.parts.update(position.parts)
        self._elements: dict[Tensor, list[Element]] = {}
        results = [Element.at(tensor, each.indices) for tensor, each in positions.items()]
        for step in plan_elements(results, shared):
            self._elements.setdefault(step.element.tensor, []).append(step.element)

    def are_only_at(self, tensor: Tensor, position: Solution) -> bool:
        """Whether the iteration reads no element of `tensor` but the one at `position`."""
        own, axes = Element.at(tensor, position.indices).index, tensor.axes
        others = (each.index for each in self._elements.get(tensor, ()) if each.index != own)
        return all(flatten(index, axes) == flatten(own, axes) for index in others)

    def are_only_where_written(self, target: Tensor, update: Tensor) -> bool:
        """Whether an input is read only at the address to which its update is written."""
        written = Element.at(update, self._positions[update].indices).address
        return all(each.address == written for each in self._elements.get(target, ()))


def _regroup(loop: LoopDomain, old: Axes, new: Axes) -> list[IterDomain] | None:
    """Merges the `old` loops and splits them to the sizes of `new`. Returns None if it cannot."""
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
