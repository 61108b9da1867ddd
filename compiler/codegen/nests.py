"""Writes the stages of a kernel as nested loops.

Predicates enclose loads and stores, never a stage: a barrier under a predicate would hang.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from compiler.codegen.lowering import Lowered
from compiler.codegen.persistence import write_fills
from compiler.codegen.reductions import Accumulators
from compiler.codegen.scans import write_scan
from compiler.codegen.stages import Buffer, Loop, Stage, coordinate, spread_axes
from compiler.codegen.tables import writer_of_table
from compiler.codegen.tiles import (
    extents,
    hold_somewhere,
    hold_throughout,
    split_at_vectors,
    split_lanes,
    split_predicates,
    subscripts,
)
from compiler.codegen.transfer import Place, lane_test, store, store_atomically
from compiler.codegen.values import TileValues
from compiler.codegen.writer import Writer
from compiler.ir.domain import BLOCK, GRID, ParallelType, Peel
from compiler.ir.elements import Element
from compiler.ir.graph import MAX_ALIGNMENT, MemoryType, Tensor, Value
from compiler.ir.index import Predicate
from compiler.ir.ops.record import Scatter, Table
from compiler.ir.sizes import round_up

_SHARED_WORK = 40  # instructions on the taps of one result, from which sharing them pays


class NestWriter:
    """Writes the C++ for a lowered kernel's stages.

    For a tensor T3 of the printed IR, `T3` is its global memory and `t3` one of its elements.
    """

    def __init__(self, names: Mapping[Value, str], lowered: Lowered, writer: Writer) -> None:
        self.names = names
        self.stages = lowered.stages
        self.dimensions = lowered.dimensions
        self.writer = writer
        # Lines to write before the first tile that reads a persistent buffer.
        self._before_persistent: list[str] = []

    def write(self, inside: Loop | None = None) -> None:
        """Writes the stages that lie directly inside a loop, or by default those in no loop."""
        for stage in self.stages:
            if inside == (stage.loops[stage.borrowed - 1] if stage.borrowed else None):
                self._stage(stage)

    def _stage(self, stage: Stage) -> None:
        if stage.fills:
            self._before_persistent = write_fills(self.writer, self.names, stage)
            return
        is_shared = any(buffer.memory is MemoryType.shared for buffer in stage.keeps.values())
        for element, buffer in stage.keeps.items():
            dtype, size = element.tensor.dtype, buffer.size
            qualifiers = f"alignas({MAX_ALIGNMENT}) __shared__ " if is_shared else ""
            if is_shared:  # the compiler may widen a read of its last elements to an aligned vector
                size = round_up(size, MAX_ALIGNMENT // dtype.itemsize)
            self.writer.line(f"{qualifiers}{dtype.cuda} {buffer.name}[{size}];")
        if is_shared and stage.borrowed:
            self.writer.line("__syncthreads();  // the last iteration's readers are done")
        op = stage.tensor.definition
        assert op is not None
        accumulators = writer_of_table(op) if isinstance(op.kind, Table) else Accumulators.of_nest
        scanning = write_scan if op.is_scan else lambda *_: nullcontext()
        with scanning(self.writer, self.names, self.dimensions, stage):
            own = accumulators(self.writer, self.names, self.dimensions, stage)
            self._nest(stage, own, stage.borrowed)
        if is_shared:
            self.writer.line("__syncthreads();")

    def _nest(self, stage: Stage, accumulators: Accumulators, depth: int) -> None:
        """Writes a stage's loops from `depth` inward, with the stages that share them."""
        accumulators.start(depth)
        if depth == stage.tile_start:
            while stage.persistent and self._before_persistent:
                self.writer.line(self._before_persistent.pop(0))
            accumulators.start_iteration()
            self._tile(stage, accumulators)
            accumulators.finish_iteration()
        else:
            is_serial = stage.loops[depth].parallel is ParallelType.serial
            if is_serial and stage.tile_start < len(stage.loops) and not stage.bounds:
                self.writer.line("#pragma unroll 1")  # the schedule has said how far to unroll
            loop = stage.loops[depth]
            with self._over_range(stage, loop) if stage.bounds else self.writer.loops([loop]):
                self.write(inside=stage.loops[depth])
                self._nest(stage, accumulators, depth + 1)
        for tensor, value in accumulators.finish(depth).items():
            self._write_result(stage, tensor, value, accumulators.of[tensor].kept)

    @contextmanager
    def _over_range(self, stage: Stage, loop: Loop) -> Iterator[None]:
        """Encloses the body of a ragged reduction's serial loop, which ends with its range."""
        writer, tile = self.writer, stage.loops[stage.tile_start :]
        (is_inside,) = (p for p, axis in stage.solution.predicates.items() if axis.is_reduction())
        of_rows, _ = split_predicates(list(stage.solution.predicates), stage.loops)
        with writer.predicated(of_rows):
            TileValues(writer, self.names, stage, [], []).look_up_bounds()
            goes_on = [is_inside]
            for each in tile:
                goes_on = hold_somewhere(goes_on, each.variable)
            name = loop.variable.name
            writer.line("#pragma unroll 1")
            with writer.block(f"for (index_t {name} = 0;; ++{name})"):
                writer.line(f"if (!({writer.condition(goes_on)})) break;")
                yield

    def _tile(self, stage: Stage, accumulators: Accumulators) -> None:
        """Writes the trailing unrolled loops, and a copy without predicates for interior threads.

        A tile that is a whole peeled row gets no such copy, since many warps would run both. Nor
        does one that loads patches, whose loads have predicates of their own.
        """
        tile = stage.loops[stage.tile_start :]
        is_peeled = stage.tile_start == 0 and any(isinstance(s, Peel) for s in stage.domain.steps)
        if stage.persistent and stage.tile_start == stage.borrowed:
            self._persistent_row(stage, accumulators, tile, is_peeled)
            return
        whole, varying = split_predicates(list(stage.solution.predicates), tile)
        with self.writer.predicated(whole):
            write = partial(self._predicated_tile, stage, accumulators, tile)
            is_worthwhile = not (is_peeled or stage.tensor.loads_patches)
            self._with_and_without(varying, tile, write, is_worthwhile)

    def _persistent_row(
        self, stage: Stage, accumulators: Accumulators, tile: Sequence[Loop], is_peeled: bool
    ) -> None:
        """Writes the tile of a pass over a persistent row.

        Only weights are left to load, and they are cached, so they are loaded one vector at a time.
        A peeled row is limited by time and not by registers, so it gets no branches, which lets the
        compiler share work between its passes.
        """
        writer, predicates, (outer, lanes) = (
            self.writer,
            list(stage.solution.predicates),
            split_lanes(tile),
        )
        branches, unchecked = ([], predicates) if is_peeled else split_at_vectors(predicates, lanes)
        whole, varying = split_predicates(branches, outer)
        with writer.predicated(whole), writer.loops(outer), writer.predicated(varying):
            values = TileValues(writer, self.names, stage, lanes, unchecked)
            values.load(stage.steps)
            self.vector(stage, accumulators, values, lanes, unchecked)

    def _with_and_without(
        self,
        predicates: Sequence[Predicate],
        loops: Sequence[Loop],
        write: Callable[[Sequence[Predicate]], None],
        is_worthwhile: bool,
    ) -> None:
        """Calls `write` with the predicates, and again without them under a test that all hold.

        The second copy is left out unless it `is_worthwhile`, and one test covers all of `loops`.
        """
        throughout = hold_throughout(predicates, loops) if predicates and is_worthwhile else None
        if throughout is None or not self.writer.condition(throughout):
            write(predicates)
            return
        with self.writer.predicated(throughout):
            write([])
        with self.writer.block("else"):
            write(predicates)

    def _predicated_tile(
        self,
        stage: Stage,
        accumulators: Accumulators,
        tile: Sequence[Loop],
        predicates: Sequence[Predicate],
    ) -> None:
        """Writes a tile under these predicates: first all of its loads, and then the arithmetic."""
        writer, values = self.writer, TileValues(self.writer, self.names, stage, tile, predicates)
        values.load(stage.steps)
        outer, lanes = split_lanes(tile)
        branches, by_lane = split_at_vectors(predicates, lanes)
        if stage.tensor.loads_patches:  # with no branches, its vectors can share their arithmetic
            branches, by_lane = [], list(predicates)
            if predicates and not accumulators.of and _has_much_to_share(stage):
                self._compute_then_store(stage, values, tile, predicates)
                return
        with writer.loops(outer), writer.predicated(branches):
            write = partial(self.vector, stage, accumulators, values, lanes)
            has_states = any(accumulator.state for accumulator in accumulators.of.values())
            self._with_and_without(by_lane, lanes, write, is_worthwhile=has_states)

    def _compute_then_store(
        self,
        stage: Stage,
        values: TileValues,
        tile: Sequence[Loop],
        predicates: Sequence[Predicate],
    ) -> None:
        """Writes all of a tile's arithmetic before any store, since each of those may branch."""
        writer, (outer, lanes) = self.writer, split_lanes(tile)
        results = dict.fromkeys([*stage.stores, *stage.keeps])
        registers = {each: self._declare_result(each, tile) for each in results}
        with writer.loops(tile):
            computed = values.compute(stage.steps, predicates)
            for element, name in registers.items():
                writer.line(f"{name}{subscripts(tile)} = {computed[element]};")
        with writer.loops(outer):
            vectors = {each: name + subscripts(outer) for each, name in registers.items()}
            self._write_out(stage, vectors, lanes, predicates)

    def vector(
        self,
        stage: Stage,
        accumulators: Accumulators,
        values: TileValues,
        lanes: Sequence[Loop],
        predicates: Sequence[Predicate],
    ) -> None:
        """Writes one vector's arithmetic, accumulation and stores.

        A lane that is out of bounds does the arithmetic too, but accumulates and stores nothing.
        """
        writer = self.writer
        steps = [step for step in stage.steps if step.element.tensor not in accumulators.of]
        results = [e for e in (*stage.stores, *stage.keeps) if e.tensor not in accumulators.of]
        registers = {each: self._declare_result(each, lanes) for each in dict.fromkeys(results)}
        test, others = lane_test(writer, predicates if accumulators.of else [], lanes)
        with accumulators.vector(), writer.loops(lanes):
            computed = values.compute(steps, predicates)
            for element, name in registers.items():
                writer.line(f"{name}{subscripts(lanes)} = {computed[element]};")
            with writer.predicated(others, test):
                accumulators.accumulate(computed)
        self._write_out(stage, registers, lanes, predicates)

    def _write_result(self, stage: Stage, tensor: Tensor, value: str, kept: Sequence[Loop]) -> None:
        """Writes a finished reduction to its buffer, to global memory, or to both."""
        writer, solution = self.writer, stage.solutions[tensor]
        outer, lanes = split_lanes(kept)
        element = Element.at(tensor, solution.indices)
        predicates = [
            predicate for predicate, axis in solution.predicates.items() if not axis.is_reduction()
        ]
        whole, by_lane = split_predicates(predicates, lanes)
        with writer.loops(outer), writer.predicated(whole):
            register = self._declare_result(element, lanes) if lanes else value
            if lanes:
                with writer.loops(lanes):
                    writer.line(f"{register}{subscripts(lanes)} = {value};")
            self._write_out(stage, {element: register}, lanes, by_lane)

    def _declare_result(self, element: Element, lanes: Sequence[Loop]) -> str:
        name = self.writer.fresh(f"{self.names[element.tensor]}_result")
        self.writer.line(f"{element.tensor.dtype.cuda} {name}{extents(lanes)};")
        return name

    def _write_out(
        self,
        stage: Stage,
        registers: dict[Element, str],
        lanes: Sequence[Loop],
        predicates: Sequence[Predicate],
    ) -> None:
        """Stores results from their registers to the stage's buffers and to global memory."""
        writer = self.writer
        for element, register in registers.items():
            if buffer := stage.keeps.get(element):
                sharers = BLOCK if buffer.memory is MemoryType.shared else ()
                with writer.predicated(self._one_writer(stage, element.tensor, sharers)):
                    store(writer, _place(buffer, element, stage), register, lanes, predicates)
        if stored := [element for element in stage.stores if element in registers]:
            with writer.predicated(self._one_writer(stage, stored[0].tensor, GRID + BLOCK)):
                for element in stored:
                    slab = stage.slabs.get(element.tensor)
                    place = Place.of(element, self.names[element.tensor], slab)
                    write = _storer(element, predicates)
                    write(writer, place, registers[element], lanes)

    def _one_writer(
        self, stage: Stage, tensor: Tensor, sharers: Sequence[ParallelType]
    ) -> list[Predicate]:
        """Predicates that pick the first of the threads or blocks that hold the same value."""
        axes = spread_axes(tensor.loop if tensor.is_reduction else stage.domain)
        used = {axis.parallel for axis in axes if not (tensor.is_reduction and axis.is_reduction())}
        return [
            Predicate(coordinate(parallel, self.dimensions[parallel]), 1)
            for parallel in sharers
            if parallel not in used and self.dimensions[parallel] != 1
        ]


