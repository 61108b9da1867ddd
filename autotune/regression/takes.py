"""A benchmark's samples, and the entry that sums them up.

Samples in a row agree far better than two runs do, since they share their memory and their CUDA
graph. So a benchmark is set up anew for each of several takes, and its noise is that of the takes.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_benchmark.stats import Stats

from autotune.regression.saved import STATISTICS, Clock, Details, Entry

_SIGMA_PER_DEVIATION = 1.4826  # of normal noise, over its median absolute deviation
_ERROR_OF_A_MEDIAN = math.sqrt(math.pi / 2)  # over that of a mean


@dataclass(frozen=True)
class Take:
    """The samples from one set-up of a benchmark, in microseconds per call.

    Each round gives one of the `times` and one of the `references`.
    """

    times: Sequence[float]
    references: Sequence[float]
    limit_us: float

    @property
    def ratio(self) -> float:
        pairs = zip(self.times, self.references, strict=True)
        return statistics.median(time / reference for time, reference in pairs)


@dataclass(frozen=True)
class Work:
    """What one call does, and where."""

    device: str
    card: str
    software: str
    least_bytes: int
    operations: int  # of its matmuls
    segments: list[dict[str, object]]


@dataclass(frozen=True)
class Subject:
    """A benchmark that is ready to be measured. Each call of `take` sets it up afresh."""

    work: Work
    clock: Clock
    reference: str
    limit: str
    take: Callable[[], Take]
    takes: int = 5  # it gets more if it seems to have slowed, or is being saved


def entry_of(subject: Subject, takes: Sequence[Take]) -> Entry:
    """Sums up a subject's takes as an entry to save or compare."""
    stats, work = Stats(), subject.work
    for microseconds in (each for take in takes for each in take.times):
        stats.update(microseconds * 1e-6)
    time_us, ratio = stats.median * 1e6, statistics.median(take.ratio for take in takes)
    deviation = statistics.median(abs(take.ratio / ratio - 1) for take in takes)
    details = Details(
        device=work.device,
        card=work.card,
        clock=subject.clock,
        reference=subject.reference,
        reference_us=time_us / ratio,  # since clocks drift, the ratio is of each round's own pair
        spread=deviation * _SIGMA_PER_DEVIATION * _ERROR_OF_A_MEDIAN / math.sqrt(len(takes)),
        limit=subject.limit,
        share_of_limit=statistics.median(take.limit_us for take in takes) / time_us,
        gigabytes_per_s=work.least_bytes / time_us / 1e3,
        teraflop_per_s=work.operations / time_us / 1e6 if work.operations else None,
        segments=work.segments,
        software=work.software,
    )
    return Entry({name: getattr(stats, name) for name in STATISTICS}, details)
