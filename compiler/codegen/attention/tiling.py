"""How one of attention's kernels divides its work, and the resources that this takes."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.codegen.attention.chains import Chain
from compiler.ir.sizes import round_up

_REGISTERS = 2**16  # of a multiprocessor
_BOOKKEEPING_BYTES = 384  # for the steps and the barriers, in `Shared` of tiles.cuh


@dataclass(frozen=True)
class Tiling:
    rows: int  # of a block, of which each warp has 16
    columns: int  # of a step
    stages: int  # buffers for the streamed tiles
    holds: int = 1  # buffers for the resident ones
    is_warpgroup: bool = False  # whether it multiplies by wgmma, and not by mma.sync
    overlaps: bool = False  # whether a step's weights are mixed while the next one's are computed
    occupancy: int = 1  # blocks on a multiprocessor
    splits: int = 1  # of an item's steps, among blocks that leave partial results
    packing: int = 1  # heads that share their keys, and whose queries are the rows of one matrix
    has_queue: bool = False  # whether blocks take their items from a counter

    @property
    def loaders(self) -> int:
        """The threads that load."""
        return 128 if self.is_warpgroup else 64

    @property
    def threads(self) -> int:
        return 2 * self.rows + self.loaders

    @property
    def loader_registers(self) -> int:
        return 40 if self.threads * self.occupancy <= 512 and self.rows < 192 else 32

    @property
    def registers(self) -> int:
        """Of a thread that multiplies. With wgmma, it gets those that the loaders can spare."""
        each = _REGISTERS // round_up(self.threads * self.occupancy, 128) // 8 * 8
        if self.is_warpgroup:
            each = (each * self.threads - self.loader_registers * self.loaders) // (2 * self.rows)
        return min(each // 8 * 8, 248)

    def shared_bytes(self, chain: Chain, staged_bytes: int) -> int:
        """A block's shared memory, if each column has so many bytes of values beside its lines."""
        lines = [round_up(round_up(n, 32) * chain.dtype.itemsize, 128) for n in chain.widths]
        resident = self.holds * self.rows * sum(lines[: len(chain.products)])
        streamed = self.stages * self.columns * (sum(lines) + staged_bytes)
        return resident + streamed + _BOOKKEEPING_BYTES

    def __str__(self) -> str:
        instruction = "wgmma" if self.is_warpgroup else "mma.sync"
        return f"{instruction} {self.rows}x{self.columns}, {self.stages} stages"
