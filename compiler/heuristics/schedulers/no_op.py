"""The scheduler for a segment whose outputs are all empty, and so need no kernel."""

from __future__ import annotations

from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.space import Params, Space
from compiler.launch.builder import no_work
from compiler.launch.program import Program

NAME, KERNEL = "no_op", None
VERSION = 1
KNOBS = ()


def why_declined(problem: Problem) -> str | None:
    if any(output.size > 0 for output in problem.fusion.outputs):
        return "an output has elements"
    return None


def space(problem: Problem) -> Space:
    return Space()


def default(problem: Problem) -> Params:
    return {}


def schedule(problem: Problem, params: Params) -> Program:
    return no_work(problem.fusion)


def features(problem: Problem) -> Features:
    return {}


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    return {}
