"""Reads a matmul's sizes and operand layouts from its tensors' allocation domains."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compiler.codegen.matmul.loads import Loads
from compiler.ir.building import padded
from compiler.ir.dtypes import DataType
from compiler.ir.graph import MAX_ALIGNMENT, Allocation, Operation, Tensor
from compiler.ir.layout import copy_of
from compiler.ir.operations import viewed
from compiler.ir.ops.convolutions import Slide, slides_of
from compiler.ir.ops.grouped import gathered_from
from compiler.ir.ops.matmuls import operand_orders, pieces_of
from compiler.ir.ops.scaled import has_block_scales
from compiler.ir.sizes import ceil_div, round_up, smaller, typical

MAX_SIZE = 2**30


class UnsupportedError(Exception):
    """A matmul kernel cannot run this segment as it lies in memory. The message says why."""


class Grouped(enum.IntEnum):
    """What a matmul's offsets divide. Tuning records store these numbers."""

    NONE = 0
    ROWS = 1
    DEPTH = 2


@dataclass(frozen=True)
class Matrix:
    """An operand: a batch of matrices of `size` by K elements. Strides count elements."""

    tensor: Tensor
    place: int  # among the matmul's inputs
    own: int  # the number of its M or N axis
    summed: int  # the number of its K axis
    size: int
    is_transposed: bool  # whether M or N is innermost in memory, and not K
    leading_stride: int
    batch_strides: tuple[int, ...]
    parts: tuple[Matrix, ...] = ()  # if it is joined from several
    scales: Tensor | None = None  # if they change along K; its axes are in the same order
    # If it is gathered along the grouped axis: the table, and a position in that for each line.
    table: Matrix | None = None
    positions: Tensor | None = None

    @property
    def pieces(self) -> tuple[Matrix, ...]:
        """The matrices in memory that it consists of."""
        return tuple(replace(t, batch_strides=self.batch_strides) for t in self.parts) or (self,)

    def starts_along(self, axis: int) -> list[int]:
        """Where each piece but the first starts, if they follow each other along this axis."""
        op = self.tensor.definition
        lengths = (each.tensor.shape[axis] for each in self.parts[:-1] if op and axis in op.dims)
        return list(itertools.accumulate(lengths))

    def dense_copy(self, spare: int = 0) -> Tensor:
        """A copy with the same inner axis and no gaps, and `spare` zeros at that axis's end."""
        copy = padded(self.tensor, self.inner, 0, spare, 0.0) if spare else copy_of(self.tensor)
        inner = copy.axes[self.inner]
        copy.allocation = Allocation.dense(sorted(copy.axes, key=lambda axis: axis is inner))
        return copy

    @property
    def name(self) -> str:
        return "AB"[self.place]

    @property
    def inner(self) -> int:
        """The place of the axis that is innermost in memory."""
        return self.own if self.is_transposed else self.summed

    @property
    def has_prologue(self) -> bool:
        return any(viewed(each.tensor).definition is not None for each in self.pieces)


