"""Estimates the generated kernel's time on each way to tile a product."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from compiler.ir.sizes import ceil_div
from compiler.matmul_mma.feeds import Route
from compiler.matmul_mma.kernel import shared_bytes
from compiler.matmul_mma.tiles import Tile

TILES = (
    Tile(32, 32, 64, 16, 16, 64, 4),
    Tile(64, 64, 64, 32, 32, 64, 4),
    Tile(128, 128, 64, 64, 64, 64, 3),
    Tile(32, 8, 256, 16, 8, 64, 4),
)
CLUSTERS = (1, 2, 3, 4, 6, 8)


@dataclass(frozen=True)
class Tiling:
    tile: Tile
    is_swapped: bool
    splits: int = 1  # of K, which a second launch adds
    cluster: int = 1  # parts of each split, which a cluster adds


@dataclass(frozen=True)
class Side:
    size: int
    is_transposed: int
    route: int
    instructions: int  # of its prologue, for each element
    bytes: int  # that it is read from


@dataclass(frozen=True)
class Costs:
    a: Side
    b: Side
    k: int
    batch: int
    epilogue_instructions: int
    multiprocessors: int

    @property
    def orientations(self) -> tuple[bool, ...]:
        return (False, True)[: 1 + (self.a.size < self.b.size)]

    def sides(self, tiling: Tiling) -> tuple[Side, Side]:
        return (self.b, self.a) if tiling.is_swapped else (self.a, self.b)

    def shared_bytes(self, tiling: Tiling) -> int:
        left, right = self.sides(tiling)
        return shared_bytes(tiling.tile, Route(left.route), Route(right.route))

    def blocks(self, tiling: Tiling) -> int:
        (left, right), tile = self.sides(tiling), tiling.tile
        tiles = ceil_div(left.size, tile.tile_m) * ceil_div(right.size, tile.tile_n)
        return tiles * self.batch * tiling.splits * tiling.cluster

    def divisions(self, whole: Tiling, has_clusters: bool) -> Iterator[Tiling]:
        yield whole

    def estimate(self, tiling: Tiling) -> float:
        return self.blocks(tiling) * tiling.tile.tile_m * tiling.tile.tile_n * 1e-3
