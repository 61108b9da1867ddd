"""Allocates an output in the layout in which it is returned, where it would else be a view.

Most gradients are such: the transpose of a matmul's result, or a sum without its axis of size 1.
Each then costs a call one array and not two.
"""

from __future__ import annotations

import math
from dataclasses import replace

from compiler.launch.program import Allocate, Program, Slot, Step, View, slots_in


def allocate_as_returned(program: Program) -> Program:
    """The program, with each such output allocated, and its base made a view of it instead."""
    returned = set(slots_in(program.outputs))
    fresh = {s.result for s in program.steps if isinstance(s, Allocate) and not s.reuses} - returned
    owners: dict[Slot, Slot] = {}  # for each base, the output that takes its place
    for view in (each for each in program.steps if isinstance(each, View)):
        if view.result in returned and view.base in fresh and _is_whole(view):
            owners.setdefault(view.base, view.result)
    steps: list[Step] = []
    for step in program.steps:
        if isinstance(step, Allocate) and step.result in owners:
            steps += Allocate(owners[step.result]), View(step.result, owners[step.result], 0)
        elif isinstance(step, View) and step.base in owners:
            is_owner = step.result is owners[step.base]
            steps += [] if is_owner else [replace(step, base=owners[step.base])]
        else:
            steps.append(step)
    return replace(program, steps=tuple(steps))


def _is_whole(view: View) -> bool:
    """Whether a view has just its base's memory, at any sizes. It records no guard."""
    own, base = view.result.spec, view.base.spec
    assert own is not None
    assert base is not None
    are_gapless = own.is_gapless and base.is_gapless
    return view.offset == 0 and are_gapless and math.prod(own.shape) == math.prod(base.shape)
