"""Random sizes for the sweeps.

They are spread evenly in their logarithms, since a default must serve small problems as well as
large ones. Most widths are those that models have, and the others are any number.
"""

from __future__ import annotations

import math
import random
from dataclasses import replace

from autotune.workloads.workload import dense
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType

_LEAST, _MOST = 2**15, 2**26  # elements


class Draw(random.Random):
    """Draws sizes, and for each problem one dtype."""

    def start(self) -> None:
        """Begins a problem, by drawing its dtype."""
        self.dtype = self.choice([DataType.BFloat16] * 5 + [DataType.Half] + [DataType.Float] * 3)

    def array(self, *shape: int) -> ArraySpec:
        return dense(*shape, dtype=self.dtype)

    def between(self, low: float, high: float) -> int:
        return round(low * math.pow(high / low, self.random()))

    def width(self, low: int, high: int, odd_share: float = 0.2) -> int:
        """A size from about `low` to `high`, which is round except in `odd_share` of the draws."""
        size = self.between(low, high)
        if self.random() < odd_share:
            return size
        unit = max(2 ** (size.bit_length() - self.choice([1, 2, 3, 4])), min(low, 8))
        return max(size // unit, 1) * unit

    def count(self, each: int, least: int = _LEAST) -> int:
        """How many items of `each` elements a tensor gets. Half the counts are powers of 2."""
        wanted = self.between(max(least, each), max(_MOST, each)) // each
        return wanted if self.random() < 0.5 else 2 ** (wanted.bit_length() - 1)

    def matrix(self, low: int = 16, high: int = 2**15) -> ArraySpec:
        width = self.width(low, high)
        return self.array(self.count(width), width)

    def images(self, may_be_channels_last: bool = True, least: int = _LEAST) -> ArraySpec:
        channels = 32 * self.width(1, 32, 0)
        side = self.choice([7, 8, 13, 14, 16, 28, 32, 55, 56, 64, 112])
        x = self.array(min(self.count(channels * side * side, least), 256), channels, side, side)
        if may_be_channels_last and self.random() < 0.5:
            return replace(x, strides=(side * side * channels, 1, side * channels, channels))
        return x
