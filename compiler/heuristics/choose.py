"""Chooses a segment's scheduler and parameters.

In order of preference, they are set by hand, stored by the tuner, predicted by a learned model, or
picked by the scheduler's own heuristic, which is called the rule.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from compiler.errors import ScheduleError
from compiler.heuristics import learned, nearby, tuned
from compiler.heuristics.features import ProblemFeatures
from compiler.heuristics.problem import Problem
from compiler.heuristics.registry import (
    accepting,
    candidates,
    defaults,
    is_current,
    named,
    refusals,
    scheduler_of,
)
from compiler.heuristics.scheduler import Scheduler
from compiler.heuristics.schedulers.matmul import policy, support
from compiler.heuristics.space import KERNEL_PARAMETER, Params, Point
from compiler.ir.guards import current_guards
from compiler.launch.program import Program
from compiler.matmul_cutlass.instantiate import Mainloop

Origin = Literal["manual", "tuned", "learned", "rule"]
IsBuilt: TypeAlias = Callable[[Mainloop], bool]
_Report: TypeAlias = Callable[[str], None]


@dataclass(frozen=True)
class Choice:
    """How one segment runs: its scheduler, its parameters and the resulting launch program."""

    scheduler: str
    params: Params
    origin: Origin
    program: Program
    fallback: str | None = None  # why tuned parameters or a model's prediction were passed over
    awaits: Mainloop | None = None  # an unbuilt CUTLASS mainloop that a better choice needs
    refusals: Mapping[str, str] = field(default_factory=dict)  # why other schedulers declined


def choose(problem: Problem, manual: Params | None, is_built: IsBuilt) -> Choice:
    """Schedules a problem with the most preferred candidate that needs no slow build.

    Parameters that are set by hand are always used, even if the call must then wait for a CUTLASS
    mainloop.
    """
    if manual is not None:
        return by_name(problem, _name_for(problem.typical, manual), manual)
    troubles: list[str] = []
    for point, origin, awaited in _runnable(problem, is_built, troubles.append):
        try:
            program = schedule(problem, point)
        except ScheduleError as error:
            if origin != "learned":
                raise
            troubles.append(f"a learned prediction does not fit: {error.cause}")
            continue
        fallback = "; ".join(dict.fromkeys(troubles)) or None
        return Choice(point.scheduler, point.params, origin, program, fallback, awaited)
    raise AssertionError("one candidate for a matmul is the library, which needs no build")


def library_stands_in_for(problem: Problem, is_built: IsBuilt) -> Mainloop | None:
    """The unbuilt mainloop that a segment waits for, if the library runs its matmul meanwhile."""
    point, _, awaited = next(_runnable(problem, is_built, lambda _: None))
    return awaited if point.kernel == support.LIBRARY else None


def schedule(problem: Problem, point: Point) -> Program:
    return scheduler_of(point).schedule(problem, point.params)


def mainloop_of(problem: Problem, point: Point) -> Mainloop | None:
    """The CUTLASS mainloop that a candidate needs, if any."""
    return scheduler_of(point).space(problem).mainloop(point.params)


def _runnable(
    problem: Problem, is_built: IsBuilt, report: _Report
) -> Iterator[tuple[Point, Origin, Mainloop | None]]:
    """Yields the candidates that need no slow build, the most preferred first.

    With each come its origin, and the unbuilt mainloop of the best candidate skipped before it.
    """
    awaited = None
    for point, origin in _preferences(problem, report):
        if (mainloop := mainloop_of(problem, point)) is None or is_built(mainloop):
            yield point, origin, awaited
        else:
            awaited = awaited or mainloop


def _preferences(problem: Problem, report: _Report) -> Iterator[tuple[Point, Origin]]:
    """Yields a problem's valid candidates, from the most preferred down.

    A symbolic problem gets those of its typical sizes, where they suit its formulas. Before them
    comes any winner that was tuned for the very sizes of the call, which then have a variant to
    themselves.
    """
    if problem.typical is problem:
        yield from _for_fixed_sizes(problem, report)
        return
    guards = current_guards()
    for sizes in nearby.tuned_sizes(problem, guards.examples):
        guards.set_apart(sizes)
    exact = _own_winner(problem.at(guards.examples), report)
    # The typical sizes may lie beyond a scheduler's limit, though the call's own are within it.
    typical = _for_fixed_sizes(problem.typical, report) if accepting(problem.typical) else ()
    for point, origin in itertools.chain(exact, typical):
        if _why_unfit(problem, point) is None:
            yield point, origin
    yield _rule(problem), "rule"  # which fixes the sizes that it reads


def _for_fixed_sizes(problem: Problem, report: _Report) -> Iterator[tuple[Point, Origin]]:
    """Yields the tuned candidates, the learned ones, the rule's, and then all."""
    yield from _own_winner(problem, report)
    for path in nearby.in_its_bucket(problem):
        with suppress(tuned.UnreadableError):  # its own problem reports that
            if (stored := tuned.read(path)) and why_unusable(problem, stored) is None:
                yield stored.point, "tuned"
    yield from ((point, "learned") for point in predictions(problem, report))
    yield _rule(problem), "rule"
    yield from ((point, "rule") for point in candidates(problem))


