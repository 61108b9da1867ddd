"""A norm as a matmul's prologue: which ones the generated kernel takes, and their schedules.

Any work that reduces each row and then goes over it again counts as a norm here, as a softmax does.
"""

from __future__ import annotations

from compiler.codegen.matmul.dataflow import follows_a_reduction
from compiler.codegen.matmul.operands import Matrix
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.schedulers.matmul.analysis import Analysis
from compiler.heuristics.schedulers.reduction import kernels, rules
from compiler.heuristics.schedulers.reduction.rows import Rows
from compiler.heuristics.schedulers.reduction.survey import survey
from compiler.heuristics.schedulers.reduction.tiling import Tiling
from compiler.ir.graph import Fusion
from compiler.ir.replay import extract
from compiler.ir.sizes import (
    capacity,
    ceil_div,
    ceil_power,
    divides,
    equal,
    power_dividing,
    typical,
)
from compiler.passes.prologues import MOST_NORMED

_LANES = 8  # 16-bit elements in a vector
_LEAST_THREADS = 16  # for a row
_MOST_IN_REGISTERS = 128  # elements of a row, for each thread


def why_not_resident(analysis: Analysis, target: Target) -> str | None:
    """Why an operand that follows a reduction cannot be computed into shared memory, or None."""
    if not (normed := _normed(analysis)):
        return None
    matrix, matmul = normed[0], analysis.matmul
    if matmul.dtype.is_float8:
        return f"{matrix.name} follows a reduction, and is of 8-bit floats"
    if len(normed) > 1:
        return "both operands follow a reduction"
    if capacity(matrix.tensor.size) > MOST_NORMED:
        return f"{matrix.name} follows a reduction, and has over {MOST_NORMED:,} elements"
    if matmul.batches or matrix.parts or matrix.is_transposed or not divides(_LANES, matmul.k):
        return f"{matrix.name} follows a reduction, and is no one matrix with whole vectors along K"
    found = survey(Problem(_norm_of(analysis, matrix), target))
    if isinstance(found, str):
        return found
    rows = found.rows
    is_plain = rows.is_inner and rows.group == 1 and not rows.column_reductions
    is_alike = equal(rows.length, matmul.k) and equal(rows.count, matrix.size)
    if not (is_plain and is_alike and found.needs_rows_again):
        return f"{matrix.name} follows a reduction that is not along its own rows"
    return None


def rows_at_once(count: int, threads: int) -> int:
    """How many of `count` rows a block normalizes side by side. It loops over the rest."""
    return min(ceil_power(typical(count)), power_dividing(threads // _LEAST_THREADS))


def scheduled_norm(analysis: Analysis, threads: int, target: Target) -> Fusion | None:
    """The fusion that computes the resident operand in blocks of `threads`, if there is one."""
    if not (normed := _normed(analysis)):
        return None
    problem = Problem(_norm_of(analysis, normed[0]), target)
    rows, usual = Rows.of(problem.fusion), Rows.of(problem.typical.fusion)
    at_once = rows_at_once(rows.count, threads)
    tiling = Tiling(threads // at_once, at_once, rules.persistent_vector(usual), unroll=4)
    if ceil_div(capacity(rows.length), tiling.threads) <= _MOST_IN_REGISTERS:
        tiling = Tiling(tiling.threads, at_once, tiling.vector, hold="registers", preload=1)
    return kernels.schedule(problem.fusion, tiling, target)[0]


def _normed(analysis: Analysis) -> list[Matrix]:
    return [each for each in analysis.matrices if follows_a_reduction(each.tensor)]


def _norm_of(analysis: Analysis, matrix: Matrix) -> Fusion:
    return extract(analysis.fusion.inputs, [matrix.dense_copy()])
