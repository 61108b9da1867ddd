"""Hands a lone matmul or linear to the vendor library, and makes views without a kernel."""

from __future__ import annotations

from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import Features, LibraryCall, Traits
from compiler.heuristics.space import Params, Space
from compiler.ir.graph import Fusion, Tensor
from compiler.ir.products import PRODUCTS

NAME = "expr_eval"
VERSION = 1


def why_declined(problem: Problem) -> str | None:
    if any(output.size == 0 for output in problem.fusion.outputs):
        return "the output is empty"
    computed = work(problem.fusion)
    is_product = (
        computed == problem.fusion.outputs and problem.fusion.operations()[-1].name in PRODUCTS
    )
    if computed and not (len(computed) == 1 and is_product):
        return "the segment is neither a lone matmul or linear, nor only a view"
    if computed and problem.target.arch and not computed[0].dtype.is_floating:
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


def traits(features: Features, params: Params) -> Traits:
    return {}
