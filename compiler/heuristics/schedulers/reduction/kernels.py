"""Schedules a segment with a tiling, as one kernel, or as several if it leaves partial results."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compiler.codegen.kernel import Order, generate
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.schedulers.reduction import rules
from compiler.heuristics.schedulers.reduction.persistence import costly_between_passes
from compiler.heuristics.schedulers.reduction.placement import loops_like, place
from compiler.heuristics.schedulers.reduction.rows import Rows
from compiler.heuristics.schedulers.reduction.tiling import Loops, Tiling, make_loops
from compiler.ir.domain import IterDomain
from compiler.ir.graph import (
    Allocation,
    Fusion,
    MemoryType,
    Persistence,
    Tensor,
    Value,
    operations_for,
)
from compiler.ir.replay import extract
from compiler.ir.scheduling import rfactor
from compiler.launch.builder import ProgramBuilder, single_launch
from compiler.launch.program import Program
from compiler.passes import online


@dataclass(frozen=True)
class ScheduledKernel:
    """A scheduled fusion, with the values of the whole segment that it reads and writes."""

    fusion: Fusion
    inputs: Sequence[Value]
    outputs: Sequence[Tensor]


def implement(original: Fusion, tiling: Tiling, target: Target) -> Program:
    """The launch program for a tiling: one kernel, or several if blocks leave partial results.

    Those are combined by another launch and not by atomics, so the order of the additions is
    fixed, and no counter has to be cleared.
    """
    fusion, launches = schedule(original, tiling, target)
    overlaps = target.has_dependent_launch
    if len(launches) == 1:
        return single_launch(generate(fusion, order=Order(is_dependent_launch=overlaps)))
    builder = ProgramBuilder(fusion.inputs)
    for number, each in enumerate(launches):
        # A kernel triggers its successor early only if that is the small, last one. The blocks of a
        # pass over the rows would take multiprocessors as those fell free, and be spread unevenly,
        # which costs up to 20%.
        launches_dependents = overlaps and number == 0 and len(launches) == 2
        # Every second pass goes backward, to start with what the pass before it left in L2.
        order = Order(overlaps, launches_dependents, goes_backward=number % 4 == 2)
        builder.launch(generate(each.fusion, f"_{number}", order), each.inputs, each.outputs)
    return builder.finish(fusion.outputs)


def schedule(
    original: Fusion, tiling: Tiling, target: Target
) -> tuple[Fusion, list[ScheduledKernel]]:
    """Applies a tiling to a copy of a segment. Returns the copy, and its kernels in order."""
    fusion = extract(original.inputs, original.outputs)
    rows = Rows.of(fusion)
    persistent = tiling.persistent(rows)
    followers = [] if tiling.is_one_tile(rows) else online.rewrite(fusion)
    rows = Rows.of(fusion) if followers else rows
    loops = make_loops(rows, tiling, target)
    retained = costly_between_passes(rows) if tiling.is_in_registers else []
    parts = give_loops(rows, loops, retained)
    persist(rows, [tensor for tensor in fusion.tensors() if tensor in persistent], tiling, loops)
    if not parts:
        return fusion, [ScheduledKernel(fusion, fusion.inputs, fusion.outputs)]

    full_outputs = [] if rows.column_reductions else rows.full_outputs
    partials = {tensor: _leave_parts(tensor, axis, rows) for tensor, axis in parts.items()}
    for each in followers:
        each.define(
            {name: partials[field] for name, field in each.fields.items() if field in parts}
        )

    return fusion, list(_launches(fusion, full_outputs, target))


def give_loops(
    rows: Rows, loops: Loops, retained: Sequence[Tensor] = ()
) -> dict[Tensor, IterDomain]:
    """Gives each staged tensor the tiling's loops, and stages the `retained` ones in registers.

    Returns the reductions that are to leave partial results, each with the axis that counts those.
    """
    placement, parts = place(rows), {}
    hoisted = [*placement.hoisted, *placement.stageable(retained)]
    for tensor in (*placement.staged, *hoisted):
        found = loops_like(rows, tensor, loops.domain)
        assert found is not None, "it was placed"
        (tensor.loop, paired), tensor.inlined = found, sys.maxsize
        if loops.parts in paired and tensor.is_reduction and paired[loops.parts].is_reduction():
            parts[tensor] = paired[loops.parts]
    for tensor in hoisted:
        tensor.memory = MemoryType.local
    return parts


def persist(rows: Rows, tensors: Sequence[Tensor], tiling: Tiling, loops: Loops) -> None:
    """Marks `tensors` as persistent, in the tiling's memory, for every nest over the rows."""
    memory = MemoryType.local if tiling.is_in_registers else MemoryType.shared
    slab_row = rows.runs.axes[-1].known_size if tiling.hold == "slab" else 0
    persistence = Persistence(tuple(tensors), memory, int(loops.loops_over_rows), slab_row)
    retained = (each for each in rows.fusion.tensors() if each.memory and each.size == rows.size)
    for tensor in (*rows.row_reductions, *rows.column_reductions, *rows.full_outputs, *retained):
        tensor.persistence = persistence if tensors else None


