"""Prints the speed against Inductor, and then the worst programs and the worst kernels."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from autotune import display
from autotune.bench.layers.rig import LayerComparison
from compiler.launch.costs import BYTES_A_US

_LISTED = 20
_BLOCKS = {"over its matmuls": "over_matmuls", "Liger µs": "liger_us"}
_SLOWER = 0.95
_LEAST_MEGABYTES = 8  # a kernel with fewer is mostly its launch


def print_layers(rows: Sequence[LayerComparison]) -> None:
    summary: list[tuple[str, int, float, int, float]] = []
    for name, wanted in (("with convolutions", True), ("without", False)):
        if speeds := [row.speed for row in rows if row.speed and row.has_convolution is wanted]:
            mean, slower = statistics.geometric_mean(speeds), sum(s < _SLOWER for s in speeds)
            summary.append((name, len(speeds), mean, slower, min(speeds)))
    if summary:
        columns = ["programs", "count", "speed against Inductor", f"below {_SLOWER}", "least"]
        display.print_table(columns, summary)
    slowest = {
        "worst programs": "workload",
        "fusetune µs": "fusetune_us",
        "eager µs": "eager_us",
        "Inductor µs": "inductor_us",
        "speed": "speed",
        **(_BLOCKS if any(row.matmuls_us for row in rows) else {}),
        **({"against SDPA": "sdpa_speed"} if any(row.sdpa_speed for row in rows) else {}),
        "what it is": "description",
    }
    display.print_records(slowest, sorted(rows, key=_least_speed)[:_LISTED])
    _print_kernels(rows)


def _least_speed(row: LayerComparison) -> float:
    return min(filter(None, (row.speed, row.eager_speed)), default=1.0)


def _print_kernels(rows: Sequence[LayerComparison]) -> None:
    """Prints the kernels that are furthest from the time that their bytes need."""
    kernels = [
        (each.name, row.workload, us, size, us / (size * 1e6 / BYTES_A_US))
        for row in rows
        for each in row.kernels
        if (size := each.megabytes or 0) >= _LEAST_MEGABYTES and (us := each.microseconds)
    ]
    if kernels:
        columns = ["worst kernels", "workload", "µs", "MB", "over its bytes"]
        display.print_table(columns, sorted(kernels, key=lambda each: -each[-1])[:_LISTED])
