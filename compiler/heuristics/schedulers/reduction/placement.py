"""Decides whether one kernel can compute a segment with reductions, from the axis map alone.

A kernel gives each row to some threads, and a row's results stay in their registers. So the segment
is legal if every reader of such a result wants it for its own row, which is found by comparing the
reader's index with the producer's. That does not depend on the tiling, because all the tensors get
the same loops, so one check tells the segmenter where to cut.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from compiler.errors import ScheduleError
from compiler.heuristics.schedulers.reduction.rows import Rows
from compiler.ir.axis_map import Alignment, Reads
from compiler.ir.domain import AxisPairs, IterDomain, LoopDomain, ParallelType, real_axes
from compiler.ir.graph import Tensor, Value, operations_for
from compiler.ir.index import ZERO, Index, Variable
from compiler.ir.printer import value_names
from compiler.ir.solver import Solution, solve_from_loops


@dataclass(frozen=True)
class Placement:
    """The tensors that get loops of their own. Any other is computed where it is used."""

    rows: Rows
    staged: list[Tensor]  # the reductions and the outputs
    reads: Reads

    @property
    def hoisted(self) -> list[Tensor]:
        """The values that all of a row's elements use, which each thread computes only once."""
        return self.stageable(_row_operands(self.rows))

    def stageable(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Of some tensors, the unstaged ones whose elements only their own threads read."""
        frame, others = untiled(self.rows), (each for each in tensors if each not in self.staged)
        positions = ((each, position_of(self.rows, each, frame)) for each in others)
        return [t for t, position in positions if position and self.reads.are_only_at(t, position)]


def place(rows: Rows) -> Placement:
    """Finds the staged tensors. Raises `ScheduleError` if a thread would need another's data."""
    fusion, frame = rows.fusion, untiled(rows)
    staged = dict.fromkeys([*rows.reductions, *(each for each in fusion.outputs if each.size)])
    positions = {}
    for tensor in staged:
        position = position_of(rows, tensor, frame)
        is_full = tensor.is_reduction or tensor.size == rows.size or tensor in rows.column_results
        if position is None or (rows.is_two_way and not is_full):
            raise ScheduleError(
                f"an output of size {tensor.shape} is neither a row's result nor all the rows"
            )
        positions[tensor] = position

    reads = Reads(positions)
    for tensor in rows.reductions:
        if not reads.are_only_at(tensor, positions[tensor]):
            name = value_names(fusion)[tensor]
            raise ScheduleError(f"{name} is computed for one row and read for another")
    for update, target in fusion.updates().items():
        if update.size and _would_race(rows, reads, update, target):
            raise ScheduleError(
                f"{value_names(fusion)[target]} is updated in place, and its old values are read "
                "elsewhere than where each is written"
            )
    return Placement(rows, [each for each in staged if each not in rows.column_results], reads)


def loops_like(
    rows: Rows, tensor: Tensor, model: LoopDomain
) -> tuple[LoopDomain, AxisPairs] | None:
    """Loops for a tensor that imitate `model`, which is over the reference's axes.

    With them comes the tensor's own loop for each of the model's. The result is None if the
    tensor's axes cannot be paired with the reference's.
    """
    if rows.group > 1 and tensor.size * rows.group == rows.count:
        return _one_for_each_block(tensor, model)
    if (alignment := rows.align(tensor)) is None:
        return None
    loop, counterparts = alignment
    return loop, loop.imitate(model, counterparts)


def _one_for_each_block(tensor: Tensor, model: LoopDomain) -> tuple[LoopDomain, AxisPairs]:
    """The loops of a tensor that has an element for each group of rows."""
    loop, paired = LoopDomain.over(tensor.logical), AxisPairs()
    for is_reduced, parallel in ((False, ParallelType.grid_x), (True, ParallelType.block_y)):
        if axes := [a for a in real_axes(tensor.logical) if a.is_reduction() == is_reduced]:
            merged = loop.merge_axes(axes)
            merged.parallel = parallel
            paired |= {axis: merged for axis in model.axes if axis.parallel is parallel}
    return loop, paired


def untiled(rows: Rows) -> LoopDomain:
    """The loops that all tilings start from: the reference's axes, split into any row groups."""
    if rows.group == 1:
        return LoopDomain.over(real_axes(rows.reference.logical))
    loop = rows.runs.branch()
    rows.spread_groups(loop, [axis for axis in loop.axes if not axis.is_reduction()])
    return loop


def position_of(rows: Rows, tensor: Tensor, frame: LoopDomain) -> Solution | None:
    """A tensor's index, in terms of one variable for each of the frame's loops."""
    found = loops_like(rows, tensor, frame)
    return found and position_in(frame, found)


def position_in(frame: LoopDomain, own: Alignment) -> Solution:
    """The same, from the tensor's own loops and its loop for each of the frame's."""
    loop, paired = own
    indices: dict[IterDomain, Index] = dict.fromkeys(loop.axes, ZERO)
    for number, axis in enumerate(frame.axes):
        if axis in paired and not axis.is_unit:
            indices[paired[axis]] = Index.of(Variable(str(number), axis.known_size))
    return solve_from_loops(loop, indices)


def _would_race(rows: Rows, reads: Reads, update: Tensor, target: Tensor) -> bool:
    """Whether a thread might read an input's element after another one has written over it.

    All the threads of a row read an element that belongs to the whole row, and one writes it. So
    only the nest that writes it may read it.
    """
    if not reads.are_only_where_written(target, update):
        return True
    # Updates of one shape share a nest. In two nests, each might need the other's old values.
    if any(e.size == update.size and e.shape != update.shape for e in rows.fusion.updates()):
        return True
    if update.size == rows.size:
        return False
    readers = rows.readers_of([target])
    others = (each for each in rows.fusion.outputs if each.size not in (0, update.size))
    return not readers.isdisjoint([*rows.reductions, *others])


def _row_operands(rows: Rows) -> Mapping[Tensor, None]:
    """The computed tensors with an element for each row, which an op then spreads over the row."""
    return {
        operand: None
        for op in rows.operations
        if isinstance(op.output, Tensor) and op.output.size == rows.size > rows.count
        for operand in op.tensor_inputs
        if operand.size == rows.count and operand.definition and not operand.is_reduction
    }


def reorders_results(rows: Rows) -> bool:
    """Whether a kernel that combined partial results could not tell how their axes correspond.

    That kernel sees only the work after the reductions, and pairs unrelated axes by their order.
    """
    results = [each for each in rows.fusion.outputs if each not in rows.full_outputs]
    reductions = set[Value](rows.reductions)
    names = {op.name for op in operations_for(results, reductions.__contains__)}
    return "permute" in names and ("reshape" in names or len(reductions) + len(results) > 2)
