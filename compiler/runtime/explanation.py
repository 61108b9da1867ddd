"""What `explain` returns: how a call would run, and why."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from compiler.codegen.kernel import Kernel
from compiler.heuristics.choose import Choice
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.schedulers.matmul import support
from compiler.heuristics.scheduling import AS_SCHEDULED
from compiler.heuristics.space import Setting, format_params
from compiler.ir.graph import Operation
from compiler.ir.printer import format_fusion
from compiler.ir.sizes import example
from compiler.ir.symbols import terms_of
from compiler.launch.cublas import CublasMatmul
from compiler.launch.printer import format_program
from compiler.launch.program import Extern, Launch, Launchable, Program, Routine, Step
from compiler.passes.segments import Segment
from compiler.pipeline import Plan
from compiler.runtime.build import background

_READS_COPIES = "an input is updated from a copy, because another input overlaps it"


@dataclass(frozen=True)
class SegmentExplanation:
    """How one segment runs: its scheduler, parameters and source, and why others declined."""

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
    """How a call would run, segment by segment. Print it for a report."""

    device: str
    segments: list[SegmentExplanation]
    program: str = field(repr=False)  # the launch program, with a line for each step
    # If its sizes vary: each symbol's value in this call, and the conditions that the plan needs.
    symbols: dict[str, int] = field(default_factory=dict)
    guards: tuple[str, ...] = field(default=(), repr=False)
    # If some argument requires a gradient: the backward pass, or else why there can be none.
    backward: Explanation | None = field(default=None, repr=False)
    no_backward: str | None = None

    def __str__(self) -> str:
        count = len(self.segments)
        heading = f"{count} segment{'s' * (count != 1)} on {self.device}"
        if self.symbols:
            heading += f", for any sizes like {format_params(self.symbols)}"
        segments = [f"segment {index}: {each}" for index, each in enumerate(self.segments)]
        backward = self.backward or self.no_backward
        return "\n".join(
            [heading, *segments, *([f"backward pass: {backward}"] if backward else [])]
        )


def explain(plan: Plan) -> Explanation:
    with plan.guards.consulting():
        return _explanation(plan)


def fallbacks_of(plan: Plan) -> list[str | None]:
    """For each segment, why it does not run in the best way that there is."""
    with plan.guards.consulting():
        return [
            _fallback(*each, plan.target) for each in zip(plan.segments, plan.choices, strict=True)
        ]


def _explanation(plan: Plan) -> Explanation:
    # A kernel may have been merged with others, or changed by the memory planner.
    final, segments = {kernel.fusion: kernel for kernel in reversed(plan.program.kernels)}, []
    is_copying = any(step.callee is Routine.COPY for step in plan.program.externs)
    for segment, choice in zip(plan.segments, plan.choices, strict=True):
        own = [final.get(kernel.fusion, kernel) for kernel in choice.program.kernels]
        if is_copying and choice.program.updated:
            segment = replace(segment, fallback=_READS_COPIES)
        segments.append(_explain(segment, choice, own, plan.target))
    guards = tuple(map(_inequality, plan.guards.conditions))
    return Explanation(
        plan.target.name, segments, format_program(plan.program), dict(plan.guards.examples), guards
    )


def _inequality(condition: int) -> str:
    """A size that must not be negative, as a comparison such as `s0 <= 1024`."""
    constant = terms_of(condition).get((), 0)
    if next(iter(terms_of(condition).values())) > 0:
        return f"{condition - constant!r} >= {-constant}"
    return f"{constant - condition!r} <= {constant}"


def _explain(
    segment: Segment, choice: Choice, kernels: Sequence[Launchable], target: Target
) -> SegmentExplanation:
    problem, is_manual = Problem(segment.fusion, target), choice.scheduler == AS_SCHEDULED
    computed = segment.fusion if is_manual else problem.fusion
    idle = "a view by the array library" if choice.program.externs else "no work"
    fusions, final = [kernel.fusion for kernel in kernels], iter(kernels)
    steps = (
        replace(s, kernel=next(final)) if isinstance(s, Launch) else s for s in choice.program.steps
    )
    # The kernels of attention, or of a multi-launch matmul, cannot be printed alone.
    if any(op.is_attention for op in computed.operations()):
        fusions = []
    elif segment.has_matmul:
        fusions = fusions if _is_one_kernel(choice.program) else []
    return SegmentExplanation(
        choice.scheduler,
        tuple(op.name for op in computed.operations()),
        dict(choice.params),
        choice.origin,
        dict(choice.refusals),
        _source(kernels),
        _fallback(segment, choice, target),
        ", then ".join(filter(None, map(_describe, steps))) or idle,
        "\n\n".join(map(format_fusion, fusions or [computed])),
    )


def _is_one_kernel(program: Program) -> bool:
    return len(program.kernels) == 1 and not program.library_calls


def _source(kernels: Sequence[Launchable]) -> str | None:
    """The kernels' source. If there are several, each gets a namespace, as headers repeat."""
    if len(kernels) < 2:
        return kernels[0].source if kernels else None
    return "\n".join(f"namespace launch{n} {{\n{k.source}}}\n" for n, k in enumerate(kernels))


def _fallback(segment: Segment, choice: Choice, target: Target) -> str | None:
    notes = dict.fromkeys(map(_note, segment.fusion.operations()))
    unreadable = support.fallback(Problem(segment.fusion, target))
    has_pieces = any(step.callee is Routine.MATMUL_IN_PIECES for step in choice.program.externs)
    pieces = "cuBLAS multiplies in aligned pieces" if has_pieces else None
    reasons = (*notes, segment.fallback, unreadable, pieces, choice.fallback, _waiting(choice))
    return "; ".join(filter(None, reasons)) or None


def _note(operation: Operation) -> str | None:
    if operation.is_extern and not operation.note:
        return f"{operation.name} has no generated kernel, so the array library computes it"
    return operation.note


def _waiting(choice: Choice) -> str | None:
    if choice.awaits is None:
        return None
    cause = f"a faster kernel needs the CUTLASS mainloop {choice.awaits}, which is not built"
    return f"{cause}: {background.outlook(choice.awaits)}"


def _describe(step: Step) -> str | None:
    """A launch or a library's call, in words."""
    if isinstance(step, Extern) and isinstance(step.callee, CublasMatmul):
        return "a call to cuBLASLt, with one algorithm for each range of sizes"
    if isinstance(step, Extern):
        return None if step.is_view else "a call to the array library"
    if not isinstance(step, Launch):
        return None
    grid = tuple(map(example, step.kernel.grid))
    if isinstance(kernel := step.kernel, Kernel):
        cluster = f", clusters of {kernel.cluster}" if kernel.cluster > 1 else ""
        shared = f", {kernel.shared_bytes:,} bytes shared" if kernel.shared_bytes else ""
        name = f"{kernel.name} ({kernel.multiplier})" if kernel.multiplier else kernel.name
        name += f" for {kernel.members} tensors at once" if kernel.members > 1 else ""
        return f"{name}, grid {grid}, block {kernel.block}{cluster}{shared}"
    matmul = kernel.matmul
    sizes = f"M={matmul.m} N={matmul.n} K={matmul.k} batch={matmul.batch}"
    return f"a CUTLASS kernel ({kernel.mainloop}), {sizes}, grid {grid}"
