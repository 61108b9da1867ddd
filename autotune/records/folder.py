"""A run's view of a results folder: trials, winners and benchmark tables, for each device."""

from __future__ import annotations

import functools
import json
import math
import uuid
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

import compiler
from autotune import locks
from autotune.errors import UsageError
from autotune.records import tables
from autotune.records.tables import Row
from autotune.records.trial_files import trial_files
from compiler.heuristics.features import ProblemFeatures
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.scheduler import Features
from compiler.heuristics.space import Params, Point
from compiler.heuristics.tuned import Tuned
from compiler.runtime.build.toolchains import cxx_version, nvrtc_version
from compiler.runtime.driver import driver_version

OK, WRONG_RESULT = "ok", "wrong_result"
_STATUSES = (OK, WRONG_RESULT, "build_failed", "crashed", "out_of_memory", "timeout")


@dataclass(frozen=True)
class Trial(Tuned):
    """Parameters, and what came of measuring them."""

    status: str
    time_us: float | None = None
    detail: str = ""

    @property
    def is_transient(self) -> bool:
        """Whether it failed in a way that another try may not, as for want of memory or time."""
        return self.status not in (OK, WRONG_RESULT)

    @staticmethod
    def of(row: Row) -> Trial:
        if row["status"] not in _STATUSES:
            raise ValueError(
                f"a status is {row['status']!r}, and not one of {', '.join(_STATUSES)}"
            )
        time_us = float(row["time_us"]) if row["status"] == OK else None
        if time_us is not None and not 0 < time_us < math.inf:
            raise ValueError(f"time_us is {time_us}")
        version, params = int(row["scheduler_version"]), params_of(row["params"])
        return Trial(row["scheduler"], version, params, row["status"], time_us, row["detail"])


@functools.lru_cache(maxsize=2**14)
def params_of(cell: str) -> Params:
    """The parameters in a cell of a table, which holds them as JSON."""
    params = dict(json.loads(cell))
    if not all(type(value) in (int, str) for value in params.values()):
        raise ValueError(f"the parameters are {cell}")
    return params


class Records:
    """Reads and writes one device's folder of results, on behalf of one run."""

    def __init__(self, results: Path, target: Target) -> None:
        self.folder = results / target.folder
        # Each run writes trial files of its own, so that folders can be merged by their names.
        self._run = uuid.uuid4().hex[:8]
        self._versions = {
            "device": target.name,
            "fusetune": compiler.__version__,
            "driver": f"CUDA {driver_version()}" if target.arch else "",
            "compiler": f"NVRTC {nvrtc_version()}" if target.arch else cxx_version(),
        }
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot make the results folder {self.folder}: {error}") from None

    def claim(self, problem: Problem) -> AbstractContextManager[None]:
        """Locks a problem against other runs in this folder, or raises `BusyError`."""
        return locks.claim(self.folder / ".claims", problem.key)

    def trials(self, problem: Problem) -> list[Trial]:
        """All the trials of a problem that any run has recorded."""
        trials: list[Trial] = []
        for file in trial_files(self.folder, problem.key):
            try:
                trials += map(Trial.of, file.rows())
            except (KeyError, ValueError, TypeError) as error:
                raise tables.damaged(file.path, error) from None
        return trials

    def mend(self, problem: Problem) -> None:
        """Drops any last line that was cut short from a claimed problem's files."""
        for file in trial_files(self.folder, problem.key):
            if file.packed is None and not file.content().endswith(b"\n") and (rows := file.rows()):
                tables.write(file.path, rows)

    def add_trial(
        self, problem: Problem, workload: str, trial: Trial, about: Mapping[str, object]
    ) -> None:
        """Appends a trial to this run's file for the problem. Only the first row has `about`."""
        path = self.folder / "trials" / f"{problem.name}.{self._run}.csv"
        rows = tables.read(path)
        row = {
            "problem": problem.name,
            "workload": workload,
            "scheduler": trial.scheduler,
            "scheduler_version": trial.scheduler_version,
            "params": dict(trial.params),
            "status": trial.status,
            "time_us": trial.time_us,
            "detail": " ".join(trial.detail.split())[:300],
            "about": None if rows else about,
        }
        tables.write(path, [*rows, self._stamped(row)])

    def tuned_problems(self) -> list[tuple[Features, Point]]:
        """The features and the winner of each problem that has been tuned."""
        found: list[tuple[Features, Point]] = []
        for row in tables.read(self.folder / "winners.csv"):
            with suppress(KeyError, ValueError, TypeError):  # a damaged row is only a lost hint
                winner = Point(row["scheduler"], params_of(row["params"]))
                found.append((dict(json.loads(row["features"])), winner))
        return found

    def update_table(self, name: str, key: str, values: Mapping[str, object]) -> None:
        """Put a row in a table, in place of any with the same value in the column `key`."""
        path, row = self.folder / f"{name}.csv", self._stamped(values)
        with table_lock(self.folder):
            rows = {each.get(key): each for each in tables.read(path)}
            tables.write(path, list((rows | {row[key]: row}).values()))

    def _stamped(self, values: Mapping[str, object]) -> Row:
        when = datetime.now(UTC).isoformat(timespec="seconds")
        return tables.cells({**values, **self._versions, "recorded": when, "format": tables.FORMAT})


def table_lock(folder: Path) -> FileLock:
    return FileLock(folder / ".lock")


def about(problem: Problem, features: ProblemFeatures, candidates: int) -> dict[str, object]:
    """What a trial file records of its problem, since learning cannot rebuild one from its name."""
    return {
        "arch": problem.target.arch,
        "candidates": candidates,
        "defaults": features.defaults,
        "features": features.counts,
    }
