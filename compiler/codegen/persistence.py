"""Keeps a row on the chip between the passes that need it, in registers or in shared memory.

Nests with the same loops give an element to the same thread. So a thread reads back only what it
put away itself, and needs no barrier.
"""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import replace

from compiler.codegen.stages import PersistentBuffer, Stage, thread_number
from compiler.codegen.tiles import extents, loops_that_matter, split_lanes, subscripts
from compiler.codegen.transfer import Place, copy_async, prefetch, store, unpacked
from compiler.codegen.values import TileValues
from compiler.codegen.writer import Writer
from compiler.ir.domain import BLOCK, ParallelType
from compiler.ir.elements import Element, Step, plan_elements
from compiler.ir.graph import MAX_ALIGNMENT, MemoryType, Tensor, Value
from compiler.ir.index import ZERO, Index
from compiler.ir.sizes import plain

_ITERATIONS_AHEAD = 8


class PersistentBuffers:
    """Allocates a kernel's persistent buffers, and plans the stage that fills them.

    A tensor is persistent at only one index, and only for the nests whose loops match those of the
    first nest to ask for it.
    """

    def __init__(self, names: Mapping[Value, str], dimensions: Mapping[ParallelType, int]) -> None:
        self._names, self._dimensions = names, dimensions
        self._buffers: dict[Tensor, PersistentBuffer] = {}
        self._filler: Stage | None = None
        self.bytes = 0

    def plan(
        self, stage: Stage, results: Sequence[Element], buffered: Container[Value]
    ) -> list[Step]:
        """The steps for a nest's results, which read persistent elements from their buffers."""
        steps = plan_elements(results, stage.solution, buffered, lambda e: self._persist(stage, e))
        for step in steps:
            if step.is_read and step.element.tensor.definition is None:
                self._persist(stage, step.element)
        return steps

    def stages(self, readers: Sequence[Stage]) -> dict[Stage, list[Stage]]:
        """Maps the stage that fills the buffers, if there is one, to the stages that read them."""
        if (filler := self._filler) is None:
            return {}
        filler.steps = plan_elements([buffer.element for buffer in filler.fills], filler.solution)
        readers = [reader for reader in readers if reader.persistent]
        if filler.borrowed:
            loads = ((r, s.element) for r in readers for s in r.steps if s.is_read)
            not_persistent = (
                e
                for r, e in loads
                if e not in r.persistent and e.tensor.definition is None and not e.taps
            )
            filler.upcoming = list(dict.fromkeys(not_persistent))
        return {filler: readers}

    def _persist(self, stage: Stage, element: Element) -> bool:
        """Has a stage read an element from a persistent buffer, and returns whether it can."""
        persistence, tensor = stage.tensor.persistence, element.tensor
        if persistence is None or tensor not in persistence.tensors:
            return False
        if element.taps or any(index.lookups for index in element.expressions):
            return False
        if self._filler is None:
            loops = [
                *stage.loops[: persistence.depth],
                *map(replace, stage.loops[persistence.depth :]),
            ]
            self._filler = Stage(
                stage.domain, {stage.tensor: stage.solution}, loops, persistence.depth
            )
        filler = self._filler
        if _walk(stage, persistence.depth) != _walk(filler, persistence.depth):
            return False
        if tensor not in self._buffers:
            self._buffers[tensor] = self._allocate(element, filler, persistence.memory)
            filler.fills.append(self._buffers[tensor])
        if _identity(element) != _identity(self._buffers[tensor].element):
            return False
        stage.persistent[element] = self._buffers[tensor]
        return True

    def _allocate(self, element: Element, filler: Stage, memory: MemoryType) -> PersistentBuffer:
        name, loops = f"{self._names[element.tensor]}_persistent", filler.loops[filler.borrowed :]
        if memory is MemoryType.local:
            assert filler.tile_start == filler.borrowed, "registers have no run-time index"
            return PersistentBuffer(element, name)
        outer, _ = split_lanes(loops)
        slot, size = ZERO, 1
        places = [(Index.of(loop.variable), loop.variable.extent) for loop in loops]
        threads = math.prod(self._dimensions[parallel] for parallel in BLOCK)
        places.insert(len(outer), (thread_number(self._dimensions), threads))
        if filler.borrowed:  # the next row arrives while this one is in use
            places.insert(0, (divmod(Index.of(filler.loops[0].variable), 2)[1], 2))
        for index, extent in places:
            slot, size = slot * extent + index, size * extent
        buffer = PersistentBuffer(element, name, slot, self.bytes, size)
        self.bytes += size * element.tensor.dtype.itemsize
        self.bytes += -plain(self.bytes) % MAX_ALIGNMENT
        return buffer


def _walk(stage: Stage, depth: int) -> Hashable:
    """A key that is equal for stages that give each element to the same thread."""
    variables = tuple(loop.variable for loop in stage.loops)
    return tuple(stage.loops[:depth]), variables, frozenset(stage.solution.predicates)


