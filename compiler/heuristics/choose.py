"""The schedulers in their order, and where a segment's parameters come from."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from compiler.errors import ScheduleError
from compiler.heuristics import (
    expr_eval,
    matmul,
    no_op,
    normalization,
    pointwise,
    reduction,
    transpose,
    tuned,
)
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import Implementation, Scheduler, mainloops
from compiler.heuristics.space import Params
from compiler.matmul_cutlass.instantiate import Mainloop

# The first to accept a segment is the rule's choice. The tuner tries all that accept.
SCHEDULERS: dict[str, Scheduler] = {
    scheduler.NAME: scheduler
    for scheduler in tuple[Scheduler, ...](
        (expr_eval, no_op, matmul, transpose, pointwise, reduction, normalization)
    )
}

Origin = Literal["manual", "tuned", "rule"]


@dataclass(frozen=True)
class Choice:
    scheduler: str
    params: Params
    origin: Origin
    implementation: Implementation
    fallback: str | None = None  # why tuned parameters exist, yet are not the ones used
    awaits: Mainloop | None = None  # which a better choice needs, and which is not built


def refusals(problem: Problem) -> dict[str, str]:
    reasons = {name: scheduler.why_declined(problem) for name, scheduler in SCHEDULERS.items()}
    return {name: reason for name, reason in reasons.items() if reason is not None}


def accepting(problem: Problem) -> list[Scheduler]:
    return [each for each in SCHEDULERS.values() if each.why_declined(problem) is None]


def why_unusable(problem: Problem, stored: tuned.Tuned) -> str | None:
    """Why stored parameters no longer fit their scheduler as it is now."""
    wanted = (stored.scheduler, stored.scheduler_version)
    for scheduler in accepting(problem):
        if wanted == (scheduler.NAME, scheduler.VERSION):
            return scheduler.space(problem).why_invalid(stored.params)
    return "that scheduler has changed"


def choose(problem: Problem, manual: Params | None, is_built: Callable[[Mainloop], bool]) -> Choice:
    """Parameters set by hand, else tuned ones, else the rule's. Only the first wait for CUTLASS."""
    if manual is not None:
        return _by_hand(problem, manual)
    try:
        choice = _as_tuned(problem) or by_rule(problem)
    except tuned.UnreadableError as error:
        choice = replace(by_rule(problem), fallback=f"{error}; `autotune run` writes it anew")
    for wanted in itertools.filterfalse(is_built, mainloops(choice.implementation)):
        ready = (
            each
            for each in every_choice(problem)
            if all(map(is_built, mainloops(each.implementation)))
        )
        return replace(next(ready), fallback=choice.fallback, awaits=wanted)
    return choice


def every_choice(problem: Problem) -> Iterator[Choice]:
    """From the rule's first choice to its last. One of them is the library."""
    for scheduler in accepting(problem):
        for params in scheduler.space(problem).points():
            yield _make(problem, scheduler, params, "rule")


def by_name(problem: Problem, name: str, manual: Params) -> Choice:
    """That scheduler, whose rule fills in the parameters that are left out."""
    scheduler = SCHEDULERS[name]
    if reason := scheduler.why_declined(problem):
        raise ScheduleError(f"{name} declined: {reason}")
    space = scheduler.space(problem)
    params = space.complete(manual) if space.complete else {**scheduler.default(problem), **manual}
    if reason := space.why_invalid(params):
        raise ScheduleError(f"{name} cannot take these parameters: {reason}")
    return _make(problem, scheduler, params, "manual")


def _make(problem: Problem, scheduler: Scheduler, params: Params, origin: Origin) -> Choice:
    return Choice(scheduler.NAME, params, origin, scheduler.schedule(problem, params))


def by_rule(problem: Problem) -> Choice:
    for scheduler in accepting(problem):
        return _make(problem, scheduler, scheduler.default(problem), "rule")
    reasons = [f"{name} declined: {reason}" for name, reason in refusals(problem).items()]
    raise ScheduleError("no scheduler takes this segment:\n  " + "\n  ".join(reasons))


def _as_tuned(problem: Problem) -> Choice | None:
    stored = tuned.load(problem)
    if stored is None:
        return None
    if reason := why_unusable(problem, stored):
        raise tuned.UnreadableError(
            f"{tuned.path_for(problem)} was tuned for {stored.scheduler}, but {reason}"
        )
    return _make(problem, SCHEDULERS[stored.scheduler], stored.params, "tuned")


def _by_hand(problem: Problem, manual: Params) -> Choice:
    """The parameters' names pick the scheduler."""
    for scheduler in accepting(problem):
        if set(manual) <= set(scheduler.space(problem).names):
            return by_name(problem, scheduler.NAME, manual)
    offers = [f"{s.NAME} takes {s.space(problem).names or 'none'}" for s in accepting(problem)]
    offers += [f"{name} declined: {reason}" for name, reason in refusals(problem).items()]
    raise ScheduleError(
        f"no scheduler of this segment has the parameters {list(manual)}:\n  " + "\n  ".join(offers)
    )
