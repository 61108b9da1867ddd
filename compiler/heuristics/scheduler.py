"""What every scheduler provides. The tuner and the pipeline know nothing else about them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol, TypeAlias

from compiler.heuristics.problem import Problem
from compiler.heuristics.space import Knob, Params, Space
from compiler.launch.program import Program

Features: TypeAlias = Mapping[str, int]
CandidateFeatures: TypeAlias = Mapping[str, float]
NEEDS_BUILD = "needs_mainloop"  # the feature of a candidate that an empty cache rules out


class Scheduler(Protocol):
    """A module with these names. Only `why_declined` is asked about a problem that it declines."""

    NAME: str  # as users see it
    VERSION: int  # raise it when the same parameters no longer mean the same speed

    @property
    def KERNEL(self) -> str | None:  # noqa: N802
        """If several share a name: the value of the parameter `kernel` that means this one."""

    @property
    def KNOBS(self) -> tuple[Knob, ...]:  # noqa: N802
        """Its parameters, with all the values that any problem allows."""

    def why_declined(self, problem: Problem) -> str | None: ...

    def space(self, problem: Problem) -> Space: ...

    def default(self, problem: Problem) -> Params:
        """The parameters that its own rule picks."""

    def schedule(self, problem: Problem, params: Params) -> Program:
        """The launches, on the segment's inputs and outputs, with their source generated."""

    def features(self, problem: Problem) -> Features:
        """The counts, none negative, that the best parameters depend on."""

    def candidate_features(self, features: Features, params: Params) -> CandidateFeatures:
        """What the parameters come to on such a problem, such as the share of idle threads."""
