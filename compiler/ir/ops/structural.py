"""The ops that belong to no family: casts, updates in place, sizes, and `generic`."""

from __future__ import annotations

from compiler.errors import ShapeError
from compiler.ir.domain import Axes
from compiler.ir.ops.record import Elementwise, OpDef, register
from compiler.ir.shapes import Request, broadcast_operands, differ, format_shape


def _updated_axes(request: Request) -> Axes:
    value, target = request.tensors
    if value.rank != target.rank or any(map(differ, value.axes, target.axes)):
        raise ShapeError(
            f"cannot write a tensor of size {format_shape(value.axes)} over an input of size "
            f"{format_shape(target.axes)}"
        )
    return tuple(axis.copy() for axis in target.axes)


# The evaluator rounds every result to its dtype, which is all that a cast does.
register(
    Elementwise(
        name="cast", axes=broadcast_operands, reference=lambda _, x: x, gradient=lambda op, g, *_: g
    )
)
# Writes its first operand over its second, which is an input of the fusion.
register(
    OpDef(name="update", axes=_updated_axes, reference=lambda _, new, old: new, is_update=True)
)
# An entry of the table that a `Table` leaves in shared memory: at its offset, and at a position.
register(OpDef(name="table_entry", axes=broadcast_operands))
# One axis's size. Concretization drops its operand, and makes the size its amount.
register(OpDef(name="size", axes=None, reference=lambda op: int(op.numbers[0])))
# ir/generic.py works out its axes, and passes/spell_out.py replaces it.
register(OpDef(name="generic", axes=None, reference=None))
