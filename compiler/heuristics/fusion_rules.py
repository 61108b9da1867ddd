"""Answers the segmenter's questions about what may fuse, from what the schedulers accept."""

from __future__ import annotations

import math
from dataclasses import dataclass

from compiler.heuristics import times, tuned
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.registry import SCHEDULERS
from compiler.heuristics.schedulers.attention import generated as attention
from compiler.heuristics.schedulers.convolution import costs as convolution_costs
from compiler.heuristics.schedulers.convolution import support as convolutions
from compiler.heuristics.schedulers.matmul import policy, support
from compiler.heuristics.schedulers.reduction.survey import survey
from compiler.ir.graph import Fusion


@dataclass(frozen=True)
class SchedulerRules:
    """The `FusionRules` of passes/segments.py, for one kind of device. It generates no code."""

    target: Target

    def fits(self, fusion: Fusion) -> bool:
        problem = Problem(fusion, self.target)
        # If the survey succeeds, one of the two reduction schedulers accepts the segment. Finding
        # out which one is slow, and is not needed here.
        is_surveyed = not isinstance(survey(problem), str)
        return is_surveyed or any(each.why_declined(problem) is None for each in SCHEDULERS)

    def microseconds(self, fusion: Fusion) -> float:
        problem = Problem(fusion, self.target)
        if not any(op.is_matmul for op in fusion.operations()):
            return (
                0 if all(each.is_view for each in fusion.outputs) else times.microseconds(problem)
            )
        if convolutions.why_no_kernel(problem) is None:
            return convolution_costs.microseconds(problem.typical)
        if support.why_no_kernel(problem) is None:
            return policy.microseconds(problem)
        # No rewrite changes a matmul that only the library can run, so its time does not matter.
        return 0 if support.is_alone(problem) else math.inf

    def why_no_matmul_kernel(self, fusion: Fusion) -> str | None:
        problem = Problem(fusion, self.target)
        if times.lies_across_its_matmul(fusion):
            return "a result is contiguous along neither the matmul's rows nor its columns"
        if support.has_windows(problem):
            return convolutions.why_no_kernel(problem)
        return support.why_no_kernel(problem) or support.why_slow_by_lane(problem)

    def why_no_attention_kernel(self, fusion: Fusion) -> str | None:
        return attention.why_declined(Problem(fusion, self.target))

    def is_tuned(self, fusion: Fusion) -> bool:
        return tuned.path_for(Problem(fusion, self.target).typical).exists()

    def prologue_gain(self, fusion: Fusion) -> float:
        """The microseconds that a matmul saves by computing its operands in its own kernel.

        A small matmul fuses any prologue, since another launch would cost more than the work.
        """
        problem = Problem(fusion, self.target)
        return math.inf if policy.is_small(problem) else policy.mma_gain(problem)
