"""Weighs the matmul kernels against each other: the rule's choice, and the rivals worth trying."""

from __future__ import annotations

import math
from collections.abc import Sequence

from compiler.codegen.matmul.operands import UnsupportedError
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import Features
from compiler.heuristics.schedulers import expr_eval
from compiler.heuristics.schedulers.matmul import (
    cutlass_costs,
    launches,
    mma_costs,
    streaming,
    support,
)
from compiler.heuristics.schedulers.matmul.analysis import analyze
from compiler.heuristics.space import Params, Point
from compiler.ir.sizes import typical

_SMALL = 2**28  # multiplications, which take a few microseconds on any tile
_FEWEST_MEASURED = 2**22  # multiplications, in the smallest odd-sized matmul timed on cuBLAS
_LINE = 8  # elements
_RIVALS, _HOPELESS = 4, 1.5
_LIBRARY_US = 3.0  # the microseconds that a separate launch for the epilogue adds


def is_small(problem: Problem) -> bool:
    return typical(analyze(problem.fusion).matmul.multiplications) <= _SMALL


def mma_gain(problem: Problem) -> float:
    """The estimated microseconds that the generated kernel saves over copies and CUTLASS."""
    return cutlass_costs.estimate(problem.typical) - mma_costs.estimate(problem.typical)


def preferred_kernel(problem: Problem) -> str:
    """The value of `kernel` that the rule picks."""
    analysis = analyze((problem := problem.typical).fusion)
    if streaming.config_for(problem):
        return support.MMA
    if support.why_cutlass_needs_copies(problem) is None:
        # Elsewhere a model says where the generated kernel is faster.
        is_open = is_beyond_models(problem) and support.why_no_mma(problem) is None
        return support.MMA if is_open and mma_gain(problem) > 0 else support.CUTLASS
    if analysis.has_prologue or is_small(problem) or mma_gain(problem) > 0:
        return support.MMA
    if support.why_no_cutlass(problem) is None:
        return support.CUTLASS
    is_faster = mma_costs.estimate(problem) < _unfused_microseconds(problem)
    return support.MMA if is_faster or support.why_no_library(problem) else support.LIBRARY


def microseconds(problem: Problem) -> float:
    """The estimated time of the kernel that the rule picks."""
    analysis, kernel = analyze((problem := problem.typical).fusion), preferred_kernel(problem)
    if kernel == support.MMA and not support.is_alone(problem):
        config, best = streaming.config_for(problem), mma_costs.estimate(problem)
        return min(best, mma_costs.costs_of(problem).estimate(config)) if config else best
    if kernel == support.LIBRARY and not support.is_alone(problem):
        return math.inf if analysis.is_joined else _unfused_microseconds(problem)
    return cutlass_costs.estimate(problem)  # which stands for the library's time too


def _unfused_microseconds(problem: Problem) -> float:
    epilogue_us = analyze(problem.fusion).epilogue_bytes / launches.BYTES_A_US
    return cutlass_costs.estimate(problem) + _LIBRARY_US + epilogue_us


def as_rivals(points: list[Params], slowdown: float) -> list[Params]:
    """The first few candidates of the kernel that suits the operands less, for the tuner.

    `slowdown` is its estimated time over the other kernel's. A hopeless one gets fewer trials.
    """
    return points[: _RIVALS // 2 if slowdown > _HOPELESS else _RIVALS]


def features(problem: Problem) -> Features:
    """The problem's features for all four kernels, since one model ranks them together."""
    return {**cutlass_costs.features(problem), **mma_costs.features(problem)}


def is_beyond_models(problem: Problem) -> bool:
    """Whether a matmul has what no model was fitted to.

    That is joined or packed operands, 8-bit floats, groups, slices or collectives, or the gain from
    streaming weights early.
    """
    if not any(op.is_matmul for op in problem.fusion.operations()):
        return False
    try:
        analysis = analyze(problem.fusion)
    except UnsupportedError:
        return False
    has_collective = any(op.is_collective for op in problem.fusion.operations())
    is_unusual = analysis.is_joined or has_collective or bool(analysis.domain.sections)
    is_unusual |= analysis.matmul.dtype.is_float8 or bool(analysis.matmul.grouped)
    is_unusual |= any(each.route.bits == 4 for each in analysis.feeds)
    return is_unusual or streaming.config_for(problem) is not None


def with_known_losers_last(problem: Problem, ranking: Sequence[Point]) -> list[Point]:
    """Corrects a model's ranking for two effects that no feature shows.

    With rows of odd length, cuBLAS lost on all 68 problems measured on an H100, some by six times,
    so the library goes last. It does too where only padding aligns a large operand's rows, which
    sends cuBLAS to an older kernel. But where it can be given aligned pieces, it still beats the
    generated kernels, which then go after it.
    """
    if not ranking or support.why_not_hopper(problem) or support.why_no_kernel(problem):
        return list(ranking)
    analysis = analyze(problem.fusion)
    matmul = analysis.matmul
    lines = (matmul.a.leading_stride, matmul.b.leading_stride, matmul.n)
    is_measured = matmul.multiplications >= _FEWEST_MEASURED and min(matmul.m, matmul.n) > 1
    is_odd = is_measured and matmul.dtype.is_float16 and any(length % 2 for length in lines)
    has_pieces = support.is_alone(problem) and expr_eval.suits_pieces(analysis.operation)
    is_padded = (
        not (has_pieces or is_small(problem))
        and support.why_cutlass_needs_copies(problem) is None
        and any(each.tensor.shape[each.inner] % _LINE for each in analysis.matrices)
    )

    def handicap(point: Point) -> int:
        if point.scheduler == expr_eval.NAME or point.kernel == support.LIBRARY:
            return int(is_odd or is_padded)
        return 2 * (has_pieces and point.kernel != support.CUTLASS)

    return sorted(ranking, key=handicap)