def _leave_parts(tensor: Tensor, parts: IterDomain, rows: Rows) -> Tensor:
    """Rfactors a reduction, and returns the tensor of its partial results.

    `tensor` becomes an ordinary reduction of those, along `parts`.
    """
    others = [n for n, a in enumerate(tensor.loop.axes) if a.is_reduction() and a is not parts]
    partial = rfactor(tensor, others)
    assert tensor.definition is not None
    tensor.definition.combines_parts, partial.persistence = False, tensor.persistence
    tensor.allocation = tensor.allocation or Allocation.dense(tensor.axes)
    # If a block's threads have different results, those are contiguous, so that stores coalesce.
    is_wide = bool(rows.column_reductions) or not rows.is_inner
    partial.allocation = Allocation.dense([parts, *partial.axes[:-1]] if is_wide else partial.axes)
    return partial


def _launches(
    fusion: Fusion, full_outputs: Sequence[Tensor], target: Target
) -> Iterator[ScheduledKernel]:
    """Cuts a scheduled fusion into kernels, wherever partial results are read.

    Launches with even numbers are passes over the rows. The odd ones combine the partial results of
    the pass before, and are scheduled here as reductions of their own.
    """
    launch_of: dict[Value, int] = {}  # the first launch that can compute each tensor
    tensors = [tensor for tensor in fusion.tensors() if tensor.definition]
    for tensor in tensors:
        assert tensor.definition is not None
        operands = tensor.definition.tensor_inputs
        launch = max((launch_of.get(each, 0) + each.is_partial for each in operands), default=0)
        launch_of[tensor] = (
            launch + launch % 2 if tensor.is_partial or tensor in full_outputs else launch
        )
    combined = [t for t in tensors if t.is_reduction and not t.is_partial and launch_of[t] % 2]
    later = {t: launch_of[t] for t in (*fusion.outputs, *(t for t in tensors if t.is_partial))}

    available: list[Value] = list(fusion.inputs)
    for launch in range(max(later.values()) + 1):
        ahead = [tensor for tensor, own in later.items() if own > launch]
        given = {
            *available,
            *(t for t in (*combined, *later) if launch_of[t] == launch and t.is_reduction),
        }
        read = {v for op in operations_for(ahead, given.__contains__) for v in op.inputs}
        outputs = [tensor for tensor, own in later.items() if own == launch]
        outputs += [
            t for t in combined if launch_of[t] == launch and t in read and t not in outputs
        ]
        needed = operations_for(outputs, set(available).__contains__)
        inputs = [value for value in available if any(value in op.inputs for op in needed)]
        if launch == 0:
            yield ScheduledKernel(Fusion(inputs, outputs), inputs, outputs)
        elif outputs:
            own = extract(inputs, outputs, keep_schedule=launch % 2 == 0)
            if launch % 2:
                tiling = rules.streaming(
                    Rows.of(Problem(own, target).typical.as_written), target, may_split=False
                )
                own, _ = schedule(own, tiling, target)
            yield ScheduledKernel(own, inputs, outputs)
        available += [tensor for tensor in outputs if tensor.is_reduction]
