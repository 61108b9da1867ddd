"""Reads a product's sizes and operand layouts from its tensors' allocation domains."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compiler.ir.domain import IterDomain
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor
from compiler.ir.products import operand_orders
from compiler.ir.sizes import ceil_div, round_up
from compiler.matmul_cutlass.instantiate import TMA_BYTES
from compiler.matmul_cutlass.tiles import Tile

MOST_BATCH_AXES = 3  # that do not merge
_MAX_SIZE = 2**30


class UnsupportedError(Exception):
    """CUTLASS cannot run this segment as it lies in memory. The message says why."""


@dataclass(frozen=True)
class Matrix:
    """An operand: a batch of matrices of `size` by K elements. Strides count elements."""

    tensor: Tensor
    size: int
    # Its first load, to shared memory, keeps its allocation domain. The matrix instruction wants K
    # innermost, so the second load is a transposed one if another axis is.
    is_transposed: bool
    leading_stride: int
    batch_strides: tuple[int, ...]


@dataclass(frozen=True)
class Product:
    """An (m, k) matrix A by a (k, n) matrix B, for each member of a batch."""

    a: Matrix
    b: Matrix
    k: int
    batches: tuple[int, ...]  # the sizes of the batch axes, merged as far as both operands allow
    is_tall: bool = False  # whether the result's batch axes have all become rows of A

    @property
    def dtype(self) -> DataType:
        return self.a.tensor.dtype

    @property
    def m(self) -> int:
        return self.a.size

    @property
    def n(self) -> int:
        return self.b.size

    @property
    def batch(self) -> int:
        return math.prod(self.batches)

    @property
    def layout(self) -> str:
        """For A and then B: T is row-major, and N column-major."""
        return "TN"[self.a.is_transposed] + "NT"[self.b.is_transposed]

    def steps(self, tile: Tile) -> int:
        """The stages that it takes to go along K."""
        return ceil_div(self.k * self.dtype.itemsize, 2 * tile.tile_k)

    def clusters(self, tile: Tile) -> tuple[int, int]:
        """How many it takes to cover one result, down and across."""
        return (
            ceil_div(self.m, tile.tile_m * tile.cluster_m),
            ceil_div(self.n, tile.tile_n * tile.cluster_n),
        )

    def swapped(self) -> Product:
        """The product whose result is the transpose of this one's."""
        return replace(self, a=self.b, b=self.a)


def analyze_product(operation: Operation) -> Product:
    (a, b, *_), output = operation.tensor_inputs, operation.output
    assert isinstance(output, Tensor)
    if a.dtype is DataType.Float and not operation.is_rough:
        raise UnsupportedError("tensor cores take float32 only as TF32, which is not allowed here")
    if not a.dtype.is_narrow and a.dtype is not DataType.Float:
        raise UnsupportedError(f"the operands are {a.dtype.value}, and not a 16- or 32-bit float")
    if output.dtype not in (a.dtype, DataType.Float):
        raise UnsupportedError(f"the result is {output.dtype.value}, and tensor cores add float32")
    if a.rank < 2 or b.rank < 2:
        raise UnsupportedError("an operand is a vector, which leaves a tile almost empty")
    if a.size == 0 or b.size == 0:
        raise UnsupportedError("an operand is empty")
    *batch_shape, m, n = output.shape
    order_a, order_b = operand_orders(operation.name, a.rank, b.rank)
    k = a.shape[order_a[-1]]
    if max(m * math.prod(batch_shape), n, k) > _MAX_SIZE or output.size > 2**36:
        raise UnsupportedError("a size is over 2^30, or the result over 2^36 elements")

    batches, strides_a, strides_b = _merge_batch_axes(batch_shape, a, b)
    left = _matrix("A", a, a.axes[order_a[-2]], a.axes[order_a[-1]], batches, strides_a)
    right = _matrix("B", b, b.axes[order_b[-1]], b.axes[order_b[-2]], batches, strides_b)
    if a.dtype is DataType.Float and (left.is_transposed or right.is_transposed):
        raise UnsupportedError("only 16-bit elements have a transposed load, so TF32 needs TN")
    if right.batch_strides == (0,) and not left.is_transposed:
        # One tall product fills its tiles better than many short ones.
        row_stride = left.batch_strides[0] if m == 1 else left.leading_stride
        if left.batch_strides == (m * row_stride,) and row_stride >= k:
            left = Matrix(a, m * batches[0], False, row_stride, ())
            return Product(left, replace(right, batch_strides=()), k, (), is_tall=True)
    return Product(left, right, k, batches)


def _merge_batch_axes(shape: Sequence[int], a: Tensor, b: Tensor) -> list[tuple[int, ...]]:
    """The sizes, A's strides and B's strides. An operand that is shared has a stride of 0."""
    strides = (((0,) * len(shape) + each.strides)[-2 - len(shape) : -2] for each in (a, b))
    axes: list[tuple[int, int, int]] = []
    for size, step_a, step_b in (axis for axis in zip(shape, *strides, strict=True) if axis[0] > 1):
        if axes and axes[-1][1:] == (size * step_a, size * step_b):
            size *= axes.pop()[0]
        axes.append((size, step_a, step_b))
    if len(axes) > MOST_BATCH_AXES:
        raise UnsupportedError(f"{len(axes)} batch axes do not merge, and {MOST_BATCH_AXES} may")
    return [tuple(axis[part] for axis in axes) for part in range(3)]


def _matrix(
    name: str,
    tensor: Tensor,
    own: IterDomain,
    summed: IterDomain,
    batches: Sequence[int],
    batch_strides: tuple[int, ...],
) -> Matrix:
    layout, elements = tensor.layout, TMA_BYTES // tensor.dtype.itemsize
    candidates = [axis for axis in (summed, own) if axis.size != 1 and layout.stride(axis) == 1]
    candidates += [axis for axis in (summed, own) if axis.size == 1]
    if not candidates:
        raise UnsupportedError(f"neither the rows nor the columns of {name} are contiguous")
    inner, outer = (summed, own) if candidates[0] is summed else (own, summed)
    lines = "rows" if (inner is summed) == (name == "A") else "columns"
    length = int(inner.known_size)
    leading = round_up(length, elements) if outer.size == 1 else int(layout.stride(outer))
    if leading < length or min(batch_strides, default=0) < 0:
        raise UnsupportedError(f"{name}'s {lines} overlap, or run backward")
    for what, stride in ((lines, leading), *(("batches", each) for each in batch_strides)):
        if stride % elements:
            raise UnsupportedError(
                f"{name}'s {what} are {stride * tensor.dtype.itemsize:,} bytes apart, and TMA "
                f"needs a multiple of {TMA_BYTES}"
            )
    if layout.alignment % TMA_BYTES:
        raise UnsupportedError(f"{name} does not start on the 16-byte boundary that TMA needs")
    reach = sum((size - 1) * step for size, step in zip(batches, batch_strides, strict=True))
    if reach > _MAX_SIZE * math.gcd(*batch_strides):
        raise UnsupportedError(f"{name}'s batches lie too far apart for TMA to count")
    return Matrix(tensor, int(own.known_size), inner is own, leading, batch_strides)
