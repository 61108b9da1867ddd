"""Says whether CUTLASS can run a convolution, and makes the copies of operands that it needs."""

from __future__ import annotations

import functools

from compiler.codegen.matmul.dataflow import only_matmul
from compiler.codegen.matmul.operands import UnsupportedError
from compiler.heuristics.problem import Problem
from compiler.heuristics.schedulers.matmul import launches, support
from compiler.heuristics.schedulers.matmul.analysis import Analysis, analyze
from compiler.ir.graph import Fusion
from compiler.matmul_cutlass.convolution import is_readable, why_no_im2col
from compiler.passes.packing import packed

NAME = "convolution"
VERSION = 1


def why_no_kernel(problem: Problem) -> str | None:
    """Why no kernel can take the segment. If there is a reason, both schedulers decline it."""
    if not support.has_windows(problem):
        return "the segment has no convolution, or one that is a plain matmul"
    try:
        analysis = analyze(problem.fusion)
    except UnsupportedError as error:
        return str(error)
    if analysis.has_prologue:
        return "a convolution reads each element many times, so it takes no prologue"
    if reason := support.why_not_hopper(problem) or why_no_im2col(analysis.matmul):
        return reason
    return support.why_not_apart(problem, analysis)


@functools.lru_cache(maxsize=16)
def staging(fusion: Fusion) -> launches.Staging:
    """The segment, divided into the copies that TMA needs and the rest.

    A copy has its channels last, and is in the packing that is the fastest to gather.
    """
    analysis = analyze(packed(fusion, only_matmul(fusion)[0]))
    copies = {
        each.place: launches.padded(each) for each in analysis.matrices if not is_readable(each)
    }
    return launches.Staging.of(analysis.fusion, copies)


def staged(problem: Problem) -> Analysis:
    """The analysis of the convolution as CUTLASS gets it, after any copies."""
    own = staging(problem.fusion)
    return analyze(own.rest if own.copies else problem.fusion)
