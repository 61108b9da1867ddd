"""Decides where a segment's parameters come from: a person, the tuner, a model or the rule."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from compiler.errors import ScheduleError
from compiler.heuristics import learned, tuned
from compiler.heuristics.features import ProblemFeatures
from compiler.heuristics.problem import Problem
from compiler.heuristics.registry import SCHEDULERS, accepting, candidates, refusals
from compiler.heuristics.scheduler import Implementation, built_parts, mainloops
from compiler.heuristics.schedulers import pointwise
from compiler.heuristics.schedulers.matmul import front as matmul
from compiler.heuristics.space import Params, Point
from compiler.matmul_cutlass.instantiate import Mainloop

Origin = Literal["manual", "tuned", "learned", "rule"]


@dataclass(frozen=True)
class Choice:
    scheduler: str
    params: Params
    origin: Origin
    implementation: Implementation
    fallback: str | None = None  # why stored parameters or a model are not what was used
    awaits: Mainloop | None = None  # which a better choice needs, and which is not built


def why_unusable(problem: Problem, stored: tuned.Tuned) -> str | None:
    """Why stored parameters no longer fit their scheduler as it is now."""
    wanted = (stored.scheduler, stored.scheduler_version)
    for scheduler in accepting(problem):
        if wanted == (scheduler.NAME, scheduler.VERSION):
            return scheduler.space(problem).why_invalid(stored.params)
    return "that scheduler has changed"


def choose(
    problem: Problem,
    manual: Params | None,
    is_built: Callable[[Mainloop], bool],
    first: Sequence[Choice] = (),
) -> Choice:
    """The most preferred that can run at once. Only parameters set by hand wait for CUTLASS.

    `first` is what the same fusion ran at its first sizes, if it has run.
    """
    if manual is not None:
        return _by_hand(problem, manual)
    troubles: list[str] = []
    awaited = None
    for choice in _preferences(problem, first, troubles.append):
        missing = [each for each in mainloops(choice.implementation) if not is_built(each)]
        if not missing:
            return replace(
                choice, fallback="; ".join(dict.fromkeys(troubles)) or None, awaits=awaited
            )
        awaited = awaited or missing[0]
    raise AssertionError("one candidate for a matmul is the library, which needs no build")


def _preferences(
    problem: Problem, first: Sequence[Choice], report: Callable[[str], None]
) -> Iterator[Choice]:
    try:
        yield from _as_tuned(problem)
    except tuned.UnreadableError as error:
        report(f"{error}; `autotune run` writes it anew")
    for point in predictions(problem, report):
        try:
            if first and _is_another_variant(problem, point, first):
                report("a slightly faster kernel is predicted, but not built for each new shape")
            else:
                yield _make(problem, point, "learned")
        except ScheduleError as error:
            report(f"a learned prediction does not fit: {error.cause}")
    yield by_rule(problem)
    yield from every_choice(problem)


def _is_another_variant(problem: Problem, point: Point, first: Sequence[Choice]) -> bool:
    """A pointwise kernel serves most shapes, so a model may add only one to the rule's few."""
    if point.scheduler != pointwise.NAME or point.params == pointwise.default(problem):
        return False
    twins = (each.implementation for each in first if each.params == point.params)
    sources = [part.source for each in twins for part in built_parts(each)]
    return not sources or pointwise.schedule(problem, point.params).source not in sources


def predictions(problem: Problem, report: Callable[[str], None] = lambda _: None) -> list[Point]:
    """A model's ranking of the valid candidates, or nothing if there is no model."""
    if not (learned.exist_for(problem.target) and accepting(problem)):
        return []
    features = ProblemFeatures.of(problem)
    model, trouble = learned.model_for(problem.target, features)
    if trouble:
        report(trouble)
    ranking = model.rank(features, candidates(problem)) if model else []
    return sorted(ranking, key=lambda point: matmul.is_slow_library(problem, point))


def every_choice(problem: Problem) -> Iterator[Choice]:
    """From the rule's first choice to its last."""
    return (_make(problem, point, "rule") for point in candidates(problem))


def by_name(problem: Problem, name: str, manual: Params) -> Choice:
    """That scheduler, whose rule fills in the parameters that are left out."""
    scheduler = SCHEDULERS[name]
    if reason := scheduler.why_declined(problem):
        raise ScheduleError(f"{name} declined: {reason}")
    space = scheduler.space(problem)
    params = space.complete(manual) if space.complete else {**scheduler.default(problem), **manual}
    if reason := space.why_invalid(params):
        raise ScheduleError(f"{name} cannot take these parameters: {reason}")
    return _make(problem, Point(name, params), "manual")


def _make(problem: Problem, point: Point, origin: Origin) -> Choice:
    implementation = SCHEDULERS[point.scheduler].schedule(problem, point.params)
    return Choice(point.scheduler, point.params, origin, implementation)


def by_rule(problem: Problem) -> Choice:
    for scheduler in accepting(problem):
        return _make(problem, Point(scheduler.NAME, scheduler.default(problem)), "rule")
    reasons = [f"{name} declined: {reason}" for name, reason in refusals(problem).items()]
    raise ScheduleError("no scheduler takes this segment:\n  " + "\n  ".join(reasons))


def _as_tuned(problem: Problem) -> list[Choice]:
    stored = tuned.load(problem)
    if stored is None:
        return []
    if reason := why_unusable(problem, stored):
        raise tuned.UnreadableError(
            f"{tuned.path_for(problem)} was tuned for {stored.scheduler}, but {reason}"
        )
    return [_make(problem, stored.point, "tuned")]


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
