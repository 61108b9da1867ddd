"""The generated attention kernels.

`tile_m` is a block's queries and `tile_n` a step's keys. The gradients of the keys and the values
have a kernel of their own, in which a block has `key_tile` keys and a step `query_tile` queries.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from compiler.codegen.attention.tiling import Tiling
from compiler.codegen.matmul.operands import UnsupportedError
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers.attention import rules
from compiler.heuristics.schedulers.attention.analysis import analyze
from compiler.heuristics.schedulers.attention.launches import launching
from compiler.heuristics.schedulers.matmul.support import MOST_ON_HOST
from compiler.heuristics.space import Knob, Params, Space
from compiler.ir.sizes import typical
from compiler.launch.program import Program

NAME, KERNEL = "attention", None
VERSION = 1
_MOST_LINES = 2**30  # so that an int counts a kernel's items
KNOBS = (
    Knob("tile_m", rules.ROWS),
    Knob("tile_n", rules.COLUMNS),
    Knob("split_keys", rules.SPLITS),
    Knob("key_tile", rules.ROWS),
    Knob("query_tile", rules.COLUMNS),
    Knob("split_queries", rules.SPLITS),
)
_SIDES = KNOBS[:3], KNOBS[3:]  # for a kernel whose rows are the queries, and for a transposed one


def why_declined(problem: Problem) -> str | None:
    try:
        kernels = analyze(problem.fusion).kernels
    except UnsupportedError as error:
        return str(error)
    target, chain = problem.target, kernels[0].chain
    if reason := why_beyond(target, chain.products[0].shape, chain.widths):
        return reason
    if not all(rules.preferred(each, target) for each in kernels):
        return f"its tiles do not fit in the shared memory of {target.name}"
    return None


def why_beyond(target: Target, scores: Sequence[int], widths: Sequence[int]) -> str | None:
    """Why a target has no kernel for scores of the shape (members, queries, keys), by sizes alone.

    The backend asks this too, before there is a segment.
    """
    members, *lengths = scores
    if not target.has_mma:
        return f"the kernel needs sm_80 or later, and this is {target.name}"
    if target.arch is None and typical(math.prod(scores)) * sum(widths) > MOST_ON_HOST:
        return "the host runs the kernel on at most 2^28 multiplications"
    if any(members * each >= _MOST_LINES for each in lengths):
        return "its heads have 2^30 queries or keys in all, or more"
    return None


def space(problem: Problem) -> Space:
    sides = sorted({each.chain.is_transposed for each in analyze(problem.fusion).kernels})
    return Space(
        tuple(knob for side in sides for knob in _SIDES[side]),
        constraint=functools.partial(_why_invalid, problem),
        shortlist=functools.partial(_shortlist, problem),
    )


def _tilings(problem: Problem, params: Params) -> list[Tiling | None]:
    found = []
    for needs in analyze(problem.fusion).kernels:
        rows, columns, splits = (
            int(params[knob.name]) for knob in _SIDES[needs.chain.is_transposed]
        )
        if needs.chain.sums_tiles:
            found.append(rules.preferred(needs, problem.target))
        else:
            found.append(rules.tiling_for(needs, rows, columns, splits, problem.target))
    return found


def _why_invalid(problem: Problem, params: Params) -> str | None:
    do_fit = all(_tilings(problem, params))
    return None if do_fit else f"these tiles do not fit on {problem.target.name}"


def default(problem: Problem) -> Params:
    params: dict[str, int] = {}
    kernels = analyze(problem.fusion).kernels
    # Where kernels share their parameters, those are for the one with the most products.
    tiled = (each for each in kernels if not each.chain.sums_tiles)
    for needs in [*kernels, *sorted(tiled, key=lambda each: len(each.chain.products))]:
        own = rules.preferred(needs, problem.target)
        assert own is not None
        names = (knob.name for knob in _SIDES[needs.chain.is_transposed])
        params |= zip(names, (own.rows, own.columns, own.splits), strict=True)
    return params


def _shortlist(problem: Problem) -> list[Params]:
    """The rule's choice, with one kernel's tiles or splits changed to their neighbours."""
    usual, points = default(problem), list[Params]()

    def near(knob: Knob, reach: int) -> list[dict[str, int | str]]:
        place = knob.values.index(usual[knob.name])
        return [
            {knob.name: each} for each in knob.values[max(place - reach, 0) : place + reach + 1]
        ]

    for rows, columns, splits in (side for side in _SIDES if side[0].name in usual):
        points += ({**usual, **a, **b} for a in near(rows, 1) for b in near(columns, 1))
        points += ({**usual, **each} for each in near(splits, 2) if each.items() - usual.items())
    return points


def schedule(problem: Problem, params: Params) -> Program:
    return launching(problem, [*filter(None, _tilings(problem, params))])


def features(problem: Problem) -> Features:
    needs = analyze(problem.fusion).kernels[0]
    members, queries, keys = needs.chain.products[0].shape
    own = {"members": members, "queries": queries, "keys": keys, "width": max(needs.chain.widths)}
    return {**own, "is_masked": needs.is_masked, "products": len(needs.chain.products)}


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    return {}
