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

Alignment = tuple[LoopDomain, AxisPairs]  # fresh loops, and the one for each axis of the reference


class AxisMap:
    """The classes of axes that feed each other, as a union-find."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self._parents: AxisPairs = {}  # axes that feed each other lead to the same one
        for op in operations:
            for place in (n for n, value in enumerate(op.inputs) if isinstance(value, Tensor)):
                for axis, fed in feeding_axes(op, place).items():
                    if axis.size == fed.size:
                        self._unite(axis, fed)

    def align(self, tensor: Tensor, wanted: Axes, unwanted: Axes = ()) -> Alignment | None:
        """Pairs a tensor with the `wanted` axes, unless it has one of the `unwanted` ones.

        Axes that feed each other are paired first, and the rest in their order, as by a reshape.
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
        """In x + x.T both axes have one origin, which then tells nothing."""
        origins = list(map(self._origin, axes))
        return {o: axis for o, axis in zip(origins, axes, strict=True) if origins.count(o) == 1}


class Reads:
    """The elements of every tensor that one iteration needs, of loops that some tensors share."""

    def __init__(self, positions: Mapping[Tensor, Solution]) -> None:
        """`positions` has the element of each of those tensors that the iteration computes."""
        self._positions, shared = positions, Solution({})
        for position in positions.values():
            shared.indices.update(position.indices)
            shared.parts.update(position.parts)
        self._elements: dict[Tensor, list[Element]] = {}
        results = [Element.at(tensor, each.indices) for tensor, each in positions.items()]
        for step in plan_elements(results, shared):
            self._elements.setdefault(step.element.tensor, []).append(step.element)

    def are_only_at(self, tensor: Tensor, position: Solution) -> bool:
        own = flatten(Element.at(tensor, position.indices).index, tensor.axes)
        return all(flatten(e.index, tensor.axes) == own for e in self._elements.get(tensor, ()))

    def are_only_where_written(self, target: Tensor, update: Tensor) -> bool:
        """Whether an input is read only at the address to which its update is written."""
        written = Element.at(update, self._positions[update].indices).address
        return all(each.address == written for each in self._elements.get(target, ()))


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
