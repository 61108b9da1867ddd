"""Keeps a row on the chip between the sweeps that need it, in registers or in shared memory.

Nests with the same loops give an element to the same thread. So a thread reads back only what it
put away itself, and needs no barrier.
"""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import replace

from compiler.codegen.elements import Element, Step, plan_elements
from compiler.codegen.stages import Held, Stage, thread_number
from compiler.codegen.tiles import extents, loops_that_matter, split_lanes, subscripts
from compiler.codegen.transfer import Place, copy_async, prefetch, store, unpacked
from compiler.codegen.values import TileValues
from compiler.codegen.writer import Writer
from compiler.ir.domain import BLOCK, ParallelType
from compiler.ir.graph import MAX_ALIGNMENT, MemoryType, Tensor, Value
from compiler.ir.index import ZERO, Index

_TURNS_AHEAD = 8


class Holdings:
    """A tensor is held at one index, for the nests that walk as the first to ask did."""

    def __init__(self, names: Mapping[Value, str], dimensions: Mapping[ParallelType, int]) -> None:
        self._names, self._dimensions = names, dimensions
        self._held: dict[Tensor, Held] = {}
        self._filler: Stage | None = None
        self.bytes = 0

    def plan(
        self, stage: Stage, results: Sequence[Element], buffered: Container[Value]
    ) -> list[Step]:
        """A nest's steps, which stop at the elements that are held."""
        steps = plan_elements(results, stage.solution, buffered, lambda e: self._hold(stage, e))
        for step in steps:
            if step.is_read and step.element.tensor.definition is None:
                self._hold(stage, step.element)
        return steps

    def stages(self, readers: Sequence[Stage]) -> dict[Stage, list[Stage]]:
        """The nest that gets all that is held, if any, with the nests that must follow it."""
        if (filler := self._filler) is None:
            return {}
        filler.steps = plan_elements([held.element for held in filler.fills], filler.solution)
        readers = [reader for reader in readers if reader.held]
        if filler.borrowed:
            loads = ((r, s.element) for r in readers for s in r.steps if s.is_read)
            unheld = (e for r, e in loads if e not in r.held and e.tensor.definition is None)
            filler.upcoming = list(dict.fromkeys(unheld))
        return {filler: readers}

    def _hold(self, stage: Stage, element: Element) -> bool:
        hold, tensor = stage.tensor.hold, element.tensor
        if hold is None or tensor not in hold.tensors:
            return False
        if any(index.lookups for index in element.expressions):
            return False
        if self._filler is None:
            loops = [*stage.loops[: hold.depth], *map(replace, stage.loops[hold.depth :])]
            self._filler = Stage(stage.domain, {stage.tensor: stage.solution}, loops, hold.depth)
        filler = self._filler
        if _walk(stage, hold.depth) != _walk(filler, hold.depth):
            return False
        if tensor not in self._held:
            self._held[tensor] = self._allocate(element, filler, hold.memory)
            filler.fills.append(self._held[tensor])
        if _identity(element) != _identity(self._held[tensor].element):
            return False
        stage.held[element] = self._held[tensor]
        return True

    def _allocate(self, element: Element, filler: Stage, memory: MemoryType) -> Held:
        name, loops = f"{self._names[element.tensor]}_held", filler.loops[filler.borrowed :]
        if memory is MemoryType.local:
            assert filler.tile_start == filler.borrowed, "registers have no run-time index"
            return Held(element, name)
        outer, _ = split_lanes(loops)
        slot, size = ZERO, 1
        places = [(Index.of(loop.variable), loop.variable.extent) for loop in loops]
        threads = math.prod(self._dimensions[parallel] for parallel in BLOCK)
        places.insert(len(outer), (thread_number(self._dimensions), threads))
        if filler.borrowed:  # the next row arrives while this one is in use
            places.insert(0, (divmod(Index.of(filler.loops[0].variable), 2)[1], 2))
        for index, extent in places:
            slot, size = slot * extent + index, size * extent
        held = Held(element, name, slot, self.bytes, size)
        self.bytes += size * element.tensor.dtype.itemsize
        self.bytes += -int(self.bytes) % MAX_ALIGNMENT
        return held


def _walk(stage: Stage, depth: int) -> Hashable:
    variables = tuple(loop.variable for loop in stage.loops)
    return tuple(stage.loops[:depth]), variables, frozenset(stage.solution.guards)


def _identity(element: Element) -> Hashable:
    """Reshapes may reach one element of an input by different indices."""
    return element if element.tensor.definition else (element.address, element.mask)


