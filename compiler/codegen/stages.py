"""Lowers a scheduled fusion to stages: loop nests, what each computes, and where that is kept.

Outputs, sums and tensors with a memory type are staged. Every other tensor is computed where it is
used, at its reader's index, so that a broadcast or a permute is only index arithmetic.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from compiler.codegen.elements import Element, Step, plan_elements
from compiler.codegen.limits import check_buffers, check_unrolling, launch_dimensions
from compiler.errors import ScheduleError
from compiler.ir.domain import BLOCK, GRID, IterDomain, ParallelType
from compiler.ir.graph import Fusion, MemoryType, Tensor
from compiler.ir.index import ZERO, Guard, Index, Variable
from compiler.ir.printer import value_names
from compiler.ir.solver import Solution, solve_for_loops, solve_from_loops

COORDINATES = dict(
    zip(GRID + BLOCK, ("bid_x", "bid_y", "bid_z", "tid_x", "tid_y", "tid_z"), strict=True)
)
_PREFIXES = {ParallelType.serial: "i", ParallelType.unroll: "u", ParallelType.vectorize: "v"}


@dataclass(frozen=True)
class Loop:
    """A loop that one thread runs. Axes spread over threads or blocks make no loop."""

    variable: Variable
    parallel: ParallelType


@dataclass(frozen=True)
class Buffer:
    """On-chip storage, with a place for each iteration of `axes`."""

    memory: MemoryType
    axes: tuple[IterDomain, ...]

    @property
    def size(self) -> int:
        return math.prod(max(int(axis.known_size), 1) for axis in self.axes)

    def offset(self, indices: Mapping[IterDomain, Index]) -> Index:
        offset = ZERO
        for axis in self.axes:
            offset = offset * int(axis.known_size) + indices[axis]
        return offset


@dataclass(eq=False)
class Stage:
    """One loop nest. Only plain outputs share one; a sum or a buffered tensor has its own."""

    solutions: dict[Tensor, Solution]
    loops: list[Loop]
    guards: dict[Guard, IterDomain]  # each with the axis that it keeps in range
    borrowed: int = 0  # this many leading loops belong to its readers
    buffer: Buffer | None = None
    steps: list[Step] = field(default_factory=list)
    reads: dict[Element, Index] = field(default_factory=dict)  # offsets in others' buffers

    @property
    def tensor(self) -> Tensor:
        return next(iter(self.solutions))

    @property
    def solution(self) -> Solution:
        return self.solutions[self.tensor]

    @property
    def tile_start(self) -> int:
        """Where its own trailing unrolled and vectorized loops begin."""
        return max(_tile_start([loop.parallel for loop in self.loops]), self.borrowed)


@dataclass(frozen=True)
class Lowered:
    stages: list[Stage]  # each after those that it reads
    dimensions: dict[ParallelType, int]  # of the launch


def lower(fusion: Fusion) -> Lowered:
    return _Lowering(fusion).run()


def serial_axes(tensor: Tensor) -> list[IterDomain]:
    """The axes that become loops."""
    return [axis for axis in _real_axes(tensor) if axis.parallel not in COORDINATES]


def spread_axes(tensor: Tensor) -> list[IterDomain]:
    """The axes that are spread over threads or blocks."""
    return [axis for axis in _real_axes(tensor) if axis.parallel in COORDINATES]


def _real_axes(tensor: Tensor) -> Iterator[IterDomain]:
    return (axis for axis in tensor.loop.axes if not axis.is_unit)


def _tile_start(kinds: Sequence[ParallelType]) -> int:
    serial = [place for place, kind in enumerate(kinds) if kind is ParallelType.serial]
    return serial[-1] + 1 if serial else 0


class _Lowering:
    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion
        self.names = value_names(fusion)
        self.numbers = itertools.count()
        operations = fusion.operations()
        read = {value for operation in operations for value in operation.inputs}
        computed = [op.output for op in operations if isinstance(op.output, Tensor)]
        self.buffered = {t: None for t in computed if t in read and (t.is_reduction or t.memory)}
        self.outputs = [t for t in computed if t in fusion.outputs and t not in self.buffered]
        staged = [*self.buffered, *self.outputs]
        for tensor in staged:
            self._check(tensor)
        self.dimensions = launch_dimensions(axis for t in staged for axis in spread_axes(t))

    def run(self) -> Lowered:
        stages: list[Stage] = []
        for output in self.outputs:
            if not any(self._join(stage, output) for stage in stages):
                stages.append(self._stage(output, borrowed=[]))
        for stage in stages:
            stage.steps = plan_elements(stage.solutions, self.buffered)
        for tensor in reversed(self.buffered):
            stages.insert(0, self._buffered_stage(tensor, stages))
        check_buffers(
            (stage.buffer.memory, stage.buffer.size * stage.tensor.dtype.itemsize)
            for stage in stages
            if stage.buffer
        )
        return Lowered(stages, self.dimensions)

    def _check(self, tensor: Tensor) -> None:
        name = self.names[tensor]
        spread = [axis.parallel for axis in spread_axes(tensor)]
        if len(set(spread)) != len(spread):
            twice = max(spread, key=spread.count)
            raise ScheduleError(f"{name} has two loops on {twice.name}: merge them first")
        if any(axis.is_reduction() and axis.parallel in GRID for axis in spread_axes(tensor)):
            raise ScheduleError(f"{name} sums across blocks: put reduced loops on block_x, y or z")
        if any(axis.parallel is ParallelType.vectorize for axis in serial_axes(tensor)[:-1]):
            raise ScheduleError(f"{name} vectorizes a loop that is not its innermost")
        check_unrolling(name, serial_axes(tensor))

    def _stage(self, tensor: Tensor, borrowed: Sequence[Loop]) -> Stage:
        loops = list(borrowed)
        for axis in serial_axes(tensor)[len(loops) :]:
            is_serial = axis.parallel is ParallelType.serial
            extent = axis.known_size if is_serial else int(axis.known_size)
            name = f"{_PREFIXES[axis.parallel]}{next(self.numbers)}"
            loops.append(Loop(Variable(name, extent), axis.parallel))
        solution, guards = self._solve(tensor, loops)
        return Stage({tensor: solution}, loops, guards, len(borrowed))

    def _solve(
        self, tensor: Tensor, loops: Sequence[Loop]
    ) -> tuple[Solution, dict[Guard, IterDomain]]:
        indices = dict.fromkeys(tensor.loop.axes, ZERO)
        guards = {}
        for axis, loop in zip(serial_axes(tensor), loops, strict=True):
            indices[axis] = Index.of(loop.variable)
        for axis in spread_axes(tensor):
            indices[axis] = Index.of(Variable(COORDINATES[axis.parallel], axis.known_size))
            if axis.known_size < self.dimensions[axis.parallel]:
                guards[Guard(indices[axis], axis.known_size)] = axis
        solution = solve_from_loops(tensor.loop, indices)
        return solution, guards | {guard: axis for axis, guard in solution.guards.items()}

    def _join(self, stage: Stage, output: Tensor) -> bool:
        """Add an output to a nest that walks the same way, so that they share loads and work."""

        def outline(tensor: Tensor) -> list[tuple[int | None, ParallelType]]:
            return [(axis.size, axis.parallel) for axis in _real_axes(tensor)]

        if output.is_reduction or stage.tensor.is_reduction:
            return False
        if outline(output) != outline(stage.tensor):
            return False
        solution, guards = self._solve(output, stage.loops)
        if guards.keys() != stage.guards.keys():
            return False
        stage.solutions[output] = solution
        return True

    def _buffered_stage(self, tensor: Tensor, later: Sequence[Stage]) -> Stage:
        reads = [
            (
                reader,
                step.element,
                solve_for_loops(tensor.loop, step.element.on_axes, reader.solution),
            )
            for reader in later
            for step in reader.steps
            if step.element.tensor is tensor
        ]
        borrowed = _common_loops(tensor, [(reader, where) for reader, _, where in reads])
        stage = self._stage(tensor, borrowed)
        stage.steps = plan_elements(stage.solutions, self.buffered)

        memory = tensor.memory or MemoryType.local
        held = serial_axes(tensor)[len(borrowed) :]
        for axis in spread_axes(tensor):
            if memory is MemoryType.shared and axis.parallel in BLOCK:
                held.append(axis)
            elif not axis.is_reduction():
                self._require_same_owner(tensor, axis, [where[axis] for _, _, where in reads])
        axes = (axis for axis in tensor.loop.axes if axis in held and not axis.is_reduction())
        stage.buffer = Buffer(memory, tuple(axes))
        for reader, element, where in reads:
            reader.reads[element] = stage.buffer.offset(where)
        return stage

    def _require_same_owner(self, tensor: Tensor, axis: IterDomain, read: Sequence[Index]) -> None:
        """Refuse unless each element is read where it was computed, as far as `axis` decides."""
        for index in read:
            match list(index.terms.items()), index.constant:
                case [(Variable(name), 1)], 0 if name == COORDINATES[axis.parallel]:
                    continue
            owner, advice = "thread", "put it in shared memory"
            if axis.parallel in GRID:
                owner, advice = "block", "blocks share no memory, so schedule it like its readers"
            raise ScheduleError(
                f"{self.names[tensor]} is computed by one {owner} and read by another, along "
                f"{axis.parallel.name}: {advice}"
            )


def _common_loops(
    tensor: Tensor, reads: Sequence[tuple[Stage, Mapping[IterDomain, Index]]]
) -> list[Loop]:
    """The leading loops in which each reader wants just what that iteration would compute."""
    axes = serial_axes(tensor) if tensor.inlined else []
    depth = _tile_start([axis.parallel for axis in axes])
    depth = min(depth, *(reader.tile_start for reader, _ in reads))
    common = []
    for place, axis in enumerate(axes[:depth]):
        loop = reads[0][0].loops[place]
        agreed = all(
            reader.loops[place] == loop and where.get(axis) == Index.of(loop.variable)
            for reader, where in reads
        )
        if not agreed or loop.variable.extent != axis.size:
            break
        common.append(loop)
    return common
