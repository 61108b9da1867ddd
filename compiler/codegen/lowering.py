"""Lowers a scheduled fusion to stages, and refuses a schedule that would change a value.

Outputs, reductions and tensors with a memory type are staged. Every other tensor is computed where
it is used, at its reader's index, so that data movement is only index arithmetic.
"""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from compiler.codegen.limits import check_buffers, check_unrolling, launch_dimensions
from compiler.codegen.persistence import PersistentBuffers
from compiler.codegen.slabs import plan_slabs
from compiler.codegen.stages import (
    COORDINATES,
    Buffer,
    Loop,
    Slab,
    Stage,
    coordinate,
    first_unrolled,
    serial_axes,
    spread_axes,
)
from compiler.errors import ScheduleError
from compiler.ir.domain import (
    BLOCK,
    CLUSTER,
    GRID,
    IterDomain,
    LoopDomain,
    ParallelType,
    Resize,
    real_axes,
)
from compiler.ir.elements import Element, Step, follow_path
from compiler.ir.graph import Fusion, MemoryType, SharedTranspose, Tensor, Value
from compiler.ir.index import ZERO, Index, Predicate, Variable
from compiler.ir.indirect import bounds_of_range, with_lookups
from compiler.ir.ops.record import Table
from compiler.ir.printer import value_names
from compiler.ir.sizes import plain
from compiler.ir.solver import Solution, solve_for_loops, solve_from_loops

_PREFIXES = {ParallelType.serial: "i", ParallelType.unroll: "u", ParallelType.vectorize: "v"}


@dataclass(frozen=True)
class Lowered:
    """A kernel as a list of loop nests, with the shape of its launch."""

    stages: list[Stage]  # each after those that it reads
    dimensions: dict[ParallelType, int]  # of the launch
    cluster: int
    persistent_bytes: int  # of shared memory, with the slabs
    slabs: list[Slab]


def lower(fusion: Fusion, is_proven: bool) -> Lowered:
    """Lowers a scheduled fusion to stages.

    `is_proven` says that the axis map has shown that each thread needs only its own elements, which
    a scheduler knows before it makes any loops. For a manual schedule, that is checked here by
    comparing each reader's index with its producer's.
    """
    return _Lowering(fusion, is_proven).run()


