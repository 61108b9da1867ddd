"""A lane tunes one problem after another on one device, with a worker of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.measure.worker import Worker
from autotune.records.folder import Records, Trial
from autotune.tuning.builder import Builder
from autotune.workloads.workload import Job
from compiler.heuristics.registry import version_of
from compiler.runtime.arrays import Library
from compiler.runtime.cuda import cuda_device
from compiler.runtime.host import HostDevice

if TYPE_CHECKING:
    from autotune.tuning.tune import Winner


@dataclass(frozen=True)
class Settings:
    """What one `autotune run` command asks for."""

    results: Path
    trials: int
    seed: int
    storage: str | None = field(repr=False)  # a URL, which may hold a password
    deadline: float


@dataclass(frozen=True)
class Task:
    """One problem that is waiting for a lane."""

    job: Job
    library: Library | None  # None leaves the choice of arrays open
    step_us: float = 0  # its estimated time in each step of a compiled model, or 0 outside one


class Lane:
    """The builder, the worker and the records with which one device tunes problems in turn."""

    def __init__(self, gpu: int | None, settings: Settings) -> None:
        device = HostDevice() if gpu is None else cuda_device(gpu)
        self._settings, self._records = settings, Records(settings.results, device.target)
        self._builder, self._worker = Builder(device), Worker(gpu)
        from autotune.tuning.studies import Database  # Optuna is imported while the worker starts

        self._database = None if settings.storage is None else Database(settings.storage)

    def tune(
        self, task: Task, deadline: float, show: Callable[[Sequence[Trial]], None] = lambda _: None
    ) -> Winner:
        """Tunes one problem, records its winner, and returns that. The search ends by `deadline`.

        Raises `BusyError` if another process has claimed the problem.
        """
        from autotune.tuning.tune import Tuning

        job, problem, settings = task.job, task.job.problem, self._settings
        with ExitStack() as claims:
            claims.enter_context(self._records.claim(problem))
            if self._database:
                name = f"{problem.target.folder}/{problem.key}"
                claims.enter_context(self._database.claim(name))
            self._worker.turn_to(job, task.library, settings.seed)
            tuning = Tuning(
                job, self._builder, self._worker, self._records, self._database, settings.seed
            )
            tuning.search(settings.trials, deadline, show)
            winner = tuning.confirm(settings.deadline)
            version = version_of(winner.scheduler)
            row = asdict(winner) | {"scheduler_version": version, "features": tuning.features}
            self._records.update_table("winners", "problem", row)
        return winner

    def stop(self) -> None:
        self._worker.stop()
        self._builder.stop()
