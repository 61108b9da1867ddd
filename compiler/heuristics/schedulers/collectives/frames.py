"""Sees a segment with a scan, a selection or a tabulation as the rows of a reduction.

The reduction schedulers' analysis then says what may share the kernel, and makes its loops.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from compiler.errors import ScheduleError
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import Features
from compiler.heuristics.schedulers.reduction.rows import Rows
from compiler.heuristics.schedulers.reduction.survey import MOST_REDUCTIONS, why_not_plain
from compiler.ir.graph import Fusion, Operation, Tensor
from compiler.ir.operations import apply_to_tensors
from compiler.ir.sizes import power_dividing

_Found = TypeVar("_Found")


class Survey(Generic[_Found]):
    """Remembers a scheduler's analysis of the latest problems, or why it declined each."""

    def __init__(self, analyze: Callable[[Problem], _Found]) -> None:
        @functools.lru_cache(maxsize=8)
        def outcome(problem: Problem) -> _Found | str:
            try:
                return analyze(problem)
            except ScheduleError as error:
                return error.cause

        self._outcome = outcome

    def __call__(self, problem: Problem) -> _Found:
        found = self._outcome(problem)
        assert not isinstance(found, str), found
        return found

    def why_declined(self, problem: Problem) -> str | None:
        return found if isinstance(found := self._outcome(problem), str) else None


def own_operations(
    problem: Problem, is_own: Callable[[Operation], bool], noun: str
) -> list[Operation]:
    """A scheduler's own ops in a segment. Raises `ScheduleError` if it cannot do the others."""
    operations = problem.fusion.operations()
    if not (own := list(filter(is_own, operations))):
        raise ScheduleError(f"the segment has no {noun}")
    if not all(output.size for output in problem.fusion.outputs):
        raise ScheduleError("an output is empty")
    if reason := why_not_plain(op for op in operations if op not in own):
        raise ScheduleError(reason)
    if sum(op.is_collective for op in operations) > MOST_REDUCTIONS:
        raise ScheduleError(f"the segment has over {MOST_REDUCTIONS} scans and reductions")
    return own


def stand_in(tensor: Tensor, dim: int) -> Tensor:
    """A reduction of a tensor along one axis, which is never computed, and only names its rows."""
    return apply_to_tensors("max", [tensor], tensor.dtype, [dim])


def rows_of(fusion: Fusion, reference: Tensor, staged: Sequence[Tensor]) -> Rows:
    """The rows of `reference`, in a kernel that computes these tensors of a fusion."""
    rows = Rows.of(Fusion(fusion.inputs, list(dict.fromkeys([reference, *staged]))))
    if rows.column_reductions or rows.group_reductions:
        raise ScheduleError("the segment's reductions and scans are not all along the same rows")
    return replace(rows, reference=reference)


def features(rows: Rows) -> Features:
    return {
        "rows": rows.count,
        "row": rows.length,
        "is_inner": rows.is_inner,
        "full_vector": rows.vector,
        "row_alignment": power_dividing(*(axis.known_size for axis in rows.runs.axes[-1:])),
    }
