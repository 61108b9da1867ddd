"""`kernel=reduction`: a product with few rows or columns, as a sum that needs no tensor cores."""

from __future__ import annotations

import functools

from compiler.heuristics import reduction
from compiler.heuristics.problem import Problem
from compiler.heuristics.products.analysis import analyze
from compiler.heuristics.scheduler import Implementation
from compiler.heuristics.space import Knob, Params
from compiler.heuristics.sweeps import tiling
from compiler.heuristics.sweeps.product_sums import as_sum
from compiler.matmul_analysis.dataflow import only_product
from compiler.matmul_analysis.rewrites import replacing

NAME = "reduction"
KNOBS = (Knob("kernel", (NAME,)), *tiling.KNOBS)
_MOST_ROWS, _MOST_SEARCHED = 8, 3


@functools.lru_cache(maxsize=8)
def _summed(problem: Problem) -> Problem:
    operation, result = only_product(problem.fusion)
    return Problem(replacing(problem.fusion, result, as_sum(operation)), problem.target)


def why_unusable(problem: Problem) -> str | None:
    product = analyze(problem.fusion).product
    if min(product.m, product.n) > _MOST_ROWS:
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
