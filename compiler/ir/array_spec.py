"""The description of an array that stands for it while a call is planned."""

from __future__ import annotations

import math
from dataclasses import dataclass

from compiler.ir.dtypes import DataType
from compiler.ir.graph import MAX_ALIGNMENT, Tensor, span_of
from compiler.ir.sizes import plain
from compiler.ir.symbols import Sizes, symbols_of, value_at


@dataclass(frozen=True)
class ArraySpec:
    """All that the compiler knows of an array."""

    dtype: DataType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    alignment: int = MAX_ALIGNMENT  # of its first element, in bytes

    @staticmethod
    def of(tensor: Tensor) -> ArraySpec:
        return ArraySpec(tensor.dtype, tensor.shape, tensor.strides, tensor.layout.alignment)

    @property
    def symbols(self) -> frozenset[str]:
        return symbols_of(*self.shape, *self.strides)

    def at(self, sizes: Sizes) -> ArraySpec:
        """The same array, with numbers or other formulas in place of some symbols."""
        shape, strides = (
            tuple(plain(value_at(n, sizes)) for n in each) for each in (self.shape, self.strides)
        )
        return ArraySpec(self.dtype, shape, strides, self.alignment)

    @property
    def byte_range(self) -> tuple[int, int]:
        """The start and the end of the array's memory, in bytes from its first element."""
        low, high = span_of(self.shape, self.strides)
        return low * self.dtype.itemsize, high * self.dtype.itemsize

    @property
    def is_gapless(self) -> bool:
        """Whether its elements fill its range of memory, at any sizes. This records no guard."""
        steps = ((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return math.prod(self.shape) == 1 + sum(steps)

    @property
    def room(self) -> tuple[int, int]:
        """The offset of the array's first element in a buffer for it, and that buffer's length.

        Both count elements. If the buffer is aligned to `MAX_ALIGNMENT`, the array gets
        `alignment`.
        """
        (low, high), itemsize = span_of(self.shape, self.strides), self.dtype.itemsize
        first = -low + (self.alignment + low * itemsize) % MAX_ALIGNMENT // itemsize
        return first, first + high
