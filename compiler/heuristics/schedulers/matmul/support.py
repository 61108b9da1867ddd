"""Says which matmul kernels can run a segment, and why the others cannot."""

from __future__ import annotations

import functools

from compiler.codegen.matmul.dataflow import only_matmul
from compiler.codegen.matmul.operands import Matrix, UnsupportedError
from compiler.heuristics.problem import Problem
from compiler.heuristics.schedulers import expr_eval
from compiler.heuristics.schedulers.matmul import launches, norms
from compiler.heuristics.schedulers.matmul.analysis import Analysis, analyze
from compiler.ir.graph import Fusion
from compiler.ir.sizes import typical
from compiler.matmul_cutlass import tma
from compiler.passes.convolutions import is_plain_matmul

NAME = "matmul"
VERSION = 2
CUTLASS, LIBRARY, MMA, MATVEC = "cutlass", "library", "mma", "reduction"  # the values of `kernel`
_LEAST_SLOW = 2**22  # results, from which a slow epilogue costs more than a launch
MOST_ON_HOST = 2**28  # multiplications, which take the generated kernel about a second there


@functools.lru_cache(maxsize=16)
def why_no_kernel(problem: Problem) -> str | None:
    """Why no tensor-core kernel can take the segment without copying its operands.

    If there is a reason, all four `matmul` schedulers decline the segment.
    """
    if has_windows(problem):
        return "the segment has a convolution that is no plain matmul"
    try:
        analysis = analyze(problem.fusion)
    except UnsupportedError as reason:
        return str(reason)
    factors, no_mma = only_matmul(problem.fusion)[0].tensor_inputs[:2], why_no_mma(problem)
    has_vector = any(each.rank == 1 for each in factors)
    if has_vector and (no_mma or is_alone(problem)):
        return "an operand is a vector, which leaves a tile almost empty"
    if no_mma and (no_cutlass := why_cutlass_needs_copies(problem)):
        return f"{no_cutlass}; {no_mma}"
    return why_not_apart(problem, analysis)


def why_not_apart(problem: Problem, analysis: Analysis) -> str | None:
    """Why the work after the matmul could not be a launch of its own, as some kernels need."""
    if analysis.domain.reduced and (reason := launches.why_unfinished(problem, analysis)):
        return reason
    if analysis.domain.reduced or problem.fusion.updates():
        return launches.why_no_rule(launches.after_matmul(problem))
    return None


def why_slow_by_lane(problem: Problem) -> str | None:
    """Why an epilogue would take longer than a kernel of its own, or None.

    Where rows are unaligned, a thread takes one element of each. It then loads a row's operands
    for every element, as it does those of a BatchNorm after a linear along the last axis.
    """
    analysis = analyze(problem.fusion)
    size, width = typical(analysis.result.size), analysis.result.shape[-1]
    if analysis.domain.along_m or size < _LEAST_SLOW or typical(width) % 4 == 0:
        return None
    if analysis.domain.reduced and any(typical(t.size) >= size for t in problem.fusion.outputs):
        return "its rows are unaligned, and are both stored and reduced"
    sizes = (typical(each.size) for each in analysis.epilogue_reads)
    count = sum(1 < each < size and each != typical(width) for each in sizes)
    return "its rows are unaligned, and each has several operands" if count > 2 else None


def has_windows(problem: Problem) -> bool:
    """Whether the segment is one for the `convolution` schedulers, and not for these."""
    return any(op.is_convolution and not is_plain_matmul(op) for op in problem.fusion.operations())


def is_alone(problem: Problem) -> bool:
    """Whether the matmul is all the segment's work, and `expr_eval` can call the library for it."""
    fusion = problem.fusion
    is_lone = expr_eval.work(fusion) == fusion.outputs == [only_matmul(fusion)[1]]
    return is_lone and why_no_library(problem) is None


def why_no_library(problem: Problem) -> str | None:
    return expr_eval.why_no_routine(only_matmul(problem.fusion)[0], problem.target)


def why_no_mma(problem: Problem) -> str | None:
    """Why the generated tensor-core kernel cannot run the matmul, or None."""
    matmul, target = analyze(problem.fusion).matmul, problem.target
    if not matmul.dtype.is_narrow:
        return f"the generated kernel takes floats of 8 and 16 bits, and not {matmul.dtype.value}"
    if not target.has_mma:
        return f"the generated kernel needs sm_80 or later, and this is {target.name}"
    if target.arch is None and matmul.multiplications > MOST_ON_HOST:
        return "the host runs the generated kernel on at most 2^28 multiplications"
    return norms.why_not_resident(analyze(problem.fusion), target)


def why_not_hopper(problem: Problem) -> str | None:
    if problem.target.arch == "sm_90a":
        return None
    return f"the CUTLASS kernels need a Hopper GPU (sm_90a), and this is {problem.target.name}"


def why_cutlass_needs_copies(problem: Problem) -> str | None:
    """Why CUTLASS cannot run the matmul on its operands where they lie, or None."""
    return tma.why_unreadable(analyze(problem.fusion).matmul) or why_not_hopper(problem)


def why_no_cutlass(problem: Problem) -> str | None:
    """Why CUTLASS cannot run the matmul even on padded copies of its operands, or None."""
    return why_not_hopper(problem) or tma.why_unreadable(staged(problem).matmul)


def fallback(problem: Problem) -> str | None:
    """The note for `explain`, if this is a Hopper GPU but CUTLASS cannot read the operands."""
    if why_not_hopper(problem) or why_no_kernel(problem):
        return None
    reason = None if analyze(problem.fusion).has_prologue else why_cutlass_needs_copies(problem)
    return reason and f"CUTLASS cannot read the operands where they lie, because {reason}"


def unreadable_operands(analysis: Analysis) -> list[Matrix]:
    """The operands that CUTLASS needs padded copies of.

    Two that are joined along K are loaded piece by piece, so both are copied or neither is.
    """
    found = [each for each in analysis.matrices if tma.why_copied(analysis.matmul, each)]
    return list(analysis.matrices) if found and analysis.matmul.a.parts else found


@functools.lru_cache(maxsize=16)
def staging(fusion: Fusion) -> launches.Staging:
    """The segment, divided into the padded copies that CUTLASS needs and the rest."""
    analysis = analyze(fusion)
    wanted = (tma.as_wanted(analysis.matmul, each) for each in unreadable_operands(analysis))
    copies = {each.place: launches.padded(each) for each in wanted}
    return launches.Staging.of(analysis.fusion, copies)


def staged(problem: Problem) -> Analysis:
    """The analysis of the matmul as CUTLASS gets it, after any padded copies."""
    own = staging(problem.fusion)
    return analyze(own.rest if own.copies else problem.fusion)
