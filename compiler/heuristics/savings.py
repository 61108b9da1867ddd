"""Estimates what a matmul loses while its mainloop is not built, which orders the builds."""

from __future__ import annotations

from compiler.ir.graph import as_tensor
from compiler.ir.ops.record import Matmul
from compiler.ir.symbols import Sizes, value_at
from compiler.launch.costs import BYTES_A_US, MULTIPLICATIONS_A_US
from compiler.passes.segments import Segment

_GAIN = 0.05  # a guess at the share of a bare matmul's time that the preferred kernel saves


def saving_us(segment: Segment, sizes: Sizes) -> float:
    """The time that each call of a segment may save, once it has the mainloop that it awaits.

    Most of it is the epilogue's, which until then reads the matmul's result back from memory.
    """
    operations = (segment.once_built or segment.fusion).operations()
    has_other_work = any(not (op.is_matmul or op.may_view) for op in operations)
    saving = 0.0
    for op in operations:
        if isinstance(op.kind, Matmul):
            (a, b, *_), result = op.tensor_inputs, as_tensor(op.output)
            k = a.shape[op.kind.operand_orders(a.rank, b.rank)[0][-1]]
            elements = int(value_at(result.size, sizes))
            saving += _GAIN * elements * int(value_at(k, sizes)) / MULTIPLICATIONS_A_US
            saving += has_other_work * 2 * elements * result.dtype.itemsize / BYTES_A_US
    return saving
