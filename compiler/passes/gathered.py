"""Gives a grouped matmul's gather of tokens the form in which its kernel can do that as it loads.

A mixture of experts copies each token once for each of its experts, and that copy is then never
made. The form is a `lookup` along the grouped axis. Its table and its positions are in memory, and
the kernel that stores the positions has checked their range.
"""

from __future__ import annotations

from collections.abc import Collection

from compiler.ir.building import counting, looked_up, moved, repeated, stretchable
from compiler.ir.graph import Operation, Tensor, Value
from compiler.ir.layout import allocated
from compiler.ir.operations import cast_tensor, viewed
from compiler.ir.ops.grouped import grouped_axes
from compiler.ir.sizes import typical


def with_gathers(matmul: Operation, outputs: Collection[Value]) -> Tensor | None:
    """A grouped matmul with a gathered operand in that form, or None if it has none."""
    operands = matmul.tensor_inputs
    for place, dim in grouped_axes(matmul).items():
        if found := _as_lookup(operands[place], dim, outputs):
            operands[place] = found
            return repeated(matmul, operands)
    return None


def _as_lookup(operand: Tensor, dim: int, outputs: Collection[Value]) -> Tensor | None:
    """An operand as a lookup along `dim`, if it gathers whole rows that are not stored anyway."""
    gathered, is_flipped = operand, False
    while (op := gathered.definition) and _keeps_values(op, operand) and gathered not in outputs:
        is_flipped ^= op.name == "permute" and op.dims == (1, 0)
        gathered = op.tensor_inputs[0]
    if not (op and op.is_gather and op.dims == (0,) == (dim ^ is_flipped,)) or gathered in outputs:
        return None
    table, index = op.tensor_inputs
    if gathered.shape[1] != table.shape[1] or allocated(index).layout.moving_axes != index.axes[:1]:
        return None
    if viewed(table).definition and typical(table.shape[0]) >= typical(gathered.shape[0]):
        return None  # the table would have to be stored, and the gathered rows are no more
    rows, column = counting(table.shape[0]), moved("select", index, [1], [0])
    positions = repeated(op, [rows, column], rows.dtype)
    table = stretchable(cast_tensor(table, operand.dtype))
    return looked_up(moved("permute", table, [1, 0]) if is_flipped else table, positions, dim)


def _keeps_values(op: Operation, operand: Tensor) -> bool:
    """Whether an op may as well be done to the table: a transpose, or the operand's cast."""
    return op.name == "permute" or (op.name == "cast" and op.output.dtype is operand.dtype)
