"""Tunes one problem: searches, records each trial, confirms a winner, and installs it."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from autotune.display import say
from autotune.errors import RunError
from autotune.measure.worker import CandidateError, Worker
from autotune.records.folder import OK, Records, Trial, about
from autotune.tuning.builder import Builder, NoMainloopError, finished
from autotune.tuning.search import AHEAD, Search, opening
from autotune.tuning.studies import Database
from autotune.workloads.workload import Job
from compiler.errors import BuildError, ScheduleError, ToolchainError
from compiler.heuristics import tuned
from compiler.heuristics.choose import predictions, why_unusable
from compiler.heuristics.features import ProblemFeatures
from compiler.heuristics.registry import accepting, candidates, is_current, version_of
from compiler.heuristics.space import Params, Point
from compiler.launch.program import Program

_FINALISTS = 3
_LEAST_GAIN = 0.005


@dataclass(frozen=True)
class Winner:
    """A problem's best parameters, as a row of `winners.csv`.

    Its times come from one interleaved comparison of the finalists, and not from the search.
    """

    problem: str
    workload: str
    trials: int
    default_us: float | None  # of what runs without tuning; None if that failed
    best_us: float
    gain: float | None
    scheduler: str
    params: Params
    best_us_by_scheduler: dict[str, float]


class Tuning:
    """The search for one problem's parameters, which goes on from any recorded trials.

    The caller must have claimed the problem, and have turned the worker to it.
    """

    def __init__(
        self,
        job: Job,
        builder: Builder,
        worker: Worker,
        records: Records,
        database: Database | None,
        seed: int,
    ) -> None:
        problem = self._problem = job.problem
        self._workload, self._builder, self._worker = job.workload, builder, worker
        features, points, ranking = (
            ProblemFeatures.of(problem),
            candidates(problem),
            predictions(problem),
        )
        self.features, self._defaults = features.counts, [*ranking[:1], features.rule]
        self._records, self._about = records, about(problem, features, len(points))
        baselines = [
            Point(s.NAME, p) for s in accepting(problem) for p in s.space(problem).baselines()
        ]
        self._studies = database and database.studies(problem, [*points, *baselines])

        recorded = records.trials(problem)
        records.mend(problem)
        outdated = [t for t in recorded if not is_current(t.scheduler, t.scheduler_version)]
        hints = [(features.counts, each.point) for each in _fastest_first(outdated)]
        first = opening(features, points, ranking, baselines, [*hints, *records.tuned_problems()])
        earlier = (*recorded, *(self._studies.trials if self._studies else ()))
        usable = [trial for trial in earlier if why_unusable(problem, trial) is None]
        again = [trial.point for trial in usable if trial.is_transient]
        self._search = Search(points, [*first[:1], *again, *first[1:]], ranking, seed)
        self._trials: dict[Point, Trial] = {}
        for trial in usable:
            if not trial.is_transient and trial.point not in self._trials:
                self._remember(trial)

    def search(self, trials: int, deadline: float, show: Callable[[Sequence[Trial]], None]) -> None:
        """Measure until the trials or the time are spent. One is measured in any case."""
        ahead: deque[tuple[Point, Future[Program]]] = deque()
        refusal = None
        while not (self._trials and time.monotonic() > deadline):
            while len(ahead) < AHEAD and (
                point := self._search.propose(trials - len(self._trials) - len(ahead))
            ):
                ahead.append((point, self._builder.start(self._problem, point, deadline)))
            if not ahead:
                break
            show(list(self._trials.values()))
            point, build = ahead.popleft()
            try:
                self._try(point, build)
            except NoMainloopError as error:
                self._builder.say_once(f"leaving out the CUTLASS kernels not built: {error}")
            except ToolchainError as error:
                refusal = error
                self._search.leave_out(point.scheduler)
                self._builder.say_once(f"leaving out the {point.scheduler} scheduler: {error}")
        for _, build in ahead:
            build.cancel()
        if refusal and not self._trials:
            raise refusal

    def confirm(self, deadline: float) -> Winner:
        """Times the finalists side by side, installs the winner, and returns it.

        They are timed again because the best of many noisy trials looks faster than it is. The
        default wins unless another point clearly `beats` it.
        """
        self._require_the_default(deadline)
        finalists = self._finalists(deadline)
        try:
            samples = self._worker.compare(list(finalists.values()))
        except CandidateError as error:
            raise RunError(f"a finalist failed when it was run again: {error.detail}") from None
        points, times = list(finalists), list(map(statistics.median, samples))
        best = times.index(min(times))
        default_us = times[0] if points[0] in self._defaults else None
        if default_us is not None and not beats(samples[best], samples[0]):
            best = 0
        problem, winner = self._problem, points[best]
        stored = tuned.Tuned(winner.scheduler, version_of(winner.scheduler), winner.params)
        tuned.save(problem, stored)
        slowest_first = sorted(zip(times, (p.scheduler for p in points), strict=True), reverse=True)
        return Winner(
            problem=problem.name,
            workload=self._workload,
            trials=len(self._trials),
            default_us=default_us,
            best_us=times[best],
            gain=default_us and default_us / times[best],
            scheduler=winner.scheduler,
            params=dict(winner.params),
            best_us_by_scheduler={name: round(time_us, 2) for time_us, name in slowest_first},
        )

    def _require_the_default(self, deadline: float) -> None:
        """Measures the default again if it failed by chance, and raises if it does so again.

        A winner that was never compared with the default could be slower than it.
        """
        default = self._defaults[0]
        if default in self._trials and self._trials[default].is_transient:
            self._try(default, self._builder.start(self._problem, default, deadline))
            if (trial := self._trials[default]).is_transient:
                raise RunError(
                    f"no winner is installed, because the default could not be measured "
                    f"({trial.status}: {trial.detail}); the same command tries it again"
                )

    def _finalists(self, deadline: float) -> dict[Point, Program]:
        """Builds the default, the fastest few, each family's fastest, and any earlier winner."""
        ranked = [trial.point for trial in _fastest_first(list(self._trials.values()))]
        leaders = {point.family: point for point in reversed(ranked)}.values()
        defaults = [point for point in self._defaults if point in ranked]
        chosen = dict.fromkeys([*defaults, *ranked[:_FINALISTS], *leaders, *self._earlier_winner()])
        builds = {point: self._builder.start(self._problem, point, deadline) for point in chosen}
        finalists = {}
        for point, build in builds.items():
            try:
                finalists[point] = finished(build)
            except ToolchainError as error:
                say(f"{self._workload}: leaving out a recorded finalist: {error}")
        if not finalists:
            first = next(iter(self._trials.values()))
            raise RunError(f"no candidate worked; the first was {first.status}: {first.detail}")
        return finalists

    def _earlier_winner(self) -> list[Point]:
        """The winner that is already installed, if it is usable, as a list of at most one.

        It may come from a longer search, whose records are in another results folder.
        """
        with contextlib.suppress(tuned.UnreadableError):
            stored = tuned.load(self._problem)
            if stored and why_unusable(self._problem, stored) is None:
                trial = self._trials.get(stored.point)
                return [stored.point] if trial is None or trial.status == OK else []
        return []

    def _try(self, point: Point, build: Future[Program]) -> None:
        """Measures one candidate, and records the trial whether it worked or not."""
        status, time_us, detail = OK, None, ""
        try:
            samples = self._worker.measure(finished(build))
            time_us = statistics.median(samples)
            detail = "dropped early" if len(samples) == 1 else ""
        except CandidateError as error:
            status, detail = error.status, error.detail
        except (BuildError, ScheduleError) as error:
            status, detail = "build_failed", str(error)
        if "No space left on device" in detail:  # which says nothing of the candidate
            raise OSError(f"a kernel cannot be built on a full disk: {detail}")
        version = version_of(point.scheduler)
        trial = Trial(point.scheduler, version, point.params, status, time_us, detail)
        try:
            self._remember(trial)  # the database first, so that no other machine repeats it
        finally:
            self._records.add_trial(self._problem, self._workload, trial, self._about)

    def _remember(self, trial: Trial) -> None:
        self._trials[trial.point] = trial
        self._search.tell(trial.point, trial.time_us)
        if self._studies:
            self._studies.add(trial)


def _fastest_first(trials: Sequence[Trial]) -> list[Trial]:
    return sorted((each for each in trials if each.time_us), key=lambda each: each.time_us or 0)


def beats(challenger: Sequence[float], default: Sequence[float]) -> bool:
    """Whether samples from the same rounds show a gain of over twice their standard error."""
    gains = [math.log(theirs / ours) for ours, theirs in zip(challenger, default, strict=True)]
    low, median, high = statistics.quantiles(gains, n=4)
    standard_error = (high - low) / math.sqrt(len(gains))  # of a median, near enough
    return median > max(2 * standard_error, _LEAST_GAIN)
