"""`kernel=library`: the array library's convolution, and a pointwise kernel for its epilogue."""

from __future__ import annotations

from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers.convolution import cutlass, support
from compiler.heuristics.schedulers.matmul import library
from compiler.heuristics.schedulers.matmul.support import LIBRARY, is_alone
from compiler.heuristics.space import Params, Space

NAME, KERNEL = support.NAME, LIBRARY
VERSION = support.VERSION
KNOBS = cutlass.KNOBS  # all but `kernel` are ignored

why_declined, schedule, features = support.why_no_kernel, library.schedule, cutlass.features


def space(problem: Problem) -> Space:
    def points() -> list[Params]:
        return [] if is_alone(problem) else [default(problem)]  # `expr_eval` calls a lone one

    return Space(KNOBS, shortlist=points, baselines=points, is_preferred=False)


def default(problem: Problem) -> Params:
    return {**cutlass.default(problem), "kernel": KERNEL}


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    return {}
