"""Models an operand's two loads, whose allocation domains say whether it must be transposed.

The first goes to shared memory and inherits the operand's order, so that it is a straight copy. The
second goes to registers, where the matrix instruction wants K innermost.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from compiler.ir.graph import Allocation, MemoryType, Operation, Tensor, Value
from compiler.ir.operations import apply_to_tensors


@dataclass(frozen=True)
class Loads:
    """An operand's copy in shared memory, and the copy of that in registers."""

    shared: Tensor
    registers: Tensor

    @staticmethod
    def of(tensor: Tensor, own: int, summed: int) -> Loads:
        """The loads of an operand whose M or N axis is number `own`, and whose K is `summed`."""
        batch = [place for place in range(tensor.rank) if place not in (own, summed)]
        inherited = sorted(dict.fromkeys((own, summed)), key=lambda n: -_pace(tensor, n))
        shared = _load(tensor, MemoryType.shared, [*batch, *inherited])
        wanted = list(dict.fromkeys((*batch, own, summed)))
        return Loads(shared, _load(shared, MemoryType.local, wanted))

    @property
    def source(self) -> Value:
        assert self.shared.definition is not None
        return self.shared.definition.inputs[0]

    @property
    def is_transposed(self) -> bool:
        return _innermost(self.shared) != _innermost(self.registers)

    def insert(self, reader: Operation, place: int, first: str, second: str) -> None:
        """Inserts the loads before input `place` of `reader`, labelled with these instructions."""
        for load, instruction in ((self.shared, first), (self.registers, second)):
            assert load.definition is not None
            load.definition.instruction = instruction
        reader.inputs = (*reader.inputs[:place], self.registers, *reader.inputs[place + 1 :])


def _pace(tensor: Tensor, place: int) -> float:
    """An axis's stride, as a key for ordering axes in memory.

    An axis of size 1 sorts just outside a contiguous one, and an expanded axis sorts outermost.
    """
    return 1.5 if tensor.shape[place] == 1 else abs(tensor.strides[place]) or math.inf


def _load(source: Tensor, memory: MemoryType, order: list[int]) -> Tensor:
    load = apply_to_tensors("set", [source], source.dtype)
    load.memory, load.allocation = memory, Allocation.dense([load.axes[n] for n in order])
    return load


def _innermost(tensor: Tensor) -> int:
    return tensor.axes.index(tensor.layout.axes[-1])
