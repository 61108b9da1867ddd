"""Repacks a convolution's operands so that TMA gathers them in few, full rows.

TMA takes about as long for one pixel of one tap whether that is 6 bytes or 64, and twice as long if
the row ends before the tile does. So channels are padded with zeros to a whole tile, and an image
with very few, such as a photograph, gets the taps of its last axes folded into its channels.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from compiler.ir.building import moved, operand_of, padded, reshaped
from compiler.ir.graph import MAX_ALIGNMENT, Fusion, Operation, Tensor, as_tensor
from compiler.ir.operations import apply_to_tensors
from compiler.ir.ops.convolutions import Slide, slides_of
from compiler.ir.ops.windows import MOST_TAPS
from compiler.ir.sizes import as_argument, ceil_div, is_symbolic, round_up, typical
from compiler.passes.convolutions import over_windows
from compiler.passes.matmul_rewrites import replacing

# The clocks that a multiprocessor of an H100 takes to gather a row, by the bytes of a tile's row.
_ROW_CLOCKS = {32: 3.3, 64: 3.3, 128: 4.8}
_COPY_CLOCKS = 0.2  # for each byte of a copy, which is written and then read
_THIN_BYTES = 64  # of a pixel; folding wider ones gains little, and takes several times the memory


@dataclass(frozen=True)
class Packing:
    folded: int  # the number of last axes whose taps join the channels
    channels: int  # after that, and after padding


def packing_of(op: Operation) -> Packing:
    """The fastest packing for a convolution, whatever the layouts of its operands."""
    images, filters = op.tensor_inputs
    _, channels, *taps = filters.shape
    if any(map(is_symbolic, (channels, *taps))):
        return Packing(0, channels)
    itemsize, options = images.dtype.itemsize, []
    strides = [each.stride for each in slides_of(op.amounts)]
    for kept in range(len(taps), -1, -1):
        size, gathers = channels * math.prod(taps[kept:]) * itemsize, math.prod(taps[:kept])
        if taps[kept:] and (max(taps[kept:]) > MOST_TAPS or channels * itemsize > _THIN_BYTES):
            break
        if kept == len(taps) and not size % MAX_ALIGNMENT:
            options.append((gathers * _gather_clocks(size), Packing(0, channels)))
        size = round_up(size, 32 if size <= 32 else 64)
        clocks = gathers * _gather_clocks(size) + _COPY_CLOCKS * size * math.prod(strides[:kept])
        options.append((clocks, Packing(len(taps) - kept, size // itemsize)))
    return min(options, key=lambda each: each[0])[1]


def _gather_clocks(size: int) -> float:
    return min(
        clocks * (ceil_div(size, row) + bool(size % row)) for row, clocks in _ROW_CLOCKS.items()
    )


def packed(fusion: Fusion, op: Operation) -> Fusion:
    """The same segment, with its convolution's operands computed in their best packing."""
    (images, filters), packing = op.tensor_inputs, packing_of(op)
    if not packing.folded and typical(packing.channels) == typical(filters.shape[1]):
        return fusion
    result, slides, rank = as_tensor(op.output), [*slides_of(op.amounts)], images.rank
    kept, zero = rank - packing.folded, operand_of(0.0, images.dtype)
    for dim in range(kept, rank):
        slide, slides[dim - 2] = slides[dim - 2], Slide()
        count, taps = as_argument(result.shape[dim]), op.tensor_inputs[1].shape[dim]
        amounts = [count, taps, slide.stride, slide.dilation, -slide.padding]
        images = apply_to_tensors("unfold", [images, zero], images.dtype, [dim], amounts)
        filters = moved("broadcast", filters, [kept])
    operands = [_with_channels(each, rank, packing.channels) for each in (images, filters)]
    amounts = [getattr(each, name) for name in ("stride", "padding", "dilation") for each in slides]
    return replacing(fusion, result, over_windows(op, operands, amounts))


def _with_channels(x: Tensor, rank: int, channels: int) -> Tensor:
    """The tensor with any axes beyond `rank` merged into its channels, and those padded."""
    if x.rank > rank:
        x = moved("permute", x, [0, *range(rank, x.rank), *range(1, rank)])
        x = reshaped(x, [x.shape[0], math.prod(x.shape[1 : 2 - rank]), *x.shape[2 - rank :]])
    return padded(x, 1, 0, channels - x.shape[1], 0.0) if channels > x.shape[1] else x
