"""The schedulers in their order, and which of them take a problem."""

from __future__ import annotations

from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import Scheduler
from compiler.heuristics.schedulers import expr_eval, no_op, pointwise, transpose
from compiler.heuristics.schedulers.matmul import front as matmul
from compiler.heuristics.schedulers.reduction import normalization, reduction
from compiler.heuristics.space import Point

# The first to accept a segment is the rule's choice. The tuner tries all that accept.
SCHEDULERS: dict[str, Scheduler] = {
    scheduler.NAME: scheduler
    for scheduler in tuple[Scheduler, ...](
        (expr_eval, no_op, matmul, transpose, pointwise, reduction, normalization)
    )
}


def refusals(problem: Problem) -> dict[str, str]:
    reasons = {name: scheduler.why_declined(problem) for name, scheduler in SCHEDULERS.items()}
    return {name: reason for name, reason in reasons.items() if reason is not None}


def accepting(problem: Problem) -> list[Scheduler]:
    return [each for each in SCHEDULERS.values() if each.why_declined(problem) is None]


def is_current(name: str, version: int) -> bool:
    return name in SCHEDULERS and version == SCHEDULERS[name].VERSION


def candidates(problem: Problem) -> list[Point]:
    """All that the tuner and a learned model choose from, with the rule's choice first."""
    points = (
        Point(scheduler.NAME, params)
        for scheduler in accepting(problem)
        for params in (scheduler.default(problem), *scheduler.space(problem).points())
    )
    return list(dict.fromkeys(points))
