"""`kernel=reduction`: a matmul with few rows or columns, as a sum that needs no tensor cores."""

from __future__ import annotations

from compiler.codegen.matmul.dataflow import only_matmul
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers.matmul import policy, support
from compiler.heuristics.schedulers.matmul.analysis import analyze
from compiler.heuristics.schedulers.reduction import reduction
from compiler.heuristics.space import Knob, Params, Space
from compiler.ir.sizes import typical
from compiler.launch.program import Program

NAME, KERNEL = support.NAME, support.MATVEC
VERSION = support.VERSION
KNOBS = (Knob("kernel", (KERNEL,)), *reduction.KNOBS)
_MOST_ROWS, _MOST_SEARCHED = 8, 3


def why_declined(problem: Problem) -> str | None:
    if reason := support.why_no_kernel(problem):
        return reason
    if (op := only_matmul(problem.fusion)[0]).is_convolution or op.is_grouped or op.scales:
        return f"a {op.name} is not rewritten as a reduction"
    matmul = analyze(problem.fusion).matmul
    if min(typical(matmul.m), typical(matmul.n)) > _MOST_ROWS:
        return f"a reduction reads B again for each row, so M or N must be at most {_MOST_ROWS}"
    return reduction.why_declined(problem.as_reduction)


def space(problem: Problem) -> Space:
    """A space with only a few baselines, for the tuner to measure.

    The shortlist is empty, so neither a model nor the rule ever picks this kernel.
    """
    sums = reduction.space(problem.as_reduction)

    def baselines() -> list[Params]:
        points = ({"kernel": KERNEL, **point} for point in sums.points())
        others = (point for point in points if point != default(problem))
        return [default(problem), *others][:_MOST_SEARCHED]

    return Space(
        KNOBS,
        constraint=lambda params: sums.why_invalid(_of_the_sum(params)),
        shortlist=list,
        baselines=baselines,
        is_preferred=False,
    )


def default(problem: Problem) -> Params:
    return {"kernel": KERNEL, **reduction.default(problem.as_reduction)}


def schedule(problem: Problem, params: Params) -> Program:
    return reduction.schedule(problem.as_reduction, _of_the_sum(params))


def features(problem: Problem) -> Features:
    return policy.features(problem)


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    return {}


def _of_the_sum(params: Params) -> Params:
    """The parameters to pass on to the `reduction` scheduler."""
    return {name: value for name, value in params.items() if name != "kernel"}
