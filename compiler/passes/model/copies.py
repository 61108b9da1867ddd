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
    """A copy, with zeros in any channels that its result has beyond its operand's."""

    def expand(
        self, op: Operation, operands: Sequence[Operand], in_two_steps: bool
    ) -> Sequence[Operand]:
        if self.primitive == "set":
            return operands
        added = as_tensor(op.output).shape[1] - op.tensor_inputs[0].shape[1]
        return [Operand.of(padded(as_tensor(operands[0].rounded), 1, 0, added, 0.0))]


_ONE = Arguments((Hole(),), {})
COPY = Copy(name="copy", family=Family.POINTWISE, arguments=_ONE, primitive="set")
WIDEN = Copy(name="widen", family=Family.MOVEMENT, arguments=_ONE)
