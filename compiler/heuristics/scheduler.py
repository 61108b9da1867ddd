"""What every scheduler provides. The tuner and the pipeline know nothing else about them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol, TypeAlias

from compiler.heuristics.problem import Problem
from compiler.heuristics.space import Knob, Params, Space
from compiler.launch.program import Program

Features: TypeAlias = Mapping[str, int]
CandidateFeatures: TypeAlias = Mapping[str, float]
NEEDS_BUILD = "needs_mainloop"  # the feature that marks a candidate which needs a CUTLASS build


class Scheduler(Protocol):
    """The names that a scheduler's module defines.

    Every function that takes a problem, except `why_declined`, may assume that it was accepted.
    """

    NAME: str  # as users see it
    VERSION: int  # raise it when the same parameters no longer mean the same speed

    @property
    def KERNEL(self) -> str | None:  # noqa: N802
        """The value of the parameter `kernel` that selects it, if several share its name."""

    @property
    def KNOBS(self) -> tuple[Knob, ...]:  # noqa: N802
        """Its parameters, with all the values that any problem allows."""

    def why_declined(self, problem: Problem) -> str | None:
        """Why it cannot implement a problem, or None if it accepts it."""

    def space(self, problem: Problem) -> Space:
        """Its parameters' valid values for this problem, and those worth measuring."""

    def default(self, problem: Problem) -> Params:
        """The parameters that its own rule picks."""

    def schedule(self, problem: Problem, params: Params) -> Program:
        """The launch program from the segment's inputs to its outputs, with its source."""

    def features(self, problem: Problem) -> Features:
        """The problem's features: non-negative ints that the best parameters depend on."""

    def candidate_features(self, features: Features, params: Params) -> CandidateFeatures:
        """A candidate's features on such a problem, such as the share of idle threads."""
