"""Estimates a segment's time under its rule, for the segmenter to weigh one kernel against two.

The figures are an H100's. They need only tell a clear loss from a gain.
"""

from __future__ import annotations

from compiler.heuristics.problem import Problem
from compiler.heuristics.schedulers.reduction import features
from compiler.heuristics.schedulers.reduction.survey import Survey, survey
from compiler.ir.grain import Grain, Grains, crosses, stored_grain
from compiler.ir.graph import Fusion, Tensor
from compiler.ir.sizes import typical
from compiler.launch.costs import BYTES_A_US
from compiler.passes.transposes import WORTH_A_LAUNCH

_LAUNCH_US = 2.0
_SECTOR_US = 1e-5  # for each element that is moved across its kernel's grain
_REGISTERS = 2**16  # of a multiprocessor
_SPILLING = 3  # the factor on a kernel whose threads' values do not fit in those


def microseconds(problem: Problem) -> float:
    fusion = problem.fusion
    moved = sum(
        v.distinct_bytes for v in (*fusion.inputs, *fusion.outputs) if isinstance(v, Tensor)
    )
    time = _LAUNCH_US + moved / BYTES_A_US
    if any(op.is_collective or op.is_window for op in fusion.operations()):
        time += _SECTOR_US * _moved_across(fusion)
    if any(op.is_reduction for op in fusion.operations()):
        found = survey(problem.typical)
        time = _over_rows(found, time) if isinstance(found, Survey) else time
    return time


def _moved_across(fusion: Fusion) -> int:
    """The elements of the outputs and inputs that lie across the grain that they are walked in."""
    grains, found, walked = Grains(fusion.operations(), ()), set[Tensor](), dict[Tensor, Grain]()
    for output in fusion.outputs:
        if grain := grains.computed(output):
            found |= {output} if crosses(output, grain) else set()
            reads = () if output.is_collective else grains.crossings(output, grain, walked)
            found |= {each.source for each in reads}
    return sum(typical(each.size) for each in found)


def lies_across_its_matmul(fusion: Fusion) -> bool:
    """Whether a large output is contiguous along neither the rows nor the columns of the matmul.

    An epilogue would then store a sector for each element, which takes longer than a transpose.
    """
    grains = Grains(fusion.operations(), ())
    for output in (each for each in fusion.outputs if typical(each.size) >= WORTH_A_LAUNCH):
        if not grains.is_source(output) and (grain := stored_grain(output)):
            for _, _, source, own in grains.crossings(output, grain, {}):
                if (op := source.definition) and op.is_matmul:
                    axes = (1 if op.is_convolution else source.rank - 2, source.rank - 1)
                    if own not in map(Grain, axes):
                        return True
    return False


def _over_rows(found: Survey, one_pass_us: float) -> float:
    """The time of a segment with reductions, from what it would take in one plain pass."""
    rows, tiling, target = found.rows, found.rule(), found.problem.target
    time = one_pass_us + _LAUNCH_US * bool(tiling.split)
    if found.needs_rows_again and tiling.hold == "nothing":
        inputs = (each for each in rows.fusion.inputs if isinstance(each, Tensor))
        time += (
            _LAUNCH_US + sum(t.distinct_bytes for t in inputs if rows.is_streamed(t)) / BYTES_A_US
        )
    for output in () if rows.is_inner else rows.full_outputs:
        # A warp of an outer reduction never goes along the row, however few rows are adjacent.
        alignment, innermost = rows.align(output), output.layout.moving_axes[-1:]
        paired = alignment[1].items() if alignment else ()
        if any(axis.is_reduction() and own in innermost for axis, own in paired):
            time += _SECTOR_US * typical(output.size)
    if rows.is_two_way:
        counts = {**features.features(rows), "multiprocessors": target.multiprocessors}
        own = features.candidate_features(counts, tiling)
        parts = own["blocks_per_sm"] * target.multiprocessors / tiling.cluster
        time += (
            2 * 4 * len(rows.column_reductions) * min(parts, rows.count) * rows.length / BYTES_A_US
        )
        time *= _SPILLING if own["registers"] * tiling.block > 1.2 * _REGISTERS else 1
    return time
