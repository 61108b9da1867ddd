"""This process's totals of kernels built and launched."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass
class Counters:
    compiles: int = 0  # kernels really built, not found in a cache
    launches: int = 0  # kernel launches and library calls


TOTALS = Counters()


def counters() -> Counters:
    """A snapshot of this process's totals so far."""
    return replace(TOTALS)
