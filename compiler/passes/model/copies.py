"""The ops with which a pass changes a tensor's layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.ir.building import padded
from compiler.ir.graph import Operation, as_tensor
from compiler.ir.operand import Operand
from compiler.ir.ops.imported import Arguments, Composite, Family, Hole


@dataclass(frozen=True, eq=False, kw_only=True)
class Copy(Composite):
    """A copy. Along the first two axes, it has zeros beyond its operand or stops short of it."""

    def expand(
        self, op: Operation, operands: Sequence[Operand], in_two_steps: bool
    ) -> Sequence[Operand]:
        if self.primitive == "set":
            return operands
        copy = as_tensor(operands[0].rounded)
        for dim, added in added_by(op).items():
            copy = padded(copy, dim, 0, added, 0.0)
        return [Operand.of(copy)]


def added_by(resize: Operation) -> dict[int, int]:
    """How many channels each axis that changes gains, which is negative if it loses some."""
    sizes = zip(resize.tensor_inputs[0].shape[:2], as_tensor(resize.output).shape, strict=False)
    return {dim: new - old for dim, (old, new) in enumerate(sizes) if old != new}


_ONE = Arguments((Hole(),), {})
COPY = Copy(name="copy", family=Family.POINTWISE, arguments=_ONE, primitive="set")
RESIZE = Copy(name="resize", family=Family.MOVEMENT, arguments=_ONE)
