"""Benchmarks workloads in batches, which compile side by side and are then timed one by one."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict

from autotune import display
from autotune.bench.comparison import Comparison, Contenders
from autotune.bench.peers import MODELS_ONLY
from autotune.bench.settings import Settings
from autotune.errors import RunError
from autotune.placement import place
from autotune.records.folder import Records
from autotune.remote import Remote
from autotune.workloads.workload import Workload


def bench_kernels(
    workloads: Sequence[Workload], settings: Settings, failures: list[str]
) -> list[Comparison]:
    """Times each workload, and adds a message to `failures` for any that cannot be timed.

    Each row is written to `bench.csv` as soon as it is known.
    """
    rows: list[Comparison] = []
    if workloads and (left_out := [peer for peer in MODELS_ONLY if peer in settings.peers]):
        display.say(
            f"leaving {' and '.join(left_out)} out for kernels, whose times never include launches"
        )
    count = min(settings.jobs, len(workloads))
    with ThreadPoolExecutor(max(count, 1)) as threads, ExitStack() as running:
        slots: list[_Slot | _RemoteSlot] = [_Slot(settings)]
        if count > 1:
            slots = [_RemoteSlot(settings) for _ in range(count)]
        for slot in slots:
            running.callback(slot.stop)
        numbers = iter(range(1, len(workloads) + 1))
        for batch in settings.batches(workloads, "workloads"):
            targets = [place(each, settings.device).device.target for each in batch]
            folders = [Records(settings.results, target) for target in targets]
            for workload, target in zip(batch, targets, strict=True):
                display.say(f"[{next(numbers)}/{len(workloads)}] {workload.name} on {target.name}")
            # Only remote slots are prepared from threads, since Ctrl-C cannot interrupt a thread.
            prepare = threads.map if count > 1 else map
            ready = list(prepare(lambda slot, workload: slot.prepare(workload), slots, batch))
            for slot, records, failure in zip(slots, folders, ready, strict=False):
                if isinstance(outcome := failure or slot.compare(), str):
                    failures.append(outcome)
                else:
                    rows.append(outcome)
                    records.update_table("bench", "workload", asdict(outcome))
    return rows


class _Slot:
    """Prepares and then times one workload at a time. A step that fails returns the reason."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._contenders: Contenders | None = None

    def prepare(self, workload: Workload) -> str | None:
        settings = self._settings
        try:
            with redirect_stdout(sys.stderr):  # Inductor reports on its own tuning
                self._contenders = Contenders(
                    workload, place(workload, settings.device), settings.peers, settings.seed
                )
        except RunError as error:
            return str(error)
        return None

    def compare(self) -> Comparison | str:
        contenders, self._contenders = self._contenders, None  # which frees its arrays
        assert contenders is not None
        with redirect_stdout(sys.stderr):
            return contenders.compare(self._settings.rounds)

    def stop(self) -> None:
        self._contenders = None


class _RemoteSlot:
    """A `_Slot` in another process, which is replaced if it dies or fails."""

    def __init__(self, settings: Settings) -> None:
        self._create, self._name = functools.partial(_Slot, settings), ""
        self._remote, self._has_failed = Remote(self._create), False

    def prepare(self, workload: Workload) -> str | None:
        if self._has_failed:
            self._remote, self._has_failed = Remote(self._create), False
        self._name = workload.name
        try:
            return self._remote.call(None, _Slot.prepare, workload)
        except Exception as error:  # such as a GPU's memory running out
            return self._failure(error)

    def compare(self) -> Comparison | str:
        try:
            return self._remote.call(None, _Slot.compare)
        except Exception as error:
            return self._failure(error)

    def stop(self) -> None:
        self._remote.stop()

    def _failure(self, error: Exception) -> str:
        self.stop()
        self._has_failed = True
        return f"{self._name}: {type(error).__name__}: {error}"


def print_comparisons(rows: Sequence[Comparison]) -> None:
    columns = {
        "workload": "workload",
        "MB": "megabytes",
        "params": "params_from",
        "fusetune µs": "fusetune_us",
        "cold µs": "cold_us",
        "eager µs": "eager_us",
        "Inductor µs": "inductor_us",
        "max-autotune µs": "max_autotune_us",
        "Liger µs": "liger_us",
        "cuBLASLt µs": "cublaslt_us",
        "cupy.fuse µs": "cupy_fuse_us",
        "limit µs": "limit_us",
        "limit": "limit",
        "over limit": "over_limit",
        "runs on": "implementation",
    }
    display.print_records(columns, rows)
