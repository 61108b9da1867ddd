"""Hands a lone matmul, scan, sort or scatter to the array library, and makes views there too."""

from __future__ import annotations

from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features, LibraryCall
from compiler.heuristics.space import Params, Space
from compiler.ir.delegated import IN_MEMORY
from compiler.ir.graph import Fusion, Tensor
from compiler.ir.matmuls import MATMULS

NAME = "expr_eval"
VERSION = 1


def why_declined(problem: Problem) -> str | None:
    if any(output.size == 0 for output in problem.fusion.outputs):
        return "the output is empty"
    computed = work(problem.fusion)
    last = problem.fusion.operations()[-1].name
    is_lone = len(computed) == 1 and computed == problem.fusion.outputs and last in IN_MEMORY
    if computed and not is_lone:
        return "the segment is neither a lone matmul, scan, sort or scatter, nor only a view"
    if computed and last in MATMULS and problem.target.arch and not computed[0].dtype.is_inexact:
        return f"cuBLAS does not multiply {computed[0].dtype.value} matrices"
    return None


def work(fusion: Fusion) -> list[Tensor]:
    """The tensors that must be computed, as views need not."""
    return [each for each in fusion.tensors() if each.definition and not each.is_view]


def space(problem: Problem) -> Space:
    return Space()


def default(problem: Problem) -> Params:
    return {}


def schedule(problem: Problem, params: Params) -> LibraryCall:
    return LibraryCall(problem.fusion)


def features(problem: Problem) -> Features:
    return {}


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    return {}