class _Lowering:
    """Builds the stages backward, from the outputs to the staged tensors that they read."""

    def __init__(self, fusion: Fusion, is_proven: bool) -> None:
        self.names, self.is_proven = value_names(fusion), is_proven
        self.numbers, self.updates = itertools.count(), fusion.updates()
        operations, self.stored = fusion.operations(), set(fusion.outputs)
        read = {value for operation in operations for value in operation.inputs}
        computed = [op.output for op in operations if isinstance(op.output, Tensor)]
        computed = [tensor for tensor in computed if tensor.size]
        self.buffered = {t: None for t in computed if (t.is_reduction or t.memory) and t in read}
        # Old values may be read only in the nest that writes over them.
        old = set[Value](() if is_proven else self.updates.values())
        for op in operations if old else ():
            if old.intersection(op.read_inputs) and not op.is_reduction:
                old.add(op.output)
        for tensor in [each for each in self.buffered if each in old and _is_movable(each)]:
            self._compute_where_used(tensor)
        self.outputs = [t for t in computed if t in self.stored and t not in self.buffered]
        staged = [*self.buffered, *self.outputs]
        for tensor in staged:
            _check(self.names[tensor], tensor.loop)
        self.dimensions = launch_dimensions(axis for t in staged for axis in spread_axes(t.loop))
        self.persistent_buffers = PersistentBuffers(self.names, self.dimensions)
        self.readers: dict[Stage, list[Stage]] = {}  # for every stage, those that must follow it

    def run(self) -> Lowered:
        self._add_outputs(self.outputs)
        for tensor in reversed([*self.buffered]):
            self._buffer(tensor)
        self.readers = self.persistent_buffers.stages(list(self.readers)) | self.readers
        check_buffers(
            (buffer.memory, buffer.size * element.tensor.dtype.itemsize)
            for stage in self.readers
            for element, buffer in stage.keeps.items()
        )
        for output, target in self.updates.items():
            self._require_no_race(output, target)
        order = graphlib.TopologicalSorter[Stage](dict.fromkeys(self.readers, ()))
        for stage, readers in self.readers.items():
            for reader in readers:
                order.add(reader, stage)
        spread = (axis for s in self.readers for t in s.reductions for axis in spread_axes(t.loop))
        is_clustered = any(axis.is_reduction() and axis.parallel is CLUSTER for axis in spread)
        cluster = self.dimensions[CLUSTER] if is_clustered else 1
        stages, size = list(order.static_order()), self.persistent_buffers.bytes
        slabs = plan_slabs(stages, self.updates, self.dimensions, size)
        return Lowered(stages, self.dimensions, cluster, slabs[-1].end if slabs else size, slabs)

    def _add_outputs(self, outputs: Sequence[Tensor]) -> None:
        stages, copies = list[Stage](), list[Stage]()
        for output in outputs:
            if (transpose := output.shared_transpose) and transpose.is_of_result:
                maker = self._among(stages, output, transpose.loop)
                self._copy_out(output, transpose, maker, self._among(copies, output, output.loop))
            else:
                self._among(stages, output, output.loop)
        for stage in stages:
            self._plan(stage)
            stage.stores = [each for each in stage.stores if each not in stage.keeps]
            self.readers.update((loads, [stage]) for loads in self._transpose_stage(stage))

    def _among(self, stages: list[Stage], tensor: Tensor, domain: LoopDomain) -> Stage:
        """Adds a tensor, in the loops of `domain`, to one of some stages or to a new one."""
        found = next((each for each in stages if self._join(each, tensor, domain)), None)
        if found is None:
            stages.append(found := self._stage(tensor, domain))
            self.readers[found] = []
        return found

    def _copy_out(self, output: Tensor, tiles: SharedTranspose, maker: Stage, copy: Stage) -> None:
        """Has one stage leave an output's tile in shared memory, for another to store."""
        made, stored = (Element.at(output, s.solutions[output].indices) for s in (maker, copy))
        maker.keeps[made] = buffer = self._transposed(output, tiles)
        copy.reads[stored] = buffer, buffer.offset(copy.solutions[output].indices)
        copy.steps.append(Step(stored, is_read=True))
        copy.stores.append(stored)
        self.readers[maker].append(copy)

    def _transposed(self, tensor: Tensor, tiles: SharedTranspose) -> Buffer:
        name = f"{self.names[tensor]}_transposed{next(self.numbers)}"
        return Buffer(name, MemoryType.shared, tiles.tile, tiles.skew)

    def _compute_where_used(self, tensor: Tensor) -> None:
        """Stops staging an inlined tensor whose own loops do not suit its readers."""
        del self.buffered[tensor]
        tensor.stand_ins += ("computed where it is used",)

    def _stage(self, tensor: Tensor, domain: LoopDomain, borrowed: Sequence[Loop] = ()) -> Stage:
        """A stage for a tensor in the loops of `domain`, whose leading ones may be `borrowed`."""
        loops = list(borrowed)
        for axis in serial_axes(domain)[len(loops) :]:
            is_serial = axis.parallel is ParallelType.serial
            extent = axis.known_size if is_serial else int(axis.known_size)
            name = f"{_PREFIXES[axis.parallel]}{len(loops)}"
            is_lane = axis.parallel is ParallelType.vectorize and extent > 0
            loops.append(Loop(Variable(name, extent, is_lane), axis.parallel))
        solution = self._solve(tensor, domain, loops)
        bounds = bounds_of_range(tensor, solution)
        return Stage(domain, {tensor: solution}, loops, len(borrowed), bounds=bounds)

    def _solve(self, tensor: Tensor, domain: LoopDomain, loops: Sequence[Loop]) -> Solution:
        indices = dict.fromkeys(domain.axes, ZERO)
        predicates = {}
        for axis, loop in zip(serial_axes(domain), loops, strict=True):
            indices[axis] = Index.of(loop.variable)
        for axis in spread_axes(domain):
            indices[axis] = coordinate(axis.parallel, axis.known_size)
            if plain(axis.known_size) != self.dimensions[axis.parallel]:
                predicates[Predicate(indices[axis], axis.known_size)] = axis
        solution = solve_from_loops(domain, indices)
        solution = Solution(solution.indices, predicates | solution.predicates, solution.parts)
        return with_lookups(tensor, solution)

    def _plan(self, stage: Stage) -> None:
        """Sets a stage's steps, and its stores to global memory."""
        results = [Element.at(tensor, each.indices) for tensor, each in stage.solutions.items()]
        stage.steps = self.persistent_buffers.plan(stage, results, self.buffered)
        stage.stores = [result for result in results if result.tensor in self.stored]

    def _join(self, stage: Stage, tensor: Tensor, domain: LoopDomain) -> bool:
        """Adds a tensor to a stage if their loops and predicates match. Returns whether it did.

        The tensors of one stage share their loads and their arithmetic.
        """

        def outline(loop: LoopDomain) -> list[tuple[int | None, ParallelType]]:
            return [(axis.size, axis.parallel) for axis in real_axes(loop.axes)]

        members = [*stage.solutions, tensor]
        if any(map(_stands_alone, members)):
            return False
        if (
            outline(domain) != outline(stage.domain)
            or tensor.persistence != stage.tensor.persistence
        ):
            return False
        if any(each.is_reduction for each in members) and self.updates.keys() & members:
            return False  # an update comes after every pass that reads the old values
        solution = self._solve(tensor, domain, stage.loops)
        if solution.predicates.keys() != stage.solution.predicates.keys():
            return False
        stage.solutions[tensor] = solution
        return True

    def _transpose_stage(self, reader: Stage) -> list[Stage]:
        """The stages that load a nest's transposed operands into shared memory, if it has any."""
        stages: list[Stage] = []
        for output, near in reader.solutions.items():
            if (shared_transpose := output.shared_transpose) is None:
                continue
            stage = self._stage(output, shared_transpose.loop)
            for path in shared_transpose.paths:
                wanted, loaded = (follow_path(output, path, s) for s in (near, stage.solution))
                if wanted not in reader.reads:
                    own = self._transposed(loaded.tensor, shared_transpose)
                    buffer = stage.keeps.setdefault(loaded, own)
                    reader.reads[wanted] = buffer, buffer.offset(near.indices)
            stage.steps = [Step(element, is_read=True) for element in stage.keeps]
            stages += [stage] if stage.keeps else []
        return stages

    def _buffer(self, tensor: Tensor) -> None:
        """Gives a staged tensor a stage and an on-chip buffer, and has its readers read that."""
        reads = [
            (reader, element, self._where(element, reader))
            for reader in self.readers
            for step in reader.steps
            if (element := step.element).tensor is tensor
        ]
        if not reads and tensor not in self.stored:
            return  # only an empty tensor reads it, or one that is persistent
        readers = [reader for reader, _, _ in reads]
        if reason := self._why_out_of_reach(tensor, [where for _, _, where in reads]):
            if not _is_movable(tensor):
                raise ScheduleError(reason)
            self._compute_where_used(tensor)
            for reader in readers:
                self._plan(reader)
            self._add_outputs([tensor] if tensor in self.stored else [])
            return
        borrowed = _common_loops(tensor, [(reader, where) for reader, _, where in reads])
        companions = self._independent_of(readers, borrowed) if tensor.is_reduction else []
        stage = next((each for each in companions if self._join(each, tensor, tensor.loop)), None)
        stage = stage or self._stage(tensor, tensor.loop, borrowed)
        self.readers.setdefault(stage, []).extend(readers)
        self._plan(stage)

        memory = tensor.memory or MemoryType.local
        spanned = serial_axes(tensor.loop)[len(borrowed) :]
        if memory is MemoryType.shared:
            spanned += (axis for axis in spread_axes(tensor.loop) if axis.parallel in BLOCK)
        axes = (axis for axis in tensor.loop.axes if axis in spanned and not axis.is_reduction())
        buffer = Buffer(
            f"{self.names[tensor]}_buffer", memory, tuple((a, int(a.known_size)) for a in axes)
        )
        stage.keeps[Element.at(tensor, stage.solution.indices)] = buffer
        for reader, element, where in reads:
            reader.reads[element] = buffer, buffer.offset(where)

    def _independent_of(self, readers: Sequence[Stage], borrowed: Sequence[Loop]) -> list[Stage]:
        """The nests of outputs and reductions, in these loops, that may run before `readers`."""
        later, pending = set(readers), list(readers)
        while pending:
            found = set(self.readers[pending.pop()]) - later
            later |= found
            pending += found
        return [
            stage
            for stage in reversed(self.readers)
            if stage not in later and stage.loops[: stage.borrowed] == borrowed
            if all(element.tensor.is_reduction for element in stage.keeps)
        ]

    def _where(self, element: Element, reader: Stage) -> Mapping[IterDomain, Index]:
        """The iteration of its tensor's loops that computes an element."""
        domain = element.tensor.loop
        if not self.is_proven:
            return solve_for_loops(domain, element.on_axes, reader.solution.parts)
        kinds = {loop.parallel for loop in reader.loops}  # loops of one kind pair up in order
        loops = {k: iter([each for each in reader.loops if each.parallel is k]) for k in kinds}
        spread = {axis: coordinate(axis.parallel, axis.known_size) for axis in spread_axes(domain)}
        kept = (axis for axis in serial_axes(domain) if not axis.is_reduction())
        own = {axis: Index.of(next(loops[axis.parallel]).variable) for axis in kept}
        return dict.fromkeys(domain.axes, ZERO) | spread | own

    def _why_out_of_reach(
        self, tensor: Tensor, reads: Sequence[Mapping[IterDomain, Index]]
    ) -> str | None:
        """Why some reader cannot see the memory that holds its element, or None if all can."""
        for axis in spread_axes(tensor.loop):
            is_shared = tensor.memory is MemoryType.shared and axis.parallel in BLOCK
            if is_shared or axis.is_reduction():
                continue
            if all(_is_coordinate(where[axis], axis.parallel) for where in reads):
                continue
            owner, advice = "thread", "put it in shared memory"
            if axis.parallel in GRID:
                owner, advice = "block", "blocks share no memory, so schedule it like its readers"
            return (
                f"{self.names[tensor]} is computed by one {owner} and read by another, along "
                f"{axis.parallel.name}: {advice}"
            )
        return None

    def _require_no_race(self, output: Tensor, target: Tensor) -> None:
        """Orders the reads of an updated input before its writes, or raises `ScheduleError`.

        An element that is written over may be read only by the thread that writes it, and only
        before.
        """
        writer = next((s for s in self.readers for e in s.stores if e.tensor is output), None)
        if writer is None:
            return  # it is empty
        written = next(each.address for each in writer.stores if each.tensor is output)
        spread = {axis.parallel for axis in spread_axes(writer.domain)}
        is_unshared = all(size == 1 or each in spread for each, size in self.dimensions.items())
        for stage in self.readers:
            is_earlier_pass = (
                bool(stage.reductions or stage.fills)
                and stage.loops[: stage.borrowed] == writer.loops[: stage.borrowed]
                and is_unshared
                and stage.solution.predicates.keys() == writer.solution.predicates.keys()
                and output not in self.buffered
            )
            for element in (step.element for step in stage.steps if step.element.tensor is target):
                is_safe = element.address == written and (stage is writer or is_earlier_pass)
                if not (is_safe or self.is_proven):
                    raise ScheduleError(
                        f"{self.names[target]} is updated in place, and its old values are read "
                        "elsewhere than where each is written: run it with execute"
                    )
                self.readers[stage] += [writer] if stage is not writer else []
                if stage.fills and not writer.persistent:  # a fill may run inside its first reader
                    for reader in (each for each in self.readers if each.persistent):
                        self.readers[reader].append(writer)


