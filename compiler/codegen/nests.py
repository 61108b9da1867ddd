"""Writes the stages of a kernel as nested loops.

Guards enclose loads, arithmetic and stores, never a stage: a barrier under a guard would hang.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from compiler.codegen.elements import Element, Step
from compiler.codegen.expressions import convert, expression, literal
from compiler.codegen.stages import COORDINATES, Loop, Lowered, Stage, serial_axes, spread_axes
from compiler.codegen.transfer import (
    Transfer,
    extents,
    hold_throughout,
    loops_that_matter,
    split_guards,
    subscripts,
    vector_loop,
)
from compiler.codegen.writer import Writer
from compiler.ir.domain import BLOCK, GRID, ParallelType
from compiler.ir.graph import Fusion, MemoryType, Scalar, Tensor
from compiler.ir.index import Guard, Index, Variable
from compiler.ir.printer import value_names


class NestWriter:
    """For a tensor T3 of the printed IR, `T3` is its global memory and `t3` one of its elements."""

    def __init__(self, fusion: Fusion, lowered: Lowered, writer: Writer) -> None:
        self.outputs = set(fusion.outputs)
        self.names = value_names(fusion)
        self.stages = lowered.stages
        self.dimensions = lowered.dimensions
        self.writer = writer

    def write(self, inside: Loop | None = None) -> None:
        """Write the stages that lie directly in a loop, or those that lie in none."""
        for stage in self.stages:
            if inside == (stage.loops[stage.borrowed - 1] if stage.borrowed else None):
                self._stage(stage)

    def _stage(self, stage: Stage) -> None:
        is_shared = stage.buffer is not None and stage.buffer.memory is MemoryType.shared
        if stage.buffer is not None:
            declaration = f"{stage.tensor.dtype.cuda} {self._buffer(stage.tensor)}"
            self.writer.line(f"{'__shared__ ' * is_shared}{declaration}[{stage.buffer.size}];")
        if is_shared and stage.borrowed:
            self.writer.line("__syncthreads();  // the last iteration's readers are done")
        self._nest(stage, stage.borrowed)
        if is_shared:
            self.writer.line("__syncthreads();")

    def _nest(self, stage: Stage, depth: int) -> None:
        tensor = stage.tensor
        sums_here = tensor.is_reduction and depth == _sum_depth(stage)
        if sums_here:
            declaration = f"{tensor.dtype.widened.cuda} {self.names[tensor]}_sum"
            self.writer.line(f"{declaration}{extents(_kept_loops(stage))} = {{}};")
        if depth == stage.tile_start:
            self._tile(stage)
        else:
            with self.writer.loops([stage.loops[depth]]):
                self.write(inside=stage.loops[depth])
                self._nest(stage, depth + 1)
        if sums_here:
            self._finish_sum(stage)

    def _tile(self, stage: Stage) -> None:
        """The trailing unrolled loops, with a copy free of guards for the threads that need none.

        With a guard on each load, the compiler tends to wait for one before it starts the next.
        """
        writer, tile = self.writer, stage.loops[stage.tile_start :]
        whole, partial = split_guards(list(stage.guards), tile)
        with writer.guarded(whole):
            throughout = hold_throughout(partial, tile) if partial else None
            if throughout is None:
                self._guarded_tile(stage, tile, partial)
                return
            with writer.guarded(throughout):
                self._guarded_tile(stage, tile, [])
            with writer.block("else"):
                self._guarded_tile(stage, tile, partial)

    def _guarded_tile(self, stage: Stage, tile: Sequence[Loop], guards: Sequence[Guard]) -> None:
        """All the loads go first, so that they are in flight together."""
        writer = self.writer
        values = {
            step.element: self._load(step.element, tile, guards)
            for step in stage.steps
            if not step.operands and step.element not in stage.reads
        }
        lanes = vector_loop(tile)
        whole, by_lane = split_guards(guards, lanes)
        results = [Element.at(t, solution.indices) for t, solution in stage.solutions.items()]
        with writer.loops(tile[: len(tile) - len(lanes)]), writer.guarded(whole):
            stores = [
                Transfer(element, self.names[element.tensor], self._declare(element, lanes), False)
                for element in results
                if element.tensor in self.outputs and not element.tensor.is_reduction
            ]
            with writer.loops(lanes), writer.guarded(by_lane):
                for step in stage.steps:
                    if step.element not in values:
                        values[step.element] = self._compute(stage, step, values)
                for store in stores:
                    writer.line(f"{store.registers}{subscripts(lanes)} = {values[store.element]};")
                if not stage.tensor.is_reduction:
                    self._keep(stage, values[results[0]])
            with writer.guarded(self._one_writer(stage, GRID + BLOCK) if stores else []):
                for store in stores:
                    store.write(writer, lanes, by_lane)

    def _load(self, element: Element, tile: Sequence[Loop], guards: Sequence[Guard]) -> str:
        loops, guards = loops_that_matter(element.address, guards, tile)
        name = self._declare(element, loops)
        lanes = vector_loop(loops)
        outer = loops[: len(loops) - len(lanes)]
        whole, by_lane = split_guards(guards, lanes)
        load = Transfer(element, self.names[element.tensor], name + subscripts(outer), True)
        with self.writer.loops(outer), self.writer.guarded(whole):
            load.write(self.writer, lanes, by_lane)
        return name + subscripts(loops)

    def _compute(self, stage: Stage, step: Step, values: dict[Element, str]) -> str:
        tensor = step.element.tensor
        if step.element in stage.reads:
            return f"{self._buffer(tensor)}[{self.writer.index(stage.reads[step.element])}]"
        assert tensor.definition is not None
        operands = [
            self._scalar(operand) if isinstance(operand, Scalar) else values[operand]
            for operand in step.operands
        ]
        if tensor.is_reduction:
            term = convert(operands[0], tensor.definition.inputs[0].dtype, tensor.dtype.widened)
            self.writer.line(f"{self._sum(stage)} += {term};")
            return self._sum(stage)
        name = self.writer.fresh(self.names[tensor].lower())
        value = expression(tensor.definition, operands)
        self.writer.line(f"const {tensor.dtype.cuda} {name} = {value};")
        return name

    def _finish_sum(self, stage: Stage) -> None:
        writer, tensor, total = self.writer, stage.tensor, self._sum(stage)
        block = [self.dimensions[parallel] for parallel in BLOCK]
        with writer.loops(_kept_loops(stage)):
            for axis in spread_axes(tensor):
                if axis.is_reduction():
                    place = BLOCK.index(axis.parallel)
                    along = f"{axis.parallel.value}, {block[place]}, {math.prod(block[:place])}"
                    writer.line(f"{total} = ft::block_sum<{math.prod(block)}>({total}, {along});")
            result = convert(total, tensor.dtype.widened, tensor.dtype)
            with writer.guarded(g for g, axis in stage.guards.items() if not axis.is_reduction()):
                self._keep(stage, result)
                if tensor in self.outputs:
                    element = Element.at(tensor, stage.solution.indices)
                    store = Transfer(element, self.names[tensor], result, is_load=False)
                    store.write(writer, [], self._one_writer(stage, GRID + BLOCK))

    def _keep(self, stage: Stage, value: str) -> None:
        """Put a value in its stage's buffer, if it has readers."""
        if stage.buffer is None:
            return
        is_shared = stage.buffer.memory is MemoryType.shared
        with self.writer.guarded(self._one_writer(stage, BLOCK if is_shared else ())):
            offset = self.writer.index(stage.buffer.offset(stage.solution.indices))
            self.writer.line(f"{self._buffer(stage.tensor)}[{offset}] = {value};")

    def _one_writer(self, stage: Stage, sharers: Sequence[ParallelType]) -> list[Guard]:
        """Of the threads or blocks that hold the same value, let only the first write it."""
        used = {axis.parallel for axis in spread_axes(stage.tensor) if not axis.is_reduction()}
        return [
            Guard(Index.of(Variable(COORDINATES[parallel], self.dimensions[parallel])), 1)
            for parallel in sharers
            if parallel not in used and self.dimensions[parallel] > 1
        ]

    def _declare(self, element: Element, loops: Sequence[Loop]) -> str:
        name = self.writer.fresh(f"{self.names[element.tensor]}_tile")
        self.writer.line(f"{element.tensor.dtype.cuda} {name}{extents(loops)};")
        return name

    def _scalar(self, scalar: Scalar) -> str:
        if scalar.constant is None:
            return self.names[scalar]
        return literal(scalar.constant, scalar.dtype)

    def _buffer(self, tensor: Tensor) -> str:
        return f"{self.names[tensor]}_buffer"

    def _sum(self, stage: Stage) -> str:
        return f"{self.names[stage.tensor]}_sum{subscripts(_kept_loops(stage))}"


def _sum_depth(stage: Stage) -> int:
    """The depth at which a sum starts and ends: outside its first reduced loop."""
    reduced = [place for place, axis in enumerate(serial_axes(stage.tensor)) if axis.is_reduction()]
    return min([*reduced, stage.tile_start])


def _kept_loops(stage: Stage) -> list[Loop]:
    """The loops inside a sum that it does not reduce. Each iteration has its own accumulator."""
    pairs = list(zip(serial_axes(stage.tensor), stage.loops, strict=True))[_sum_depth(stage) :]
    return [loop for axis, loop in pairs if not axis.is_reduction()]
