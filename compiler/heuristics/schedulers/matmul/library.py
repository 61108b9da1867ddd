"""`kernel=library`: the array library's matmul, between our kernels for the other work."""

from __future__ import annotations

from compiler.codegen.matmul.dataflow import only_matmul
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers import expr_eval
from compiler.heuristics.schedulers.matmul import cutlass, launches, policy, support
from compiler.heuristics.schedulers.matmul.analysis import analyze
from compiler.heuristics.space import Params, Space
from compiler.ir.layout import copy_of
from compiler.ir.operations import viewed
from compiler.ir.ops.matmuls import pieces_of
from compiler.launch.program import Program
from compiler.passes.matmul_rewrites import with_a_matmul_for_each_piece

NAME, KERNEL = support.NAME, support.LIBRARY
VERSION = support.VERSION
KNOBS = cutlass.KNOBS  # all but `kernel` are ignored, but records and tuned files have them


def why_declined(problem: Problem) -> str | None:
    return support.why_no_kernel(problem) or support.why_no_library(problem)


def space(problem: Problem) -> Space:
    def points() -> list[Params]:
        return [] if support.is_alone(problem) else [default(problem)]

    return Space(
        KNOBS,
        shortlist=lambda: [] if analyze(problem.fusion).has_prologue else points(),
        baselines=points,
        is_preferred=policy.preferred_kernel(problem) == KERNEL,
    )


def default(problem: Problem) -> Params:
    return {**cutlass.default(problem), "kernel": KERNEL}


def schedule(problem: Problem, params: Params) -> Program:
    operands, target = only_matmul(problem.fusion)[0].tensor_inputs, problem.target
    computed = {
        place: copy_of(operand)
        for place, operand in enumerate(operands)
        if any(viewed(each).definition for each in pieces_of(operand))
    }
    staging = launches.Staging.of(problem.fusion, computed)
    fusion = with_a_matmul_for_each_piece(staging.rest, only_matmul(staging.rest)[0])
    rest = launches.with_epilogue_apart(
        fusion, lambda bare: expr_eval.schedule(Problem(bare, target), {}), target
    )
    return staging.before(rest, target)


def features(problem: Problem) -> Features:
    return policy.features(problem)


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    return {}
