"""The runs that pytest-benchmark has saved, as one series for each device."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from autotune.errors import UsageError
from autotune.regression.saved import RUNS, Clock, Entry, Run, read_run
from autotune.regression.summary import speed
from autotune.regression.verdict import Verdict


@dataclass
class Series:
    """One device's saved runs, and each benchmark's entries in them."""

    runs: list[Run] = field(default_factory=list)  # the oldest first
    entries: dict[str, dict[int, Entry]] = field(default_factory=dict)  # by name, then by run

    def changes(self) -> pd.DataFrame:
        """The percent by which each benchmark has slowed since its first run, a row per run."""
        columns = {
            name: {run: 100 * _change(entry, by_run) for run, entry in by_run.items()}
            for name, by_run in self.entries.items()
        }
        return pd.DataFrame(columns).sort_index()

    def over_limit(self) -> pd.DataFrame:
        """The time over the hardware's limit, for each kernel benchmark of the newest run."""
        newest = (by_run.get(len(self.runs)) for by_run in self.entries.values())
        shares = [e.details.share_of_limit for e in newest if e and e.details.clock != Clock.call]
        return pd.DataFrame({f"run {len(self.runs)}": [1 / each for each in shares if each]})

    def rows(self) -> list[dict[str, object]]:
        """Each benchmark's newest entry, from the one that has slowed the most."""
        return [row for _, row in sorted(self._rows(), key=lambda pair: -pair[0])]

    def _rows(self) -> Iterator[tuple[float, dict[str, object]]]:
        for name, by_run in self.entries.items():
            entry = by_run[max(by_run)]
            row = {"name": name, "run": max(by_run), "entry": entry, "speed": speed(entry)}
            change, segments = _change(entry, by_run), json.dumps(entry.details.segments)
            yield change, row | {"change": 100 * change, "segments": segments}


def find_series(folders: Iterable[Path]) -> tuple[dict[str, Series], list[str]]:
    """The series in some folders, by device, and a message for each unreadable file."""
    paths = {path.resolve(): path for folder in folders for path in sorted(folder.rglob(RUNS))}
    runs, refusals = [], []
    for path in paths.values():
        try:
            runs.append(read_run(path))
        except UsageError as error:
            refusals.append(str(error))
    found: dict[str, Series] = {}
    for run in sorted(runs, key=lambda each: each.saved):
        for device in sorted(run.devices):
            found.setdefault(device, Series()).runs.append(run)
        for name, entry in run.entries.items():
            series = found[entry.details.device]
            series.entries.setdefault(name, {})[len(series.runs)] = entry
    return found, refusals


def _change(entry: Entry, by_run: dict[int, Entry]) -> float:
    return Verdict(entry, by_run[min(by_run)], []).change
