"""The shapes of CUTLASS's Hopper mainloops, and which of them can be built."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from compiler.codegen.matmul.operands import MatmulOperands
from compiler.ir.ops.scaled import BLOCK, is_by_blocks
from compiler.ir.sizes import ceil_div

COOPERATIVE = "cooperative"
PINGPONG = "pingpong"
AS_MANY_AS_FIT = 0

THREADS = 384  # a warpgroup that loads, and two that multiply
WARP_SCRATCH_BYTES = 2560  # shared memory for each of the eight multiplying warps' epilogue
SCRATCH_BYTES = 8 * WARP_SCRATCH_BYTES
_BARRIER_BYTES = 512
_SHARED_BYTES = 227 * 1024
_ACCUMULATORS_PER_THREAD = 192  # of the 232 registers that a multiplying thread gets
_MOST_STAGES = 24


class Summing(enum.IntEnum):
    """Where a mainloop keeps its sums. All but the first add to float32 after each 128 of K."""

    ON_TENSOR_CORES = 0
    PROMOTED = 1
    BY_BLOCKS = 2  # times scales, of which B has one for each half of the tile
    BY_COLUMNS = 3  # or one for each column

    @staticmethod
    def of(matmul: MatmulOperands) -> Summing:
        if (scales := matmul.b.scales) is not None:
            count = scales.shape[matmul.b.own]
            is_shared = count == 1 or is_by_blocks(count, matmul.n)
            return Summing.BY_BLOCKS if is_shared else Summing.BY_COLUMNS
        return Summing(matmul.dtype.is_float8 and not matmul.has_fast_sums)

    def registers(self, columns: int) -> int:
        """Those that it takes beside the accumulators, in a tile of so many columns."""
        return (0, columns // 2, columns // 2, columns // 2 + columns // 8)[self]


@dataclass(frozen=True)
class Tile:
    """All the parameters that are compiled into a mainloop.

    `tile_k` counts 16-bit elements. A stage of float32 has the same bytes, and so half as many
    elements. In a convolution, a stage has the channels of only one tap.
    """

    tile_m: int
    tile_n: int
    tile_k: int
    cluster_m: int
    cluster_n: int
    schedule: str
    stages: int = AS_MANY_AS_FIT

    def __str__(self) -> str:
        sizes = f"{self.tile_m}x{self.tile_n}x{self.tile_k}"
        return f"{sizes} {self.schedule} {self.cluster_m}x{self.cluster_n}, {self.depth} stages"

    @property
    def accumulators(self) -> int:
        """The number of accumulators in each multiplying thread."""
        return self.tile_m * self.tile_n // (128 * self.groups)

    @property
    def groups(self) -> int:
        """The warpgroups that share a tile."""
        return 2 if self.schedule == COOPERATIVE else 1

    @property
    def slab(self) -> int:
        """The rows that those take at a time."""
        return 64 * self.groups

    def suits_gathering(self, place: int) -> bool:
        """Whether no cluster shares the loads of an operand, which is 0 for A or 1 for B."""
        return (self.cluster_n, self.cluster_m)[place] == 1

    def apart(self, distance: int) -> int:
        """How far apart in a tile two paired columns are, or 0 if there are no pairs."""
        return self.tile_n // 2 if self.is_folded(distance) else distance

    def is_folded(self, distance: int) -> bool:
        """Whether pairs are so far apart that each half of a tile must load columns of its own."""
        return distance > 0 and self.tile_n % (2 * distance) != 0

    @property
    def stage_bytes(self) -> int:
        return 2 * (self.tile_m + self.tile_n) * self.tile_k

    @property
    def fitting_stages(self) -> int:
        """The most pipeline stages that fit in shared memory."""
        room = _SHARED_BYTES - SCRATCH_BYTES - _BARRIER_BYTES
        return min(room // self.stage_bytes, _MOST_STAGES)

    @property
    def depth(self) -> int:
        """The number of pipeline stages, with `AS_MANY_AS_FIT` resolved."""
        return self.stages or self.fitting_stages

    @property
    def shared_bytes(self) -> int:
        return SCRATCH_BYTES + self.depth * self.stage_bytes + _BARRIER_BYTES

    def steps(self, row_bytes: int) -> int:
        """The number of mainloop iterations for a K of `row_bytes` bytes."""
        return ceil_div(row_bytes, 2 * self.tile_k)

    def why_invalid(self, summing: Summing = Summing.ON_TENSOR_CORES) -> str | None:
        if self.schedule == COOPERATIVE and self.tile_m % 128:
            return "the cooperative schedule halves tile_m, so that must be a multiple of 128"
        if summing is Summing.BY_BLOCKS and BLOCK % (self.tile_n // 2):
            return f"half of tile_n must divide the {BLOCK} columns that share a scale"
        if (count := self.accumulators + summing.registers(self.tile_n)) > _ACCUMULATORS_PER_THREAD:
            return (
                f"a {self.tile_m}x{self.tile_n} {self.schedule} tile needs {count} "
                f"accumulators a thread, and {_ACCUMULATORS_PER_THREAD} fit in registers"
            )
        if (needed := max(self.stages, 2)) > self.fitting_stages:
            return f"shared memory holds {self.fitting_stages} stages of this tile, not {needed}"
        return None
