"""Our entries in the runs that pytest-benchmark saves. docs/formats.md lists their keys."""

from __future__ import annotations

import enum
import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from autotune.errors import UsageError

FORMAT = 1
RUNS = "[0-9][0-9][0-9][0-9]_*.json"  # as pytest-benchmark names them
STATISTICS = ("min", "max", "mean", "median", "stddev", "iqr")  # that a comparison may ask for
_MARK = "fusetune_format"


class Clock(enum.StrEnum):
    """What a benchmark's time measures."""

    gpu = "gpu"
    host = "host"  # kernels on the CPU
    call = "call"  # the CPU's work to compile or to launch them


@dataclass(frozen=True)
class Details:
    """What pytest-benchmark does not know of a benchmark, and keeps as its `extra_info`."""

    device: str
    card: str  # a hash of the GPU's UUID, which tells apart GPUs of one kind
    clock: Clock
    reference: str  # describes the work that is timed beside it, to cancel the device's drift
    reference_us: float
    spread: float  # the standard error of the time over the reference's, as a fraction
    limit: str
    share_of_limit: float
    gigabytes_per_s: float
    teraflop_per_s: float | None
    segments: list[dict[str, object]]  # each one's scheduler, parameters and hash of its source
    software: str

    def extra_info(self) -> dict[str, object]:
        return {_MARK: FORMAT, **asdict(self)}


@dataclass(frozen=True)
class Entry:
    """One fusion benchmark's results in one run."""

    seconds: Mapping[str, float]  # each of the `STATISTICS`
    details: Details

    @property
    def microseconds(self) -> float:
        return self.seconds["median"] * 1e6


@dataclass(frozen=True)
class Run:
    """One file that pytest-benchmark saved, with our entries in it."""

    path: Path
    saved: str  # in UTC, as ISO 8601
    entries: Mapping[str, Entry]  # by pytest's node ID

    @property
    def devices(self) -> set[str]:
        return {entry.details.device for entry in self.entries.values()}


def is_ours(benchmark: Mapping[str, Any]) -> bool:
    return _MARK in benchmark.get("extra_info", ())


def read_run(path: Path) -> Run:
    """Reads a saved run, and leaves out pytest-benchmark's ordinary benchmarks."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        ours = [each for each in content["benchmarks"] if is_ours(each)]
        newest = max((each["extra_info"][_MARK] for each in ours), default=FORMAT)
        if newest > FORMAT:
            raise UsageError(
                f"{path} has format {newest}, from a later fusetune: upgrade to read it"
            )
        entries = {str(each["fullname"]): _entry(each) for each in ours}
        return Run(path, str(content["datetime"]), entries)
    except (OSError, KeyError, ValueError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise UsageError(f"{path} is damaged ({cause}): restore it, or delete it") from None


def _entry(benchmark: Mapping[str, Any]) -> Entry:
    info = {field.name: benchmark["extra_info"][field.name] for field in fields(Details)}
    info |= {"device": str(info["device"]), "clock": Clock(info["clock"])}
    entry = Entry({name: benchmark["stats"][name] for name in STATISTICS}, Details(**info))
    # A NaN is never beyond a threshold, so it would pass every comparison.
    times = (entry.microseconds, entry.details.reference_us)
    speeds = (info["share_of_limit"], info["gigabytes_per_s"], info["teraflop_per_s"] or 0)
    others = (*entry.seconds.values(), entry.details.spread, *speeds)
    if 0 in times or not all(0 <= each < math.inf for each in (*times, *others)):
        raise ValueError(f"a figure of {benchmark['fullname']} is no positive number")
    return entry
