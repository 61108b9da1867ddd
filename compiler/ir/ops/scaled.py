"""The matmul of two matrices of 8-bit floats, each of which stands for itself times its scales.

The operands of `scaled_matmul` are A, B, A's scales, B's scales and maybe a bias. Scales are
float32 matrices. Along each axis there is one for all the elements, one for each, or one for each
block. The sums are scaled, given their bias and then rounded once. If the op `is_approximate`,
tensor cores may keep the sums in their own few bits throughout, which PyTorch calls fast
accumulation.
"""

from __future__ import annotations

import numpy as np

from compiler.errors import DTypeError, ShapeError
from compiler.ir.domain import Axes, IterDomain
from compiler.ir.graph import Operation
from compiler.ir.ops.record import ScaledMatmul, register
from compiler.ir.reference import Values
from compiler.ir.shapes import Request, differ, format_shape
from compiler.ir.sizes import ceil_div, equal

BLOCK = 128  # elements that share a scale


def has_block_scales(op: Operation) -> bool:
    """Whether a matmul's scales change along K, and so cannot wait for the sums."""
    return any(each.shape[1 - place] != 1 for place, each in enumerate(op.scales))


def is_by_blocks(count: int, size: int) -> bool:
    """Whether `count` scales along an axis of `size` are one for each block."""
    return count != 1 and not equal(count, size)


def _axes(request: Request) -> Axes:
    a, b, *scales = request.tensors[:4]
    if not (a.dtype.is_signed_float8 and b.dtype.is_signed_float8):
        raise DTypeError(
            f"scaled_mm multiplies float8_e4m3fn or float8_e5m2, not {a.dtype.value} and "
            f"{b.dtype.value}: multiply other types by matmul"
        )
    if (a.rank, b.rank) != (2, 2) or differ(a.axes[1], b.axes[0]):
        raise ShapeError(
            f"scaled_mm needs matrices of sizes (m, k) and (k, n), but got {format_shape(a.axes)} "
            f"and {format_shape(b.axes)}"
        )
    for place, (matrix, scale) in enumerate(zip((a, b), scales, strict=True)):
        if scale.rank != 2 or not (
            _suits(scale.axes[place], matrix.axes[place], may_be_each=True)
            and _suits(scale.axes[1 - place], matrix.axes[1 - place], may_be_each=False)
        ):
            raise ShapeError(
                f"scaled_mm cannot scale a matrix of size {format_shape(matrix.axes)} by "
                f"{format_shape(scale.axes)}: give one scale, or a matrix of them with one for "
                f"each {('row', 'column')[place]} or each block of {BLOCK}"
            )
    for bias in request.tensors[4:]:
        if bias.rank != 1 or differ(bias.axes[0], b.axes[1]):
            raise ShapeError(f"scaled_mm needs a bias of size (n,), not {format_shape(bias.axes)}")
    return a.axes[0].copy(), b.axes[1].copy()


def _suits(scales: IterDomain, axis: IterDomain, may_be_each: bool) -> bool:
    if scales.size is None or axis.size is None or scales.size == 1:
        return True
    is_each = may_be_each and equal(scales.size, axis.size)
    return is_each or equal(scales.size, ceil_div(axis.size, BLOCK))


def _multiplied(op: Operation, a: Values, b: Values, *others: Values) -> Values:
    def scaled(matrix: Values, scales: Values) -> Values:
        for axis, size in enumerate(matrix.shape):
            if scales.shape[axis] not in (1, size):
                scales = scales.take(np.arange(size) // BLOCK, axis)
        return np.asarray(matrix.astype(float) * scales)

    biases = (each.astype(float) for each in others[2:])
    return np.asarray(sum(biases, scaled(a, others[0]) @ scaled(b, others[1])))


register(ScaledMatmul(name="scaled_matmul", axes=_axes, reference=_multiplied))
