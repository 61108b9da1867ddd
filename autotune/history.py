"""Reads all the trials of a results folder, problem by problem."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from autotune import tables
from autotune.records import Trial
from compiler.heuristics.registry import SCHEDULERS, is_current
from compiler.heuristics.sketch import Sketch
from compiler.heuristics.space import Point


@dataclass
class History:
    """What is recorded of one problem, on one device."""

    problem: str
    workload: str
    # In the order of their trials, for the schedulers as they are now. None is a failure.
    times: dict[Point, float | None] = field(default_factory=dict)
    outdated: int = 0  # trials of other versions
    sketch: Sketch | None = None  # None if no run has described it
    candidates: int = 0  # measured or not
    arch: str | None = None

    @property
    def program(self) -> str:
        """Its first ops, which the same workload has at other sizes too."""
        return self.problem.partition("-")[0]

    @property
    def shape(self) -> str:
        """Its name, but for the dtype and the key."""
        return self.problem.rsplit("-", 2)[0]

    @property
    def best_us(self) -> float | None:
        return min(filter(None, self.times.values()), default=None)

    def add(self, rows: list[tables.Row]) -> None:
        """One run's file. Where two runs measured a point, the earlier one counts."""
        for row in rows:
            trial = Trial.of(row)
            if is_current(trial.scheduler, trial.scheduler_version):
                self.times.setdefault(trial.point, trial.time_us)
            else:
                self.outdated += 1
            if row.get("about"):
                about = json.loads(row["about"])
                features = {name: int(value) for name, value in about["features"].items()}
                if about["defaults"] and about["defaults"].keys() <= SCHEDULERS.keys():
                    self.sketch = Sketch(about["defaults"], features)
                self.candidates, self.arch = int(about["candidates"]), about["arch"]


def device_folders(results: Path) -> list[Path]:
    parts = ("trials", "winners.csv", "bench.csv")
    return sorted({path.parent for part in parts for path in results.glob(f"*/{part}")})


def histories(folder: Path) -> Iterator[History]:
    """A device's, by their names. Only one problem's rows are in memory at a time."""
    by_problem: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("trials/*.csv")):
        by_problem.setdefault(path.name.partition(".")[0], []).append(path)
    for paths in by_problem.values():
        found: dict[str, History] = {}
        files = [(path, rows) for path in paths if (rows := tables.read(path))]
        for path, rows in sorted(files, key=lambda file: file[1][0].get("recorded", "")):
            try:
                name, workload = rows[0]["problem"], tables.text_of(rows[0]["workload"])
                found.setdefault(name, History(name, workload)).add(rows)
            except (KeyError, ValueError, TypeError, AttributeError) as error:
                raise tables.damaged(path, error) from None
        yield from found.values()
