"""A matmul whose sizes vary, as a launch program hands it to cuBLASLt.

runtime/cublas.py runs it, and says why the array library's own matmul would not do.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from compiler.codegen.matmul.operands import Matrix, UnsupportedError, analyze_matmul
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor, as_tensor
from compiler.ir.sizes import known_divisor, plain
from compiler.ir.symbols import symbols_of

ALIGNMENT = 16  # bytes, of every address and every stride


class Extents(NamedTuple):
    """The sizes of a batch of matmuls, and its operands' strides in elements."""

    batch: int
    m: int
    n: int
    k: int
    a_stride: int  # between its rows, or its columns if those are contiguous
    b_stride: int
    a_batch_stride: int
    b_batch_stride: int


@dataclass(frozen=True)
class Form:
    """All of a matmul but its extents. Float32 operands are multiplied as TF32."""

    dtype: DataType
    result_dtype: DataType
    is_a_by_columns: bool  # whether its columns are contiguous, and not its rows
    is_b_by_columns: bool
    has_bias: bool


@dataclass(frozen=True)
class CublasMatmul:
    """The callee of an `Extern` step, whose arguments are A, B, any bias and a row-major result.

    As a kernel does, it takes only their addresses.
    """

    form: Form
    extents: Extents

    @staticmethod
    def of(operation: Operation) -> CublasMatmul | None:
        """The call for a matmul op, or None if the array library is to run it.

        The library keeps fixed sizes, vectors, exact float32, several batch axes, and rows that
        are not aligned in every call.
        """
        a, b, *bias = operation.tensor_inputs
        if min(a.rank, b.rank) < 2 or not any(symbols_of(*each.shape) for each in (a, b)):
            return None
        try:
            matmul = analyze_matmul(operation)
        except UnsupportedError:
            return None
        result, left, right = as_tensor(operation.output), matmul.a, matmul.b
        if len(matmul.batches) > 1 or not _is_aligned(result, matmul.n):
            return None
        if not (_is_readable(left) and _is_readable(right)):
            return None
        for each in bias:
            is_row = (each.dtype, each.shape, each.strides) == (result.dtype, (matmul.n,), (1,))
            if matmul.batches or not (is_row and _is_aligned(each)):
                return None
        form = Form(a.dtype, result.dtype, left.is_transposed, not right.is_transposed, bool(bias))
        sizes = matmul.batch, matmul.m, matmul.n, matmul.k
        strides = left.leading_stride, right.leading_stride
        batch_strides = sum(left.batch_strides), sum(right.batch_strides)
        return CublasMatmul(form, Extents(*map(plain, (*sizes, *strides, *batch_strides))))


def _is_readable(matrix: Matrix) -> bool:
    """Whether an operand's lines are contiguous and aligned, and follow one another."""
    tensor, inner = matrix.tensor, matrix.inner
    return (
        tensor.strides[inner] == 1
        and _is_aligned(tensor, matrix.leading_stride, *matrix.batch_strides)
        and matrix.leading_stride >= tensor.shape[inner]
        and all(each >= 0 for each in matrix.batch_strides)
    )


def _is_aligned(tensor: Tensor, *strides: int) -> bool:
    """Whether a tensor's start and these strides are aligned in every call. It records no guard."""
    step = known_divisor(*strides) * tensor.dtype.itemsize
    return not (tensor.layout.alignment % ALIGNMENT or step % ALIGNMENT)