@dataclass(frozen=True)
class MatmulOperands:
    """An (m, k) matrix A by a (k, n) matrix B, for each member of a batch."""

    a: Matrix
    b: Matrix
    k: int
    batches: tuple[int, ...]  # the sizes of the batch axes, merged as far as both operands allow
    is_tall: bool = False  # whether the result's batch axes have all become rows of A
    slides: tuple[Slide, ...] = ()  # of a convolution, whose `k` counts one tap's channels
    has_fast_sums: bool = False  # whether tensor cores may keep the sums of 8-bit floats throughout
    # A grouped matmul's one batch axis counts its groups, which share out the `m` or the `k`.
    grouped: Grouped = Grouped.NONE
    offsets: Tensor | None = None

    @property
    def taps(self) -> tuple[int, ...]:
        """The sizes of a convolution's filters. A plain matmul has none."""
        return self.b.tensor.shape[1:-1] if self.slides else ()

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
        """The matrices in its result."""
        return 1 if self.grouped is Grouped.ROWS else math.prod(self.batches)

    @property
    def gathered(self) -> Matrix | None:
        """The operand whose lines are looked up in a table as they are loaded, if there is one."""
        return next((each for each in (self.a, self.b) if each.table), None)

    @property
    def grouped_size(self) -> int:
        """The size of the axis that the offsets divide."""
        rows = self.b if self.a.place else self.a
        return rows.size if self.grouped is Grouped.ROWS else self.k

    def most_tiles(self, matrix: Matrix, lines: int) -> int:
        """The most tiles of so many lines along an operand's M or N. Each group starts anew."""
        if self.grouped is not Grouped.ROWS or matrix.place:
            return ceil_div(matrix.size, lines)
        return smaller(matrix.size, matrix.size // lines + self.batches[0] + 1)

    @property
    def typical_sizes(self) -> tuple[int, int, int, int]:
        """M, N, K and the batch, for cost models. Groups count as a batch of equal matmuls."""
        m, n, k, batch = map(typical, (self.m, self.n, self.k, math.prod(self.batches)))
        if self.grouped is Grouped.ROWS:
            return ceil_div(m, batch), n, k, min(batch, m)
        return m, n, ceil_div(k, batch) if self.grouped else k, batch

    @property
    def multiplications(self) -> int:
        return self.m * self.n * self.k * (1 if self.grouped else self.batch) * math.prod(self.taps)

    @property
    def layout(self) -> str:
        """The layouts of A and B as two letters: T for row-major, and N for column-major."""
        return "TN"[self.a.is_transposed] + "NT"[self.b.is_transposed]

    def swapped(self) -> MatmulOperands:
        """The matmul whose result is the transpose of this one's."""
        return replace(self, a=self.b, b=self.a)


def analyze_matmul(operation: Operation) -> MatmulOperands:
    """The sizes and layouts of a matmul whose operands both have two axes or more.

    Raises `UnsupportedError` if tensor cores cannot compute it.
    """
    (a, b, *_), output = operation.tensor_inputs, operation.output
    assert isinstance(output, Tensor)
    if operation.is_grouped and not a.dtype.is_narrow:
        raise UnsupportedError(f"a grouped kernel takes 8- or 16-bit floats, not {a.dtype.value}")
    if a.dtype is DataType.Float and not operation.is_approximate:
        raise UnsupportedError("tensor cores take float32 only as TF32, which is not allowed here")
    if not (a.dtype.is_float16 or a.dtype.is_signed_float8 or a.dtype is DataType.Float):
        raise UnsupportedError(f"the operands are {a.dtype.value}, which tensor cores do not take")
    if output.dtype not in (a.dtype, DataType.Float) and not a.dtype.is_float8:
        raise UnsupportedError(f"the result is {output.dtype.value}, and tensor cores add float32")
    if a.size == 0 or b.size == 0:
        raise UnsupportedError("an operand is empty")
    *batch_shape, m, n = output.shape
    order_a, order_b = operand_orders(operation)
    k = a.shape[order_a[-1]]
    if any(each > MAX_SIZE for each in (m * math.prod(batch_shape), n, k)) or output.size > 2**36:
        raise UnsupportedError("a size is over 2^30, or the result over 2^36 elements")
    if operation.is_convolution:
        images = Matrix(
            a, 0, a.rank - 2, a.rank - 1, m * math.prod(batch_shape), False, a.strides[-2], ()
        )
        filters = Matrix(b, 1, 0, b.rank - 1, n, False, b.strides[0], ())
        return MatmulOperands(images, filters, k, (), True, slides_of(operation.amounts))

    if operation.is_grouped:
        return _grouped(operation)
    batches, strides_a, strides_b = _merge_batch_axes(batch_shape, a, b)
    left = _matrix(a, 0, order_a[-2], order_a[-1], strides_a)
    right = _matrix(b, 1, order_b[-1], order_b[-2], strides_b)
    if scales := operation.scales:
        if has_block_scales(operation):
            left, right = (replace(x, scales=_stored(scales[x.place])) for x in (left, right))
        return MatmulOperands(left, right, k, (), has_fast_sums=operation.is_approximate)
    if right.batch_strides == (0,) and not left.is_transposed:
        # One tall matmul fills its tiles better than many short ones.
        row_stride = left.batch_strides[0] if m == 1 else left.leading_stride
        if left.batch_strides == (m * row_stride,) and row_stride >= k:
            left = replace(left, size=m * batches[0], leading_stride=row_stride, batch_strides=())
            return MatmulOperands(left, replace(right, batch_strides=()), k, (), is_tall=True)
    return MatmulOperands(left, right, k, batches)


def _grouped(operation: Operation) -> MatmulOperands:
    a, b, offsets = operation.tensor_inputs
    if offsets.size == 0 or (offsets.size != 1 and offsets.strides != (1,)):
        raise UnsupportedError("there are no groups, or their offsets are not adjacent")
    between = b.strides[0] if b.rank == 3 and offsets.size != 1 else 0
    matrices = [_matrix(a, 0, 0, 1, (0,)), _matrix(b, 1, b.rank - 1, b.rank - 2, (between,))]
    for place, matrix in enumerate(matrices):
        if parts := gathered_from(operation, place):
            table = _matrix(parts[0], place, matrix.own, matrix.summed, (0,))
            matrices[place] = replace(matrix, table=table, positions=parts[1])
    return MatmulOperands(
        a=matrices[0],
        b=matrices[1],
        k=a.shape[1],
        batches=offsets.shape,
        has_fast_sums=operation.is_approximate,
        grouped=Grouped.DEPTH if b.rank == 2 else Grouped.ROWS,
        offsets=_stored(offsets),
    )


def _stored(tensor: Tensor) -> Tensor:
    if viewed(tensor).definition is not None:
        raise UnsupportedError("its offsets or block scales are computed in the same segment")
    return tensor


def _merge_batch_axes(shape: Sequence[int], a: Tensor, b: Tensor) -> list[tuple[int, ...]]:
    """The sizes, A's strides and B's strides of the batch axes, merged where both allow it.

    An operand that is broadcast along an axis has a stride of 0 there.
    """
    strides = (((0,) * len(shape) + each.strides)[-2 - len(shape) : -2] for each in (a, b))
    axes: list[tuple[int, int, int]] = []
    for size, step_a, step_b in (axis for axis in zip(shape, *strides, strict=True) if axis[0] > 1):
        if axes and axes[-1][1:] == (size * step_a, size * step_b):
            size *= axes.pop()[0]
        axes.append((size, step_a, step_b))
    return [tuple(axis[part] for axis in axes) for part in range(3)]


def _matrix(
    tensor: Tensor, place: int, own: int, summed: int, batch_strides: tuple[int, ...]
) -> Matrix:
    is_transposed, shape = Loads.of(tensor, own, summed).is_transposed, tensor.shape
    inner, outer = (own, summed) if is_transposed else (summed, own)
    one_line = round_up(shape[inner], MAX_ALIGNMENT // tensor.dtype.itemsize)
    leading = one_line if shape[outer] == 1 else tensor.strides[outer]
    parts = tuple(
        _matrix(t, place, own, summed, batch_strides) for t in pieces_of(tensor) if t is not tensor
    )
    return Matrix(
        tensor, place, own, summed, shape[own], is_transposed, leading, batch_strides, parts
    )
