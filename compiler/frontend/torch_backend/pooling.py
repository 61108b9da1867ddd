"""Max pooling over small windows, as elementwise work on shifted views.

The indices are computed from each maximum's place in its window. That place takes one byte, so it
is what the partitioner saves for the backward pass.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from compiler.nested import Nested

_LARGEST_WINDOW = 16

Axis = tuple[int, int, int]  # a window's size, its stride and the padding


def max_pool(x: torch.Tensor, *args: Nested, **kwargs: Nested) -> Nested:
    """The decomposition of `max_pool2d_with_indices`."""
    if not (axes := _axes(x, *args, **kwargs)):
        return NotImplemented
    (height, down, top), (width, across, left) = axes
    padded = pad(x, (left, left, top, top), value=-math.inf)
    rows, columns = padded.shape[2] - height + 1, padded.shape[3] - width + 1
    first, *others = (
        padded[:, :, i : i + rows : down, j : j + columns : across]
        for i, j in itertools.product(range(height), range(width))
    )
    peak, place = first, torch.zeros_like(first, dtype=torch.int8)
    for number, other in enumerate(others, 1):
        place = place.masked_fill((other > peak) | other.isnan(), number)
        peak = torch.maximum(peak, other)

    place = place.to(torch.int32)
    within = torch.div(place, width, rounding_mode="floor")
    row = (_count(peak, 2)[:, None] * down - top + within).clamp_min(0)
    column = (_count(peak, 3) * across - left + place - within * width).clamp_min(0)
    layout = torch._prims_common.suggest_memory_format(x)
    indices = (row * x.shape[3] + column).long()
    return peak.contiguous(memory_format=layout), indices.contiguous(memory_format=layout)


def max_pool_backward(grad: torch.Tensor, x: torch.Tensor, *args: Nested) -> Nested:
    """The gradient of `max_pool`, with no scatter: each element looks in the windows over it."""
    *settings, indices = args
    if not (axes := _axes(x, *settings)):
        return NotImplemented
    (height, down, top), (width, across, left) = axes

    def enlarged(each: torch.Tensor) -> torch.Tensor:
        repeated = each[:, :, :, None, :, None].expand(-1, -1, -1, down, -1, across)
        return repeated.flatten(4).flatten(2, 3)

    grads, places = enlarged(grad), enlarged(indices.to(torch.int32))
    own, terms = _count(x, 2)[:, None] * x.shape[3] + _count(x, 3), []
    for i, j in itertools.product(
        range(-top, height - top, down), range(-left, width - left, across)
    ):
        widths = j, x.shape[3] - grads.shape[3] - j, i, x.shape[2] - grads.shape[2] - i
        terms.append(torch.where(pad(places, widths, value=-1) == own, pad(grads, widths), 0))
    total = functools.reduce(torch.add, terms)
    return total.contiguous(memory_format=torch._prims_common.suggest_memory_format(x))


def _axes(
    x: torch.Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[Axis]:
    """The window along the height and the width, or nothing if the pooling stays PyTorch's."""
    pairs = [(each[0], each[-1]) for each in (kernel_size, stride or kernel_size, padding)]
    is_plain = x.ndim == 4 and x.is_floating_point() and not ceil_mode and set(dilation) == {1}
    if not is_plain or not 1 < math.prod(pairs[0]) <= _LARGEST_WINDOW:
        return []
    return list(zip(*pairs, strict=True)) if 0 < x.shape[2] * x.shape[3] < 2**31 else []


def _count(x: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.arange(x.shape[dim], dtype=torch.int32, device=x.device)
