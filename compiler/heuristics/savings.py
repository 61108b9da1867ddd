"""Estimates what a matmul loses while its mainloop is not built, which orders the builds."""

from __future__ import annotations

from compiler.heuristics.choose import Choice
from compiler.heuristics.schedulers.matmul.support import LIBRARY
from compiler.heuristics.space import KERNEL_PARAMETER
from compiler.ir.graph import as_tensor
from compiler.ir.ops.matmuls import multiplications_of
from compiler.ir.symbols import Sizes, value_at
from compiler.launch.costs import BYTES_A_US, MULTIPLICATIONS_A_US
from compiler.passes.segments import Segment

_GAIN = 0.05  # a guess at the share of a bare matmul's time that the preferred kernel saves


def saving_us(segment: Segment, choice: Choice, sizes: Sizes) -> float:
    """The time that each call of a segment may save, once it has the mainloop that it awaits.

    Where the library stands in, most of it is the epilogue's, which reads the result from memory.
    """
    operations = (segment.once_built or segment.fusion).operations()
    has_other_work = any(not (op.is_matmul or op.may_view) for op in operations)
    is_apart = has_other_work and choice.params.get(KERNEL_PARAMETER) == LIBRARY
    saving = 0.0
    for op in operations:
        if op.is_matmul:
            result, work = as_tensor(op.output), multiplications_of(op)
            elements = int(value_at(result.size, sizes))
            saving += _GAIN * int(value_at(work, sizes)) / MULTIPLICATIONS_A_US
            saving += is_apart * 2 * elements * result.dtype.itemsize / BYTES_A_US
    return saving
