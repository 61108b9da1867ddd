"""The shapes of CUTLASS's Hopper kernels: which can be built, and which are worth building."""

from __future__ import annotations

import math
from dataclasses import dataclass

COOPERATIVE = "cooperative"
PINGPONG = "pingpong"
AS_MANY_AS_FIT = 0

_SHARED_BYTES = 227 * 1024
_ACCUMULATORS_PER_THREAD = 192  # of the 232 registers that a consumer thread gets


@dataclass(frozen=True)
class Tile:
    """All the parameters that are compiled into a kernel."""

    tile_m: int
    tile_n: int
    tile_k: int
    cluster_m: int
    cluster_n: int
    schedule: str
    stages: int = AS_MANY_AS_FIT

    def why_invalid(self) -> str | None:
        cooperative = self.schedule == COOPERATIVE
        if cooperative and self.tile_m < 128:
            return "the cooperative schedule halves tile_m, so tile_m must be at least 128"
        accumulators = self.tile_m * self.tile_n // (256 if cooperative else 128)
        if accumulators > _ACCUMULATORS_PER_THREAD:
            return (
                f"a {self.tile_m}x{self.tile_n} {self.schedule} tile needs {accumulators} "
                f"accumulators a thread, and {_ACCUMULATORS_PER_THREAD} fit in registers"
            )
        stage_bytes = 2 * (self.tile_m + self.tile_n) * self.tile_k
        epilogue_bytes = (18 if cooperative else 10) * 1024
        fitting = (_SHARED_BYTES - epilogue_bytes) // stage_bytes
        needed = max(self.stages, 2)
        if needed > fitting:
            return f"shared memory holds {fitting} stages of this tile, not {needed}"
        return None

    def estimated_cost(self, m: int, n: int, batch: int, multiprocessors: int) -> float:
        """A rough time per step along K, good only for ranking tiles."""
        rows = math.ceil(m / (self.tile_m * self.cluster_m)) * self.cluster_m
        columns = math.ceil(n / (self.tile_n * self.cluster_n)) * self.cluster_n
        waves = math.ceil(batch * rows * columns / multiprocessors)
        # A tile computes on its area but loads its perimeter, which is what holds small tiles back.
        return waves * (self.tile_m * self.tile_n + 64 * (self.tile_m + self.tile_n))


# A build takes a minute, so the tuner chooses among these. Any valid tile can be set by hand.
PROVEN_TILES = (
    Tile(128, 256, 64, 2, 1, COOPERATIVE),
    Tile(256, 128, 64, 1, 2, COOPERATIVE),
    Tile(256, 192, 64, 1, 2, COOPERATIVE),
    Tile(128, 192, 64, 2, 1, PINGPONG),
    Tile(128, 128, 64, 2, 1, PINGPONG),
    Tile(128, 128, 64, 2, 1, PINGPONG, stages=4),
    Tile(64, 128, 64, 1, 1, PINGPONG),
    Tile(64, 64, 128, 1, 1, PINGPONG),
    Tile(64, 32, 128, 1, 1, PINGPONG),
)
