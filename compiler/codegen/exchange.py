"""Writes the exchange of totals between the threads of a block, or the blocks of a cluster."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from compiler.codegen.limits import SCRATCH_BYTES
from compiler.codegen.stages import thread_number
from compiler.codegen.tiles import iterations, offset_terms
from compiler.codegen.totals import Total
from compiler.codegen.writer import Writer
from compiler.ir.domain import BLOCK, CLUSTER, ParallelType
from compiler.ir.graph import MAX_ALIGNMENT
from compiler.ir.sizes import round_up

_WARP = 32


@dataclass(frozen=True)
class _Exchange:
    team: str
    slots: int  # for one total
    collect: str  # the team's method
    is_remote: bool  # whether the slots of other blocks are read

    @property
    def barrier(self) -> str:
        return "ft::sync_cluster();" if self.is_remote else "__syncthreads();"


def exchange_totals(
    writer: Writer,
    dimensions: Mapping[ParallelType, int],
    totals: Sequence[Total],
    parallel: ParallelType,
) -> None:
    """Shuffles within warps, and then slots in shared memory between warps or blocks."""
    block = [dimensions[each] for each in BLOCK]
    along: ParallelType | None = parallel
    if parallel is CLUSTER:  # threads that already agree share out the reads
        along = next((p for p in BLOCK if all(p in each.shared_by for each in totals)), None)
    place, threads = BLOCK.index(along or BLOCK[0]), math.prod(block)
    extent, stride = block[place] if along else 1, math.prod(block[:place])
    has_warps = threads % _WARP == 0 and _WARP % stride == 0
    lanes = math.gcd(extent, _WARP // stride) if has_warps else 1
    team, number = writer.fresh("team"), writer.index(thread_number(dimensions))
    writer.line(f"const ft::Team<{extent}, {stride}, {lanes}> {team}{{unsigned({number})}};")
    if parallel is CLUSTER:
        collect = f"over_cluster<{dimensions[CLUSTER]}>"
        _through_slots(writer, totals, _Exchange(team, threads // lanes, collect, True))
        return
    for total in totals if lanes > 1 else ():
        with writer.loops(total.kept):
            writer.line(f"{total.value} = {team}.over_group({total.value}, {total.combiner});")
    if lanes < extent:
        _through_slots(writer, totals, _Exchange(team, threads // lanes, "over_block", False))


def _through_slots(writer: Writer, totals: Sequence[Total], exchange: _Exchange) -> None:
    """As many totals at once as there is room for, since each round takes two barriers."""
    team = exchange.team
    room = {total: round_up(exchange.slots * total.size, MAX_ALIGNMENT) for total in totals}
    receipts = round_up(exchange.slots * 4, MAX_ALIGNMENT) if exchange.is_remote else 0
    fits = receipts + sum(room[each] * iterations(each.kept) for each in totals) <= SCRATCH_BYTES
    if not fits and len(totals) > 1:
        for total in totals:
            _through_slots(writer, [total], exchange)
        return
    slots, used = {}, receipts
    for total in totals:
        loops = total.kept if fits else ()
        offsets = ([str(used)] if used else []) + offset_terms(loops, room[total])
        used += room[total] * iterations(loops)
        slots[total] = f"({total.kind}*)({' + '.join([writer.scratch(used), *offsets])})"
    with writer.loops(() if fits else totals[0].kept):
        for total in totals:
            with writer.loops(total.kept if fits else ()):
                writer.line(f"{team}.post({total.value}, {slots[total]});")
        writer.line(exchange.barrier)
        for total in totals:
            arguments = f"{slots[total]}, {total.identity}, {total.combiner}"
            with writer.loops(total.kept if fits else ()):
                writer.line(f"{total.value} = {team}.{exchange.collect}({arguments});")
                if receipts:
                    writer.line(f"{team}.acknowledge({total.value}, {writer.scratch(used)});")
        writer.line(exchange.barrier)
        is_final = exchange.is_remote and writer.is_outermost
        writer.final_barrier = len(writer.lines) - 1 if is_final else None


def put_off_the_final_wait(writer: Writer) -> None:
    """If no slot is used again, a block need only outlast the other blocks' reads of its own."""
    if (place := writer.final_barrier) is not None:
        writer.lines[place] = writer.lines[place].replace("sync_cluster", "arrive_in_cluster")
        writer.line("ft::wait_for_cluster();")
