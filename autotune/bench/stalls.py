"""Sums up the passes of a varying job: its typical steps, its stalls and its growth in memory.

A stall is the difference between a step's times in the first two passes, whichever was slower.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.workloads.varying import Shape

# Dynamo compiles for the first length that it sees, and at the second for every length.
COMPILING_STEPS = 2


@dataclass(frozen=True)
class Step:
    """A timed step, and the state of its process when it had ended."""

    shape: Shape
    seconds: float
    resident_bytes: int
    graphs: int  # that Dynamo has compiled so far


@dataclass(frozen=True)
class Figures:
    """The measured columns of `varying.csv`, which docs/benchmarks.md defines."""

    total_s: float
    first_steps_s: float
    step_ms: float
    new_ms: float
    seen_ms: float
    settled_ms: float
    second_pass_s: float
    last_pass_s: float
    stalls_s: float
    longest_stall_ms: float
    growth_mb: float
    graphs: int
    late_graphs: int


def figures_of(*passes: Sequence[Step]) -> Figures:
    """The figures of a job, from its own pass and from one or more others over the same batches."""
    first, second, last = passes[0], passes[1], passes[-1]
    steps = [step for each in passes for step in each]
    visits: dict[Shape, list[float]] = defaultdict(list)
    for step in steps:
        visits[step.shape].append(step.seconds)
    compiling = _compiling_steps(first)
    later = [number for number in range(len(first)) if number not in compiling]
    first_sights = {step.shape: number for number, step in reversed(list(enumerate(first)))}
    new = [number for number in later if first_sights[first[number].shape] == number]
    # Work that was put off, such as linking a variant, may fall in the second pass.
    stalls = [abs(first[number].seconds - second[number].seconds) for number in later]
    resident = [step.resident_bytes for step in steps[max(compiling) :]]
    graphs = [0, *(step.graphs for step in first)]
    return Figures(
        total_s=sum(step.seconds for step in first),
        first_steps_s=sum(first[number].seconds for number in compiling),
        step_ms=1e3 * statistics.median(step.seconds for step in first),
        new_ms=1e3 * statistics.median(first[number].seconds for number in new),
        seen_ms=1e3 * statistics.median(visits[first[number].shape][1] for number in new),
        settled_ms=1e3 * statistics.median(last[number].seconds for number in new),
        second_pass_s=sum(step.seconds for step in second),
        last_pass_s=sum(step.seconds for step in last),
        stalls_s=sum(stalls),
        longest_stall_ms=1e3 * max(stalls),
        growth_mb=(max(resident) - resident[0]) / 1e6,
        graphs=graphs[-1],
        late_graphs=sum(graphs[number + 1] - graphs[number] for number in later),
    )


def _compiling_steps(steps: Sequence[Step]) -> set[int]:
    """The numbers of the steps up to the first dynamic compile.

    Decode steps have graphs of their own, so they are counted apart from prefills.
    """
    decodes = [number for number, step in enumerate(steps) if step.shape.is_decode]
    others = [number for number, step in enumerate(steps) if not step.shape.is_decode]
    return {*decodes[:COMPILING_STEPS], *others[:COMPILING_STEPS]}
