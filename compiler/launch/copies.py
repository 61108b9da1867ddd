"""Makes a program read copies of some inputs, for a call in which they overlap a written one."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from compiler.launch.program import (
    Extern,
    Program,
    Routine,
    Slot,
    Step,
    operands_of,
    renaming,
    slots_in,
)


def with_copied_inputs(program: Program, places: Collection[int]) -> Program:
    """The program, changed to first copy the inputs at `places` and then read the copies.

    A copy has its input's strides and alignment, so the kernels stay as they are. A view of an
    input that is only returned is still a view of the caller's own array.
    """
    copies = {program.inputs[n]: Slot(program.inputs[n].spec) for n in sorted(places)}
    returned, steps = set(slots_in(program.outputs)), list[Step]()
    for step in reversed(program.steps):
        if isinstance(step, Extern) and step.is_view and step.results[0] in returned:
            returned.update(operands_of(step))
            steps.append(step)
        else:
            steps.append(renaming(step, lambda slot: copies.get(slot, slot)))
    steps += (Extern(Routine.COPY, (source,), (copy,)) for source, copy in copies.items())
    return replace(program, steps=tuple(reversed(steps)))
