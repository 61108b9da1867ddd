"""`autotune run`: deals the distinct problems of some workloads to a lane on each device.

Lanes share out whole problems, and never one problem's trials. So a problem's times all come from
one card, and no point is measured twice.
"""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from rich.progress import Progress

from autotune import display
from autotune.errors import DatabaseError, RunError
from autotune.locks import BusyError
from autotune.measure.limit import likely_us
from autotune.placement import DeviceKind, gpus_of, place, targets_for
from autotune.records.folder import Trial
from autotune.remote import LostError, Remote
from autotune.tuning.lane import Lane, Settings, Task
from autotune.waiting import as_finished
from autotune.workloads.workload import Workload
from compiler.heuristics.problem import Problem, Target

if TYPE_CHECKING:
    from autotune.tuning.tune import Winner

_RETRY_SECONDS = 0.2
# Extra time for a lane's first problem, which is a model's longest, while the worker imports
# PyTorch.
_STARTING_SECONDS = 6
_WORTHWHILE_SECONDS = 3  # less would measure hardly more than the default


@dataclass
class Outcome:
    """What came of a run's problems."""

    winners: list[Winner] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    not_reached: list[str] = field(default_factory=list)  # within the time limit


def run(
    workloads: Sequence[Workload], kind: DeviceKind | None, settings: Settings, jobs: int
) -> Outcome:
    """Tunes every distinct problem of the workloads, with `jobs` lanes on each GPU or the host."""
    queues = _tasks(workloads, kind)
    if not queues:
        display.say(
            "there is nothing to tune: these fusions make only views, empty arrays, scans and sorts"
        )
    lanes = [
        (queue, gpu)
        for target, queue in queues.items()
        for gpu in (gpus_of(target) * jobs)[: len(queue)]
    ]
    with display.progress() as progress, ThreadPoolExecutor(len(lanes) + 1) as threads:
        dealer = _Dealer([task for queue in queues.values() for task in queue], settings, progress)
        with ExitStack() as running:  # the lanes are stopped first, which ends the threads
            if len(lanes) == 1:
                lane = Lane(lanes[0][1], settings)
                running.callback(lane.stop)
                dealer.deal(lanes[0][0], 1, functools.partial(lane.tune, show=dealer.show))
                return dealer.outcome()
            deals = []
            for queue, gpu in lanes:
                remote = Remote(functools.partial(Lane, gpu, settings))
                running.callback(remote.stop)
                tune = functools.partial(_tune_remotely, remote)
                sharers = sum(each is queue for each, _ in lanes)
                deals.append(threads.submit(dealer.deal, queue, sharers, tune))
            for each in as_finished(deals):
                each.result()
    return dealer.outcome()


def _tune_remotely(remote: Remote[Lane], task: Task, deadline: float) -> Winner:
    return remote.call(None, Lane.tune, task, deadline)


def _tasks(workloads: Sequence[Workload], kind: DeviceKind | None) -> dict[Target, deque[Task]]:
    """A queue of distinct problems for each target, from the costliest in a model's step."""
    tasks: dict[Target, dict[str, Task]] = {}
    for workload in workloads:
        placement = place(workload, kind)
        for job in (job for target in targets_for(placement) for job in workload.jobs(target)):
            problem = job.problem
            if _has_a_choice(problem):
                by_key = tasks.setdefault(problem.target, {})
                task = by_key.get(problem.key, Task(job, placement.library))
                step_us = workload.uses and workload.uses * likely_us(problem.fusion)
                by_key[problem.key] = replace(task, step_us=task.step_us + step_us)
    return {
        target: deque(sorted(by_key.values(), key=lambda task: -task.step_us))
        for target, by_key in tasks.items()
    }


def _has_a_choice(problem: Problem) -> bool:
    """Whether there is anything to tune: no extern op, and an output that takes computing."""
    if any(operation.is_extern for operation in problem.fusion.operations()):
        return False
    return any(output.size and not output.is_view for output in problem.fusion.outputs)


def _seconds_for(
    task: Task, waiting: Sequence[Task], sharers: int, left: float, is_first: bool = False
) -> float:
    """How much of the time that is `left` a task gets, when `sharers` lanes share its queue.

    Tasks get equal shares, except that a model's fusions share in proportion to their times. Each
    of those gets a worthwhile minimum, so the time may run out before the cheapest.
    """
    if not task.step_us:
        return left / (len(waiting) // sharers + 1)
    share = sharers * task.step_us / sum(each.step_us for each in (task, *waiting))
    return min(max(left * share, _WORTHWHILE_SECONDS) + _STARTING_SECONDS * is_first, left)


class _Dealer:
    """Hands out the tasks and the time, and gathers what comes of them."""

    def __init__(self, tasks: Sequence[Task], settings: Settings, progress: Progress) -> None:
        self._order = {task.job.problem: place for place, task in enumerate(tasks)}
        self._settings, self._progress = settings, progress
        self._bar = progress.add_task("", total=len(tasks))
        self._winners: dict[int, Winner] = {}
        self._others, self._heading, self._busy = Outcome(), "", set[Problem]()

    def outcome(self) -> Outcome:
        return replace(self._others, winners=[w for _, w in sorted(self._winners.items())])

    def deal(self, queue: deque[Task], sharers: int, tune: Callable[[Task, float], Winner]) -> None:
        """Feeds one lane from a queue, until that is empty.

        A problem that another run has claimed goes to the back, until that run lets it go.
        """
        while task := _pop(queue):
            now, deadline, problem = time.monotonic(), self._settings.deadline, task.job.problem
            if now > deadline and (self._order[problem] or problem in self._busy):
                self._others.not_reached.append(problem.name)
                continue
            heading = self._heading = f"{task.job.workload} on {problem.target.name}"
            self.show([])
            try:
                is_first = self._order[problem] < sharers
                seconds = _seconds_for(task, list(queue), sharers, deadline - now, is_first)
                winner = tune(task, now + seconds)
            except BusyError:
                queue.append(task)
                if problem in self._busy:
                    time.sleep(_RETRY_SECONDS)
                else:
                    self._busy.add(problem)
                    display.say(f"{heading}: another run is at it, so it is left for later")
            except LostError as error:
                raise RunError(f"{heading}: {error}; the same command goes on from here") from None
            except DatabaseError:
                raise
            except RunError as error:
                self._others.failures.append(f"{task.job.workload} ({problem.name}): {error}")
            else:
                self._winners[self._order[problem]] = winner
                result = f"{winner.best_us:,.1f} µs after {winner.trials} trials"
                display.say(f"[{self._done}/{len(self._order)}] {heading}: {result}")

    def show(self, trials: Sequence[Trial]) -> None:
        times = [trial.time_us for trial in trials if trial.time_us]
        text = f"{self._heading}: best {min(times):,.1f} µs" if times else self._heading
        completed = self._done + len(trials) / self._settings.trials
        self._progress.update(self._bar, completed=completed, description=text)

    @property
    def _done(self) -> int:
        return len(self._winners) + len(self._others.failures)


def _pop(queue: deque[Task]) -> Task | None:
    try:
        return queue.popleft()
    except IndexError:  # another thread may take the last one at any moment
        return None
