"""Finds the saved run that each device's benchmarks are compared with."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from pytest_benchmark.session import BenchmarkSession
from pytest_benchmark.storage.file import FileStorage

from autotune.errors import UsageError
from autotune.regression.saved import RUNS, Run, read_run


class Baselines:
    """The runs that `--benchmark-compare` names, which by default are all that are saved."""

    def __init__(self, session: BenchmarkSession) -> None:
        self._storage, self._wanted = session.storage, session.compare
        self._read = functools.cache(read_run)
        self._used: dict[str, Run] = {}

    def for_device(self, device: str) -> Run:
        """The newest run that has entries for a device.

        A damaged file is an error here, where pytest-benchmark would silently take an older one.
        """
        if device not in self._used:
            found = next((run for run in self._newest_first() if device in run.devices), None)
            if found is None:
                raise self._refusal(device)
            self._used[device] = found
        return self._used[device]

    def in_force(self) -> list[Run]:
        """The runs that were compared with, or the newest if no benchmark got that far."""
        if self._used:
            return list({run.path: run for run in self._used.values()}.values())
        return next(([run] for run in self._newest_first() if run.entries), [])

    def _newest_first(self) -> Iterator[Run]:
        if not self._wanted:
            raise UsageError("--benchmark-compare-fail needs --benchmark-compare")
        if not isinstance(self._storage, FileStorage):
            raise UsageError("fusion benchmarks are compared only with --benchmark-storage=FOLDER")
        pattern = RUNS.removesuffix(".json") if self._wanted is True else self._wanted
        return map(self._read, reversed(self._storage.query(pattern)))

    def _refusal(self, device: str) -> UsageError:
        advice = "save one on this device with --benchmark-save=NAME"
        for run in (each for each in self._newest_first() if each.entries):
            others = " and ".join(sorted(run.devices))
            return UsageError(
                f"the baseline {run.path} is from another device: it was saved on {others}, "
                f"and this is {device}: {advice}"
            )
        named = "" if self._wanted is True else f" that matches {self._wanted!r}"
        return NoBaselineError(f"{self._storage} has no baseline{named}: {advice}")


class NoBaselineError(UsageError):
    """No fusion benchmark is saved, for any device."""
