"""Reductions over the same axes, and the work before and after them, in one pass over the data.

Where rows are too few to fill the GPU, the blocks of a cluster share each, or else many blocks
leave partial results for a second, small kernel. No result depends on the order of the blocks.
"""

from __future__ import annotations

from compiler.codegen.kernel import Kernel
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Chain, Features
from compiler.heuristics.schedulers.reduction import features as counts
from compiler.heuristics.schedulers.reduction import kernels
from compiler.heuristics.schedulers.reduction.matmul_sums import with_integer_matmul_summed
from compiler.heuristics.schedulers.reduction.survey import accepted, survey
from compiler.heuristics.schedulers.reduction.tiling import KNOBS, Tiling
from compiler.heuristics.space import Params, Space

NAME = "reduction"
VERSION = 2


def why_declined(problem: Problem) -> str | None:
    if isinstance(found := survey(with_integer_matmul_summed(problem)), str):
        return found
    return "it needs each row again after a reduction" if found.needs_rows_again else None


def space(problem: Problem) -> Space:
    return accepted(with_integer_matmul_summed(problem)).space(KNOBS)


def default(problem: Problem) -> Params:
    return accepted(with_integer_matmul_summed(problem)).rule().params(KNOBS)


def schedule(problem: Problem, params: Params) -> Kernel | Chain:
    fusion = with_integer_matmul_summed(problem).fusion
    return kernels.implement(fusion, Tiling.of(params), problem.target)


def features(problem: Problem) -> Features:
    return counts.features(accepted(with_integer_matmul_summed(problem)).rows)


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    return counts.candidate_features(features, Tiling.of(params))