def _stands_alone(tensor: Tensor) -> bool:
    """Whether a tensor's nest ends in a step of its own, as a scan's and a table's do."""
    assert tensor.definition is not None
    return tensor.definition.is_scan or isinstance(tensor.definition.kind, Table)


def _is_coordinate(index: Index, parallel: ParallelType) -> bool:
    match list(index.terms.items()), index.constant:
        case [(Variable(name), 1)], 0:
            return name == COORDINATES[parallel]
    return False


def _is_movable(tensor: Tensor) -> bool:
    """Whether a staged tensor may instead be computed where it is used."""
    return bool(tensor.inlined) and not tensor.is_reduction


def _check(name: str, domain: LoopDomain) -> None:
    """Raises `ScheduleError` if no nest can be written for a loop domain."""
    spread = [axis.parallel for axis in spread_axes(domain)]
    if len(set(spread)) != len(spread):
        twice = max(spread, key=spread.count)
        raise ScheduleError(f"{name} has two loops on {twice.name}: merge them first")
    reduced = {axis.parallel for axis in spread_axes(domain) if axis.is_reduction()}
    assert reduced <= {*BLOCK, CLUSTER}
    if any(axis.parallel is ParallelType.vectorize for axis in serial_axes(domain)[:-1]):
        raise ScheduleError(f"{name} vectorizes a loop that is not its innermost")
    check_unrolling(name, serial_axes(domain))
    for step in domain.steps:
        if isinstance(step, Resize):
            own, borrowed = step.sources[0].known_size, step.results[0].known_size
            if not 0 <= step.offset <= borrowed - own:
                raise ScheduleError(
                    f"{name}'s loop domain does not cover it: an axis of {own} would start at "
                    f"position {step.offset} of a borrowed loop of {borrowed}"
                )


def _common_loops(
    tensor: Tensor, reads: Sequence[tuple[Stage, Mapping[IterDomain, Index]]]
) -> list[Loop]:
    """The leading loops that a tensor can share with its readers.

    In each of those, every reader needs only what the same iteration computes.
    """
    axes = serial_axes(tensor.loop) if reads else []
    depth = first_unrolled([axis.parallel for axis in axes])
    depth = min([depth, *(reader.tile_start for reader, _ in reads)])
    common = []
    for place, axis in enumerate(axes[:depth]):
        loop = reads[0][0].loops[place]
        agreed = all(
            reader.loops[place] == loop and where.get(axis) == Index.of(loop.variable)
            for reader, where in reads
        )
        is_allowed = axis in tensor.loop.axes[: tensor.inlined]
        if not agreed or not is_allowed or loop.variable.extent != axis.size:
            break
        common.append(loop)
    return common
