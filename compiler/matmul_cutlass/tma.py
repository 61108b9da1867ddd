"""Which operands TMA, the copy engine that feeds CUTLASS's mainloops, can read where they lie."""

from __future__ import annotations

from dataclasses import replace

from compiler.codegen.matmul.operands import MAX_SIZE, Grouped, MatmulOperands, Matrix
from compiler.ir.dtypes import DataType
from compiler.ir.operations import viewed
from compiler.ir.sizes import common_divisor
from compiler.matmul_cutlass.instantiate import TMA_BYTES

MOST_BATCH_AXES = 3  # after merging those that are contiguous


def why_unreadable(matmul: MatmulOperands) -> str | None:
    """Why a CUTLASS mainloop cannot read a matmul's operands where they lie, or None."""
    if (count := len(matmul.batches)) > MOST_BATCH_AXES:
        return f"{count} batch axes do not merge, and {MOST_BATCH_AXES} may"
    if reason := why_copied(matmul, matmul.a) or why_copied(matmul, matmul.b):
        return reason
    if matmul.dtype is DataType.Float and (matmul.a.is_transposed or matmul.b.is_transposed):
        return "only 16-bit elements have a transposed load, so TF32 needs TN"
    return None


def why_copied(matmul: MatmulOperands, matrix: Matrix) -> str | None:
    """Why TMA cannot read one operand where it lies, or None."""
    if matmul.dtype.is_float8 and (matrix.is_transposed or matmul.grouped is Grouped.DEPTH):
        return "tensor cores take 8-bit floats only in the layout TN, and not in groups along K"
    if not matrix.table and as_wanted(matmul, matrix).is_transposed != matrix.is_transposed:
        return f"{matrix.name} is contiguous along the groups, which may start at any address"
    if (
        matrix.scales
        and not 0 <= min(matrix.scales.strides) <= matrix.scales.layout.span[1] <= MAX_SIZE
    ):
        return f"the scales of {matrix.name} run backward, or span over 2^30 elements"
    if matrix.table:
        return _why_not_gathered(matmul, matrix, matrix.table)
    if any(each.is_transposed != matrix.is_transposed for each in matrix.parts):
        return f"the pieces of {matrix.name} have different layouts"
    return next(filter(None, (_why_copied(matmul, each) for each in matrix.pieces)), None)


def as_wanted(matmul: MatmulOperands, matrix: Matrix) -> Matrix:
    """An operand, with the innermost axis that a copy of it should have."""
    if matmul.dtype.is_float8 or (matmul.grouped is Grouped.ROWS and not matrix.place):
        return replace(matrix, is_transposed=False)
    return replace(matrix, is_transposed=True) if matmul.grouped is Grouped.DEPTH else matrix


def _why_not_gathered(matmul: MatmulOperands, matrix: Matrix, table: Matrix) -> str | None:
    """Why the loading warps cannot gather an operand's lines, 16 bytes at a time, or None."""
    positions, width = matrix.positions, table.tensor.shape[table.inner] * matmul.dtype.itemsize
    assert positions is not None
    if matrix.place and matmul.a.table:
        return "both operands are gathered"
    if table.is_transposed != (matmul.grouped is Grouped.DEPTH) or width % TMA_BYTES:
        return f"{matrix.name} is gathered from rows that are not whole vectors of 16 bytes"
    is_stored = viewed(positions).definition is None and positions.layout.span[1] == positions.size
    if not is_stored or table.leading_stride * matmul.dtype.itemsize > MAX_SIZE:
        return f"the positions or the rows that {matrix.name} is gathered from lie too far apart"
    return _why_copied(matmul, table)


def _why_copied(matmul: MatmulOperands, matrix: Matrix) -> str | None:
    tensor, name, batch_strides = matrix.tensor, matrix.name, matrix.batch_strides
    if matrix.has_prologue:
        return f"{name} is computed in the same segment"
    length, itemsize = tensor.shape[matrix.inner], tensor.dtype.itemsize
    if length != 1 and tensor.strides[matrix.inner] != 1:
        return f"neither the rows nor the columns of {name} are contiguous"
    lines = "rows" if matrix.is_transposed == (name == "B") else "columns"
    if matrix.leading_stride < length or any(each < 0 for each in batch_strides):
        return f"{name}'s {lines} overlap, or run backward"
    for what, stride in ((lines, matrix.leading_stride), *(("batches", s) for s in batch_strides)):
        if stride * itemsize % TMA_BYTES:
            return (
                f"{name}'s {what} are {stride * itemsize:,} bytes apart, and TMA needs a multiple "
                f"of {TMA_BYTES}"
            )
    if tensor.layout.alignment % TMA_BYTES:
        return f"{name} does not start on the 16-byte boundary that TMA needs"
    pairs = zip(matmul.batches, batch_strides, strict=True)
    if sum((size - 1) * step for size, step in pairs) > MAX_SIZE * common_divisor(*batch_strides):
        return f"{name}'s batches lie too far apart for TMA to count"
    return None
