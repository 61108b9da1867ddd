"""The scheduler for reductions that need each row again, as softmax and LayerNorm do.

It also takes segments that sum both along the rows and down the columns.

| hold | between the passes, a row |
| --- | --- |
| `registers` | stays in the registers of its threads, in one block or a cluster |
| `slab` | does too, and goes to and from them through shared memory, with its block's other rows |
| `shared` | stays in their shared memory |
| `nothing` | is read again, after one online pass for as many reductions as allow it |
"""

from __future__ import annotations

from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers.reduction import features as counts
from compiler.heuristics.schedulers.reduction import kernels
from compiler.heuristics.schedulers.reduction.survey import accepted, survey
from compiler.heuristics.schedulers.reduction.tiling import HOLD, PRELOAD, TILING_KNOBS, Tiling
from compiler.heuristics.space import Params, Space
from compiler.launch.program import Program

NAME, KERNEL = "normalization", None
VERSION = 1

KNOBS = (*TILING_KNOBS, HOLD, PRELOAD)


def why_declined(problem: Problem) -> str | None:
    if isinstance(found := survey(problem), str):
        return found
    return None if found.needs_rows_again else "one pass is enough, so no row need be persistent"


def space(problem: Problem) -> Space:
    return accepted(problem).space(KNOBS)


def default(problem: Problem) -> Params:
    return accepted(problem).rule().params(KNOBS)


def schedule(problem: Problem, params: Params) -> Program:
    return kernels.implement(problem.fusion, Tiling.of(params), problem.target)


def features(problem: Problem) -> Features:
    return counts.features(accepted(problem).rows)


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    return counts.candidate_features(features, Tiling.of(params))
