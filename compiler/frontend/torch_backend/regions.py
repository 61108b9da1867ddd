"""Cuts a program into regions, each of which becomes a fusion, and PyTorch's calls between them.

PyTorch's calls and the matmuls keep their order, and are the boundaries. Stage n is the work before
boundary n, and a region is a connected part of a stage.

A model thus becomes many small fusions, and not one large one. Its layers give equal regions, so
planning time grows with the kinds of layer and not with their number.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from compiler.frontend.torch_backend.program import Call, Kind, Program, Var, readers_of

_BOUNDARIES = (Kind.PYTORCH, Kind.MATMUL)
_MOST_COUNTERS = 16  # in one kernel
_NEAR = 4  # stages by which work may move to share a kernel. Further would cost memory.


@dataclass(eq=False)
class Region:
    """The calls that become one fusion, and the variables that it reads and stores."""

    calls: list[Call]  # with the views and the sources that they read, which others may have too
    inputs: list[Var]
    outputs: list[Var]


@dataclass(eq=False)
class _Group:
    """The calls of a region that is still being formed."""

    stage: int
    calls: list[Call] = field(default_factory=list)

    @property
    def bases(self) -> dict[Var, None]:
        return {operand.base: None for call in self.calls for operand in call.operands}

    @property
    def size(self) -> int:
        return max(var.size for call in self.calls for var in (*call.operands, *call.results))


def cut(program: Program) -> list[Region | Call]:
    """The regions and PyTorch's calls, in the order in which they run."""
    return _Cutter(program).steps()


def _is_source(var: Var) -> bool:
    return var.call is not None and var.call.kind is Kind.SOURCE


def _join_counters(groups: list[_Group]) -> list[_Group]:
    """Merges the groups of a stage that only update one element, since none is worth a launch.

    Each BatchNorm counts its batches in this way, and Adam its steps.
    """
    joined, latest = [], dict[int, tuple[_Group, int]]()
    for group in groups:
        is_counter = group.size == 1 and any(each.kind is Kind.UPDATE for each in group.calls)
        other, count = latest.get(group.stage, (group, _MOST_COUNTERS))
        if is_counter and count < _MOST_COUNTERS:
            other.calls += group.calls
            latest[group.stage] = other, count + 1
            continue
        joined.append(group)
        latest |= {group.stage: (group, 1)} if is_counter else {}
    return joined


