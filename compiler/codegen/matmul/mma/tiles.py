"""The shape of a generated matmul kernel, and which shapes are valid."""

from __future__ import annotations

from dataclasses import dataclass

MOST_THREADS = 512
_MOST_ACCUMULATORS = 160  # of a thread
_REGISTERS = 2**16  # of a block


@dataclass(frozen=True)
class Tile:
    """A block's tile and its step along K, each warp's part of those, and the pipeline's depth."""

    tile_m: int
    tile_n: int
    tile_k: int
    warp_m: int
    warp_n: int
    warp_k: int
    stages: int

    def __str__(self) -> str:
        block, warp = (
            (self.tile_m, self.tile_n, self.tile_k),
            (self.warp_m, self.warp_n, self.warp_k),
        )
        sizes = ("x".join(map(str, each)) for each in (block, warp))
        return f"{' in warps of '.join(sizes)}, {self.stages} stages"

    @property
    def slices(self) -> int:
        """How many warps share each step along K."""
        return self.tile_k // self.warp_k

    @property
    def threads(self) -> int:
        return 32 * (self.tile_m // self.warp_m) * (self.tile_n // self.warp_n) * self.slices

    @property
    def accumulators(self) -> int:
        """How many accumulators each thread has."""
        return self.warp_m * self.warp_n // 32

    @property
    def accumulator_bytes(self) -> int:
        """An upper bound on the shared memory that finish.cuh takes, in either orientation."""
        padding = max(8 * self.tile_m, 4 * self.tile_n)
        return 4 * (self.slices * (self.tile_m * self.tile_n + padding) + self.threads)

    def why_invalid(self) -> str | None:
        for side in "mnk":
            whole, part = getattr(self, f"tile_{side}"), getattr(self, f"warp_{side}")
            if whole % part:
                return f"warp_{side} must divide tile_{side}, and {part} does not divide {whole}"
        if self.threads > MOST_THREADS:
            return f"these warps are {self.threads:,} threads, and a block may have {MOST_THREADS}"
        if self.accumulators > (most := min(_MOST_ACCUMULATORS, _REGISTERS // self.threads - 48)):
            return (
                f"a {self.warp_m}x{self.warp_n} warp needs {self.accumulators} accumulators a "
                f"thread, and {most} fit in registers"
            )
        return None
