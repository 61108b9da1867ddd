"""The scheduler for reductions, with the work around them, that take one pass over each row.

Where rows are too few to fill the GPU, the blocks of a cluster share each, or else many blocks
leave partial results for a second, small kernel. No result depends on the order of the blocks.
"""

from __future__ import annotations

from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers.reduction import features as counts
from compiler.heuristics.schedulers.reduction import kernels
from compiler.heuristics.schedulers.reduction.survey import accepted, survey
from compiler.heuristics.schedulers.reduction.tiling import TILING_KNOBS, Tiling
from compiler.heuristics.space import Params, Space
from compiler.launch.program import Program

NAME, KERNEL = "reduction", None
VERSION = 2
KNOBS = TILING_KNOBS


def why_declined(problem: Problem) -> str | None:
    if isinstance(found := survey(_summed(problem)), str):
        return found
    return "it needs each row again after a reduction" if found.needs_rows_again else None


def space(problem: Problem) -> Space:
    return accepted(_summed(problem)).space(KNOBS)


def default(problem: Problem) -> Params:
    return accepted(_summed(problem)).rule().params(KNOBS)


def schedule(problem: Problem, params: Params) -> Program:
    fusion = _summed(problem).fusion
    return kernels.implement(fusion, Tiling.of(params), problem.target)


def features(problem: Problem) -> Features:
    return counts.features(accepted(_summed(problem)).rows)


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    return counts.candidate_features(features, Tiling.of(params))


def _summed(problem: Problem) -> Problem:
    """The problem, with an integer matmul rewritten as a sum, since cuBLAS has no such matmul."""
    first, *others = problem.fusion.outputs
    is_matmul = not others and first.definition is not None and first.definition.is_matmul
    return problem.as_reduction if is_matmul and not first.dtype.is_inexact else problem
