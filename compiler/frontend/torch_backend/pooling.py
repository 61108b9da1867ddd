"""Decomposes pools so that their backward passes need little to be saved.

A max pool's indices are computed from each maximum's tap. That mostly takes one byte, so it is what
the partitioner saves. A gradient that takes the forward op's input only for its sizes gets a
stand-in.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch._prims_common import suggest_memory_format

from compiler.frontend.ops.windows.operators import each_axis
from compiler.nested import Nested


def max_pool(
    rank: int,
    x: torch.Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Nested:
    """The decomposition of `max_pool2d_with_indices`, or of its like with another `rank`."""
    given = (kernel_size, stride or kernel_size, padding, dilation)
    if not all(type(n) is int for each in given for n in each):
        return NotImplemented
    settings = [each_axis("a pool's setting", each, rank, least=0) for each in given]
    peaks, taps = torch.ops.fusetune.winning_taps(x, *settings, ceil_mode)
    # In 32 bits where that is enough, so that the backward pass compares no more than those.
    taps = taps.to(torch.int32 if math.prod(x.shape[-rank:]) < 2**31 else torch.int64)
    indices, area = taps.new_zeros(()), 1
    for dim in range(-1, -rank - 1, -1):
        count, step, before, spacing = (each[dim] for each in settings)
        windows = torch.arange(peaks.shape[dim], dtype=taps.dtype, device=x.device)
        start = (windows * step - before).reshape(-1, *[1] * (-1 - dim))
        later = torch.div(taps, count, rounding_mode="trunc")
        # If a window has nothing but -inf, its first tap wins, and may lie in the padding.
        position = torch.maximum(start + (taps - later * count) * spacing, start % spacing)
        indices, area, taps = position * area + indices, area * x.shape[dim], later
    return peaks, indices.long().contiguous(memory_format=suggest_memory_format(peaks))


def without_its_input(op: Nested) -> Callable[..., Nested]:
    """Wraps a gradient whose second operand only gives the sizes and the layout of its result."""

    def gradient(grad: torch.Tensor, x: torch.Tensor, *args: Nested, **kwargs: Nested) -> Nested:
        if all(size == 1 or stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True)):
            return NotImplemented
        found = op(grad, grad.new_empty([1] * x.ndim).expand(x.shape), *args, **kwargs)
        return found.contiguous(memory_format=suggest_memory_format(x))

    return gradient
