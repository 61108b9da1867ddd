"""The results folder: trials, winners and benchmark tables, as CSV files for each device.

Every file is replaced whole, so it parses at any moment. docs/formats.md lists the columns.
"""

from __future__ import annotations

import json
import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
from filelock import FileLock

import compiler
from autotune.errors import UsageError
from compiler.files import write_atomically
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.tuned import Tuned
from compiler.runtime.cuda import driver_version
from compiler.runtime.toolchains import cxx_version, nvrtc_version

FORMAT = 1
OK = "ok"

Row = Mapping[str, object]


@dataclass(frozen=True)
class Trial(Tuned):
    """Parameters, and what came of measuring them."""

    status: str
    time_us: float | None = None
    detail: str = ""


class Records:
    """One run's view of one device's folder."""

    def __init__(self, results: Path, target: Target) -> None:
        self.folder = results / target.folder
        # Each run writes trial files of its own, so runs need no lock, and folders can be merged.
        self._run = uuid.uuid4().hex[:8]
        self._written: dict[str, list[Row]] = {}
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

    def trials(self, problem: Problem) -> list[Trial]:
        """All that any run has recorded."""
        trials = []
        for path in sorted((self.folder / "trials").glob(f"*-{problem.key}.*.csv")):
            try:
                trials += [_trial(row) for row in _read(path).to_dict("records")]
            except (KeyError, ValueError, TypeError) as error:
                raise _damaged(path, error) from None
        return trials

    def add_trial(self, problem: Problem, workload: str, trial: Trial) -> None:
        row = {
            "problem": problem.name,
            "workload": workload,
            "scheduler": trial.scheduler,
            "scheduler_version": trial.scheduler_version,
            "params": dict(trial.params),
            "status": trial.status,
            "time_us": trial.time_us,
            "detail": " ".join(trial.detail.split())[:300],
        }
        rows = self._written.setdefault(problem.key, [])
        rows.append(self._stamped(row))
        _write(self.folder / "trials" / f"{problem.name}.{self._run}.csv", rows)

    def update_table(self, name: str, key: str, row: Row) -> None:
        """Put a row in a table, in place of any with the same value in the column `key`."""
        path, row = self.folder / f"{name}.csv", self._stamped(row)
        with FileLock(self.folder / ".lock"):
            old = _read(path).to_dict("records") if path.exists() else []
            blank = dict.fromkeys(row, "")  # an older table may lack some columns
            rows = {each.get(key): blank | {str(k): v for k, v in each.items()} for each in old}
            _write(path, list((rows | {row[key]: row}).values()))

    def _stamped(self, row: Row) -> Row:
        when = datetime.now(UTC).isoformat(timespec="seconds")
        cells = {**row, **self._versions, "recorded": when, "format": FORMAT}
        return {column: _cell(value) for column, value in cells.items()}


def _cell(value: object) -> object:
    if isinstance(value, float):
        return float(f"{value:.5g}")
    if isinstance(value, dict):
        return json.dumps(value)
    # A script's name is the user's text, which a spreadsheet must not run as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def _write(path: Path, rows: Sequence[Row]) -> None:
    write_atomically(path, pd.DataFrame(rows, dtype=object).to_csv(index=False).encode())


def _read(path: Path) -> pd.DataFrame:
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
        newest = max(map(int, table["format"]), default=FORMAT)
    except (KeyError, ValueError) as error:
        raise _damaged(path, error) from None
    if newest > FORMAT:
        raise UsageError(f"{path} has format {newest}, from a later fusetune: upgrade to read it")
    return table


def _trial(row: Mapping[object, str]) -> Trial:
    time_us = float(row["time_us"]) if row["status"] == OK else None
    if time_us is not None and not 0 < time_us < math.inf:
        raise ValueError(f"time_us is {time_us}")
    params = dict(json.loads(row["params"]))
    version = int(row["scheduler_version"])
    return Trial(row["scheduler"], version, params, row["status"], time_us, row["detail"])


def _damaged(path: Path, error: Exception) -> UsageError:
    return UsageError(f"{path} is damaged ({error!r}): mend it, or move it out of that folder")
