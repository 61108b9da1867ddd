"""Reductions whose results go back over their rows, and sums down the columns of those rows.

| hold | between the sweeps, a row |
| --- | --- |
| `registers` | stays in the registers of its threads, in one block or a cluster |
| `shared` | stays in their shared memory |
| `nothing` | is read again, after one online sweep for as many reductions as allow it |
"""

from __future__ import annotations

from compiler.codegen.kernel import Kernel
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import Chain, Features, Traits
from compiler.heuristics.space import Params, Space
from compiler.heuristics.sweeps import counts, kernels
from compiler.heuristics.sweeps.survey import accepted, survey
from compiler.heuristics.sweeps.tiling import HOLD, KNOBS, PRELOAD, Tiling

NAME = "normalization"
VERSION = 1

_KNOBS = (*KNOBS, HOLD, PRELOAD)


def why_declined(problem: Problem) -> str | None:
    if isinstance(found := survey(problem), str):
        return found
    return None if found.needs_rows_again else "one sweep is enough, so no row need be held"


def space(problem: Problem) -> Space:
    return accepted(problem).space(_KNOBS)


def default(problem: Problem) -> Params:
    return accepted(problem).rule().params(_KNOBS)


def schedule(problem: Problem, params: Params) -> Kernel | Chain:
    return kernels.implement(problem.fusion, Tiling.of(params), problem.target)


def features(problem: Problem) -> Features:
    return counts.features(accepted(problem).rows)


def traits(features: Features, params: Params) -> Traits:
    return counts.traits(features, Tiling.of(params))
