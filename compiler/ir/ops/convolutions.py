"""The dense convolution, which is a matmul whose rows are the windows of some images.

| op | images | filters | result |
| --- | --- | --- | --- |
| convolution | batch, channels, sizes | count, channels, taps | batch, count, sizes |
| implicit_gemm | batch, sizes, channels | count, taps, channels | batch, sizes, count |

There are one to three sizes. The amounts are the strides, then the paddings, and then the
dilations. Only a scheduler makes an `implicit_gemm`, whose axes are in the order of a matmul's.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from compiler.errors import ShapeError
from compiler.ir import reference
from compiler.ir.domain import Axes
from compiler.ir.graph import Amount, Operation, Tensor
from compiler.ir.ops.record import Convolution, register
from compiler.ir.reference import Values
from compiler.ir.shapes import Request, differ, new_axis

if TYPE_CHECKING:
    from compiler.ir.terms import Term


@dataclass(frozen=True)
class Slide:
    """How a convolution's filters move along one axis."""

    stride: int = 1
    padding: int = 0
    dilation: int = 1

    def count(self, size: int, taps: int) -> int:
        """The number of results."""
        return (size + 2 * self.padding - self.dilation * (taps - 1) - 1) // self.stride + 1


def slides_of(amounts: Sequence[Amount]) -> tuple[Slide, ...]:
    numbers, rank = [int(each) for each in amounts if isinstance(each, int)], len(amounts) // 3
    return tuple(Slide(*numbers[axis::rank]) for axis in range(rank))


def channels_last(rank: int) -> tuple[int, ...]:
    """The order of some images' axes, from the outermost, that has their channels innermost."""
    return 0, *range(2, rank), 1


def has_channels_last(images: Tensor) -> bool:
    return images.layout.moving_axes[-1:] == images.axes[1:2]


def convolve(xp: ModuleType, images: Any, filters: Any, slides: Sequence[Slide]) -> Any:
    """The convolution in NumPy or CuPy, as the sum of a matmul for each tap."""
    sizes, taps = images.shape[2:], filters.shape[2:]
    widths = [(0, 0), *((each.padding,) * 2 for each in slides), (0, 0)]
    images, total = xp.pad(xp.moveaxis(images, 1, -1), widths), 0
    for tap in itertools.product(*map(range, taps)):
        under = (
            slice(first := n * s.dilation, first + s.count(size, length) * s.stride, s.stride)
            for n, s, size, length in zip(tap, slides, sizes, taps, strict=True)
        )
        total += images[:, *under] @ filters[:, :, *tap].T
    return xp.moveaxis(total, -1, 1)


def _convolved(op: Operation, *operands: Values) -> Values:
    images, filters = (reference.widest(each, op.output.dtype) for each in operands)
    return np.asarray(convolve(np, images, filters, slides_of(op.amounts)))


def _result_sizes(request: Request, sides: slice) -> Axes:
    sizes, taps = ([axis.size for axis in each.axes[sides]] for each in request.tensors)
    counts = [
        None if size is None or length is None else slide.count(size, length)
        for slide, size, length in zip(slides_of(request.amounts), sizes, taps, strict=True)
    ]
    if any(count is not None and count < 1 for count in counts):
        raise ShapeError(f"a convolution's filters are larger than its images: {request.shapes}")
    return tuple(map(new_axis, counts))


def _convolution_axes(request: Request) -> Axes:
    images, filters = request.tensors
    if differ(images.axes[1], filters.axes[1]):
        raise ShapeError(f"a convolution's images and filters differ in channels: {request.shapes}")
    return images.axes[0].copy(), filters.axes[0].copy(), *_result_sizes(request, slice(2, None))


def _gemm_axes(request: Request) -> Axes:
    batch, count = (each.axes[0].copy() for each in request.tensors)
    return batch, *_result_sizes(request, slice(1, -1)), count


def _gradients(op: Operation, g: Term, y: Term, images: Term, filters: Term) -> list[Term]:
    g, slides = g.to(images.dtype), slides_of(op.amounts)
    return [_of_images(g, images, filters, slides), _of_filters(g, images, filters, slides)]


def _of_images(g: Term, images: Term, filters: Term, slides: Sequence[Slide]) -> Term:
    """A convolution by the flipped filters, of the gradient with zeros between its strides."""
    paddings, sides = [], range(2, images.rank)
    for dim, slide in zip(sides, slides, strict=True):
        reach = slide.dilation * (int(filters.shape[dim]) - 1)
        is_plain = slide.stride == 1 and slide.padding <= reach
        paddings.append(reach - slide.padding if is_plain else 0)
        if not is_plain:
            g = g.widen(dim, reach - slide.padding, images.shape[dim] + reach, slide.stride)
    flipped = filters.permute([1, 0, *sides]).apply("flip", dims=sides)
    amounts = [*[1] * len(slides), *paddings, *(each.dilation for each in slides)]
    return g.apply("convolution", flipped, amounts=amounts)


def _of_filters(g: Term, images: Term, filters: Term, slides: Sequence[Slide]) -> Term:
    """A matmul of the gradient by the images' windows, which are stored for it."""
    rank, sides = images.rank, range(2, images.rank)
    for dim, slide in zip(sides, slides, strict=True):
        window = [int(filters.shape[dim]), slide.stride, slide.dilation, -slide.padding]
        images = images.apply("unfold", 0, dims=[dim], amounts=[g.shape[dim], *window])
    count = g.shape[0] * math.prod(g.shape[2:])
    windows = images.permute([0, *sides, 1, *range(rank, images.rank)])
    rows = g.permute([0, *sides, 1]).reshape([count, g.shape[1]])
    found = rows.apply("matmul_transpose_a", windows.reshape([count, math.prod(filters.shape[1:])]))
    return found.reshape(filters.shape)


register(
    Convolution(
        name="convolution", axes=_convolution_axes, reference=_convolved, gradient=_gradients
    )
)
register(Convolution(name="implicit_gemm", axes=_gemm_axes))
