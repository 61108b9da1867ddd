"""The cost model of the implicit GEMM, which ranks its tiles."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from compiler.heuristics.problem import Problem
from compiler.heuristics.schedulers.convolution import support
from compiler.heuristics.schedulers.matmul.analysis import analyze
from compiler.heuristics.schedulers.matmul.cutlass_costs import SPLITS, overlapped
from compiler.heuristics.schedulers.matmul.demands import Demands
from compiler.ir.sizes import ceil_div, round_up
from compiler.matmul_cutlass.tiles import COOPERATIVE, PINGPONG, Tile

# A short `tile_k` suits images with few channels, since a step takes those of only one tap.
TILES = (
    *(Tile(256, n, k, 1, 1, PINGPONG) for k in (16, 32, 64) for n in (16, 32, 64)),
    *(Tile(128, 128, k, 1, 1, PINGPONG) for k in (16, 32)),
    Tile(128, 128, 64, 2, 1, PINGPONG),
    Tile(128, 192, 64, 2, 1, PINGPONG),
    Tile(128, 256, 64, 2, 1, COOPERATIVE),
    Tile(256, 128, 64, 1, 1, COOPERATIVE),
    Tile(64, 64, 64, 1, 1, PINGPONG),
    Tile(128, 64, 64, 1, 1, PINGPONG),
    Tile(192, 96, 64, 1, 1, PINGPONG),
    Tile(128, 128, 64, 1, 1, COOPERATIVE),
)


@dataclass(frozen=True)
class Costs:
    """The cost model for one problem. Its fields are features, so it also works on records."""

    pixels: int  # in the result
    filters: int
    channel_bytes: int  # of one pixel in the images
    taps: int
    epilogue_instructions: int  # for each element
    least_bytes: int  # the memory traffic, if each tensor is read or written once
    multiprocessors: int

    def steps(self, tile: Tile) -> int:
        return tile.steps(self.channel_bytes) * self.taps

    def blocks(self, tile: Tile) -> int:
        down = round_up(ceil_div(self.pixels, tile.tile_m), tile.cluster_m)
        return down * ceil_div(self.filters, tile.tile_n)

    def ranked(self) -> list[tuple[Tile, int]]:
        """Each tile with each useful number of splits of K, the fastest first."""
        configs = [
            (tile, splits)
            for tile in TILES
            for splits in SPLITS
            if splits
            <= max(min(self.steps(tile) // 4, self.multiprocessors // self.blocks(tile)), 1)
        ]
        return sorted(configs, key=lambda config: self.estimate(*config))

    def estimate(self, tile: Tile, splits: int) -> float:
        """The estimated time of a configuration, in microseconds.

        The constants were fitted to 130 convolutions on an H100, with about seven tiles each.
        """
        count, steps = self.blocks(tile) * splits, ceil_div(self.steps(tile), splits)
        # TMA is slow on a row that ends before the tile does.
        is_ragged = self.channel_bytes % (2 * tile.tile_k) != 0
        gathered = tile.tile_m * (1 + 1.6 * is_ragged / tile.steps(self.channel_bytes))
        loads = (gathered + tile.tile_n / tile.cluster_m) * (369 + 9 * tile.tile_k)
        products = 132_000 + 0.254 * tile.tile_m * max(tile.tile_n, 52) * tile.tile_k
        epilogue = tile.tile_m * tile.tile_n * (111 + 4.7 * self.epilogue_instructions)
        block = steps * overlapped(2.4, products, loads) + epilogue
        waves = ceil_div(count, self.multiprocessors)
        picoseconds = overlapped(2.4, waves * block, 0.311 * self.least_bytes)
        adding = 2.3 + 1.5e-6 * splits * self.pixels * self.filters if splits > 1 else 0
        return 4.1 + adding + picoseconds / 1e6


def microseconds(problem: Problem) -> float:
    """The estimated time of the rule's configuration, with any launch that its epilogue needs."""
    costs, demands = costs_of(problem), Demands.of(support.staged(problem))
    tile, splits = costs.ranked()[0]
    is_apart = demands.is_apart_in_cutlass(tile, False, splits)
    return costs.estimate(tile, splits) + demands.microseconds(is_apart, splits)


@functools.lru_cache(maxsize=16)
def costs_of(problem: Problem) -> Costs:
    own, matmul = analyze(problem.fusion), support.staged(problem).matmul
    read = matmul.a.tensor.distinct_bytes + matmul.b.tensor.distinct_bytes
    return Costs(
        pixels=int(matmul.m),
        filters=int(matmul.n),
        channel_bytes=int(matmul.k * matmul.dtype.itemsize),
        taps=int(math.prod(matmul.taps)),
        epilogue_instructions=int(own.epilogue_instructions),
        least_bytes=int(read + own.epilogue_bytes),
        multiprocessors=problem.target.multiprocessors,
    )
