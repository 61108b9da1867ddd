"""Partitions a model into regions, each of which becomes a fusion, and the library calls between.

The library calls, the matmuls, whole fusions and the scatters in place are the boundaries. Stage n
is the work before boundary n, and a region is a connected part of a stage. Arithmetic on
numbers goes before all stages where it can, so that it cuts no region. Last, `matmuls.py` moves
matmuls into the regions beside them.

A model thus becomes many small fusions, and not one large one. Its layers give equal regions, so
planning time grows with the kinds of layer and not with their number.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from compiler.ir.graph import Operation, Tensor, Value, as_tensor
from compiler.ir.model import (
    Model,
    base,
    elements,
    family,
    is_arithmetic,
    is_as_eager,
    is_padded,
    owner,
    written,
)
from compiler.ir.ops.imported import Family
from compiler.passes.bundles import MANY
from compiler.passes.model.matmuls import Dependences, gather_matmuls
from compiler.passes.model.region import BOUNDARIES, Group, Region

Part: TypeAlias = Region | Operation  # a region, or a library call

_ELEMENTWISE = {Family.POINTWISE, Family.MOVEMENT}
_TAKING_VIEWS = (Family.MATMUL, Family.FUSION)
_NEAR = 4  # stages by which work may move to share a kernel. Further would cost memory.


@dataclass(frozen=True)
class Partition:
    """A model, with its regions and its library calls in the order in which they run."""

    model: Model
    parts: list[Part]

    @property
    def regions(self) -> list[Region]:
        return [each for each in self.parts if isinstance(each, Region)]

    @property
    def calls(self) -> list[Operation]:
        return [each for each in self.parts if isinstance(each, Operation)]


def partition(model: Model) -> Partition:
    return Partition(model, _Partitioner(model).parts())


def _prologue(model: Model) -> list[Operation]:
    """The arithmetic that needs only numbers which are given, and which nothing writes to."""
    changed, known, found = model.changed(), set(model.inputs), []
    for op in filter(is_arithmetic, model.body):
        if known.issuperset(op.inputs) and changed.isdisjoint(
            map(owner, (*op.inputs, *op.outputs))
        ):
            known.update(op.outputs)
            found.append(op)
    return found


def _is_boundary(op: Operation) -> bool:
    return family(op) in BOUNDARIES


def _is_source(value: Value) -> bool:
    return value.definition is not None and family(value.definition) is Family.SOURCE


def _join_alike(groups: list[Group]) -> list[Group]:
    """Merges the groups of a stage that do the same to many tensors, so that they share launches.

    An optimizer has one for each parameter. Those that update their inputs are merged however few
    they are, since those are often tiny: each BatchNorm counts its batches so.
    """
    alike: dict[Hashable, list[Group]] = {}
    for group in groups:
        alike.setdefault((group.stage, group.outline or group), []).append(group)
    merged = set[Group]()
    for first, *others in alike.values():
        if Family.UPDATE in map(family, first.operations) or len(others) + 1 >= MANY:
            first.operations += (op for each in others for op in each.operations)
            merged.update(others)
    return [each for each in groups if each not in merged]


def _makers_of_stored(op: Operation, stage: int, groups: list[Group]) -> list[Group]:
    """The elementwise groups just before a scatter in place whose results it stores."""
    if family(op) is not Family.STORE:
        return []
    made = {base(each).definition for each in op.inputs}
    near = (each for each in groups if each.stage == stage and made.intersection(each.operations))
    return [each for each in near if {*map(family, each.operations)} <= _ELEMENTWISE]


class _Partitioner:
    """Assigns each operation a stage, and then groups the operations of each stage into regions."""

    def __init__(self, model: Model) -> None:
        self.places = {op: place for place, op in enumerate(model.body)}
        self.readers, self.returned = model.readers(), set(map(base, model.outputs))
        self.prologue = _prologue(model)
        self.stages = dict.fromkeys(self.prologue, -1)
        self.boundaries = [op for op in model.body if _is_boundary(op) and op not in self.stages]
        self.stages |= {op: stage for stage, op in enumerate(self.boundaries)}
        self.work = [
            op
            for op in model.body
            if family(op) not in (*BOUNDARIES, Family.VIEW)
            and (family(op) is not Family.SOURCE or self._is_stored(op.output))
        ]
        self.writers = {owner(each): op for op in model.body for each in written(op)}
        self.earlier_readers: dict[Operation, list[Operation]] = {}
        for op in (*self.boundaries, *self.work):
            for writer in self._later_writers(op):
                self.earlier_readers.setdefault(writer, []).append(op)
        self._assign_stages(model)

    def _is_stored(self, source: Value) -> bool:
        readers = (each for each in self.readers.get(source, ()) if _is_boundary(each))
        return source in self.returned or any(family(op) is not Family.STORE for op in readers)

    def _later_writers(self, op: Operation) -> list[Operation]:
        writers = filter(None, (self.writers.get(owner(each)) for each in op.inputs))
        return [each for each in writers if self.places[each] > self.places[op]]

    def _before(self, op: Operation, among: Iterable[Operation] = ()) -> set[Operation]:
        """The operations that one must follow, apart from those in `among`."""
        makers = (each.definition for each in map(base, op.inputs) if not _is_source(each))
        return {*filter(None, makers), *self.earlier_readers.get(op, ())}.difference(among)

    def _after(self, op: Operation) -> list[Operation]:
        """The operations that must follow one."""
        readers = (each for result in op.outputs for each in self.readers.get(result, ()))
        return [*readers, *self._later_writers(op)]

    def _earliest(self, op: Operation, among: Iterable[Operation] = ()) -> int:
        """The first stage that an operation may run in.

        The reader of a padded result waits one more stage, since it is quicker to read padded rows
        again than to sum unaligned ones in the kernel that makes them.
        """
        return max(
            (
                self.stages[each] + (_is_boundary(each) or is_padded(each.outputs[0]))
                for each in self._before(op, among)
            ),
            default=0,
        )

    def _assign_stages(self, model: Model) -> None:
        """Gives each operation its stage.

        Elementwise work waits for its first reader, with which it may then share a kernel.
        """
        stages, boundaries = self.stages, set(self.boundaries)
        # The stage that each would be in, if nothing moved.
        passed = itertools.accumulate((op in boundaries for op in model.body), initial=0)
        positions = dict(zip(model.body, passed, strict=False))

        def latest(op: Operation) -> int | None:
            return min((stages[each] for each in self._after(op) if each in stages), default=None)

        for op in reversed(self.work):
            if (stage := latest(op)) is not None:
                stages[op] = min(stage, positions[op]) if family(op) is Family.REDUCTION else stage
        # What no boundary needs goes as early as it can, which frees its operands.
        loose = [op for op in self.work if op not in stages]
        for op in loose:
            # Counters that nothing else reads go last, where they can share a kernel.
            is_counter = family(op) is Family.UPDATE and elements(op.output) == 1
            is_counter = is_counter and self.readers.get(base(op.inputs[-1])) == [op]
            stages[op] = len(self.boundaries) + 1 if is_counter else self._earliest(op)
        for op in reversed(loose):
            is_wanted = not self.returned.isdisjoint(op.outputs)
            if not is_wanted and family(op) not in (Family.REDUCTION, Family.UPDATE):
                stages[op] = latest(op) or stages[op]

    def _connected(self) -> list[Group]:
        """Groups the operations of each stage that pass on a result, or share an operand.

        An operand of one element joins nothing, unless some operation writes to it.
        """
        groups: dict[Operation, Group] = {}
        holders: dict[tuple[int, Value], Operation] = {}
        for op in self.work:
            stage = self.stages[op]
            own = groups[op] = Group(stage, [op])
            bases = [each for each in map(base, op.inputs) if not _is_source(each)]
            shared = [each for each in bases if elements(each) > 1 or owner(each) in self.writers]
            made = (each.definition for each in bases)
            others = [holders.setdefault((stage, owner(each)), op) for each in shared]
            for other in (groups.get(each) for each in (*others, *made) if each):
                if other and other is not own and other.stage == stage:
                    own, other = sorted((own, other), key=lambda each: -len(each.operations))
                    own.operations += other.operations
                    groups.update(dict.fromkeys(other.operations, own))
        return sorted(dict.fromkeys(groups.values()), key=lambda group: group.stage)

    def _join_siblings(self, groups: list[Group]) -> list[Group]:
        """Moves a group into a slightly earlier one that reads or makes its large operand.

        Two gradients of one matmul, say, are wanted at different times but read the same tensor.
        """
        holders: dict[Value, Group] = {}
        joined = []
        for group in groups:
            size = group.size
            large = [each for each in group.bases if 2 * elements(each) > size > 1]
            earliest = max(self._earliest(op, group.operations) for op in group.operations)
            first = max(earliest, group.stage - _NEAR)
            others = (holders.get(each) for each in large if not _is_source(each))
            other = next((each for each in others if each and first <= each.stage), None)
            if other and self._follows_only(group, other):
                other.operations += group.operations
                self.stages.update(dict.fromkeys(group.operations, other.stage))
            else:
                joined.append(other := group)
            results = (each for op in group.operations for each in op.outputs)
            holders.update(dict.fromkeys([*large, *results], other))
        return joined

    def _follows_only(self, group: Group, other: Group) -> bool:
        """Whether `group` depends on nothing from `other`'s stage on, apart from `other`."""
        own = {*group.operations, *other.operations}
        before = (each for op in group.operations for each in self._before(op, own))
        return all(self.stages[each] < other.stage for each in before)

    def parts(self) -> list[Part]:
        groups = self._join_siblings(self._connected())
        for op in (*self.prologue, *self.boundaries):
            makers = _makers_of_stored(op, self.stages[op], groups)
            groups = [each for each in groups if each not in makers] if makers else groups
            own = [*(each for group in makers for each in group.operations), op]
            groups.append(Group(self.stages[op], own, is_boundary=True))
        dependences = Dependences(self.readers, self.returned, self._before, self._after)
        groups = _join_alike(gather_matmuls(groups, dependences))
        return [
            group.operations[0] if group.operations[0].is_extern else self._region(group)
            for group in sorted(groups, key=lambda group: group.position)
        ]

    def _region(self, group: Group) -> Region:
        own = set(group.operations)
        operations, inputs = dict[Operation, None](), dict[Value, None]()

        def reach(value: Value, is_factor: bool) -> Iterator[Operation]:
            """Yields the views and sources that lead to an operand, and notes the region's inputs.

            A matmul takes a view of another region's tensor as an input. The region makes all else.
            """
            maker, is_view = value.definition, isinstance(value, Tensor) and value.is_view
            is_given = is_factor and is_as_eager(value) and base(value).definition not in own
            if maker and is_view and not is_given:
                yield from reach(maker.inputs[0], is_factor)
                yield maker
            elif maker and _is_source(value) and not is_factor:
                yield maker
            elif maker not in own:
                inputs[value] = None

        for op in sorted(own, key=self.places.__getitem__):
            for operand in op.inputs:
                operations.update(dict.fromkeys(reach(operand, family(op) in _TAKING_VIEWS)))
            operations[op] = None
        outputs = [
            as_tensor(result)
            for op in operations
            for result in (op.outputs if op in own else ())
            if result in self.returned or not own.issuperset(self.readers.get(result, ()))
        ]
        return Region(list(operations), list(inputs), outputs)