def _identity(element: Element) -> Hashable:
    """A key for an element. An input's is its address, since reshapes may index it differently."""
    return element if element.tensor.definition else (element.address, element.mask)


def write_fills(writer: Writer, names: Mapping[Value, str], stage: Stage) -> list[str]:
    """Writes the stage that fills the persistent buffers.

    Returns the lines that must come before the tile of the first pass over the row. Shared memory
    is filled a few iterations ahead of that pass, so that memory stays busy during its arithmetic.
    No predicate encloses this stage, since its declarations must outlast it.
    """
    outer, lanes = split_lanes(stage.loops[stage.tile_start :])
    for buffer in stage.fills:
        kind = buffer.element.tensor.dtype.cuda
        if buffer.slot is not None:
            writer.line(f"{kind}* const {buffer.name} = ({kind}*)({writer.arena(buffer.start)});")
        elif buffer.element.tensor.definition is not None:
            vector = buffer.name + subscripts(outer)
            buffer.register = unpacked(vector, lanes[0]) if lanes else vector
            kind = f"ft::Vector<{lanes[0].variable.extent}, {kind}>" if lanes else kind
            writer.line(f"{kind} {buffer.name}{extents(outer)};")
    for element in stage.upcoming:
        predicates = [*stage.solution.predicates, *element.mask]
        tile, predicates = loops_that_matter(element.address, predicates, [*outer, *lanes])
        prefetch(
            writer, Place.of(element, names[element.tensor]), stage.loops[0], tile, predicates, 1
        )
    if stage.fills[0].slot is None or not stage.tile_start:
        is_copying = _fill_tile(writer, names, stage)
        return ["ft::end_copies();", "ft::wait_for_copies<0>();"] if is_copying else []

    assert stage.tile_start == 1, "a pass has one serial loop"
    iteration = stage.loops[0].variable
    with writer.block(f"const auto fill = [&](index_t {iteration.name})", "};"):
        with writer.block(f"if ({iteration.name} < {writer.integer(iteration.extent)})"):
            is_copying = _fill_tile(writer, names, stage)
        if is_copying:
            writer.line("ft::end_copies();")
    if not is_copying:
        return [f"fill({iteration.name});"]
    if stage.borrowed:
        ahead = 1
        writer.line(f"if ({iteration.name} == 0) fill(0);")
    else:
        ahead = _ITERATIONS_AHEAD
        writer.line("#pragma unroll 1")
        writer.line(
            f"for (index_t iteration = 0; iteration < {ahead}; ++iteration) fill(iteration);"
        )
    return [f"fill({iteration.name} + {ahead});", f"ft::wait_for_copies<{ahead}>();"]


def _fill_tile(writer: Writer, names: Mapping[Value, str], stage: Stage) -> bool:
    """Writes one tile's fills, and returns whether any asynchronous copies are left in flight."""
    tile, predicates = stage.loops[stage.tile_start :], list(stage.solution.predicates)
    pending = []
    for buffer in stage.fills:
        element = buffer.element
        if buffer.slot is not None and element.tensor.definition is None:
            source, target = Place.of(element, names[element.tensor]), Place.holding(buffer)
            if copy_async(writer, source, target, tile, [*predicates, *element.mask]):
                continue
        pending.append(buffer)
    values = TileValues(writer, names, stage, tile, predicates)
    steps = values.steps_for([buffer.element for buffer in pending])
    values.load(steps)
    for step in stage.steps if stage.borrowed else ():
        if step.is_read and not step.element.taps:
            place = Place.of(step.element, names[step.element.tensor])
            loop = stage.loops[stage.borrowed - 1]
            prefetch(writer, place, loop, tile, [*predicates, *step.element.mask])
    for buffer in pending:
        if buffer.slot is None and not buffer.register:
            buffer.register = values.loaded[buffer.element]
    if computed := [h for h in pending if h.slot is not None or h.element.tensor.definition]:
        _put_away(writer, values, steps, computed, stage)
    return len(pending) < len(stage.fills)


def _put_away(
    writer: Writer,
    values: TileValues,
    steps: Sequence[Step],
    fills: Sequence[PersistentBuffer],
    stage: Stage,
) -> None:
    """Computes one tile's persistent elements, and stores them in their buffers."""
    outer, lanes = split_lanes(stage.loops[stage.tile_start :])
    with writer.loops(outer):
        for buffer in fills:
            writer.line(f"{buffer.element.tensor.dtype.cuda} {buffer.name}_result{extents(lanes)};")
        with writer.loops(lanes):
            computed = values.compute(steps, list(stage.solution.predicates))
            for buffer in fills:
                writer.line(
                    f"{buffer.name}_result{subscripts(lanes)} = {computed[buffer.element]};"
                )
        for buffer in fills:
            if buffer.slot is not None:
                store(writer, Place.holding(buffer), f"{buffer.name}_result", lanes, [])
            else:
                value = f"{buffer.name}_result"
                value = f"ft::pack<{lanes[0].variable.extent}>({value})" if lanes else value
                writer.line(f"{buffer.name}{subscripts(outer)} = {value};")
