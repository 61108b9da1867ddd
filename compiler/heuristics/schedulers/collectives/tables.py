"""Schedules a segment whose one selection or tabulation changes the length of its rows.

The head of the kernel goes over the long rows, with any reductions before, and leaves a table for
each in shared memory. The tail goes over the tables, with any work and reductions after. A row
keeps its threads throughout, so the tail can use what the head has reduced, such as softmax's sum.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

from compiler.codegen.kernel import Order, generate
from compiler.errors import ScheduleError
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.schedulers.collectives import frames
from compiler.heuristics.schedulers.reduction.kernels import give_loops, persist
from compiler.heuristics.schedulers.reduction.placement import (
    loops_like,
    place,
    position_of,
    untiled,
)
from compiler.heuristics.schedulers.reduction.rows import Rows
from compiler.heuristics.schedulers.reduction.tiling import Tiling, make_loops
from compiler.ir.axis_map import AxisMap, Reads
from compiler.ir.building import counting, moved
from compiler.ir.domain import LoopDomain, ParallelType
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation, Tensor, Value, as_tensor
from compiler.ir.layout import allocated
from compiler.ir.operations import apply_to_tensors
from compiler.ir.ops.catalog import OPS
from compiler.ir.replay import extract
from compiler.ir.sizes import ceil_div, ceil_power, typical
from compiler.launch.builder import single_launch
from compiler.launch.program import Program

_MOST_UNROLLED = 8  # iterations of the tail's loop


@dataclass(frozen=True)
class Tabled:
    """A copy of a segment, in which the collective is a `Table` and reads of its entries."""

    fusion: Fusion
    table: Operation
    head: Rows
    tail: Rows
    in_tail: list[Tensor]  # the outputs and reductions that come after the table

    @staticmethod
    def of(problem: Problem, is_own: Callable[[Operation], bool], noun: str) -> Tabled:
        """Analyzes a segment. Raises `ScheduleError` if one kernel cannot compute it."""
        if len(frames.own_operations(problem, is_own, noun)) > 1:
            raise ScheduleError(f"the segment has more than one {noun}")
        if problem.fusion.updates():
            raise ScheduleError(f"a kernel with a {noun} updates no input in place")
        fusion = extract(problem.fusion.inputs, problem.fusion.outputs)
        (op,) = filter(is_own, fusion.operations())
        table, entries = _split(op)
        after = set[Value]([entries])
        for each in fusion.operations():
            after.update(each.outputs if after.intersection(each.inputs) else ())
        staged = [t for t in fusion.tensors() if t.definition and t.is_reduction]
        staged = list(dict.fromkeys([*staged, *fusion.outputs]))
        head = frames.rows_of(fusion, table, [each for each in staged if each not in after])
        lead = frames.stand_in(entries, op.dims[0])
        assert table.definition is not None
        assert lead.definition is not None
        operations = [*fusion.operations(), lead.definition]
        tail = Rows(fusion, operations, lead, AxisMap(operations), ())
        found = Tabled(fusion, table.definition, head, tail, [t for t in staged if t in after])
        found._check_placement()
        return found

    def with_rows_inner(self) -> Tabled:
        """The same, with a row's threads adjacent even if its elements are not."""
        return (
            self
            if self.head.is_inner
            else replace(self, head=replace(self.head, is_as_written=True))
        )

    def _check_placement(self) -> None:
        """Raises `ScheduleError` unless the tail reads every reduction only for its own row."""
        placement, frame = place(self.head), untiled(self.head)
        twins = dict(zip(self.head.reference.logical, self.tail.reference.logical, strict=True))
        short = LoopDomain.over([twins[axis] for axis in frame.axes])
        kept = [*self.head.reductions, *placement.hoisted]
        found = {each: position_of(self.head, each, frame) for each in (*placement.staged, *kept)}
        for tensor in self.in_tail:
            aligned = self.tail.align(tensor)
            pairs = aligned[1].items() if aligned and tensor.is_reduction else ()
            is_alike = all(theirs.is_reduction() == own.is_reduction() for theirs, own in pairs)
            found[tensor] = position_of(self.tail, tensor, short) if is_alike else None
            kept += [tensor] if tensor.is_reduction else []
        positions = {tensor: position for tensor, position in found.items() if position}
        if len(positions) < len(found):
            raise ScheduleError("a result is neither along the rows, nor one for each row")
        reads = Reads(positions)
        if not all(reads.are_only_at(each, positions[each]) for each in kept):
            raise ScheduleError("a value is computed for one row and read for another")

    def implement(self, tiling: Tiling, target: Target) -> Program:
        """The one launch, with the head in the loops of this tiling. Call it only once."""
        head, loops = self.head, make_loops(self.head, tiling, target)
        persistent = tiling.persistent(head)
        give_loops(head, loops)
        persist(head, persistent, tiling, loops)
        model = self._tail_loops(loops.domain, tiling)
        for tensor in self.in_tail:
            found = loops_like(self.tail, tensor, model)
            assert found is not None, "it was placed"
            tensor.loop, tensor.inlined = found[0], sys.maxsize
        return single_launch(generate(self.fusion, order=Order(target.has_dependent_launch)))

    def _tail_loops(self, head: LoopDomain, tiling: Tiling) -> LoopDomain:
        """Loops that give each row the same threads as in the head, for one entry at a time."""
        reference, loop = self.tail.reference, LoopDomain.over(self.tail.reference.logical)
        pairs = zip(self.head.reference.logical, reference.logical, strict=True)
        loop.imitate(head, {theirs: own for theirs, own in pairs if not own.is_reduction()})
        (along,) = (axis for axis in reference.logical if axis.is_reduction())
        rest, threads = loop.split_axis(along, tiling.threads)
        threads.parallel = ParallelType.block_x if self.head.is_inner else ParallelType.block_y
        count = ceil_power(ceil_div(typical(along.known_size), tiling.threads))
        if not along.is_unit:
            loop.split_axis(rest, min(count, _MOST_UNROLLED))[1].parallel = ParallelType.unroll
        return loop


def _split(op: Operation) -> tuple[Tensor, Tensor]:
    """Redefines a collective's result by the entries of a table. Returns that, and the entries."""
    result, (dim,) = as_tensor(op.output), op.dims
    name = "rank" if op.name == "select_top" else op.name.replace("tabulate", "tally")
    table = apply_to_tensors(name, op.inputs, DataType.Int32, op.dims, op.amounts)
    operands = moved("broadcast", table, [dim]), counting(result.shape[dim], dim, result.rank)
    entries = allocated(apply_to_tensors("table_entry", operands, result.dtype))
    result.definition = Operation(OPS["cast"], (entries,), (result,))
    return table, entries
