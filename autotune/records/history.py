"""Reads all the trials of a results folder, problem by problem."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from autotune.records import tables
from autotune.records.folder import Trial
from autotune.records.trial_files import TrialFile, trial_files
from compiler.heuristics.features import ProblemFeatures
from compiler.heuristics.registry import is_current, names
from compiler.heuristics.schedulers import expr_eval
from compiler.heuristics.space import Point

_LIBRARY = Point(expr_eval.NAME, {})


@dataclass
class History:
    """What is recorded of one problem, on one device."""

    problem: str
    workload: str
    # Each point's time, in the order of the trials, or None if it failed. Only the schedulers'
    # current versions count.
    times: dict[Point, float | None] = field(default_factory=dict)
    outdated: int = 0  # the number of trials of other scheduler versions
    features: ProblemFeatures | None = None  # None if the first row of its files has been lost
    candidates: int = 0  # how many the problem has, measured or not
    arch: str | None = None

    @property
    def program(self) -> str:
        """The first ops in the problem's name, which the same workload has at any size."""
        return self.problem.partition("-")[0]

    @property
    def shape(self) -> str:
        """The problem's name, without its dtype and its key."""
        return self.problem.rsplit("-", 2)[0]

    @property
    def best_us(self) -> float | None:
        return min(filter(None, self.times.values()), default=None)

    def add(self, rows: list[tables.Row]) -> None:
        """Adds the rows of one run's file. Where two runs timed a point, the earlier counts."""
        for row in rows:
            trial = Trial.of(row)
            if is_current(trial.scheduler, trial.scheduler_version):
                self.times[trial.point] = self.times.get(trial.point) or trial.time_us
            else:
                self.outdated += 1
            if row.get("about"):
                about = json.loads(row["about"])
                features = {name: int(value) for name, value in about["features"].items()}
                if about["defaults"] and about["defaults"].keys() <= {*names()}:
                    self.features = ProblemFeatures(about["defaults"], features)
                self.candidates, self.arch = int(about["candidates"]), about["arch"]

    def place_the_library(self, winner: tables.Row) -> None:
        """Corrects the array library's time, from the problem's row in `winners.csv`.

        The search measures the library first, on a cool GPU, and sustained load slows it more than
        our kernels. So it gets the ratio to our best that it had when the finalists were timed side
        by side.
        """
        ours = [time for point, time in self.times.items() if time and point != _LIBRARY]
        with suppress(KeyError, ValueError, TypeError, AttributeError, ZeroDivisionError):
            confirmed = json.loads(winner["best_us_by_scheduler"])
            ratio = confirmed.pop(_LIBRARY.scheduler) / min(confirmed.values())
            is_of_these = int(winner["trials"]) == len(self.times) and not self.outdated
            if is_of_these and self.times[_LIBRARY] and 0 < ratio < math.inf:
                self.times[_LIBRARY] = ratio * min(ours)


def device_folders(results: Path) -> list[Path]:
    """The folders in `results` that hold some device's records."""
    parts = ("trials", "winners.csv", "bench.csv", "models.csv", "varying.csv", "layers.csv")
    return sorted({path.parent for part in parts for path in results.glob(f"*/{part}")})


def histories(folder: Path) -> Iterator[History]:
    """Yields each problem's history in a device's folder, in the order of their names.

    Only one problem's trials are parsed at a time.
    """
    by_problem: dict[str, list[TrialFile]] = {}
    for file in trial_files(folder):
        by_problem.setdefault(file.problem, []).append(file)
    winners = {row.get("problem"): row for row in tables.read(folder / "winners.csv")}
    for own in by_problem.values():
        found: dict[str, History] = {}
        files = [(file.path, rows) for file in own if (rows := file.rows())]
        for path, rows in sorted(files, key=lambda file: file[1][0].get("recorded", "")):
            try:
                name, workload = rows[0]["problem"], tables.text_of(rows[0]["workload"])
                found.setdefault(name, History(name, workload)).add(rows)
            except (KeyError, ValueError, TypeError, AttributeError) as error:
                raise tables.damaged(path, error) from None
        for history in found.values():
            history.place_the_library(winners.get(history.problem, {}))
            yield history
