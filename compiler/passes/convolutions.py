"""Rewrites of a convolution, into its canonical form and into those that kernels compute."""

from __future__ import annotations

import math
from collections.abc import Sequence

from compiler.ir.building import moved, reshaped
from compiler.ir.graph import Amount, Fusion, Operation, Tensor, as_tensor
from compiler.ir.layout import allocated
from compiler.ir.operations import apply_to_tensors
from compiler.ir.ops.convolutions import channels_last, has_channels_last, slides_of
from compiler.ir.strides import same_strides
from compiler.passes.matmul_rewrites import replacing


def in_its_own_layout(op: Operation) -> Tensor | None:
    """The convolution in the layout of its images, if another was asked of it, or else None.

    That is the only layout in which a library gives it. A copy after it is then its epilogue.
    """
    result = as_tensor(op.output)
    if not result.order:
        return None
    plain = allocated(apply_to_tensors(op.name, op.inputs, result.dtype, (), op.amounts))
    return None if same_strides(result.shape, plain.strides, result.strides) else plain


def is_plain_matmul(op: Operation) -> bool:
    """Whether a convolution takes each pixel once and by itself, and is of 16-bit floats.

    One of float32 is left to the im2col mainloop, since its TF32 is not that of the matmuls.
    """
    are_plain = all((each.stride, each.padding) == (1, 0) for each in slides_of(op.amounts))
    return (
        are_plain and op.output.dtype.is_float16 and math.prod(op.tensor_inputs[1].shape[2:]) == 1
    )


def as_matmul(fusion: Fusion, op: Operation) -> Fusion:
    """The same segment with a plain matmul, or else an `implicit_gemm`, for its convolution."""
    new = (
        _over_pixels(op) if is_plain_matmul(op) else over_windows(op, op.tensor_inputs, op.amounts)
    )
    return replacing(fusion, as_tensor(op.output), new)


def _over_pixels(op: Operation) -> Tensor:
    (images, filters), result = op.tensor_inputs, as_tensor(op.output)
    planes = reshaped(images, [*images.shape[:2], math.prod(images.shape[2:])])
    weight = reshaped(filters, filters.shape[:2])
    if not has_channels_last(images):
        return reshaped(apply_to_tensors("matmul", [weight, planes], result.dtype), result.shape)
    pixels = apply_to_tensors("linear", [moved("permute", planes, [0, 2, 1]), weight], result.dtype)
    return reshaped(moved("permute", pixels, [0, 2, 1]), result.shape)


def over_windows(op: Operation, operands: Sequence[Tensor], amounts: Sequence[Amount]) -> Tensor:
    """A convolution's result, from an `implicit_gemm` with these operands and amounts."""
    rank = as_tensor(op.output).rank
    operands = [moved("permute", each, channels_last(rank)) for each in operands]
    rows = apply_to_tensors("implicit_gemm", operands, op.output.dtype, (), amounts)
    assert rows.definition is not None
    rows.definition.is_approximate = op.is_approximate
    return moved("permute", rows, [0, rank - 1, *range(1, rank - 1)])
