"""What `explain` returns: how a call would run, and why."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field

from compiler.codegen.kernel import Kernel
from compiler.heuristics.choose import Choice
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.registry import refusals
from compiler.heuristics.scheduler import Chain, Implementation, LibraryCall, NoWork, built_parts
from compiler.heuristics.schedulers.matmul import front as matmul
from compiler.heuristics.space import Setting, format_params
from compiler.ir.delegated import DELEGATED
from compiler.ir.graph import Operation
from compiler.ir.printer import format_fusion
from compiler.matmul_cutlass.gemm import Gemm
from compiler.passes.segment import Segment
from compiler.pipeline import AS_SCHEDULED, Plan
from compiler.runtime.build import background


@dataclass(frozen=True)
class SegmentExplanation:
    scheduler: str
    ops: tuple[str, ...]
    params: dict[str, Setting]
    params_from: str
    refusals: dict[str, str]
    source: str | None = field(repr=False)
    fallback: str | None  # why it does not run in the best way that there is
    _launch: str = field(repr=False)
    _ir: str = field(repr=False)

    def __str__(self) -> str:
        lines = [
            f"params ({self.params_from}): {format_params(self.params)}",
            *([f"fallback: {self.fallback}"] if self.fallback else []),
            f"runs as: {self._launch}",
            *(f"{name} declined: {reason}" for name, reason in self.refusals.items()),
            textwrap.indent(self._ir, "| "),
        ]
        return f"{self.scheduler}\n" + textwrap.indent("\n".join(lines), "  ")


@dataclass(frozen=True)
class Explanation:
    device: str
    segments: list[SegmentExplanation]

    def __str__(self) -> str:
        count = len(self.segments)
        heading = f"{count} segment{'s' * (count != 1)} on {self.device}"
        segments = [f"segment {index}: {each}" for index, each in enumerate(self.segments)]
        return "\n".join([heading, *segments])


def explain(plan: Plan) -> Explanation:
    target = plan.device.target
    return Explanation(target.name, [_explain(*step, target) for step in plan.steps])


def _explain(segment: Segment, choice: Choice, target: Target) -> SegmentExplanation:
    problem, implementation = Problem(segment.fusion, target), choice.implementation
    parts = [] if choice.scheduler == matmul.NAME else built_parts(implementation)
    fusions = [part.fusion for part in parts] or [implementation.fusion]
    return SegmentExplanation(
        choice.scheduler,
        tuple(operation.name for operation in problem.fusion.operations()),
        dict(choice.params),
        choice.origin,
        {} if choice.scheduler == AS_SCHEDULED else refusals(problem),
        (implementation.source or None)
        if isinstance(implementation, Kernel | Chain | Gemm)
        else None,
        fallback_of(segment, choice, target),
        _describe_launch(implementation),
        "\n\n".join(map(format_fusion, fusions)),
    )


def fallback_of(segment: Segment, choice: Choice, target: Target) -> str | None:
    """Why it does not run in the best way that there is."""
    notes = dict.fromkeys(map(_note, segment.fusion.operations()))
    unreadable = matmul.fallback(Problem(segment.fusion, target))
    reasons = (*notes, segment.fallback, unreadable, choice.fallback, _waiting(choice))
    return "; ".join(filter(None, reasons)) or None


def _note(operation: Operation) -> str | None:
    if operation.name in DELEGATED:
        return f"{operation.name} has no generated kernel, so the array library computes it"
    return operation.note


def _waiting(choice: Choice) -> str | None:
    if choice.awaits is None:
        return None
    cause = f"a faster kernel needs the CUTLASS mainloop {choice.awaits}, which is not built"
    return f"{cause}: {background.outlook(choice.awaits)}"


def _describe_launch(implementation: Implementation) -> str:
    if isinstance(implementation, Chain):
        launches = (link.kernel for link in implementation.links)
        return ", then ".join(_describe_launch(e) for e in launches if not isinstance(e, NoWork))
    if isinstance(kernel := implementation, Kernel):
        cluster = f", clusters of {kernel.cluster}" if kernel.cluster > 1 else ""
        shared = f", {kernel.shared_bytes:,} bytes shared" if kernel.shared_bytes else ""
        name = f"{kernel.name} ({kernel.multiplier})" if kernel.multiplier else kernel.name
        return f"{name}, grid {kernel.grid}, block {kernel.block}{cluster}{shared}"
    if isinstance(implementation, Gemm):
        matmul = implementation.matmul
        sizes = f"M={matmul.m} N={matmul.n} K={matmul.k} batch={matmul.batch}"
        return f"a CUTLASS kernel ({implementation.mainloop}), {sizes}, grid {implementation.grid}"
    return "a call to the array library" if isinstance(implementation, LibraryCall) else "no work"
