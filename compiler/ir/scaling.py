"""Spells out a `scaled_matmul`'s scales as plain ops, on its operands or on its sums."""

from __future__ import annotations

from compiler.ir.building import moved, pointwise, reshaped, sliced, stretchable
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor
from compiler.ir.operations import cast_tensor
from compiler.ir.ops.scaled import BLOCK, has_block_scales, is_by_blocks


def widened_factor(matmul: Operation, place: int, dtype: DataType) -> Tensor:
    """An operand in a wider type, times its scales if those change along K."""
    factor = cast_tensor(matmul.tensor_inputs[place], dtype.widened)
    if has_block_scales(matmul):
        factor = _times(factor, matmul.scales[place])
    return cast_tensor(factor, dtype)


def finished(matmul: Operation, sums: Tensor) -> Tensor:
    """The sums of a matmul's products, times any scales that are left, plus any bias."""
    for scales in () if has_block_scales(matmul) else matmul.scales:
        sums = _times(sums, scales)
    for bias in matmul.biases:
        sums = pointwise("add", sums, cast_tensor(bias, sums.dtype))
    return sums


def _times(matrix: Tensor, scales: Tensor) -> Tensor:
    for dim, size in enumerate(matrix.shape):
        if is_by_blocks(scales.shape[dim], size):
            scales = sliced(_each_for_a_block(scales, dim), dim, 0, size)
    return pointwise("mul", matrix, stretchable(scales))


def _each_for_a_block(scales: Tensor, dim: int) -> Tensor:
    before, count, after = scales.shape[:dim], scales.shape[dim], scales.shape[dim + 1 :]
    repeated = moved(
        "expand", moved("broadcast", scales, [dim + 1]), (), [*before, count, BLOCK, *after]
    )
    return reshaped(repeated, [*before, count * BLOCK, *after])