def _own_winner(problem: Problem, report: _Report) -> Iterator[tuple[Point, Origin]]:
    try:
        if stored := _tuned(problem):
            yield stored, "tuned"
    except tuned.UnreadableError as error:
        report(f"{error}; `autotune run` writes it anew")


def predictions(problem: Problem, report: _Report = lambda _: None) -> list[Point]:
    """A model's ranking of the valid candidates, or nothing if there is no model."""
    has_model = learned.exist_for(problem.target) and accepting(problem)
    if not has_model or policy.is_beyond_models(problem):
        return []
    features = ProblemFeatures.of(problem)
    model, trouble = learned.model_for(problem.target, features)
    if trouble:
        report(trouble)
    ranking = model.rank(features, candidates(problem)) if model else []
    return policy.with_known_losers_last(problem, ranking)


def by_rule(problem: Problem) -> Choice:
    """Schedules a problem as the rule would, ignoring tuned parameters and models."""
    point = _rule(problem)
    return Choice(point.scheduler, point.params, "rule", schedule(problem, point))


def _rule(problem: Problem) -> Point:
    for name, params in defaults(problem).items():
        return Point(name, params)
    raise ScheduleError("no scheduler takes this segment:\n  " + "\n  ".join(_declines(problem)))


def _tuned(problem: Problem) -> Point | None:
    stored = tuned.load(problem)
    if stored and (reason := why_unusable(problem, stored)):
        raise tuned.UnreadableError(
            f"{tuned.path_for(problem)} was tuned for {stored.scheduler}, but {reason}"
        )
    return stored.point if stored else None


def why_unusable(problem: Problem, stored: tuned.Tuned) -> str | None:
    """Why tuned parameters do not fit the current version of their scheduler, or None."""
    if not is_current(stored.scheduler, stored.scheduler_version):
        return "that scheduler has changed"
    return _why_unfit(problem, stored.point)


def _why_unfit(problem: Problem, point: Point) -> str | None:
    try:
        scheduler = scheduler_of(point)
    except ScheduleError as error:
        return error.cause
    return scheduler.why_declined(problem) or scheduler.space(problem).why_invalid(point.params)


def by_name(problem: Problem, name: str, manual: Params) -> Choice:
    """Schedules a problem with the named scheduler, which fills in the parameters left out."""
    if reason := refusals(problem.typical).get(name):
        raise ScheduleError(f"{name} declined: {reason}")
    scheduler = _meant_by(usual := problem.typical, name, manual)
    if not (reason := scheduler.why_declined(problem) or scheduler.why_declined(usual)):
        complete = scheduler.space(usual).complete
        params = complete(manual) if complete else {**scheduler.default(usual), **manual}
        reason = scheduler.space(problem).why_invalid(params)
    if reason:
        raise ScheduleError(f"{name} cannot take these parameters: {reason}")
    return Choice(name, params, "manual", scheduler.schedule(problem, params))


def _meant_by(problem: Problem, name: str, manual: Params) -> Scheduler:
    """Which of the schedulers that share a name the manual parameters are meant for.

    The parameter `kernel` decides, if it is given. Otherwise it is one that has all the given
    parameters, and the rule's choice if that has them or none does.
    """
    if KERNEL_PARAMETER in manual:
        return scheduler_of(Point(name, manual))
    by_rule = scheduler_of(Point(name, defaults(problem)[name]))
    return next((each for each in (by_rule, *named(name)) if _has_all(each, manual)), by_rule)


def _name_for(problem: Problem, manual: Params) -> str:
    """The name of the first scheduler that accepts a problem, and has all of these parameters."""
    offers = []
    for name in defaults(problem):
        own = list(dict.fromkeys(knob.name for each in named(name) for knob in each.KNOBS))
        if set(manual) <= set(own):
            return name
        offers.append(f"{name} takes {own or 'none'}")
    raise ScheduleError(
        f"no scheduler of this segment has the parameters {list(manual)}:\n  "
        + "\n  ".join(offers + _declines(problem))
    )


def _has_all(scheduler: Scheduler, manual: Params) -> bool:
    return set(manual) <= {knob.name for knob in scheduler.KNOBS}


def _declines(problem: Problem) -> list[str]:
    return [f"{name} declined: {reason}" for name, reason in refusals(problem).items()]
