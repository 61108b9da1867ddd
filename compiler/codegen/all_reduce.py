"""Writes an all-reduce across the threads of a block, or across the blocks of a cluster."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from compiler.codegen.accumulators import Accumulator
from compiler.codegen.limits import SCRATCH_BYTES
from compiler.codegen.stages import thread_number
from compiler.codegen.tiles import iterations, offset_terms
from compiler.codegen.writer import Writer
from compiler.ir.domain import BLOCK, CLUSTER, ParallelType
from compiler.ir.graph import MAX_ALIGNMENT
from compiler.ir.sizes import round_up

_WARP = 32


@dataclass(frozen=True)
class _AllReduce:
    """The part of an all-reduce that goes through slots in shared memory."""

    team: str
    slots: int  # how many slots one accumulator takes
    collect: str  # the method of `ft::Team` that reads and combines the slots
    is_remote: bool  # whether the slots of other blocks are read

    @property
    def barrier(self) -> str:
        return "ft::sync_cluster();" if self.is_remote else "__syncthreads();"


@dataclass(frozen=True)
class Team:
    """An `ft::Team`: the `extent` threads that share a row, `lanes` of which share a warp."""

    name: str
    extent: int
    lanes: int
    block: int  # the threads of all the block's teams


def declare_team(
    writer: Writer, dimensions: Mapping[ParallelType, int], along: ParallelType | None
) -> Team:
    """Declares the team of the threads along one of a block's dimensions, or else of one thread."""
    block = [dimensions[each] for each in BLOCK]
    place, threads = BLOCK.index(along or BLOCK[0]), math.prod(block)
    extent, stride = block[place] if along else 1, math.prod(block[:place])
    has_warps = threads % _WARP == 0 and _WARP % stride == 0
    lanes = math.gcd(extent, _WARP // stride) if has_warps else 1
    name, number = writer.fresh("team"), writer.index(thread_number(dimensions))
    writer.line(f"const ft::Team<{extent}, {stride}, {lanes}> {name}{{unsigned({number})}};")
    return Team(name, extent, lanes, threads)


def write_all_reduce(
    writer: Writer,
    dimensions: Mapping[ParallelType, int],
    accumulators: Sequence[Accumulator],
    parallel: ParallelType,
) -> None:
    """Writes the all-reduce of some accumulators along one launch dimension.

    It uses shuffles within a warp, and slots in shared memory between warps or blocks.
    """
    along: ParallelType | None = parallel
    if parallel is CLUSTER:  # threads that already hold equal values divide the remote reads
        along = next((p for p in BLOCK if all(p in each.shared_by for each in accumulators)), None)
    declared = declare_team(writer, dimensions, along)
    team, extent, lanes, threads = declared.name, declared.extent, declared.lanes, declared.block
    if parallel is CLUSTER:
        collect = f"over_cluster<{dimensions[CLUSTER]}>"
        _through_slots(writer, accumulators, _AllReduce(team, threads // lanes, collect, True))
        return
    for acc in accumulators if lanes > 1 else ():
        with writer.loops(acc.kept):
            writer.line(f"{acc.value} = {team}.over_group({acc.value}, {acc.combiner});")
    if lanes < extent:
        _through_slots(
            writer, accumulators, _AllReduce(team, threads // lanes, "over_block", False)
        )


def _through_slots(
    writer: Writer, accumulators: Sequence[Accumulator], all_reduce: _AllReduce
) -> None:
    """Writes an all-reduce through shared memory.

    Each round takes two barriers, so all the accumulators go in one round if they fit.
    """
    team = all_reduce.team
    room = {acc: round_up(all_reduce.slots * acc.size, MAX_ALIGNMENT) for acc in accumulators}
    receipts = round_up(all_reduce.slots * 4, MAX_ALIGNMENT) if all_reduce.is_remote else 0
    fits = (
        receipts + sum(room[each] * iterations(each.kept) for each in accumulators) <= SCRATCH_BYTES
    )
    if not fits and len(accumulators) > 1:
        for acc in accumulators:
            _through_slots(writer, [acc], all_reduce)
        return
    slots, used = {}, receipts
    for acc in accumulators:
        loops = acc.kept if fits else ()
        offsets = ([str(used)] if used else []) + offset_terms(loops, room[acc])
        used += room[acc] * iterations(loops)
        slots[acc] = f"({acc.kind}*)({' + '.join([writer.scratch(used), *offsets])})"
    with writer.loops(() if fits else accumulators[0].kept):
        for acc in accumulators:
            with writer.loops(acc.kept if fits else ()):
                writer.line(f"{team}.post({acc.value}, {slots[acc]});")
        writer.line(all_reduce.barrier)
        for acc in accumulators:
            arguments = f"{slots[acc]}, {acc.identity}, {acc.combiner}"
            with writer.loops(acc.kept if fits else ()):
                writer.line(f"{acc.value} = {team}.{all_reduce.collect}({arguments});")
                if receipts:
                    writer.line(f"{team}.acknowledge({acc.value}, {writer.scratch(used)});")
        writer.line(all_reduce.barrier)
        is_final = all_reduce.is_remote and writer.is_outermost
        writer.final_barrier = len(writer.lines) - 1 if is_final else None


def put_off_the_final_wait(writer: Writer) -> None:
    """Splits the last cluster barrier, so that a block arrives there but waits only as it ends.

    No slot is reused after the last all-reduce, so a block need only stay alive until the other
    blocks have read its slots.
    """
    if (place := writer.final_barrier) is not None:
        writer.lines[place] = writer.lines[place].replace("sync_cluster", "arrive_in_cluster")
        writer.line("ft::wait_for_cluster();")
