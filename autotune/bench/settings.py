"""What one `autotune bench` command asks for."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from autotune.bench.peers import Peer
from autotune.display import say
from autotune.placement import DeviceKind

Subject = TypeVar("Subject")


@dataclass(frozen=True)
class Settings:
    results: Path
    device: DeviceKind | None
    peers: Collection[Peer]
    rounds: int
    jobs: int
    seed: int
    deadline: float
    second_process: bool = False  # whether to time each model's start from full caches too

    def batches(self, subjects: Sequence[Subject], noun: str) -> Iterator[Sequence[Subject]]:
        """Yields the subjects in batches of `jobs`, until the time runs out.

        The first batch is always yielded.
        """
        for start in range(0, len(subjects), self.jobs):
            if start and time.monotonic() > self.deadline:
                say(f"the time ran out with {len(subjects) - start} {noun} left")
                return
            yield subjects[start : start + self.jobs]
