"""The memory planner: decides when each array is freed, and which ones a kernel writes over."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from compiler.launch.outputs import allocate_as_returned
from compiler.launch.program import (
    Allocate,
    Extern,
    Free,
    Launch,
    Program,
    Slot,
    Step,
    View,
    operands_of,
    results_of,
    slots_in,
)
from compiler.launch.settled import with_early_loads


def plan_memory(program: Program, frees_inputs: bool = False) -> Program:
    """The program with a `Free` after each array's last use, and with dead arrays reused.

    `frees_inputs` is for a caller that hands over its references, as a backward pass does with the
    tensors that were saved for it. An input is never written over.

    The program is now whole, so this is also where kernels learn which inputs they may load early.
    """
    program = with_early_loads(program)
    steps = _reusing(list(program.steps), _Lifetimes(program))
    program = allocate_as_returned(replace(program, steps=tuple(steps)))
    return with_frees(program, kept=() if frees_inputs else program.inputs)


def with_frees(program: Program, kept: Collection[Slot]) -> Program:
    """The program with a `Free` after the last use of each slot, but for constants and `kept`."""
    steps, kept = program.steps, {*kept, *program.constants}
    dying: dict[int, list[Slot]] = defaultdict(list)
    for slot, place in _Lifetimes(program).last_use.items():
        if slot not in kept:
            dying[place].append(slot)
    planned: list[Step] = []
    for place in range(-1, len(steps)):
        planned += steps[place : place + 1] if place >= 0 else ()
        planned += [Free(tuple(dying[place]))] if place in dying else []
    return replace(program, steps=tuple(planned))


class _Lifetimes:
    """The liveness of a program's slots: the steps that define and last use each."""

    def __init__(self, program: Program) -> None:
        self.bases: dict[Slot, Slot] = {}  # for each view, the array whose memory it is
        self.made_at: dict[Slot, int] = {}
        self.last_use: dict[Slot, int] = dict.fromkeys(program.inputs, -1)
        pinned = [*program.inputs, *program.constants]
        for place, step in enumerate(program.steps):
            if isinstance(step, View):
                self.bases[step.result] = self.base(step.base)
            elif isinstance(step, Extern):
                pinned += step.pins
            self.made_at.update(dict.fromkeys(results_of(step), place))
            for slot in (*operands_of(step), *results_of(step)):
                # A kernel may be given only a view's address, which keeps no memory alive.
                self.last_use[slot] = self.last_use[self.base(slot)] = place
        for slot in slots_in(program.outputs):
            self.last_use[slot] = self.last_use[self.base(slot)] = len(program.steps)
        self._pinned = set(map(self.base, pinned))

    def base(self, slot: Slot) -> Slot:
        return self.bases.get(slot, slot)

    def dies_at(self, slot: Slot, place: int) -> bool:
        """Whether a slot owns its memory, and nothing can read that after the step at `place`."""
        is_owned = slot not in self.bases and slot not in self._pinned
        return is_owned and self.last_use[slot] == place


def _reusing(steps: list[Step], lifetimes: _Lifetimes) -> list[Step]:
    """Lets each kernel write outputs over inputs that it is the last to read, where it can."""
    for place, step in enumerate(steps):
        if not isinstance(step, Launch):
            continue
        bases, pairs = list(map(lifetimes.base, step.inputs)), dict[int, int]()
        for output, source in step.kernel.may_overwrite:
            spent, result = step.inputs[source], step.outputs[output]
            is_open = output not in pairs and lifetimes.base(result) is result
            is_open &= source not in pairs.values()
            if is_open and lifetimes.dies_at(spent, place) and bases.count(spent) == 1:
                pairs[output] = source
                steps[lifetimes.made_at[result]] = Allocate(result, reuses=spent)
        if pairs:
            steps[place] = replace(step, kernel=step.kernel.overwriting(tuple(pairs.items())))
    return steps
