"""The list of schedulers, in order of preference, and which of them accept a problem."""

from __future__ import annotations

import itertools

from compiler.errors import ScheduleError
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import Scheduler
from compiler.heuristics.schedulers import expr_eval, no_op, pointwise, transpose
from compiler.heuristics.schedulers.attention import generated as attention
from compiler.heuristics.schedulers.attention import library as attention_library
from compiler.heuristics.schedulers.collectives import scan, selection, tabulation
from compiler.heuristics.schedulers.convolution import cutlass as implicit_gemm
from compiler.heuristics.schedulers.convolution import library as convolution_library
from compiler.heuristics.schedulers.matmul import cutlass, library, matvec, mma
from compiler.heuristics.schedulers.reduction import normalization, reduction
from compiler.heuristics.schedulers.scatter import grouping, indexed_store, ragged
from compiler.heuristics.schedulers.window import stencil, taps
from compiler.heuristics.space import KERNEL_PARAMETER, Params, Point

# The rule picks the first that accepts a segment and whose space `is_preferred`. The tuner tries
# all that accept it.
SCHEDULERS: tuple[Scheduler, ...] = (
    attention_library,
    attention,
    implicit_gemm,
    convolution_library,
    expr_eval,
    no_op,
    cutlass,
    library,
    mma,
    matvec,
    stencil,
    transpose,
    pointwise,
    taps,
    reduction,
    normalization,
    scan,
    selection,
    tabulation,
    grouping,
    ragged,
    indexed_store,
)


def named(name: str) -> list[Scheduler]:
    """The schedulers behind a public name. `matmul`, for one, has several."""
    return [each for each in SCHEDULERS if name == each.NAME]


def names() -> list[str]:
    return list(dict.fromkeys(each.NAME for each in SCHEDULERS))


def version_of(name: str) -> int:
    return named(name)[0].VERSION


def is_current(name: str, version: int) -> bool:
    """Whether a stored version number is that of the named scheduler in this release."""
    return any(version == each.VERSION for each in named(name))


def scheduler_of(point: Point) -> Scheduler:
    """The scheduler that a candidate is for, by its name and its parameter `kernel`."""
    group = named(point.scheduler)
    for scheduler in group:
        if scheduler.KERNEL in (None, point.kernel):
            return scheduler
    kernels = [each.KERNEL for each in group]
    raise ScheduleError(f"{KERNEL_PARAMETER} must be one of {kernels}, not {point.kernel!r}")


def accepting(problem: Problem) -> list[Scheduler]:
    return [each for each in SCHEDULERS if each.why_declined(problem) is None]


def refusals(problem: Problem) -> dict[str, str]:
    """Maps each public name whose schedulers all decline a problem to the first one's reason."""
    reasons = {name: [each.why_declined(problem) for each in named(name)] for name in names()}
    return {name: own[0] for name, own in reasons.items() if own[0] and all(own)}


def defaults(problem: Problem) -> dict[str, Params]:
    """The rule's parameters for each name that accepts a problem. The rule runs the first."""
    schedulers = accepting(problem)
    preferred = {each.NAME: each for each in schedulers if each.space(problem).is_preferred}
    others = {each.NAME: each for each in schedulers if each.NAME not in preferred}
    return {name: each.default(problem) for name, each in (preferred | others).items()}


def candidates(problem: Problem) -> list[Point]:
    """All the candidates that the tuner and a model choose from, with the rule's choice first."""
    rules = defaults(problem)
    points = (
        Point(scheduler.NAME, params)
        for scheduler in accepting(problem)
        for params in (rules[scheduler.NAME], *scheduler.space(problem).points())
    )
    first = (Point(*each) for each in itertools.islice(rules.items(), 1))
    return list(dict.fromkeys([*first, *points]))
