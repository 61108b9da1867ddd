"""Chooses which of a problem's candidates to measure next, and never one twice."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import optuna

from autotune.tuning.studies import Encoding
from compiler.heuristics.features import ProblemFeatures
from compiler.heuristics.scheduler import Features
from compiler.heuristics.space import Family, Params, Point

# How many candidates are proposed early, to be built while others are timed. It does not depend on
# the machine, so that a seed always means the same search.
AHEAD = 8
_NEIGHBOURS = 3  # the similar problems whose winners are tried early
_CONTENDER = 1.25  # times the best time; a family that is further behind is sampled last


class Search:
    """Proposes a problem's candidates, one at a time.

    The `first` points come first. Then three sources take turns: a model's ranking, the points
    nearest to the best so far, and Optuna's TPE sampler.
    """

    def __init__(
        self, points: Sequence[Point], first: Iterable[Point], ranking: Sequence[Point], seed: int
    ) -> None:
        self._first, self._seed = list(first), seed
        self._untried = dict.fromkeys([*self._first, *ranking, *points])
        self._points = list(self._untried)
        self._times: dict[Point, float] = {}
        ranked = [self._next_ranked] if ranking else []
        self._sources = itertools.cycle([*ranked, self._near_the_best, self._sampled])
        self._sampler = functools.cache(self._new_sampler)

    def propose(self, room: int) -> Point | None:
        """The next point to measure, or None if there is no point or no room left.

        `room` is how many more may be measured. If all the untried ones fit, they go in order.
        """
        if not self._untried or room <= 0:
            return None
        point = next(iter(self._untried))
        if point not in self._first and len(self._untried) > room:
            point = next(self._sources)()
        del self._untried[point]
        return point

    def tell(self, point: Point, time_us: float | None) -> None:
        """Add a measurement, whether new or from the records. None is a failure."""
        self._untried.pop(point, None)
        self._times[point] = time_us or math.inf

    def leave_out(self, scheduler: str) -> None:
        self._untried = {point: None for point in self._untried if point.scheduler != scheduler}

    def _next_ranked(self) -> Point:
        return next(iter(self._untried))

    def _near_the_best(self) -> Point:
        open_families = {point.family for point in self._untried}
        known = [point for point in self._times if point.family in open_families]
        if not known:
            return self._sampled()
        return nearest(min(known, key=self._times.__getitem__), self._untried)

    def _sampled(self) -> Point:
        """The untried point that is nearest to TPE's suggestion.

        The suggestion itself may not do, since TPE knows no constraints and repeats itself.
        """
        family = min(dict.fromkeys(point.family for point in self._untried), key=self._backlog)
        suggested = self._sampler(family).suggest(self._times)
        return nearest(Point(family[0], suggested), self._untried)

    def _backlog(self, family: Family) -> tuple[bool, int]:
        """Orders families for sampling: contenders first, and of those the least measured."""
        times = [time for point, time in self._times.items() if point.family == family]
        is_behind = bool(times) and min(times) > _CONTENDER * min(self._times.values())
        return is_behind, len(times)

    def _new_sampler(self, family: Family) -> _Sampler:
        return _Sampler([point for point in self._points if point.family == family], self._seed)


class _Sampler:
    """Optuna's TPE sampler, over the points of one family."""

    def __init__(self, points: Sequence[Point], seed: int) -> None:
        self._untold, self._encoding = set(points), Encoding([each.params for each in points])
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=AHEAD)
        self._study = optuna.create_study(sampler=sampler)

    def suggest(self, times: dict[Point, float]) -> Params:
        for point in (point for point in times if point in self._untold):
            self._untold.remove(point)
            self._study.add_trials(filter(None, [self._encoding.trial(point.params, times[point])]))
        trial = self._study.ask(self._encoding.distributions)
        self._study.tell(trial, state=optuna.trial.TrialState.FAIL)  # TPE ignores these
        return {
            name: self._encoding.values[name][value] if isinstance(value, int) else value
            for name, value in trial.params.items()
        }


def opening(
    features: ProblemFeatures,
    points: Sequence[Point],
    ranking: Sequence[Point],
    baselines: Iterable[Point],
    tuned: Iterable[tuple[Features, Point]],
) -> list[Point]:
    """The points to try first.

    They are the default, each rule's choice, the baselines, and the points nearest to what won on
    the most similar problems.
    """
    rules = [Point(*each) for each in features.defaults.items()]
    alike = ((features.distance(counts), winner) for counts, winner in tuned)
    closest = sorted((each for each in alike if each[0] < math.inf), key=lambda each: each[0])
    borrowed = [nearest(winner, points) for _, winner in closest[:_NEIGHBOURS]]
    return list(dict.fromkeys([*ranking[:1], *rules, *baselines, *borrowed]))


def nearest(wanted: Point, points: Iterable[Point]) -> Point:
    """The first of the points that are the fewest doublings and changes away from `wanted`."""

    def distance(point: Point) -> float:
        if point.family != wanted.family:
            return math.inf
        pairs = ((value, wanted.params[name]) for name, value in point.params.items())
        return sum(
            abs(math.log2((ours or 0.5) / (theirs or 0.5)))
            if isinstance(ours, int) and isinstance(theirs, int)
            else ours != theirs
            for ours, theirs in pairs
        )

    return min(points, key=distance)
