"""Decides which computed operands never reach memory, as their matmuls' kernels compute them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from compiler.heuristics.problem import Problem
from compiler.heuristics.schedulers.matmul import front
from compiler.ir.graph import Operation, Tensor
from compiler.ir.operations import viewed

_SLOWER = "the matmul is large enough for a faster kernel to repay the copy"


@dataclass
class Prologues:
    taken: set[Tensor] = field(default_factory=set)
    refused: dict[Tensor, str] = field(default_factory=dict)  # with the reason


def choose_prologues(
    matmuls: Iterable[Operation],
    offered: Collection[Tensor],
    problem_of: Callable[[Operation, Sequence[Tensor]], Problem],
    takes_all: bool,
) -> Prologues:
    """Of the tensors offered. `problem_of` gives a matmul with some of them in its segment."""
    found, stored = Prologues(), set[Tensor]()
    for matmul in matmuls:
        own = [each for each in dict.fromkeys(map(viewed, matmul.tensor_inputs)) if each in offered]
        if not own or not matmul.inputs[0].dtype.is_float16:
            stored.update(own)
            continue
        whole, taken = problem_of(matmul, own), own
        if reason := front.why_declined(whole):
            taken = []
        elif not (takes_all or front.is_small(whole)):
            options = [(0.0, []), (front.prologue_gain(whole), own)]
            if len(own) > 1:  # A small operand's prologue repeats for each tile of the large one.
                largest = [max(own, key=lambda each: each.size)]
                options.append((front.prologue_gain(problem_of(matmul, largest)), largest))
            _, taken = max(options, key=lambda option: option[0])
        found.taken.update(taken)
        found.refused |= {each: reason or _SLOWER for each in own if each not in taken}
    found.taken -= {*stored, *found.refused}
    return found
