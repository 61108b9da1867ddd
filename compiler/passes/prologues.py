"""Decides which operands a matmul's kernel computes as prologues, so that they are never stored."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from compiler.ir.graph import Fusion, Operation, Tensor
from compiler.ir.operations import viewed
from compiler.ir.ops.matmuls import stored_operands
from compiler.ir.sizes import typical
from compiler.passes.segments import FusionRules

MOST_NORMED = 2**15  # elements of a prologue with a norm, which each block holds in shared memory
SLOWER = "the matmul is large enough for a faster kernel to repay the copy"


@dataclass
class Prologues:
    """The operands that are taken as prologues, and those that are refused."""

    taken: set[Tensor] = field(default_factory=set)
    refused: dict[Tensor, str] = field(default_factory=dict)  # with the reason


def choose_prologues(
    matmuls: Iterable[Operation],
    offered: Collection[Tensor],
    with_prologues: Callable[[Operation, Sequence[Tensor]], Fusion],
    rules: FusionRules,
) -> Prologues:
    """Chooses prologues among the `offered` tensors. All the matmuls that read one must agree.

    `with_prologues` gives the segment in which a matmul computes some of them.
    """
    found, stored = Prologues(), set[Tensor]()
    for matmul in matmuls:
        operands = map(viewed, (*matmul.tensor_inputs[:2], *matmul.biases))
        own = [each for each in dict.fromkeys(operands) if each in offered]
        stored.update(each for each in map(viewed, stored_operands(matmul)) if each not in own)
        if not own or not matmul.inputs[0].dtype.is_float16:
            stored.update(own)
            continue
        whole, taken = with_prologues(matmul, own), list[Tensor]()
        if not (reason := rules.why_no_matmul_kernel(whole)):
            options = [(0.0, taken), (rules.prologue_gain(whole), own)]
            if len(own) > 1:  # A small operand's prologue repeats for each tile of the large one.
                largest = [max(own, key=lambda each: typical(each.size))]
                options.append((rules.prologue_gain(with_prologues(matmul, largest)), largest))
            _, taken = max(options, key=lambda option: option[0])
        found.taken.update(taken)
        found.refused |= {each: reason or SLOWER for each in own if each not in taken}
    found.taken -= {*stored, *found.refused}
    return found
