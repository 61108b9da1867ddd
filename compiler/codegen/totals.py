"""Writes the reductions of one nest: each thread's totals, and their exchange between threads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from compiler.codegen.elements import Element
from compiler.codegen.expressions import convert, literal, pointwise
from compiler.codegen.limits import SCRATCH_BYTES
from compiler.codegen.stages import Loop, Stage, serial_axes, spread_axes, thread_number
from compiler.codegen.tiles import extents, subscripts
from compiler.codegen.writer import Writer
from compiler.ir.domain import BLOCK, CLUSTER, ParallelType
from compiler.ir.dtypes import DataType
from compiler.ir.graph import MAX_ALIGNMENT, Tensor, Value
from compiler.ir.reductions import REDUCTIONS, STATES
from compiler.ir.sizes import round_up

_WARP = 32
_MOST_PLAIN_ADDITIONS = 256  # that a thread makes to a float total, one after another
_MOST_WITHOUT_TURNS = 64  # terms for one total
_EXTREMES = {"maximum": "ft::greater", "minimum": "ft::lesser"}


@dataclass(frozen=True)
class Total:
    """What a thread accumulates for a reduction, or for several that are fields of one state."""

    name: str
    operation: str
    dtype: DataType
    term: Element
    factors: tuple[Element, ...]  # if it sums a product of floats, which then need not be rounded
    depth: int  # at which it starts and ends: outside its first reduced loop
    kept: tuple[Loop, ...]  # the loops inside that, each of whose iterations has its own total
    turn: tuple[Loop, ...] | None  # the kept loops of a tile, if that is first summed on its own
    batch: tuple[Loop, ...] | None  # the tile's other loops, if its terms are only collected
    sums_lanes: bool  # whether each vector is first summed on its own
    shared_by: tuple[ParallelType, ...]

    @property
    def state(self) -> str | None:
        return next((name for name, fields in STATES.items() if self.operation in fields), None)

    @property
    def kind(self) -> str:
        return f"ft::{self.state}<{self.dtype.cuda}>" if self.state else self.dtype.cuda

    @property
    def size(self) -> int:
        return self.dtype.itemsize * (len(STATES[self.state]) if self.state else 1)

    @property
    def identity(self) -> str:
        if self.state:
            return f"{self.kind}{{}}"
        return literal(REDUCTIONS[self.operation].identity(self.dtype), self.dtype)

    @property
    def value(self) -> str:
        return f"{self.name}_total{subscripts(self.kept)}"

    @property
    def turn_value(self) -> str:
        return self.value if self.turn is None else f"{self.name}_turn{subscripts(self.turn)}"

    def combined(self, a: str, b: str) -> str:
        if self.state:
            return f"ft::merge({a}, {b})"
        name = REDUCTIONS[self.operation].combine
        if name in _EXTREMES and self.dtype.is_floating:
            return f"{_EXTREMES[name]}({a}, {b})"
        return pointwise(name, self.dtype, [a, b])


@dataclass(frozen=True)
class _Exchange:
    team: str
    slots: int  # for one total
    collect: str  # the team's method
    is_remote: bool  # whether the slots of other blocks are read

    @property
    def barrier(self) -> str:
        return "ft::sync_cluster();" if self.is_remote else "__syncthreads();"


class Totals:
    def __init__(
        self,
        writer: Writer,
        names: Mapping[Value, str],
        dimensions: Mapping[ParallelType, int],
        stage: Stage,
    ) -> None:
        self._writer, self._dimensions = writer, dimensions
        self.of: dict[Tensor, Total] = {}
        shared: dict[object, Total] = {}
        totals = {tensor: _total(tensor, names[tensor], stage) for tensor in stage.reductions}
        for tensor, total in sorted(totals.items(), key=lambda item: not item[1].state):
            state = "Exponentials" if total.operation == "max" else total.state
            key = (state, total.term, total.kept, total.shared_by)
            self.of[tensor] = shared.setdefault(
                key if total.state or key in shared else tensor, total
            )
        self._all = list(shared.values())

    def start(self, depth: int) -> None:
        for total in (total for total in self._all if total.depth == depth):
            self._declare(total, "total", total.kept)
            if total.shared_by:
                operands = f"{total.kind} a, {total.kind} b"
                body = f"return {total.combined('a', 'b')};"
                self._writer.line(f"const auto {_by(total)} = []({operands}) {{ {body} }};")
            if total.turn is not None and not total.state:
                self._writer.line(f"{total.kind} {total.name}_lost{extents(total.kept)} = {{}};")

    def start_turn(self) -> None:
        for total in self._all:
            if total.batch is not None:
                kind = f"ft::Exponents<{_count(total.batch)}, {total.dtype.cuda}>"
                self._writer.line(f"{kind} {total.name}_turn{extents(total.turn or ())};")
            elif total.turn is not None:
                self._declare(total, "turn", total.turn)

    @contextmanager
    def vector(self) -> Iterator[None]:
        """Around a loop over lanes. Summing them first costs nothing, and rounds less often."""
        totals = [total for total in self._all if total.sums_lanes]
        for total in totals:
            self._writer.line(f"{total.kind} {total.name}_lanes = -0.0f;")
        yield
        for total in totals:
            self._writer.line(f"{total.turn_value} += {total.name}_lanes;")

    def accumulate(self, values: Mapping[Element, str]) -> None:
        for total in self._all:
            term = convert(values[total.term], total.term.tensor.dtype, total.dtype)
            value = f"{total.name}_lanes" if total.sums_lanes else total.turn_value
            new = f"ft::take({value}, {term})" if total.state else total.combined(value, term)
            if total.factors:
                new = f"fma({', '.join(values[each] for each in total.factors)}, {value})"
            if total.batch is not None:
                value, new = f"{value}.terms[{' + '.join(_steps(total.batch, 1)) or 0}]", term
            self._writer.line(f"{value} = {new};")

    def finish_turn(self) -> None:
        for total in self._all:
            if total.turn is None:
                continue
            with self._writer.loops(total.turn):
                if total.state:
                    line = f"{total.value} = {total.combined(total.value, total.turn_value)};"
                else:
                    lost = f"{total.name}_lost{subscripts(total.kept)}"
                    line = f"ft::add_compensated({total.value}, {lost}, {total.turn_value});"
                self._writer.line(line)

    def finish(self, depth: int) -> dict[Tensor, str]:
        """Combine the totals that end here, and give each reduction's value in its kept loops."""
        ending = [total for total in self._all if total.depth == depth]
        for parallel in (*BLOCK, CLUSTER):
            if totals := [total for total in ending if parallel in total.shared_by]:
                self._exchange(totals, parallel)
        results = {}
        for tensor, total in self.of.items():
            if total in ending:
                assert tensor.definition is not None
                name = tensor.definition.name
                field = f".{'peak' if name == 'max' else name}" if total.state else ""
                results[tensor] = convert(total.value + field, total.dtype, tensor.dtype)
        return results

    def _declare(self, total: Total, role: str, loops: Sequence[Loop]) -> None:
        name = f"{total.name}_{role}"
        if not loops:
            self._writer.line(f"{total.kind} {name} = {total.identity};")
            return
        self._writer.line(f"{total.kind} {name}{extents(loops)};")
        with self._writer.loops(loops):
            self._writer.line(f"{name}{subscripts(loops)} = {total.identity};")

    def _exchange(self, totals: Sequence[Total], parallel: ParallelType) -> None:
        """Shuffles within warps, and then slots in shared memory between warps or blocks."""
        writer, block = self._writer, [self._dimensions[each] for each in BLOCK]
        along: ParallelType | None = parallel
        if parallel is CLUSTER:  # threads that already agree share out the reads
            along = next((p for p in BLOCK if all(p in each.shared_by for each in totals)), None)
        place, threads = BLOCK.index(along or BLOCK[0]), math.prod(block)
        extent, stride = block[place] if along else 1, math.prod(block[:place])
        has_warps = threads % _WARP == 0 and _WARP % stride == 0
        lanes = math.gcd(extent, _WARP // stride) if has_warps else 1
        team, number = writer.fresh("team"), writer.index(thread_number(self._dimensions))
        writer.line(f"const ft::Team<{extent}, {stride}, {lanes}> {team}{{unsigned({number})}};")
        if parallel is CLUSTER:
            collect = f"over_cluster<{self._dimensions[CLUSTER]}>"
            self._through_slots(totals, _Exchange(team, threads // lanes, collect, True))
            return
        for total in totals if lanes > 1 else ():
            with writer.loops(total.kept):
                writer.line(f"{total.value} = {team}.over_group({total.value}, {_by(total)});")
        if lanes < extent:
            self._through_slots(totals, _Exchange(team, threads // lanes, "over_block", False))

    def _through_slots(self, totals: Sequence[Total], exchange: _Exchange) -> None:
        """As many totals at once as there is room for, since each round takes two barriers."""
        writer, team = self._writer, exchange.team
        room = {total: round_up(exchange.slots * total.size, MAX_ALIGNMENT) for total in totals}
        receipts = round_up(exchange.slots * 4, MAX_ALIGNMENT) * exchange.is_remote
        fits = receipts + sum(room[each] * _count(each.kept) for each in totals) <= SCRATCH_BYTES
        if not fits and len(totals) > 1:
            for total in totals:
                self._through_slots([total], exchange)
            return
        slots, used = {}, receipts
        for total in totals:
            loops = total.kept if fits else ()
            offsets = [str(used)] * bool(used) + _steps(loops, room[total])
            used += room[total] * _count(loops)
            slots[total] = f"({total.kind}*)({' + '.join([writer.scratch(used), *offsets])})"
        with writer.loops(() if fits else totals[0].kept):
            for total in totals:
                with writer.loops(total.kept if fits else ()):
                    writer.line(f"{team}.post({total.value}, {slots[total]});")
            writer.line(exchange.barrier)
            for total in totals:
                arguments = f"{slots[total]}, {total.identity}, {_by(total)}"
                with writer.loops(total.kept if fits else ()):
                    writer.line(f"{total.value} = {team}.{exchange.collect}({arguments});")
                    if receipts:
                        writer.line(f"{team}.acknowledge({total.value}, {writer.scratch(used)});")
            writer.line(exchange.barrier)


def _total(tensor: Tensor, name: str, stage: Stage) -> Total:
    assert tensor.definition is not None
    operands = {step.element: step.operands for step in stage.steps}
    (term,) = operands[Element.at(tensor, stage.solution.indices)]
    assert isinstance(term, Element)
    operation, dtype = tensor.definition.name, tensor.dtype.widened
    is_float_sum, product = operation == "sum" and dtype.is_floating, term.tensor.definition
    factors = tuple(each for each in operands[term] if isinstance(each, Element))
    if not (is_float_sum and product and product.name == "mul" and len(factors) == 2):
        factors = ()
    is_reduced = [axis.is_reduction() for axis in serial_axes(tensor.loop)]
    depth = min([*(n for n, each in enumerate(is_reduced) if each), stage.tile_start])

    def loops(start: int, stop: int | None, reduced: bool) -> tuple[Loop, ...]:
        pairs = list(zip(stage.loops, is_reduced, strict=True))[start:stop]
        return tuple(loop for loop, each in pairs if each == reduced)

    # Rounding errors pile up along a serial loop, so each turn of one is summed on its own first.
    turns, in_tile = loops(0, stage.tile_start, True), loops(stage.tile_start, None, True)
    is_long = bool(in_tile) or _count(turns) > _MOST_PLAIN_ADDITIONS
    has_turns = is_float_sum and is_long and _count([*turns, *in_tile]) > _MOST_WITHOUT_TURNS
    has_turns |= operation in STATES["Moments"]  # whose centre is only as good as its first term
    batch = in_tile if operation in STATES["Exponentials"] else None
    turn = (
        loops(stage.tile_start, None, False) if batch is not None or (turns and has_turns) else None
    )
    shared_by = tuple(axis.parallel for axis in spread_axes(tensor.loop) if axis.is_reduction())
    kept = loops(depth, None, False)
    sums_lanes = is_float_sum and not factors and any(loop.variable.is_lane for loop in in_tile)
    return Total(
        name, operation, dtype, term, factors, depth, kept, turn, batch, sums_lanes, shared_by
    )


def _by(total: Total) -> str:
    return f"{total.name}_combine"


def _steps(loops: Sequence[Loop], size: int) -> list[str]:
    """The terms of an iteration's offset, where each has so many places."""
    return [
        f"{loop.variable.name} * {size * _count(loops[place + 1 :])}"
        for place, loop in enumerate(loops)
    ]


def _count(loops: Sequence[Loop]) -> int:
    return math.prod(max(int(loop.variable.extent), 1) for loop in loops)
