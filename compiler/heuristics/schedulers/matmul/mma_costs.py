"""The cost model of the generated matmul kernel, which estimates its time for each tiling."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

from compiler.codegen.matmul.epilogue import instruction_count
from compiler.codegen.matmul.mma.feeds import Feed, Route
from compiler.codegen.matmul.mma.kernel import shared_bytes
from compiler.codegen.matmul.mma.tiles import Tile
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import Features
from compiler.heuristics.schedulers.matmul.analysis import analyze
from compiler.heuristics.schedulers.matmul.cutlass_costs import SPLITS, overlapped
from compiler.heuristics.schedulers.matmul.demands import Demands
from compiler.heuristics.schedulers.matmul.norms import rows_at_once
from compiler.ir.graph import Operation, as_tensor, operations_for
from compiler.ir.sizes import ceil_div, reserve, round_up, typical

# The rule and the tuner choose among `TILES`. Any valid tile can be set by hand.
_FOR_FEW_COLUMNS = (
    Tile(16, 8, 512, 16, 8, 128, 3),
    Tile(32, 8, 256, 16, 8, 64, 4),
    Tile(32, 8, 512, 32, 8, 64, 3),
    Tile(48, 8, 256, 16, 8, 64, 4),
    Tile(64, 8, 128, 16, 8, 64, 4),
    Tile(64, 8, 128, 32, 8, 64, 4),
    Tile(64, 8, 256, 32, 8, 64, 4),
    Tile(128, 8, 128, 32, 8, 64, 4),
)
TILES = (
    Tile(64, 64, 64, 32, 32, 32, 4),
    *(replace(tile, tile_n=n, warp_n=n) for n in (8, 16, 32) for tile in _FOR_FEW_COLUMNS),
    Tile(16, 16, 256, 16, 16, 64, 3),
    Tile(32, 32, 32, 16, 16, 32, 2),
    Tile(32, 32, 128, 32, 32, 32, 3),
    Tile(64, 32, 128, 32, 32, 32, 4),
    Tile(64, 48, 128, 32, 48, 64, 4),
    Tile(64, 64, 64, 32, 32, 64, 4),
    Tile(64, 64, 128, 32, 64, 64, 4),
    Tile(64, 64, 256, 32, 64, 64, 3),
    Tile(96, 64, 128, 48, 64, 32, 4),
    Tile(128, 64, 64, 64, 32, 64, 4),
    Tile(128, 64, 128, 32, 64, 64, 4),
    Tile(128, 64, 128, 64, 64, 64, 4),
    Tile(96, 160, 64, 48, 40, 64, 4),
    Tile(144, 96, 64, 48, 48, 64, 3),
    Tile(144, 128, 64, 48, 64, 64, 4),
    Tile(128, 128, 32, 64, 64, 32, 4),
    Tile(128, 128, 64, 16, 128, 64, 4),
    Tile(128, 128, 64, 64, 32, 64, 4),
    Tile(128, 256, 32, 64, 64, 32, 4),
    Tile(128, 256, 64, 64, 64, 64, 3),
    Tile(256, 128, 32, 64, 64, 32, 4),
)
_FOR_NIBBLES = (
    *(Tile(m, n, 512, 32, n, 128, 3) for m in (32, 64, 128) for n in (8, 16, 32)),
    Tile(96, 64, 256, 48, 64, 64, 3),
    Tile(128, 64, 256, 32, 64, 128, 4),
)
_FOR_NIBBLES_ACROSS = tuple(
    Tile(m, n, k, 64, n, 128, 3)
    for m, k in ((64, 512), (128, 512), (256, 256))
    for n in (8, 16, 32)
)
_FOR_ROUTES = {Route.NIBBLES: _FOR_NIBBLES, Route.NIBBLES_ACROSS: _FOR_NIBBLES_ACROSS}
CLUSTERS = (1, 2, 3, 4, 6, 8)

# Fitted to timings on an H100. The first four are microseconds, and the other times picoseconds.
_LAUNCH, _WAVE, _CLUSTER, _SECOND_LAUNCH = 0.923, 1.26, 0.615, 0.994
_MULTIPLY, _FRAGMENT = 0.228, 12.2  # for each multiplication, and each element that a warp loads
_BYTE, _COMPUTED = 11.5, 50.3  # for each element, by its `Route`
_MISALIGNED, _INSTRUCTION = 38.5, 5.21  # for each element, and each prologue instruction
_CROSSWISE_BYTE, _SPILL = 1.86, 0.00963  # factors: transposed bytes, and each spilled register
_BARRIER, _COPY_WAIT, _LOAD_WAIT = 2_940, 315_000, 335_000  # for each step along K
_LONE_WARP = 4.51  # how many times slower one warp is than a whole multiprocessor
# For each byte that is read from L2, moved to or from memory, or part of a partial sum.
_CACHE_BYTE, _MEMORY_BYTE, _PARTIAL_BYTE = 0.0656, 0.33, 0.27
_ALL_REDUCE, _EPILOGUE = 97.6, 10.4  # for each element of a tile
_SHARPNESS = 2.21  # the exponent of `overlapped`
# The multiprocessors in a GPC, and the share of them that are in whole GPCs.
_GROUP, _GROUPED_SHARE = 16, 0.91
_NORM = 0.7  # about the microseconds of a norm's loads and all-reduce, for each round of its rows
_SCRATCH_BYTES = 4096  # the most shared memory that those all-reduces take
_SHARED_BYTES, _REGISTERS = 227 * 1024, 2**16  # of a multiprocessor


@dataclass(frozen=True)
class MmaConfig:
    """A tile, and how the matmul is oriented and divided along K.

    The parts of K are added by a cluster or by a second launch, and never by atomics. So the order
    of the additions is fixed, and there is no counter to clear.
    """

    tile: Tile
    is_swapped: bool
    splits: int = 1  # the parts of K that a second launch adds up
    cluster: int = 1  # the parts of each split, which the blocks of a cluster add up

    def blocks(self, m: int, n: int, batch: int) -> int:
        """The blocks that it takes for a matmul of these sizes, which are those before any swap."""
        rows, columns = (n, m) if self.is_swapped else (m, n)
        tiles = ceil_div(rows, self.tile.tile_m) * ceil_div(columns, self.tile.tile_n)
        return tiles * batch * self.splits * self.cluster


@dataclass(frozen=True)
class Side:
    """What the cost model knows of one operand."""

    size: int  # M for A, and N for B
    is_transposed: int
    route: int  # a `Route`
    instructions: int  # of its prologue, for each element
    bytes: int  # of the tensors that it is read or computed from


@dataclass(frozen=True)
class Costs:
    """The cost model for one problem. It is made from features, so it also works on records."""

    a: Side
    b: Side
    k: int
    batch: int
    epilogue_instructions: int
    multiprocessors: int
    demands: Demands

    def is_apart(self, config: MmaConfig) -> bool:
        division = config.is_swapped, config.splits, config.cluster
        return self.demands.is_apart_in_mma(config.tile, *division, self.b.route)

    @property
    def orientations(self) -> tuple[bool, ...]:
        """The values of `is_swapped` to consider. Operands are swapped only if M is less than N."""
        return (False, True)[: 1 + (self.a.size < self.b.size)]

    def sides(self, config: MmaConfig) -> tuple[Side, Side]:
        return (self.b, self.a) if config.is_swapped else (self.a, self.b)

    def shared_bytes(self, config: MmaConfig) -> int:
        left, right = self.sides(config)
        return shared_bytes(config.tile, Route(left.route), Route(right.route), self.resident_bytes)

    @property
    def resident(self) -> Side | None:
        """The operand that each block computes into shared memory, if there is one."""
        return next((each for each in (self.a, self.b) if each.route == Route.RESIDENT), None)

    @property
    def resident_bytes(self) -> int:
        """The shared memory for that operand, and for its norm's all-reduces."""
        return 2 * reserve(self.resident.size * self.k) + _SCRATCH_BYTES if self.resident else 0

    def blocks(self, config: MmaConfig) -> int:
        return config.blocks(self.a.size, self.b.size, self.batch)

    def divisions(self, whole: MmaConfig, cluster_limit: int) -> Iterator[MmaConfig]:
        """Ways to divide K that give each multiprocessor about one, two or three blocks.

        `whole` is the configuration with K undivided, which comes first.
        """
        blocks, steps = self.blocks(whole), ceil_div(self.k, whole.tile.tile_k)
        found = {(1, 1): None}
        for wanted in (min(n * self.multiprocessors // blocks, steps // 2) for n in (1, 2, 3)):
            for cluster in (n for n in CLUSTERS if n <= min(wanted, cluster_limit)):
                splits = max(n for n in SPLITS if n * cluster <= wanted)
                if cluster <= 2 or splits == 1:
                    found[splits, cluster] = None
        return (MmaConfig(whole.tile, whole.is_swapped, *each) for each in found)

    def estimate(self, config: MmaConfig) -> float:
        """The estimated time of a configuration, in microseconds."""
        tile, (left, right), blocks = config.tile, self.sides(config), self.blocks(config)
        step, waiting, occupancy = _step(tile, left, right, self.resident_bytes)
        steps = ceil_div(ceil_div(self.k, tile.tile_k), config.splits * config.cluster)
        usable = self.multiprocessors
        if config.cluster > 2:  # a cluster must fit into one GPC
            places = _GROUP * occupancy
            usable = round(usable * _GROUPED_SHARE * (1 - places % config.cluster / places)) or 1
        per_sm = ceil_div(blocks, usable)  # the blocks on the busiest multiprocessor
        waves, area = ceil_div(per_sm, occupancy), tile.tile_m * tile.tile_n
        warps = min(per_sm, occupancy) * tile.threads // 32
        step *= round_up(warps, 4) / warps  # a multiprocessor has four warp schedulers

        work = _EPILOGUE * self.epilogue_instructions * (config.splits == 1)
        finish = area * (work / config.cluster + _ALL_REDUCE * tile.slices)
        from_cache = left.bytes * ceil_div(right.size, tile.tile_n)
        from_cache += right.bytes * ceil_div(left.size, tile.tile_m)
        results = left.size * right.size * self.batch
        norm, rounds = 0.0, 0
        if own := self.resident:
            norm = own.size * self.k * own.instructions * _INSTRUCTION
            rounds = ceil_div(own.size, rows_at_once(own.size, tile.threads))
        picoseconds = finish + overlapped(
            _SHARPNESS,
            per_sm * (steps * step + norm) + (per_sm - 1) * finish,
            waves * steps * waiting,
            _CACHE_BYTE * from_cache,
            _MEMORY_BYTE * (left.bytes + right.bytes + 2 * results),
        )
        fixed = _LAUNCH + waves * (_WAVE + _CLUSTER * (config.cluster > 1) + _NORM * rounds)
        if config.splits > 1:
            fixed += _SECOND_LAUNCH
            picoseconds += _PARTIAL_BYTE * 4 * config.splits * results
        return (
            fixed
            + self.demands.microseconds(self.is_apart(config), config.splits)
            + picoseconds / 1e6
        )


def why_unfit(problem: Problem, config: MmaConfig) -> str | None:
    """Why a configuration is not valid for this problem, or None."""
    costs, target, tile = costs_of(problem), problem.target, config.tile
    if reason := tile.why_invalid():
        return reason
    if reason := target.why_no_cluster(config.cluster):
        return reason
    if (size := costs.shared_bytes(config)) > target.shared_bytes:
        return f"this tile takes {size:,} bytes of shared memory, and {target.shared_bytes:,} fit"
    left, right = costs.sides(config)
    for side, name in ((left, "warp_m"), (right, "warp_n")):
        if side.route == Route.NIBBLES_ACROSS and getattr(tile, name) % 64:
            return f"each of 8 threads takes a word of 8 rows, so {name} must be a multiple of 64"
    if Route.NIBBLES in (costs.a.route, costs.b.route) and tile.warp_k < 32:
        return "4-bit elements are unpacked 32 of K at a time, so warp_k must be at least that"
    if Route(right.route).is_packed and right.is_transposed and tile.tile_n % 16:
        return "8-bit elements are copied 16 at a time, so tile_n must be a multiple of 16"
    return "the grid would have 2^31 blocks or more" if costs.blocks(config) >= 2**31 else None


@functools.lru_cache(maxsize=16)
def ranked(problem: Problem) -> list[tuple[float, MmaConfig]]:
    """The valid configurations, each with its microseconds, the fastest first."""
    costs = costs_of(problem)
    tiles = TILES + _FOR_ROUTES.get(Route(max(costs.a.route, costs.b.route)), ())
    wholes = (MmaConfig(tile, is_swapped) for tile in tiles for is_swapped in costs.orientations)
    configs = (
        config
        for whole in wholes
        if why_unfit(problem, whole) is None
        for config in costs.divisions(whole, problem.target.cluster_limit)
    )
    return sorted(((costs.estimate(each), each) for each in configs), key=lambda each: each[0])


def estimate(problem: Problem) -> float:
    """The estimated microseconds of the configuration that the rule picks."""
    return ranked(problem)[0][0]


def features(problem: Problem) -> Features:
    """The features that this cost model needs, beyond those of `cutlass_costs`."""
    analysis, found = analyze(problem.fusion), dict[str, int]()
    for name, matrix, feed in zip("ab", analysis.matrices, analysis.feeds, strict=True):
        work = instruction_count(_for_each_element(feed)) + matrix.has_prologue
        found |= {f"{name}_route": int(feed.route), f"{name}_instructions": work}
        found[f"{name}_bytes"] = analysis.source_bytes(matrix)
    return found


def _for_each_element(feed: Feed) -> list[Operation]:
    """A prologue's ops, less those that a norm does once for a row, or that take a word apart."""
    operand = feed.matrix.tensor
    operations = operations_for([operand])
    if feed.route is not Route.RESIDENT and feed.route.bits > 4:
        return operations
    size = typical(operand.size)
    return [
        op for op in operations if op.is_reduction or typical(as_tensor(op.output).size) == size
    ]


@functools.lru_cache(maxsize=16)
def costs_of(problem: Problem) -> Costs:
    analysis = analyze(problem.fusion)
    matmul = analysis.matmul
    sizes = matmul.typical_sizes if matmul.grouped else (matmul.m, matmul.n, matmul.k, matmul.batch)
    known = {
        **features(problem),
        **Demands.of(analysis).features,
        **dict(zip(("m", "n", "k", "batch"), sizes, strict=True)),
        "a_transposed": analysis.feeds[0].matrix.is_transposed,
        "b_transposed": analysis.feeds[1].matrix.is_transposed,
        "epilogue_instructions": analysis.epilogue_instructions,
        "multiprocessors": problem.target.multiprocessors,
    }
    return costs_from(known)


def costs_from(known: Features) -> Costs:
    names = ("transposed", "route", "instructions", "bytes")
    a, b = (
        Side(known[size], *(known[f"{side}_{name}"] for name in names))
        for side, size in ("am", "bn")
    )
    own = {each.name: known[each.name] for each in fields(Costs)[2:-1]}
    return Costs(a, b, **own, demands=Demands.among(known))


@functools.lru_cache(maxsize=8)
def _step(tile: Tile, left: Side, right: Side, resident_bytes: int) -> tuple[float, float, int]:
    """The cost of one step along K, and the occupancy.

    Returns a step's picoseconds on a busy multiprocessor, the same for a block that runs alone, and
    how many blocks fit on a multiprocessor.
    """
    down, across = tile.tile_m // tile.warp_m, tile.tile_n // tile.warp_n
    loading = fragments = 0.0
    registers, wait = 36 + tile.accumulators + (tile.warp_m + tile.warp_n) // 2, 0.0
    for side, rows, readers in ((left, tile.tile_m, across), (right, tile.tile_n, down)):
        elements, prologue = rows * tile.tile_k, _INSTRUCTION * side.instructions
        fragments += _FRAGMENT * elements * readers
        is_computed = side.route == Route.COMPUTED
        if is_computed:
            loading += elements * (_COMPUTED + (prologue or _MISALIGNED))
            registers += 10 * ceil_div(elements, 8 * tile.threads)
        if side.route == Route.RESIDENT:
            loading += elements * _FRAGMENT
        if Route(side.route).is_packed:
            is_crosswise = side.is_transposed and side.route != Route.NIBBLES_ACROSS
            each = _BYTE * (_CROSSWISE_BYTE if is_crosswise else 1) + prologue
            loading += elements * readers * each
        wait = max(wait, _LOAD_WAIT if is_computed else _COPY_WAIT / (tile.stages - 1))

    multiplying = _MULTIPLY * tile.tile_m * tile.tile_n * tile.tile_k
    step = overlapped(_SHARPNESS, multiplying + loading, fragments)
    step *= 1 + _SPILL * max(registers - min(_REGISTERS // tile.threads, 255), 0)
    alone = overlapped(_SHARPNESS, _BARRIER + step * _LONE_WARP * 32 / tile.threads, wait)
    size = shared_bytes(tile, Route(left.route), Route(right.route), resident_bytes)
    room = _SHARED_BYTES // (size + 1024)
    return step, alone, max(min(room, _REGISTERS // (registers * tile.threads)), 1)
