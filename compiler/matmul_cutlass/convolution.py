"""A convolution as an implicit GEMM, whose mainloop gathers its A from the images."""

from __future__ import annotations

import math
from dataclasses import dataclass

from compiler.codegen.matmul.operands import MatmulOperands, Matrix
from compiler.ir.ops.convolutions import Slide
from compiler.ir.sizes import round_up
from compiler.lazy import cached_property
from compiler.matmul_cutlass.gemm import Gemm, Im2col, Operand, divisor_fields
from compiler.matmul_cutlass.instantiate import IM2COL, TMA_BYTES, Mainloop

_LONGEST_STRIDE = 8
# TMA keeps a window's corners in so many bits. A 1-d convolution runs as a 2-d one.
_CORNER_BITS = {1: 8, 2: 8, 3: 5}


def why_no_im2col(matmul: MatmulOperands) -> str | None:
    """Why TMA's im2col mode cannot gather a convolution's windows, or None."""
    bound = 2 ** (_CORNER_BITS[len(matmul.slides)] - 1)
    for slide, taps in zip(matmul.slides, matmul.taps, strict=True):
        reach = slide.dilation * (int(taps) - 1)
        if slide.stride > _LONGEST_STRIDE:
            return f"a stride is over {_LONGEST_STRIDE}, which is the most that TMA takes"
        if max(slide.padding, reach - slide.padding) >= bound:
            return (
                f"a padding, or a filter's reach beyond it, is over the {bound - 1} that TMA takes"
            )
    return None


def is_readable(matrix: Matrix) -> bool:
    """Whether TMA can read the images or the filters where they lie.

    It needs their axes in order, with each pixel's channels adjacent and starting on 16 bytes.
    """
    tensor, strides = matrix.tensor, _byte_strides(matrix)
    if matrix.has_prologue or tensor.layout.alignment % TMA_BYTES:
        return False
    if tensor.shape[-1] != 1 and tensor.strides[-1] != 1:
        return False
    sizes, step = tensor.shape[:0:-1], tensor.dtype.itemsize
    for place, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        is_between_taps = matrix.name == "B" and 0 < place < len(sizes) - 1
        if (
            stride % TMA_BYTES
            or stride < size * step
            or (is_between_taps and stride != size * step)
        ):
            return False
        step = stride
    return True


def _byte_strides(matrix: Matrix) -> list[int]:
    """The strides of all but the channels, from the innermost.

    An axis of size 1 gets the stride of the next axis that moves, since the filters' innermost
    stride must lead from each tap to the next. Beyond the last such axis, it gets a dense one.
    """
    tensor, strides = matrix.tensor, list[int]()
    axes = list(zip(tensor.shape[-2::-1], tensor.strides[-2::-1], strict=True))
    dense = round_up(tensor.shape[-1] * tensor.dtype.itemsize, TMA_BYTES)
    for place, (size, _) in enumerate(axes):
        moving = (stride * tensor.dtype.itemsize for n, stride in axes[place:] if n != 1)
        strides.append(next(moving, dense))
        dense = strides[-1] * size
    return strides


@dataclass(frozen=True, eq=False)
class ImplicitGemm(Gemm):
    """A CUTLASS kernel for one convolution."""

    @property
    def mainloop(self) -> Mainloop:
        return Mainloop(self.matmul.dtype, IM2COL, self.tile)

    @cached_property
    def operands(self) -> list[Operand]:
        matmul = self.matmul
        assert all(map(is_readable, (matmul.a, matmul.b))), "the scheduler copies any other"
        (batch, *sizes, channels), count = matmul.a.tensor.shape, matmul.n
        images, filters = map(_byte_strides, (matmul.a, matmul.b))
        slides, taps = self._axes(max(len(sizes), 2))
        if len(sizes) == 1:
            sizes, images = [1, *sizes], [images[0], images[1], images[1]]
        im2col = Im2col(
            lower=tuple(-each.padding for each in slides),
            upper=tuple(
                s.padding - s.dilation * (n - 1) for s, n in zip(slides, taps, strict=True)
            ),
            strides=tuple(each.stride for each in slides),
        )
        a, b = (channels, *sizes[::-1], batch), (channels, count, math.prod(taps))
        return [
            Operand(*self.start(matmul.a.tensor), a, tuple(images), 1, im2col),
            Operand(
                *self.start(matmul.b.tensor),
                b,
                (filters[-1], filters[0]),
                self.tile.cluster_m,
                side=1,
            ),
        ]

    @property
    def _loader_fields(self) -> list[int]:
        """windows.cuh's `Windows`, by fields."""
        (slides, taps), sizes = self._axes(3), self.matmul.a.tensor.shape[-2:0:-1]
        results = (s.count(*own) for s, *own in zip(slides, (*sizes, 1, 1), taps, strict=False))
        return [
            int(len(sizes) == 3),
            *divisor_fields([super().steps, *taps[:2], *results]),
            *(each.stride for each in slides),
            *(each.padding for each in slides),
            *(each.dilation for each in slides),
        ]

    @property
    def steps(self) -> int:
        return super().steps * math.prod(self.matmul.taps)

    def _axes(self, rank: int) -> tuple[list[Slide], list[int]]:
        """The slides and the taps from the width outward, with idle ones up to `rank`."""
        idle = rank - len(self.matmul.slides)
        taps = [*map(int, self.matmul.taps[::-1]), *[1] * idle]
        return [*self.matmul.slides[::-1], *[Slide()] * idle], taps
