"""Reads a product's sizes and operand layouts from its tensors' allocation domains."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.ir.domain import IterDomain
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor
from compiler.ir.products import operand_orders

_TMA_BYTES = 16
TMA_ELEMENTS = 8
_MAX_SIZE = 2**31 - 1


class UnsupportedError(Exception):
    """CUTLASS cannot run this product as it lies in memory. The message says why."""


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices in memory."""

    is_row_major: bool
    leading_stride: int
    batch_stride: int


@dataclass(frozen=True)
class Product:
    """`batch` times, an (m, k) matrix A by a (k, n) matrix B."""

    dtype: DataType
    m: int
    n: int
    k: int
    batch: int
    a: Matrix
    b: Matrix

    @property
    def layout(self) -> str:
        return "".join("T" if matrix.is_row_major else "N" for matrix in (self.a, self.b))


def analyze_product(operation: Operation) -> Product:
    a, b, *biases = operation.tensor_inputs
    output = operation.output
    assert isinstance(output, Tensor)
    if not a.dtype.is_narrow:
        raise UnsupportedError(f"the operands are {a.dtype.value}, not float16 or bfloat16")
    if output.dtype is not a.dtype:
        raise UnsupportedError(f"the result is {output.dtype.value}, and wider than the operands")
    if a.rank < 2 or b.rank < 2:
        raise UnsupportedError("an operand is a vector, which leaves a tile almost empty")
    if a.size == 0 or b.size == 0:
        raise UnsupportedError("an operand is empty")
    *batch_shape, m, n = output.shape
    order_a, order_b = operand_orders(operation.name, a.rank, b.rank)
    k, batch = a.shape[order_a[-1]], math.prod(batch_shape)
    if max(m * batch, n, k) > _MAX_SIZE:
        raise UnsupportedError(f"a size is over {_MAX_SIZE:,}")
    if n % TMA_ELEMENTS:
        raise UnsupportedError(_misaligned("the output's rows are", n))
    for bias in biases:
        if bias.strides != (1,) or bias.layout.alignment % _TMA_BYTES:
            raise UnsupportedError("the bias is not contiguous from a 16-byte boundary")

    left = _matrix("A", a, a.axes[order_a[-2]], a.axes[order_a[-1]], batch_shape)
    right = _matrix("B", b, b.axes[order_b[-2]], b.axes[order_b[-1]], batch_shape)
    if batch > 1 and left.is_row_major and right.batch_stride == 0:
        # One tall product fills its tiles better than many short ones.
        row_stride = left.batch_stride if m == 1 else left.leading_stride
        if left.batch_stride == m * row_stride and row_stride >= k:
            m, batch, left = m * batch, 1, Matrix(True, row_stride, 0)
    return Product(a.dtype, m, n, k, batch, left, right)


def _matrix(
    name: str, tensor: Tensor, rows: IterDomain, columns: IterDomain, batch_shape: Sequence[int]
) -> Matrix:
    layout = tensor.layout
    innermost = layout.moving_axes[-1] if layout.moving_axes else columns
    if innermost not in (rows, columns) or layout.stride(innermost) != 1:
        raise UnsupportedError(f"neither the rows nor the columns of {name} are contiguous")
    lines, outer = ("rows", rows) if innermost is columns else ("columns", columns)
    length = int(innermost.known_size)
    leading = length if outer.size == 1 else int(layout.stride(outer))
    batch_stride = _batch_stride(name, tensor, batch_shape)
    if leading < length or batch_stride < 0:
        raise UnsupportedError(f"{name}'s {lines} overlap, or run backward")
    for what, elements in ((lines, leading), ("batches", batch_stride)):
        if elements % TMA_ELEMENTS:
            raise UnsupportedError(_misaligned(f"{name}'s {what} are", elements))
    if length % TMA_ELEMENTS:
        raise UnsupportedError(_misaligned(f"{name}'s {lines} are", length, "long"))
    if layout.alignment % _TMA_BYTES:
        raise UnsupportedError(f"{name} does not start on the 16-byte boundary that TMA needs")
    return Matrix(innermost is columns, leading, batch_stride)


def _batch_stride(name: str, tensor: Tensor, batch_shape: Sequence[int]) -> int:
    """The one stride that walks all the batch axes in order, 0 for a shared matrix."""
    own = tensor.strides[:-2]
    strides = (0,) * (len(batch_shape) - len(own)) + own
    moving = [(size, step) for size, step in zip(batch_shape, strides, strict=True) if size > 1]
    for (_, outer), (size, inner) in itertools.pairwise(moving):
        if outer != size * inner:
            raise UnsupportedError(f"{name}'s batch axes do not merge into one")
    return moving[-1][1] if moving else 0


def _misaligned(subject: str, elements: int, measure: str = "apart") -> str:
    return f"{subject} {2 * elements:,} bytes {measure}, and TMA needs a multiple of 16"
