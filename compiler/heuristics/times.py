"""Estimates a segment's time under its rule, for the segmenter to weigh one kernel against two.

The figures are an H100's. They need only tell a clear loss from a gain.
"""

from __future__ import annotations

from compiler.heuristics.problem import Problem
from compiler.heuristics.schedulers.reduction import features
from compiler.heuristics.schedulers.reduction.survey import Survey, survey
from compiler.ir.grain import Grains, crosses
from compiler.ir.graph import Fusion, Tensor
from compiler.ir.sizes import typical
from compiler.launch.costs import BYTES_A_US

_LAUNCH_US = 2.0
_SECTOR_US = 1e-5  # for each element that is stored across its kernel's grain
_REGISTERS = 2**16  # of a multiprocessor
_SPILLING = 3  # the factor on a kernel whose threads' values do not fit in those


def microseconds(problem: Problem) -> float:
    fusion = problem.fusion
    moved = sum(
        v.distinct_bytes for v in (*fusion.inputs, *fusion.outputs) if isinstance(v, Tensor)
    )
    time = _LAUNCH_US + moved / BYTES_A_US
    if any(op.is_collective or op.is_window for op in fusion.operations()):
        time += _SECTOR_US * _stored_across(fusion)
    if any(op.is_reduction for op in fusion.operations()):
        found = survey(problem.typical)
        time = _over_rows(found, time) if isinstance(found, Survey) else time
    return time


def _stored_across(fusion: Fusion) -> int:
    """The elements of the outputs that lie across the grain of their sources."""
    grains = Grains(fusion.operations(), ())
    return sum(typical(t.size) for t in fusion.outputs if crosses(t, grains.computed(t)))


def _over_rows(found: Survey, one_pass_us: float) -> float:
    """The time of a segment with reductions, from what it would take in one plain pass."""
    rows, tiling, target = found.rows, found.rule(), found.problem.target
    time = one_pass_us + _LAUNCH_US * bool(tiling.split)
    if found.needs_rows_again and tiling.hold == "nothing":
        inputs = (each for each in rows.fusion.inputs if isinstance(each, Tensor))
        time += (
            _LAUNCH_US + sum(t.distinct_bytes for t in inputs if rows.is_streamed(t)) / BYTES_A_US
        )
    if rows.is_two_way:
        counts = {**features.features(rows), "multiprocessors": target.multiprocessors}
        own = features.candidate_features(counts, tiling)
        parts = own["blocks_per_sm"] * target.multiprocessors / tiling.cluster
        time += (
            2 * 4 * len(rows.column_reductions) * min(parts, rows.count) * rows.length / BYTES_A_US
        )
        time *= _SPILLING if own["registers"] * tiling.block > 1.2 * _REGISTERS else 1
    return time
