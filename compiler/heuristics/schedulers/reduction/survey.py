"""Finds out whether passes can compute a segment, and with which tilings."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from compiler.codegen.limits import MAX_THREADS, SCRATCH_BYTES
from compiler.codegen.lowering import lower
from compiler.errors import ScheduleError
from compiler.heuristics.problem import Problem
from compiler.heuristics.schedulers.reduction import kernels, online, rules
from compiler.heuristics.schedulers.reduction.neighbours import neighbours
from compiler.heuristics.schedulers.reduction.rows import Rows
from compiler.heuristics.schedulers.reduction.tiling import HOLD, Tiling, units
from compiler.heuristics.space import Knob, Params, Space
from compiler.ir.delegated import DELEGATED
from compiler.ir.graph import operations_for
from compiler.ir.matmuls import MATMULS
from compiler.ir.replay import extract
from compiler.ir.sizes import ceil_div
from compiler.lazy import cached_property

MOST_REDUCTIONS = 8
LONGEST_TWO_WAY = 2**15  # of a row whose columns are summed too, each in some thread's registers
_MOST_IN_A_GROUP, _GROUP_SIZES = 128, range(2**9, 2**17 + 1)  # in rows, and in elements
_MOST_IN_A_TILE = 128  # elements for a thread; unrolling more takes long to build


@dataclass(frozen=True)
class Survey:
    problem: Problem
    rows: Rows
    needs_rows_again: bool  # whether it takes several passes even online, or sums both ways

    @cached_property
    def why_unsplittable(self) -> str | None:
        fusion = self.problem.fusion
        if self.rows.group > 1:
            return "the rows of a group exchange their accumulators, and so cannot be split"
        for update, target in fusion.updates().items():
            others = [each for each in fusion.tensors() if each.is_reduction]
            others += [output for output in fusion.outputs if output is not update]
            if any(target in op.inputs for op in operations_for(others)):
                return "an input is updated in place, and another launch might read it"
        trial = replace(_trial(self.rows), split=1)
        return None if self.rows.column_reductions else _why_refused(self.problem, trial)

    def rule(self) -> Tiling:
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
        is_two_way, is_persistent = bool(rows.column_reductions), tiling.hold != "nothing"
        if tiling.block > MAX_THREADS:
            return "threads times rows is over the 1,024 that a block may have"
        if reason := target.why_no_cluster(tiling.cluster):
            return reason
        if is_two_way and not is_persistent:
            return "summing along rows and down columns at once needs the row to be persistent"
        if tiling.split and not is_two_way:
            return (
                "a row that is split cannot be persistent"
                if is_persistent
                else self.why_unsplittable
            )
        _, length = units(rows, tiling.vector)
        elements = ceil_div(length, tiling.threads * tiling.cluster) * tiling.vector
        if tiling.is_one_tile(rows) and elements > _MOST_IN_A_TILE:
            return (
                f"a thread would keep {elements:,} elements in registers, and at most "
                f"{_MOST_IN_A_TILE} fit: use more threads or a cluster, or hold them elsewhere"
            )
        most = target.shared_bytes - SCRATCH_BYTES
        if tiling.hold == "shared" and (size := rules.shared_bytes(rows, tiling)) > most:
            return f"a block would hold {size:,} bytes in shared memory, and at most {most:,} fit"
        return None


@functools.lru_cache(maxsize=8)
def survey(problem: Problem) -> Survey | str:
    """Or else the reason why no passes can."""
    fusion = problem.fusion
    if not any(output.size for output in fusion.outputs):
        return "the output is empty"
    if any(operation.name in MATMULS for operation in fusion.operations()):
        return "the segment has a matmul or linear"
    if any(operation.name in DELEGATED for operation in fusion.operations()):
        return "the segment has a scan, a sort or a scatter"
    if sum(tensor.is_reduction for tensor in fusion.tensors()) > MOST_REDUCTIONS:
        return f"the segment has over {MOST_REDUCTIONS} reductions"
    try:
        rows = streamed = Rows.of(fusion)
        if rows.passes > 1 and online.rewrite(copy := extract(fusion.inputs, fusion.outputs)):
            streamed = Rows.of(copy)
    except ScheduleError as error:
        return error.cause
    found = Survey(problem, rows, streamed.passes > 1 or bool(rows.column_reductions))
    if rows.column_reductions:
        if rows.length > LONGEST_TWO_WAY:
            return f"rows of over {LONGEST_TWO_WAY:,} are too long to sum down their columns too"
        if rows.count > 1 and (reason := _why_not_two_way(rows) or found.why_unsplittable):
            return reason
    if rows.group > 1 and rows.group * rows.length not in _GROUP_SIZES:
        return "a group of rows is too small to fill a block, or too large for a cluster"
    if rows.group > _MOST_IN_A_GROUP:
        return f"a block cannot take a group of over {_MOST_IN_A_GROUP} rows"
    return _why_refused(problem, _trial(rows)) or found


def accepted(problem: Problem) -> Survey:
    found = survey(problem)
    assert isinstance(found, Survey), found
    return found


def _why_not_two_way(rows: Rows) -> str | None:
    """A column's sum is known only in a later launch, where the rows are gone."""
    after = rows.readers_of(rows.column_reductions)
    outputs = [output for output in rows.fusion.outputs if output in after]
    given = set[object](rows.column_reductions).__contains__
    for op in operations_for(outputs, given):
        if op.output in rows.row_reductions or op.output in rows.full_outputs:
            return "a sum down the columns is needed back in the rows"
    if any(each.is_reduction for each in rows.fusion.tensors() if each in after):
        return "a sum down the columns is reduced again"
    return None


def _trial(rows: Rows) -> Tiling:
    """Which threads need which results does not depend on the tiling, so one stands for all."""
    if rows.column_reductions:
        return Tiling(threads=512, rows=2, vector=2, split=1, hold="registers")
    return Tiling(threads=4, rows=rows.group if rows.group > 1 else 4, vector=2)


def _why_refused(problem: Problem, tiling: Tiling) -> str | None:
    try:
        for launch in kernels.schedule(problem.fusion, tiling, problem.target)[1]:
            lower(launch.fusion)
    except ScheduleError as error:
        return error.cause
    return None
