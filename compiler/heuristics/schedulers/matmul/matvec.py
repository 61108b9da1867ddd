"""`kernel=reduction`: a matmul with few rows or columns, as a sum that needs no tensor cores."""

from __future__ import annotations

import functools

from compiler.codegen.matmul.dataflow import only_matmul
from compiler.codegen.matmul.rewrites import replacing
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import Implementation
from compiler.heuristics.schedulers.matmul.analysis import analyze
from compiler.heuristics.schedulers.reduction import reduction, tiling
from compiler.heuristics.schedulers.reduction.matmul_sums import as_sum
from compiler.heuristics.space import Knob, Params

NAME = "reduction"
KNOBS = (Knob("kernel", (NAME,)), *tiling.KNOBS)
_MOST_ROWS, _MOST_SEARCHED = 8, 3


@functools.lru_cache(maxsize=8)
def _summed(problem: Problem) -> Problem:
    operation, result = only_matmul(problem.fusion)
    return Problem(replacing(problem.fusion, result, as_sum(operation)), problem.target)


def why_unusable(problem: Problem) -> str | None:
    matmul = analyze(problem.fusion).matmul
    if min(matmul.m, matmul.n) > _MOST_ROWS:
        return f"a reduction reads B again for each row, so M or N must be at most {_MOST_ROWS}"
    return reduction.why_declined(_summed(problem))


def why_invalid(problem: Problem, params: Params) -> str | None:
    return why_unusable(problem) or reduction.space(_summed(problem)).why_invalid(_own(params))


def complete(problem: Problem, manual: Params) -> Params:
    least = {knob.name: knob.values[0] for knob in KNOBS}
    return {
        **least,
        **({} if why_unusable(problem) else reduction.default(_summed(problem))),
        **manual,
    }


def shortlist(problem: Problem) -> list[Params]:
    if why_unusable(problem):
        return []
    summed = _summed(problem)
    rule = reduction.default(summed)
    others = (point for point in reduction.space(summed).points() if point != rule)
    return [{"kernel": NAME, **point} for point in [rule, *others][:_MOST_SEARCHED]]


def schedule(problem: Problem, params: Params) -> Implementation:
    return reduction.schedule(_summed(problem), _own(params))


def _own(params: Params) -> Params:
    return {name: value for name, value in params.items() if name != "kernel"}