def _has_much_to_share(stage: Stage) -> bool:
    """Whether the work on a result's taps is worth keeping all of a tile's results at once."""
    work = sum(
        op.kind.instructions * math.prod(tap.extent for tap in step.element.taps)
        for step in stage.steps
        if step.element.taps and (op := step.element.tensor.definition)
    )
    return work >= _SHARED_WORK


def _storer(element: Element, predicates: Sequence[Predicate]) -> Callable[..., None]:
    """The function that stores an output's element. A scatter skips a position past its axis."""
    op = element.tensor.definition
    if op is None or not isinstance(op.kind, Scatter):
        return partial(store, predicates=[*predicates, *element.mask])
    inside = (Predicate(element.index[n], element.tensor.axes[n].known_size) for n in op.dims)
    write = partial(store_atomically, combine=op.kind.combine) if op.kind.combine else store
    return partial(write, predicates=[*predicates, *element.mask, *inside])


def _place(buffer: Buffer, element: Element, stage: Stage) -> Place:
    # An array in registers has no address, so it takes no vector store.
    alignment = MAX_ALIGNMENT if buffer.memory is MemoryType.shared else 1
    offset = buffer.offset(stage.solution.indices)
    return Place(buffer.name, offset, element.tensor.dtype, alignment, (0, buffer.size))
