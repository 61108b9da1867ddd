"""Writes the stages of a kernel as nested loops.

Guards enclose loads and stores, never a stage: a barrier under a guard would hang.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from compiler.codegen.elements import Element
from compiler.codegen.expressions import convert, literal, pointwise
from compiler.codegen.lowering import Lowered
from compiler.codegen.stages import COORDINATES, Buffer, Loop, Stage, serial_axes, spread_axes
from compiler.codegen.tiles import (
    extents,
    hold_somewhere,
    hold_throughout,
    split_guards,
    subscripts,
    vector_loop,
)
from compiler.codegen.transfer import Place, store
from compiler.codegen.values import TileValues
from compiler.codegen.writer import Writer
from compiler.ir.domain import BLOCK, GRID, ParallelType, Peel
from compiler.ir.graph import MAX_ALIGNMENT, Fusion, MemoryType, Tensor
from compiler.ir.index import Guard, Index, Variable
from compiler.ir.printer import value_names
from compiler.ir.reductions import REDUCTIONS, ReductionOp


class NestWriter:
    """For a tensor T3 of the printed IR, `T3` is its global memory and `t3` one of its elements."""

    def __init__(self, fusion: Fusion, lowered: Lowered, writer: Writer) -> None:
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
        is_shared = any(buffer.memory is MemoryType.shared for buffer in stage.keeps.values())
        for element, buffer in stage.keeps.items():
            dtype, size = element.tensor.dtype, buffer.size
            qualifiers = f"alignas({MAX_ALIGNMENT}) __shared__ " * is_shared
            if is_shared:  # the compiler may widen a read of its last elements to an aligned vector
                size += -size % (MAX_ALIGNMENT // dtype.itemsize)
            self.writer.line(f"{qualifiers}{dtype.cuda} {buffer.name}[{size}];")
        if is_shared and stage.borrowed:
            self.writer.line("__syncthreads();  // the last iteration's readers are done")
        self._nest(stage, stage.borrowed)
        if is_shared:
            self.writer.line("__syncthreads();")

    def _nest(self, stage: Stage, depth: int) -> None:
        reduces_here = stage.tensor.is_reduction and depth == _reduction_depth(stage)
        if reduces_here:
            self._start_reduction(stage)
        if depth == stage.tile_start:
            self._tile(stage)
        else:
            is_serial = stage.loops[depth].parallel is ParallelType.serial
            if is_serial and stage.tile_start < len(stage.loops):
                self.writer.line("#pragma unroll 1")  # the schedule has said how far to unroll
            with self.writer.loops([stage.loops[depth]]):
                self.write(inside=stage.loops[depth])
                self._nest(stage, depth + 1)
        if reduces_here:
            self._finish_reduction(stage)

    def _tile(self, stage: Stage) -> None:
        """The trailing unrolled loops, with a copy free of guards for the threads that need none.

        Peeled rows get no such copy: many warps hold the end of one, and would run both.
        """
        writer, tile = self.writer, stage.loops[stage.tile_start :]
        whole, partial = split_guards(list(stage.solution.guards), tile)
        is_peeled = stage.tile_start == 0 and any(isinstance(s, Peel) for s in stage.domain.steps)
        with writer.guarded(whole):
            throughout = hold_throughout(partial, tile) if partial and not is_peeled else None
            if throughout is None or not writer.condition(throughout):
                self._guarded_tile(stage, tile, partial)
                return
            with writer.guarded(throughout):
                self._guarded_tile(stage, tile, [])
            with writer.block("else"):
                self._guarded_tile(stage, tile, partial)

    def _guarded_tile(self, stage: Stage, tile: Sequence[Loop], guards: Sequence[Guard]) -> None:
        """All the loads, then the arithmetic. A surplus lane computes too, and keeps nothing."""
        writer, values = self.writer, TileValues(self.writer, self.names, stage, tile, guards)
        values.load(stage.steps)
        lanes = vector_loop(tile)
        whole, by_lane = split_guards(guards, lanes)
        whole += hold_somewhere(by_lane, lanes[0].variable) if lanes else []
        with writer.loops(tile[: len(tile) - len(lanes)]), writer.guarded(whole):
            if stage.tensor.is_reduction:
                (term,) = stage.steps[-1].operands
                assert isinstance(term, Element)
                with writer.loops(lanes), writer.guarded(by_lane):
                    self._accumulate(stage, term.tensor, values.compute(stage.steps[:-1], [])[term])
                return
            registers = {}
            for element in dict.fromkeys([*stage.stores, *stage.keeps]):
                registers[element] = writer.fresh(f"{self.names[element.tensor]}_result")
                writer.line(f"{element.tensor.dtype.cuda} {registers[element]}{extents(lanes)};")
            with writer.loops(lanes):
                computed = values.compute(stage.steps, by_lane)
                for element, name in registers.items():
                    writer.line(f"{name}{subscripts(lanes)} = {computed[element]};")
            self._write_out(stage, registers, lanes, by_lane)

    def _write_out(
        self,
        stage: Stage,
        registers: dict[Element, str],
        lanes: Sequence[Loop],
        guards: Sequence[Guard],
    ) -> None:
        writer = self.writer
        for element, buffer in stage.keeps.items():
            is_shared = buffer.memory is MemoryType.shared
            with writer.guarded(self._one_writer(stage, BLOCK if is_shared else ())):
                store(writer, _place(buffer, element, stage), registers[element], lanes, guards)
        with writer.guarded(self._one_writer(stage, GRID + BLOCK) if stage.stores else []):
            for element in stage.stores:
                place = Place.of(element, self.names[element.tensor])
                store(writer, place, registers[element], lanes, guards)

    def _one_writer(self, stage: Stage, sharers: Sequence[ParallelType]) -> list[Guard]:
        """Of the threads or blocks that hold the same value, let only the first write it."""
        used = {axis.parallel for axis in spread_axes(stage.domain) if not axis.is_reduction()}
        return [
            Guard(Index.of(Variable(COORDINATES[parallel], self.dimensions[parallel])), 1)
            for parallel in sharers
            if parallel not in used and self.dimensions[parallel] > 1
        ]

    def _start_reduction(self, stage: Stage) -> None:
        tensor, loops = stage.tensor, _kept_loops(stage)
        dtype, name = tensor.dtype.widened, self.names[tensor]
        self.writer.line(f"{dtype.cuda} {name}_total{extents(loops)};")
        if _is_compensated(stage):
            self.writer.line(f"{dtype.cuda} {name}_lost{extents(loops)} = {{}};")
        with self.writer.loops(loops):
            identity = literal(_row(tensor).identity(dtype), dtype)
            self.writer.line(f"{self._total(stage)} = {identity};")

    def _accumulate(self, stage: Stage, operand: Tensor, value: str) -> None:
        tensor, total = stage.tensor, self._total(stage)
        dtype = tensor.dtype.widened
        term = self.writer.fresh("term")
        self.writer.line(f"const {dtype.cuda} {term} = {convert(value, operand.dtype, dtype)};")
        if _is_compensated(stage):
            lost = f"{self.names[tensor]}_lost{subscripts(_kept_loops(stage))}"
            self.writer.line(f"ft::add_compensated({total}, {lost}, {term});")
        else:
            self.writer.line(f"{total} = {pointwise(_row(tensor).combine, dtype, [total, term])};")

    def _finish_reduction(self, stage: Stage) -> None:
        writer, tensor, total = self.writer, stage.tensor, self._total(stage)
        block, dtype = [self.dimensions[parallel] for parallel in BLOCK], tensor.dtype.widened
        combined = pointwise(_row(tensor).combine, dtype, ["a", "b"])
        combine = f"[]({dtype.cuda} a, {dtype.cuda} b) {{ return {combined}; }}"
        with writer.loops(_kept_loops(stage)):
            for axis in spread_axes(stage.domain):
                if axis.is_reduction():
                    place = BLOCK.index(axis.parallel)
                    along = f"{axis.parallel.value}, {block[place]}, {math.prod(block[:place])}"
                    reduce = f"ft::block_reduce<{math.prod(block)}>"
                    writer.line(f"{total} = {reduce}({total}, {along}, {combine});")
            result = convert(total, dtype, tensor.dtype)
            guards = stage.solution.guards
            with writer.guarded(guard for guard, axis in guards.items() if not axis.is_reduction()):
                element = Element.at(tensor, stage.solution.indices)
                self._write_out(stage, {element: result}, [], [])

    def _total(self, stage: Stage) -> str:
        return f"{self.names[stage.tensor]}_total{subscripts(_kept_loops(stage))}"


def _place(buffer: Buffer, element: Element, stage: Stage) -> Place:
    # An array in registers has no address, so it takes no vector store.
    alignment = MAX_ALIGNMENT if buffer.memory is MemoryType.shared else 1
    offset = buffer.offset(stage.solution.indices)
    return Place(buffer.name, offset, element.tensor.dtype, alignment, (0, buffer.size))


def _row(tensor: Tensor) -> ReductionOp:
    assert tensor.definition is not None
    return REDUCTIONS[tensor.definition.name]


def _is_compensated(stage: Stage) -> bool:
    """Whether one thread adds any number of floats, whose rounding errors would pile up."""
    loops = serial_axes(stage.domain)
    is_long = any(axis.is_reduction() and axis.parallel is ParallelType.serial for axis in loops)
    return is_long and stage.tensor.dtype.is_floating and _row(stage.tensor).combine == "add"


def _reduction_depth(stage: Stage) -> int:
    """The depth at which a reduction starts and ends: outside its first reduced loop."""
    reduced = [place for place, axis in enumerate(serial_axes(stage.domain)) if axis.is_reduction()]
    return min([*reduced, stage.tile_start])


def _kept_loops(stage: Stage) -> list[Loop]:
    """The loops inside a reduction that it does not reduce. Each iteration has its own total."""
    pairs = list(zip(serial_axes(stage.domain), stage.loops, strict=True))
    return [loop for axis, loop in pairs[_reduction_depth(stage) :] if not axis.is_reduction()]
