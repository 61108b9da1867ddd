"""The cost model of the CUTLASS kernels, which ranks tilings so that few need to be built."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

from compiler.codegen.matmul.operands import Grouped
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import Features
from compiler.heuristics.schedulers.matmul import launches, support
from compiler.heuristics.schedulers.matmul.analysis import Analysis, analyze
from compiler.heuristics.schedulers.matmul.cutlass_tiles import Tiles, tiles_for
from compiler.heuristics.schedulers.matmul.demands import Demands
from compiler.ir.sizes import ceil_div, round_up
from compiler.lazy import cached_property
from compiler.matmul_cutlass.tiles import PINGPONG, Tile

SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 12, 14, 16, 22, 26, 32, 44, 64)

# Fitted to timings on an H100. The first three are microseconds, and the other times picoseconds.
_LAUNCH, _CLUSTER, _SECOND_LAUNCH = 2.0, 0.24, 0.6
_STEP, _MULTIPLY = 14_400, 0.253  # for each step along K, and each multiplication in a block
# For each byte that a block loads, that L2 supplies, that memory moves, and of partial sums.
_BLOCK_BYTE, _CACHE_BYTE, _MEMORY_BYTE, _PARTIAL_BYTE = 2.8, 0.055, 0.334, 0.35
_STORE, _TRANSPOSE, _INSTRUCTION = 28.0, 21.0, 10.5  # for each element of a tile
_NARROWEST = 52  # a tile with a smaller N is bound by shared memory, and is no faster
_OFF_LINE = 2.5  # the factor on a load whose rows do not start on 128-byte cache lines
_SHORT = 1.5  # the factor on a load that uses only a part of each cache line
_UNHIDDEN = 0.65  # the share of a pingpong tile's epilogue that the next tile does not hide
_SHARPNESS = 2.4  # the exponent of `overlapped`
_COPY_US = 2.0  # the microseconds that the launch of a padded copy adds


@dataclass(frozen=True)
class CutlassConfig:
    """A tile, whether the operands are swapped, and the number of splits of K."""

    tile: Tile
    is_swapped: bool
    splits: int


@dataclass(frozen=True)
class Costs:
    """The cost model for one problem. Its fields are features, so it also works on records."""

    m: int
    n: int
    k: int
    batch: int
    itemsize: int
    a_transposed: int
    b_transposed: int
    a_off_line: int  # whether its rows do not all start on 128-byte lines
    b_off_line: int
    epilogue_instructions: int  # for each element
    least_bytes: int  # the memory traffic, if each tensor is read or written once
    multiprocessors: int
    demands: Demands

    @staticmethod
    def of(analysis: Analysis, instructions: int, other_bytes: int, multiprocessors: int) -> Costs:
        """The model for a matmul whose epilogue takes `instructions` and moves `other_bytes`."""
        matmul = analysis.matmul
        a, b, itemsize = matmul.a, matmul.b, matmul.dtype.itemsize
        m, n, k, batch = matmul.typical_sizes
        return Costs(
            m=m,
            n=n,
            k=k,
            batch=batch,
            itemsize=itemsize,
            a_transposed=int(a.is_transposed),
            b_transposed=int(b.is_transposed),
            a_off_line=int(a.pieces[0].leading_stride * itemsize % 128 != 0),
            b_off_line=int(b.pieces[0].leading_stride * itemsize % 128 != 0),
            epilogue_instructions=int(instructions),
            least_bytes=int(analysis.factor_bytes + other_bytes),
            multiprocessors=multiprocessors,
            demands=Demands.of(analysis),
        )

    @staticmethod
    def among(features: Features) -> Costs:
        own = {each.name: features[each.name] for each in fields(Costs)[:-1]}
        return Costs(**own, demands=Demands.among(features))

    @property
    def tiles(self) -> Tiles:
        return tiles_for(Grouped(self.demands.grouped), bool(self.demands.summing))

    @cached_property
    def by_rule(self) -> tuple[float, CutlassConfig]:
        """The estimated microseconds of the rule's configuration, and that configuration."""
        return self.ranked(self.tiles.by_rule)[0]

    def ranked(self, tiles: Sequence[Tile]) -> list[tuple[float, CutlassConfig]]:
        """The configurations of these tiles, each with its microseconds, the fastest first."""
        return sorted(((self.estimate(t), t) for t in self._configs(tiles)), key=lambda e: e[0])

    def _configs(self, tiles: Sequence[Tile]) -> Iterator[CutlassConfig]:
        gathered = self.demands.gathered
        for tile in (each for each in tiles if not gathered or each.suits_gathering(gathered - 1)):
            for is_swapped in (False, True)[: 1 + (self.m < self.n or self.demands.along_m)]:
                count = self.blocks(CutlassConfig(tile, is_swapped, 1))
                most = min(self.steps(tile) // 2, 3 * self.multiprocessors // count)
                for splits in (n for n in SPLITS if n <= max(most, 1)):
                    if self.demands.why_no_cutlass_tile(tile, is_swapped, splits) is None:
                        yield CutlassConfig(tile, is_swapped, splits)

    def steps(self, tile: Tile) -> int:
        return tile.steps(self.k * self.itemsize)

    def blocks(self, config: CutlassConfig) -> int:
        """The tiles to compute, over all batches and splits, rounded up to whole clusters."""
        tile, (m, n) = config.tile, (self.n, self.m) if config.is_swapped else (self.m, self.n)
        down = round_up(ceil_div(m, tile.tile_m), tile.cluster_m)
        across = round_up(ceil_div(n, tile.tile_n), tile.cluster_n)
        if self.demands.grouped == Grouped.ROWS:  # each group ends halfway through a cluster's rows
            down = max(m * self.batch // tile.tile_m + self.batch * tile.cluster_m // 2, self.batch)
            return down * across
        return down * across * self.batch * config.splits

    def _row_bytes(self, is_transposed: int, is_off_line: int, side: int, tile: Tile) -> float:
        """The effective bytes in one row of a stage. TMA is fastest on whole 128-byte lines."""
        is_short = is_transposed and side * self.itemsize % 128 != 0
        return 2 * tile.tile_k * (_OFF_LINE if is_off_line else 1) * (_SHORT if is_short else 1)

    def estimate(self, config: CutlassConfig) -> float:
        """The estimated time of a configuration, in microseconds."""
        tile, a = config.tile, (self.m, self.a_transposed, self.a_off_line)
        b = (self.n, self.b_transposed, self.b_off_line)
        a, b = (b, a) if config.is_swapped else (a, b)
        count, steps = self.blocks(config), ceil_div(self.steps(tile), config.splits)
        waves, is_split = ceil_div(count, self.multiprocessors), config.splits > 1
        row_a = self._row_bytes(*a[1:], tile.tile_m, tile)
        row_b = self._row_bytes(*b[1:], tile.tile_n, tile)
        step = overlapped(
            _SHARPNESS,
            _STEP + _MULTIPLY * tile.tile_m * max(tile.tile_n, _NARROWEST) * tile.tile_k,
            _BLOCK_BYTE * (tile.tile_m * row_a + tile.tile_n * row_b),
        )
        is_apart = self.demands.is_apart_in_cutlass(tile, config.is_swapped, config.splits)
        work = _STORE if is_split else _INSTRUCTION * self.epilogue_instructions * (not is_apart)
        is_transposed = config.is_swapped != bool(self.demands.along_m)
        epilogue = tile.tile_m * tile.tile_n * (_STORE + _TRANSPOSE * is_transposed + work)
        between = epilogue * (_UNHIDDEN if tile.schedule == PINGPONG else 1)
        from_cache = min(tile.tile_m, a[0]) * row_a / tile.cluster_n
        from_cache += min(tile.tile_n, b[0]) * row_b / tile.cluster_m
        picoseconds = epilogue + overlapped(
            _SHARPNESS,
            waves * steps * step + (waves - 1) * between,
            _CACHE_BYTE * count * steps * from_cache,
            _MEMORY_BYTE * self.least_bytes,
        )
        if is_split:
            picoseconds += _PARTIAL_BYTE * 4 * config.splits * self.m * self.n * self.batch
        fixed = _CLUSTER * (tile.cluster_m * tile.cluster_n > 1) + _SECOND_LAUNCH * is_split
        fixed += self.demands.microseconds(is_apart, config.splits)
        return _LAUNCH + fixed + picoseconds / 1e6


@functools.lru_cache(maxsize=16)
def costs_of(problem: Problem) -> Costs:
    own, multiprocessors = analyze(problem.fusion), problem.target.multiprocessors
    return Costs.of(
        support.staged(problem), own.epilogue_instructions, own.epilogue_bytes, multiprocessors
    )


def estimate(problem: Problem) -> float:
    """The estimated microseconds of the rule's configuration, with any copies that it needs."""
    return costs_of(problem).by_rule[0] + _copying_us(problem)


def _copying_us(problem: Problem) -> float:
    analysis, copies = analyze(problem.fusion), support.staging(problem.fusion).copies
    read = sum(map(analysis.source_bytes, support.unreadable_operands(analysis)))
    written = sum(each.distinct_bytes for each in copies)
    return len(copies) * _COPY_US + (read + written) / launches.BYTES_A_US


def features(problem: Problem) -> Features:
    costs = costs_of(problem)
    own = {each.name: getattr(costs, each.name) for each in fields(Costs)[:-1]}
    return (
        own
        | dict(costs.demands.features)
        | {
            "shorter_side": min(costs.m, costs.n),
            "multiplications": costs.m * costs.n * costs.k * costs.batch,
            "rule_ns": round(1000 * estimate(problem)),
            "copying_ns": round(1000 * _copying_us(problem)),
        }
    )


def filling(accumulators: int, area: int, blocks: int, multiprocessors: int) -> dict[str, float]:
    """The candidate features for how well the result fills its tiles, and the tiles the GPU."""
    return {
        "busy_share": accumulators / (blocks * area),
        "blocks_per_sm": blocks / multiprocessors,
        "wave_share": blocks / multiprocessors / ceil_div(blocks, multiprocessors),
    }


def overlapped(sharpness: float, *costs: float) -> float:
    """The total of costs that overlap only in part: a p-norm, between their sum and maximum."""
    return math.pow(sum(math.pow(cost, sharpness) for cost in costs), 1 / sharpness)
