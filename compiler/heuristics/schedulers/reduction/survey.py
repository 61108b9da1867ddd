"""Decides whether the reduction schedulers can take a segment, and which tilings are valid."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from compiler.codegen.limits import MAX_THREADS, SCRATCH_BYTES
from compiler.errors import ScheduleError
from compiler.heuristics.problem import Problem
from compiler.heuristics.schedulers.reduction import rules
from compiler.heuristics.schedulers.reduction.neighbours import neighbours
from compiler.heuristics.schedulers.reduction.placement import place, reorders_results
from compiler.heuristics.schedulers.reduction.rows import Rows
from compiler.heuristics.schedulers.reduction.tiling import HOLD, Tiling, units
from compiler.heuristics.space import Knob, Params, Space
from compiler.ir.graph import Operation, operations_for
from compiler.ir.replay import extract
from compiler.ir.sizes import capacity, ceil_div, typical
from compiler.lazy import cached_property
from compiler.passes import online
from compiler.passes.storage import is_light

MOST_REDUCTIONS = 8
LONGEST_TWO_WAY = 2**15  # elements in a row whose column sums must fit in registers
_MOST_IN_A_GROUP, _GROUP_SIZES = 128, range(2**9, 2**17 + 1)  # in rows, and in elements
_MOST_IN_A_TILE = 128  # elements for a thread; unrolling more takes long to build


@dataclass(frozen=True)
class Survey:
    """What both reduction schedulers know of a segment that one of them accepts."""

    problem: Problem
    rows: Rows

    @cached_property
    def needs_rows_again(self) -> bool:
        """Whether the segment is one for `normalization`, and not for `reduction`.

        It is if it sums along both rows and columns, or takes several passes even with online
        reductions.
        """
        rows, fusion = self.rows, self.problem.fusion
        if rows.column_reductions or any(rows.levels[each] for each in rows.full_outputs):
            return True
        if rows.passes == 1:
            return False
        online.rewrite(copy := extract(fusion.inputs, fusion.outputs))
        return Rows.of(copy).passes > 1

    @cached_property
    def why_unsplittable(self) -> str | None:
        """Why blocks cannot leave partial results for another launch, or None."""
        fusion = self.problem.fusion
        if self.rows.group > 1:
            return "the rows of a group exchange their accumulators, and so cannot be split"
        for update, target in fusion.updates().items():
            others = [each for each in fusion.tensors() if each.is_reduction]
            others += [output for output in fusion.outputs if output is not update]
            if any(target in op.inputs for op in operations_for(others)):
                return "an input is updated in place, and another launch might read it"
        if reorders_results(self.rows):
            return "the results are permuted, and a launch that combined them could not follow"
        return None

    def rule(self) -> Tiling:
        """The default tiling."""
        rule = rules.holding if self.needs_rows_again else rules.streaming
        tiling = rule(self.rows, self.problem.target)
        if tiling.split and not self.rows.column_reductions and self.why_unsplittable:
            return rules.streaming(self.rows, self.problem.target, may_split=False)
        return tiling

    def space(self, knobs: tuple[Knob, ...]) -> Space:
        def shortlist() -> list[Params]:
            tilings = neighbours(self.rows, self.problem.target, self.rule(), HOLD in knobs)
            return [tiling.params(knobs) for tiling in dict.fromkeys(tilings)]

        if self.rows.group > 1:
            only = Knob("rows", (self.rows.group,))
            knobs = tuple(only if knob.name == only.name else knob for knob in knobs)
        return Space(knobs, lambda params: self._why_invalid(Tiling.of(params)), shortlist)

    def _why_invalid(self, tiling: Tiling) -> str | None:
        rows, target = self.rows, self.problem.target
        sums_columns, is_persistent = bool(rows.column_reductions), tiling.hold != "nothing"
        if tiling.block > MAX_THREADS:
            return "threads times rows is over the 1,024 that a block may have"
        if reason := target.why_no_cluster(tiling.cluster):
            return reason
        if sums_columns and not is_persistent:
            return "summing along rows and down columns at once needs the row to be persistent"
        if tiling.hold == "slab" and (tiling.cluster > 1 or not rows.lie_in_slabs):
            return "a slab is one block's, and its rows must be contiguous and follow each other"
        if tiling.split and not sums_columns:
            if is_persistent:
                return "a row that is split cannot be persistent"
            return self.why_unsplittable
        _, length = units(rows, tiling.vector)
        elements = ceil_div(capacity(length), tiling.threads * tiling.cluster) * tiling.vector
        if tiling.is_one_tile(rows) and elements > _MOST_IN_A_TILE:
            return (
                f"a thread would keep {elements:,} elements in registers, and at most "
                f"{_MOST_IN_A_TILE} fit: use more threads or a cluster, or hold them elsewhere"
            )
        most = target.shared_bytes - SCRATCH_BYTES
        size = rules.shared_bytes(rows, tiling) if tiling.hold in ("shared", "slab") else 0
        if capacity(size) > most or size > most:
            return f"a block would hold {size:,} bytes in shared memory, and at most {most:,} fit"
        return None


@functools.lru_cache(maxsize=8)
def survey(problem: Problem) -> Survey | str:
    """What the two reduction schedulers know of a segment, or why neither can take it."""
    fusion = problem.fusion
    operations = fusion.operations()
    if not any(output.size for output in fusion.outputs):
        return "the output is empty"
    if any(operation.is_matmul for operation in operations):
        return "the segment has a matmul or linear"
    if reason := why_not_plain(operations):
        return reason
    if sum(operation.is_reduction for operation in operations) > MOST_REDUCTIONS:
        return f"the segment has over {MOST_REDUCTIONS} reductions"
    try:
        found = Survey(problem, Rows.of(fusion))
        if reason := _why_unfit(found):
            return reason
        place(found.rows)
    except ScheduleError as error:
        return error.cause
    return found


def why_not_plain(operations: Iterable[Operation]) -> str | None:
    """Why a kernel that goes over rows cannot do all these ops along the way, or None."""
    for op in operations:
        if op.is_opaque or op.is_ragged or (op.is_collective and not op.is_reduction):
            return f"{op.name} is neither elementwise nor a reduction over whole axes"
        if op.is_window and not is_light(op):
            return "a large window needs the tiles of its own scheduler"
    return None


def _why_unfit(found: Survey) -> str | None:
    """Why no tiling suits rows that are summed both ways, or in groups."""
    rows = found.rows
    if rows.column_reductions and rows.length > LONGEST_TWO_WAY:
        return f"rows of over {LONGEST_TWO_WAY:,} are too long to sum down their columns too"
    if rows.is_two_way:
        return _why_not_two_way(rows) or found.why_unsplittable
    if rows.group > 1 and typical(rows.group * rows.length) not in _GROUP_SIZES:
        return "a group of rows is too small to fill a block, or too large for a cluster"
    if rows.group > _MOST_IN_A_GROUP:
        return f"a block cannot take a group of over {_MOST_IN_A_GROUP} rows"
    return None


def accepted(problem: Problem) -> Survey:
    """The survey of a problem that is known to be accepted."""
    found = survey(problem)
    assert isinstance(found, Survey), found
    return found


def _why_not_two_way(rows: Rows) -> str | None:
    """Why row sums and column sums cannot share a kernel, or None.

    A column's sum is complete only in a later launch, which does not pass over the rows.
    """
    after = rows.column_results
    outputs = [output for output in rows.fusion.outputs if output in after]
    given = set[object](rows.column_reductions).__contains__
    for op in operations_for(outputs, given):
        if op.output in rows.row_reductions or op.output in rows.full_outputs:
            return "a sum down the columns is needed back in the rows"
    if any(each.is_reduction for each in rows.fusion.tensors() if each in after):
        return "a sum down the columns is reduced again"
    return None
