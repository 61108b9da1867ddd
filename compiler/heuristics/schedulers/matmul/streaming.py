"""The rule for a matmul of few rows, whose time is that of streaming its weights from memory.

Such matmuls come in chains, as in decoding, and lose most between one kernel and the next. So each
fills its pipeline while the one before it still runs. The tiles here were chosen in whole decoding
steps on an H100: timed alone, as the cost model and the learned defaults were, that does not show.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from compiler.codegen.matmul.mma.feeds import Feed, Route
from compiler.codegen.matmul.mma.kernel import WeightStream
from compiler.codegen.matmul.mma.tiles import Tile
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.schedulers.matmul import mma_costs, support
from compiler.heuristics.schedulers.matmul.analysis import Analysis, analyze
from compiler.heuristics.schedulers.matmul.mma_costs import MmaConfig
from compiler.ir.sizes import round_up, typical

_FEW_ROWS, _MOST_FOR_THE_RULE = 64, 16
_LEAST_BYTES = 2**20  # of the weights, for the rule
_SHORT_BYTES = 2**16  # of the weights that one block streams
_LEAST_BUSY = 0.64  # the share of the multiprocessors that it takes to keep memory busy
_SHORT_TILE = Tile(16, 8, 512, 16, 8, 64, 3)
# Stages under 24 KB of weights, or lines under 256 bytes, are slower on all but short streams.
_TILES = (
    Tile(32, 8, 512, 32, 8, 64, 3),
    Tile(48, 8, 256, 48, 8, 32, 5),
    Tile(64, 8, 256, 32, 8, 64, 4),
    Tile(96, 8, 128, 48, 8, 32, 5),
    Tile(128, 8, 128, 32, 8, 64, 4),
    Tile(160, 8, 128, 32, 8, 64, 4),
    Tile(192, 8, 128, 48, 8, 64, 3),
    Tile(224, 8, 128, 32, 8, 64, 3),
    Tile(256, 8, 128, 32, 8, 64, 3),
)
_BYTE_TILES = (
    Tile(32, 8, 512, 32, 8, 64, 4),
    Tile(48, 8, 512, 16, 8, 128, 3),
    Tile(128, 8, 256, 32, 8, 64, 4),
)
# For 4-bit weights. A warp that takes less than a group of 128 spends too long on its scales.
_NIBBLE_TILES = (
    Tile(32, 8, 1024, 32, 8, 128, 3),
    Tile(48, 8, 1024, 48, 8, 128, 3),
    Tile(64, 8, 512, 32, 8, 128, 3),
    Tile(96, 8, 512, 32, 8, 128, 3),
    *(Tile(rows, 8, 512, 32, 8, 256, 3) for rows in (128, 160, 192, 224)),
    Tile(256, 8, 256, 32, 8, 256, 3),
)
_NIBBLE_ACROSS_TILES = (
    Tile(64, 8, 1024, 64, 8, 64, 2),
    Tile(128, 8, 1024, 64, 8, 128, 2),
    Tile(256, 8, 256, 64, 8, 128, 3),
)
_TILES_FOR = {
    Route.COPIED: (_SHORT_TILE, *_TILES),
    Route.BYTES: _BYTE_TILES,
    Route.NIBBLES: (_SHORT_TILE, *_NIBBLE_TILES),
    Route.NIBBLES_ACROSS: _NIBBLE_ACROSS_TILES,
}
_LONG = 8192  # from this K, a cluster's two blocks halve it, so that each reads less of the rows


def _weights_of(analysis: Analysis) -> Feed | None:
    """The large operand of a matmul of few rows, if it is copied from addresses that are fixed."""
    sizes = [typical(each.size) for each in analysis.matrices]
    if analysis.matmul.grouped or not min(sizes) <= _FEW_ROWS < max(sizes):
        return None
    weights = analysis.feeds[sizes.index(max(sizes))]
    if not weights.route.is_asynchronous:
        return None
    return None if any(each.address.lookups for each in weights.copied()[1]) else weights


@functools.lru_cache(maxsize=16)
def config_for(problem: Problem) -> MmaConfig | None:
    """The configuration that gives most multiprocessors one block each, if this rule applies."""
    if not problem.target.has_dependent_launch or problem.target.arch is None:
        return None
    if support.why_no_mma(problem) or support.is_alone(problem):
        return None
    weights = _weights_of(analysis := analyze(problem.fusion))
    if not weights or weights.route not in _TILES_FOR:
        return None
    if not (has_nibbles := weights.route.bits == 4) and weights.matrix.is_transposed:
        return None
    costs, size = mma_costs.costs_of(problem), analysis.source_bytes(weights.matrix)
    rows = int(min(costs.a.size, costs.b.size))
    if rows > _MOST_FOR_THE_RULE or size < _LEAST_BYTES or costs.batch > 1:
        return None
    if weights.route is Route.BYTES and costs.k >= _LONG:
        return None  # the learned tiles, in more blocks, are up to 10% faster with groups of scales
    for cluster in (2, 1) if has_nibbles and costs.k >= _LONG else (1, 2):
        for tile in _TILES_FOR[weights.route]:
            own = replace(tile, tile_n=round_up(rows, 8), warp_n=round_up(rows, 8))
            config = MmaConfig(own, weights is analysis.feeds[1], cluster=cluster)
            blocks = int(costs.blocks(config))
            fills = _LEAST_BUSY <= blocks / costs.multiprocessors <= 1
            suits = tile is not _SHORT_TILE or size <= blocks * _SHORT_BYTES
            if (
                fills
                and suits
                and not (costs.is_apart(config) or mma_costs.why_unfit(problem, config))
            ):
                return config
    return None


def stream_of(analysis: Analysis, config: MmaConfig, target: Target) -> WeightStream | None:
    """How a kernel with any configuration streams its weights, if the matmul has few rows."""
    if not (target.has_dependent_launch and (weights := _weights_of(analysis))):
        return None
    matmul = analysis.matmul
    blocks = config.blocks(typical(matmul.m), typical(matmul.n), typical(matmul.batch))
    size, is_one_wave = analysis.source_bytes(weights.matrix), blocks <= target.multiprocessors
    # Blocks that start early go wherever there is room, and two on one multiprocessor would take
    # far longer than the rest.
    keeps_apart = is_one_wave and size > blocks * _SHORT_BYTES
    least_shared_bytes = target.shared_bytes // 2 + 1024 if keeps_apart else 0
    return WeightStream(weights.matrix.place, is_one_wave, least_shared_bytes)