def write_fills(writer: Writer, names: Mapping[Value, str], stage: Stage) -> list[str]:
    """No guard encloses this nest, since what it declares must outlast it.

    Shared memory is filled a few turns ahead of the first sweep, so that memory stays busy during
    its arithmetic. The lines returned must come before that sweep's tile.
    """
    outer, lanes = split_lanes(stage.loops[stage.tile_start :])
    for held in stage.fills:
        kind = held.element.tensor.dtype.cuda
        if held.slot is not None:
            writer.line(f"{kind}* const {held.name} = ({kind}*)({writer.arena(held.start)});")
        elif held.element.tensor.definition is not None:
            vector = held.name + subscripts(outer)
            held.register = unpacked(vector, lanes[0]) if lanes else vector
            kind = f"ft::Vector<{lanes[0].variable.extent}, {kind}>" if lanes else kind
            writer.line(f"{kind} {held.name}{extents(outer)};")
    for element in stage.upcoming:
        guards = [*stage.solution.guards, *element.mask]
        tile, guards = loops_that_matter(element.address, guards, [*outer, *lanes])
        prefetch(writer, Place.of(element, names[element.tensor]), stage.loops[0], tile, guards, 1)
    if stage.fills[0].slot is None or not stage.tile_start:
        is_copying = _fill_tile(writer, names, stage)
        return ["ft::end_copies();", "ft::wait_for_copies<0>();"] if is_copying else []

    assert stage.tile_start == 1, "a sweep has one serial loop"
    turn = stage.loops[0].variable
    with writer.block(f"const auto fill = [&](index_t {turn.name})", "};"):
        with writer.block(f"if ({turn.name} < {writer.integer(turn.extent)})"):
            is_copying = _fill_tile(writer, names, stage)
        if is_copying:
            writer.line("ft::end_copies();")
    if not is_copying:
        return [f"fill({turn.name});"]
    if stage.borrowed:
        ahead = 1
        writer.line(f"if ({turn.name} == 0) fill(0);")
    else:
        ahead = _TURNS_AHEAD
        writer.line("#pragma unroll 1")
        writer.line(f"for (index_t turn = 0; turn < {ahead}; ++turn) fill(turn);")
    return [f"fill({turn.name} + {ahead});", f"ft::wait_for_copies<{ahead}>();"]


def _fill_tile(writer: Writer, names: Mapping[Value, str], stage: Stage) -> bool:
    """Returns whether it leaves any copies on their way."""
    tile, guards = stage.loops[stage.tile_start :], list(stage.solution.guards)
    pending = []
    for held in stage.fills:
        element = held.element
        if held.slot is not None and element.tensor.definition is None:
            source, target = Place.of(element, names[element.tensor]), Place.holding(held)
            if copy_async(writer, source, target, tile, [*guards, *element.mask]):
                continue
        pending.append(held)
    values = TileValues(writer, names, stage, tile, guards)
    steps = values.steps_for([held.element for held in pending])
    values.load(steps)
    for step in stage.steps if stage.borrowed else ():
        if step.is_read:
            place = Place.of(step.element, names[step.element.tensor])
            loop = stage.loops[stage.borrowed - 1]
            prefetch(writer, place, loop, tile, [*guards, *step.element.mask])
    for held in pending:
        if held.slot is None and not held.register:
            held.register = values.loaded[held.element]
    if computed := [h for h in pending if h.slot is not None or h.element.tensor.definition]:
        _put_away(writer, values, steps, computed, stage)
    return len(pending) < len(stage.fills)


def _put_away(
    writer: Writer, values: TileValues, steps: Sequence[Step], fills: Sequence[Held], stage: Stage
) -> None:
    outer, lanes = split_lanes(stage.loops[stage.tile_start :])
    with writer.loops(outer):
        for held in fills:
            writer.line(f"{held.element.tensor.dtype.cuda} {held.name}_result{extents(lanes)};")
        with writer.loops(lanes):
            computed = values.compute(steps, list(stage.solution.guards))
            for held in fills:
                writer.line(f"{held.name}_result{subscripts(lanes)} = {computed[held.element]};")
        for held in fills:
            if held.slot is not None:
                store(writer, Place.holding(held), f"{held.name}_result", lanes, [])
            else:
                value = f"{held.name}_result"
                value = f"ft::pack<{lanes[0].variable.extent}>({value})" if lanes else value
                writer.line(f"{held.name}{subscripts(outer)} = {value};")
