"""Moves elements between global memory and registers, in vectors where that is provably safe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.codegen.elements import Element
from compiler.codegen.stages import Loop
from compiler.codegen.writer import Writer
from compiler.ir.domain import ParallelType
from compiler.ir.graph import MAX_ALIGNMENT
from compiler.ir.index import Guard, Index, Variable


def vector_loop(loops: Sequence[Loop]) -> list[Loop]:
    """The innermost loop if it is vectorized, else nothing."""
    return [loop for loop in loops[-1:] if loop.parallel is ParallelType.vectorize]


def split_guards(guards: Sequence[Guard], loops: Sequence[Loop]) -> tuple[list[Guard], list[Guard]]:
    """The guards that are the same in every iteration of these loops, and the others."""
    varying = [g for g in guards if any(g.index.slope(loop.variable) != 0 for loop in loops)]
    return [guard for guard in guards if guard not in varying], varying


def hold_throughout(guards: Sequence[Guard], loops: Sequence[Loop]) -> list[Guard] | None:
    """The guards at the last iteration, if that is the first to be out of range."""
    for variable in (loop.variable for loop in loops):
        if not _rise_steadily(guards, variable):
            return None
        guards = [Guard(g.index.at(variable, variable.maximum), g.limit) for g in guards]
    return list(guards)


def loops_that_matter(
    address: Index, guards: Sequence[Guard], loops: Sequence[Loop]
) -> tuple[list[Loop], list[Guard]]:
    """Leave out the loops along which a load would repeat, as a bias's does down the rows."""
    kept = []
    for loop in loops:
        variable = loop.variable
        # The first iteration can stand for the others only if it is the last to be out of range.
        if address.slope(variable) == 0 and _rise_steadily(guards, variable):
            guards = [Guard(guard.index.at(variable, 0), guard.limit) for guard in guards]
        else:
            kept.append(loop)
    return kept, list(guards)


def _rise_steadily(guards: Sequence[Guard], variable: Variable) -> bool:
    slopes = [guard.index.slope(variable) for guard in guards]
    return all(slope is not None and slope >= 0 for slope in slopes)


@dataclass(frozen=True)
class Transfer:
    """One vector's worth of a tensor, or one element if `lanes` is empty."""

    element: Element
    pointer: str
    registers: str  # an array with one place a lane, or one variable
    is_load: bool

    def write(self, writer: Writer, lanes: Sequence[Loop], guards: Sequence[Guard]) -> None:
        throughout = hold_throughout(guards, lanes)
        if not lanes or throughout is None or not self._is_vector(lanes[0].variable):
            self._write_lanes(writer, lanes, guards)
            return
        lane = lanes[0].variable
        first = f"{self.pointer} + ({writer.index(self.element.address.at(lane, 0))})"
        call = (
            f"ft::load<{lane.extent}>({self.registers}, {first});"
            if self.is_load
            else f"ft::store<{lane.extent}>({first}, {self.registers});"
        )
        with writer.guarded(throughout):
            writer.line(call)
        if guards:
            with writer.block("else"):
                self._write_lanes(writer, lanes, guards)

    def _is_vector(self, lane: Variable) -> bool:
        """Whether the lanes are consecutive in memory, and the first is aligned in every thread."""
        address, tensor = self.element.address, self.element.tensor
        if lane.extent.bit_count() != 1 or address.slope(lane) != 1:
            return False
        alignment = min(lane.extent * tensor.dtype.itemsize, MAX_ALIGNMENT)
        return tensor.layout.alignment % alignment == 0 and address.at(lane, 0).is_multiple_of(
            alignment // tensor.dtype.itemsize
        )

    def _write_lanes(self, writer: Writer, lanes: Sequence[Loop], guards: Sequence[Guard]) -> None:
        with writer.loops(lanes), writer.guarded(guards):
            memory = f"{self.pointer}[{writer.index(self.element.address)}]"
            register = self.registers + subscripts(lanes)
            writer.line(f"{register} = {memory};" if self.is_load else f"{memory} = {register};")


def subscripts(loops: Sequence[Loop]) -> str:
    return "".join(f"[{loop.variable.name}]" for loop in loops)


def extents(loops: Sequence[Loop]) -> str:
    return "".join(f"[{max(int(loop.variable.extent), 1)}]" for loop in loops)
