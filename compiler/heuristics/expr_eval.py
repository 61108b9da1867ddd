"""Hands a lone matmul or linear to the vendor library, and makes views without a kernel."""

from __future__ import annotations

from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import LibraryCall
from compiler.heuristics.space import Params, Space
from compiler.ir.operations import PRODUCTS, VIEWS

NAME = "expr_eval"
VERSION = 1


def why_declined(problem: Problem) -> str | None:
    work = [op.name for op in problem.fusion.operations() if op.name not in VIEWS]
    if work and (len(work) > 1 or work[0] not in PRODUCTS):
        return "the segment is neither a lone matmul or linear, nor only a view"
    if any(output.size == 0 for output in problem.fusion.outputs):
        return "the output is empty"
    return None


def space(problem: Problem) -> Space:
    return Space()


def default(problem: Problem) -> Params:
    return {}


def schedule(problem: Problem, params: Params) -> LibraryCall:
    return LibraryCall(problem.fusion)
