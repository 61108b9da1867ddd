"""Tunes one problem: searches, records each trial, confirms a winner, and installs it."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from optuna.storages import BaseStorage

from autotune.display import say
from autotune.errors import RunError
from autotune.measure.worker import CandidateError, Worker
from autotune.placement import Placement
from autotune.records import OK, Records, Trial
from autotune.search import Search
from autotune.workloads.workload import Job
from compiler.errors import BuildError, ScheduleError, ToolchainError
from compiler.heuristics import tuned
from compiler.heuristics.choose import SCHEDULERS, accepting, why_unusable
from compiler.heuristics.scheduler import Implementation, Scheduler, built_parts, mainloops
from compiler.heuristics.space import Params
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.runtime.cache import Recipe
from compiler.runtime.toolchains import mainloop_recipe

_BATCH = 8  # candidates proposed and built together; fixed, so that a seed means one search
_FINALISTS = 3
_LEAST_GAIN = 0.005
_MAINLOOP_SECONDS = 45


class _NoMainloopError(ToolchainError):
    """This candidate is passed over, but its scheduler may have others."""


@dataclass(frozen=True)
class Settings:
    trials: int
    seed: int
    storage: BaseStorage | None


@dataclass(frozen=True)
class Winner:
    """Its times come from one interleaved comparison of the finalists, not from the search."""

    problem: str
    workload: str
    trials: int
    default_us: float | None  # None if the default failed
    best_us: float
    gain: float | None
    scheduler: str
    params: Params
    best_us_by_scheduler: dict[str, float]


class Tuning:
    def __init__(
        self, job: Job, placement: Placement, records: Records, worker: Worker, settings: Settings
    ) -> None:
        self._job, self._problem, self._device = job, job.problem, placement.device
        self._records, self._worker, self._settings = records, worker, settings
        self._searches = {
            each.NAME: Search(job.problem, each, settings.seed, settings.storage)
            for each in accepting(job.problem)
        }
        self._announced: dict[Mainloop, Recipe] = {}  # several candidates wait for one build
        self._said: set[str] = set()
        self._trials: list[Trial] = []
        for trial in records.trials(job.problem):
            if self._is_new(trial, self._trials):
                self._remember(trial)
        worker.turn_to(job, placement.library, settings.seed)

    def search(self, deadline: float, show: Callable[[Sequence[Trial]], None]) -> None:
        """Measure until the trials or the time are spent. The default is measured in any case."""
        searches = deque(self._searches.values())
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as builders:
            while (room := min(self._settings.trials - len(self._trials), _BATCH)) > 0:
                batch = list(_propose(searches, room))
                builds = [builders.submit(self._build, s.scheduler, p, deadline) for s, p in batch]
                for (search, params), build in zip(batch, builds, strict=True):
                    show(self._trials)
                    if self._trials and time.monotonic() > deadline:
                        break
                    try:
                        self._try(search.scheduler, params, build.result)
                    except _NoMainloopError as error:
                        if str(error) not in self._said:
                            self._said.add(str(error))
                            say(f"leaving out the CUTLASS kernels that are not built: {error}")
                    except ToolchainError as error:
                        if len(self._searches) == 1:
                            raise
                        if search in searches:
                            searches.remove(search)
                            say(f"leaving out the {search.scheduler.NAME} scheduler: {error}")
                if not batch or time.monotonic() > deadline:
                    builders.shutdown(cancel_futures=True)
                    return

    def confirm(self, deadline: float) -> Winner:
        """The best of many noisy trials flatters itself, so the finalists are timed again."""
        finalists = self._finalists(deadline)
        try:
            samples = self._worker.compare([implementation for _, implementation in finalists])
        except CandidateError as error:
            raise RunError(f"a finalist failed when it was run again: {error.detail}") from None
        trials, times = [trial for trial, _ in finalists], list(map(statistics.median, samples))
        best = times.index(min(times))
        default_us = times[0] if self._is_default(trials[0]) else None
        if default_us is not None and not beats(samples[best], samples[0]):
            best = 0
        winner = trials[best]
        tuned.save(
            self._problem, tuned.Tuned(winner.scheduler, winner.scheduler_version, winner.params)
        )
        slowest_first = sorted(zip(times, (t.scheduler for t in trials), strict=True), reverse=True)
        return Winner(
            *(self._problem.name, self._job.workload, len(self._trials)),
            *(default_us, times[best], default_us and default_us / times[best]),
            *(winner.scheduler, dict(winner.params)),
            {scheduler: round(time_us, 2) for time_us, scheduler in slowest_first},
        )

    def _finalists(self, deadline: float) -> list[tuple[Trial, Implementation]]:
        """The default, the fastest few, the fastest of each scheduler, and any earlier winner."""
        ranked = sorted((t for t in self._trials if t.time_us), key=lambda t: t.time_us or 0)
        leaders = {trial.scheduler: trial for trial in reversed(ranked)}.values()
        chosen = [
            t for t in ranked if t in ranked[:_FINALISTS] or t in leaders or self._is_default(t)
        ]
        chosen += self._earlier_winner(chosen)
        chosen.sort(key=self._is_default, reverse=True)
        with ThreadPoolExecutor() as builders:
            builds = [
                builders.submit(self._build, SCHEDULERS[trial.scheduler], trial.params, deadline)
                for trial in chosen
            ]
        finalists = []
        for trial, build in zip(chosen, builds, strict=True):
            try:
                finalists.append((trial, build.result()))
            except ToolchainError as error:
                say(f"{self._job.workload}: leaving out a recorded finalist: {error}")
        if not finalists:
            first = self._trials[0]
            raise RunError(f"no candidate worked; the first was {first.status}: {first.detail}")
        return finalists

    def _earlier_winner(self, chosen: Sequence[Trial]) -> list[Trial]:
        """It may come from a longer search, whose records are in another results folder."""
        with contextlib.suppress(tuned.UnreadableError):
            if stored := tuned.load(self._problem):
                trial = Trial(stored.scheduler, stored.scheduler_version, stored.params, OK)
                failed = [each for each in self._trials if each.status != OK]
                if self._is_new(trial, [*chosen, *failed]):
                    return [trial]
        return []

    def _build(self, scheduler: Scheduler, params: Params, deadline: float) -> Implementation:
        implementation = scheduler.schedule(self._problem, params)
        for mainloop in mainloops(implementation):
            if not (recipe := mainloop_recipe(mainloop)).cached():
                if deadline - time.monotonic() < _MAINLOOP_SECONDS:
                    raise _NoMainloopError("the time limit leaves too little for a build")
                if self._announced.setdefault(mainloop, recipe) is recipe:
                    say(f"building a CUTLASS mainloop, which takes about 20 s: {mainloop}")
                try:
                    recipe.fetch()
                except ToolchainError as error:
                    raise _NoMainloopError(str(error)) from None
        for part in built_parts(implementation):
            self._device.recipe(part).fetch()
        return implementation

    def _try(
        self, scheduler: Scheduler, params: Params, built: Callable[[], Implementation]
    ) -> None:
        status, time_us, detail = OK, None, ""
        try:
            time_us = self._worker.measure(built())
        except CandidateError as error:
            status, detail = error.status, error.detail
        except (BuildError, ScheduleError) as error:
            status, detail = "build_failed", str(error)
        trial = Trial(scheduler.NAME, scheduler.VERSION, params, status, time_us, detail)
        self._records.add_trial(self._problem, self._job.workload, trial)
        self._remember(trial)

    def _remember(self, trial: Trial) -> None:
        self._trials.append(trial)
        self._searches[trial.scheduler].tell(trial.params, trial.time_us)

    def _is_new(self, trial: Trial, known: Sequence[Trial]) -> bool:
        """Whether a stored trial is a further point of a scheduler as it is now."""
        return why_unusable(self._problem, trial) is None and all(
            (t.scheduler, t.params) != (trial.scheduler, trial.params) for t in known
        )

    def _is_default(self, trial: Trial) -> bool:
        rule = next(iter(self._searches.values())).scheduler
        return trial.scheduler == rule.NAME and trial.params == rule.default(self._problem)


def _propose(searches: deque[Search], count: int) -> Iterator[tuple[Search, Params]]:
    """Up to `count` points, from each scheduler in turn."""
    while count and searches:
        search = searches.popleft()
        if not search.is_exhausted:
            searches.append(search)
            count -= 1
            yield search, search.propose()


def beats(challenger: Sequence[float], default: Sequence[float]) -> bool:
    """Whether samples from the same rounds show a gain of over twice their standard error."""
    gains = [math.log(theirs / ours) for ours, theirs in zip(challenger, default, strict=True)]
    low, median, high = statistics.quantiles(gains, n=4)
    standard_error = (high - low) / math.sqrt(len(gains))  # of a median, near enough
    return median > max(2 * standard_error, _LEAST_GAIN)
