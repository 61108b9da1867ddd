"""`kernel=library`: the array library's matmul, between pointwise kernels for the other work."""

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
from compiler.ir.replay import extract
from compiler.launch.builder import ProgramBuilder
from compiler.launch.program import Program

NAME, KERNEL = support.NAME, support.LIBRARY
VERSION = support.VERSION
KNOBS = cutlass.KNOBS  # all but `kernel` are ignored, but records and tuned files have them


def why_declined(problem: Problem) -> str | None:
    return support.why_no_kernel(problem)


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
    computed = {n: copy_of(each) for n, each in enumerate(operands) if viewed(each).definition}
    staging = launches.Staging.of(problem.fusion, computed)
    fusion, (_, result) = staging.rest, only_matmul(staging.rest)
    builder, bare = ProgramBuilder(fusion.inputs), Problem(extract(fusion.inputs, [result]), target)
    builder.include(expr_eval.schedule(bare, {}), fusion.inputs, [result])
    if others := [output for output in fusion.outputs if output is not result]:
        epilogue = launches.elementwise(launches.after_matmul(Problem(fusion, target)))
        builder.include(epilogue, [*fusion.inputs, result], others)
    return staging.before(builder.finish(fusion.outputs), target)


def features(problem: Problem) -> Features:
    return policy.features(problem)


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    return {}