class _Cutter:
    """Assigns each call a stage, and then groups the calls of each stage into regions."""

    def __init__(self, program: Program) -> None:
        self.places = {call: place for place, call in enumerate(program.calls)}
        self.readers, self.returned = readers_of(program.calls), set[Var]()
        self.returned.update(each.base for each in program.returned())
        self.boundaries = [call for call in program.calls if call.kind in _BOUNDARIES]
        self.stages = {call: stage for stage, call in enumerate(self.boundaries)}
        self.work = [
            call
            for call in program.calls
            if call.kind not in (*_BOUNDARIES, Kind.VIEW)
            and (call.kind is not Kind.SOURCE or self._is_stored(call.result))
        ]
        self.writers = {each.memory: call for call in program.calls for each in call.written}
        self.earlier_readers: dict[Call, list[Call]] = {call: [] for call in self.writers.values()}
        for call in (*self.boundaries, *self.work):
            for writer in self._later_writers(call):
                self.earlier_readers[writer].append(call)
        self._assign_stages(program)

    def _is_stored(self, source: Var) -> bool:
        readers = self.readers.get(source, ())
        return source in self.returned or any(each.kind in _BOUNDARIES for each in readers)

    def _later_writers(self, call: Call) -> list[Call]:
        writers = filter(None, (self.writers.get(each.memory) for each in call.operands))
        return [each for each in writers if self.places[each] > self.places[call]]

    def _before(self, call: Call, among: Iterable[Call] = ()) -> set[Call]:
        """The calls that a call must follow, apart from those in `among`."""
        makers = (each.base.call for each in call.operands if not _is_source(each.base))
        return {*filter(None, makers), *self.earlier_readers.get(call, ())}.difference(among)

    def _earliest(self, call: Call, among: Iterable[Call] = ()) -> int:
        """The first stage that a call may run in.

        The reader of a padded result waits one more stage, since it is quicker to read padded rows
        again than to sum unaligned ones in the kernel that makes them.
        """
        return max(
            (
                self.stages[each] + (each.kind in _BOUNDARIES or each.result.is_padded)
                for each in self._before(call, among)
            ),
            default=0,
        )

    def _assign_stages(self, program: Program) -> None:
        """Gives each call its stage.

        Elementwise work waits for its first reader, with which it may then share a kernel.
        """
        stages, position, positions = self.stages, 0, {}
        for call in program.calls:
            positions[call], position = position, position + (call.kind in _BOUNDARIES)

        def latest(call: Call) -> int | None:
            readers = (each for result in call.results for each in self.readers.get(result, ()))
            followers = (*readers, *self._later_writers(call))
            return min((stages[each] for each in followers if each in stages), default=None)

        for call in reversed(self.work):
            if (stage := latest(call)) is not None:
                stages[call] = min(stage, positions[call]) if call.kind is Kind.REDUCTION else stage
        # What no boundary needs goes as early as it can, which frees its operands.
        loose = [call for call in self.work if call not in stages]
        for call in loose:
            # Counters go last, where they can share a kernel.
            is_counter = call.kind is Kind.UPDATE and call.result.size == 1
            stages[call] = len(self.boundaries) + 1 if is_counter else self._earliest(call)
        for call in reversed(loose):
            is_wanted = not self.returned.isdisjoint(call.results)
            if not is_wanted and call.kind not in (Kind.REDUCTION, Kind.UPDATE):
                stages[call] = latest(call) or stages[call]

    def _connected(self) -> list[_Group]:
        """Groups the calls of each stage that pass on a result, or share an operand.

        An operand of one element joins nothing, unless some call writes to it.
        """
        groups: dict[Call, _Group] = {}
        holders: dict[tuple[int, Var], Call] = {}
        for call in self.work:
            stage = self.stages[call]
            own = groups[call] = _Group(stage, [call])
            bases = [each.base for each in call.operands if not _is_source(each.base)]
            shared = [each for each in bases if each.size > 1 or each.memory in self.writers]
            made = (each.call for each in bases)
            others = [holders.setdefault((stage, each.memory), call) for each in shared]
            for other in (groups.get(each) for each in (*others, *made) if each):
                if other and other is not own and other.stage == stage:
                    own, other = sorted((own, other), key=lambda each: -len(each.calls))
                    own.calls += other.calls
                    groups.update(dict.fromkeys(other.calls, own))
        return sorted(dict.fromkeys(groups.values()), key=lambda group: group.stage)

    def _join_siblings(self, groups: list[_Group]) -> list[_Group]:
        """Moves a group into a slightly earlier one that reads or makes its large operand.

        Two gradients of one matmul, say, are wanted at different times but read the same tensor.
        """
        holders: dict[Var, _Group] = {}
        joined = []
        for group in groups:
            large = [each for each in group.bases if 2 * each.size > group.size > 1]
            earliest = max(self._earliest(call, group.calls) for call in group.calls)
            first = max(earliest, group.stage - _NEAR)
            others = (holders.get(each) for each in large if not _is_source(each))
            other = next((each for each in others if each and first <= each.stage), None)
            if other and self._follows_only(group, other):
                other.calls += group.calls
                self.stages.update(dict.fromkeys(group.calls, other.stage))
            else:
                joined.append(other := group)
            results = (each for call in group.calls for each in call.results)
            holders.update(dict.fromkeys([*large, *results], other))
        return joined

    def _follows_only(self, group: _Group, other: _Group) -> bool:
        """Whether `group` depends on nothing from `other`'s stage on, apart from `other`."""
        own = {*group.calls, *other.calls}
        before = (each for call in group.calls for each in self._before(call, own))
        return all(self.stages[each] < other.stage for each in before)

    def _take_matmul(self, group: _Group) -> Call | None:
        """The last matmul that an elementwise group reads, if the group can be its epilogue."""
        matmuls = [v.call for v in group.bases if v.call and v.call.kind is Kind.MATMUL]
        if not matmuls or any(call.kind is not Kind.POINTWISE for call in group.calls):
            return None
        matmul = max(matmuls, key=self.stages.__getitem__)
        others = [each for each in self.readers[matmul.result] if each not in group.calls]
        is_free = all(self.stages[r] + (r.kind in _BOUNDARIES) > group.stage for r in others)
        is_near = group.stage - self.stages[matmul] <= _NEAR and not self._later_writers(matmul)
        return matmul if is_free and is_near and group.size == matmul.result.size else None

    def steps(self) -> list[Region | Call]:
        groups = _join_counters(self._join_siblings(self._connected()))
        taken = set()
        for group in reversed(groups):
            if (matmul := self._take_matmul(group)) and matmul not in taken:
                taken.add(matmul)
                group.calls.append(matmul)
                self.stages[matmul] = group.stage
        groups += [
            _Group(self.stages[call], [call]) for call in self.boundaries if call not in taken
        ]
        return [
            group.calls[0] if group.calls[0].kind is Kind.PYTORCH else self._region(group)
            for group in sorted(groups, key=lambda group: group.stage)
        ]

    def _region(self, group: _Group) -> Region:
        own, calls, inputs = set(group.calls), dict[Call, None](), dict[Var, None]()

        def reach(var: Var, is_factor: bool) -> Iterator[Call]:
            """Yields the views and sources that lead to an operand, and notes the region's inputs.

            A matmul takes a view as an input. For any other call, the region makes the view.
            """
            if var.viewed and var.call and not (is_factor and var.is_as_eager):
                yield from reach(var.viewed, is_factor)
                yield var.call
            elif var.call and _is_source(var) and not is_factor:
                yield var.call
            elif var.call not in own:
                inputs[var] = None

        for call in sorted(own, key=self.places.__getitem__):
            for operand in call.operands:
                calls.update(dict.fromkeys(reach(operand, call.kind is Kind.MATMUL)))
            calls[call] = None
        outputs = [
            result
            for call in calls
            for result in (call.results if call in own else ())
            if result in self.returned or not own.issuperset(self.readers.get(result, ()))
        ]
        return Region(list(calls), list(inputs), outputs)
