"""`kernel=mma`: the generated tensor-core kernel, which needs no alignment and takes prologues."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import astuple, fields

from compiler.codegen.matmul import rewrites
from compiler.codegen.matmul.epilogue import instruction_count
from compiler.codegen.matmul.mma.feeds import Route
from compiler.codegen.matmul.mma.kernel import Mma, generate_mma
from compiler.codegen.matmul.mma.tiles import Tile
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features, Implementation
from compiler.heuristics.schedulers.matmul import launches
from compiler.heuristics.schedulers.matmul.analysis import Analysis, analyze
from compiler.heuristics.schedulers.matmul.cutlass_costs import SPLITS, filling
from compiler.heuristics.schedulers.matmul.mma_costs import CLUSTERS, TILES, Costs, MmaConfig, Side
from compiler.heuristics.space import Knob, Params, every_combination, why_out_of_range
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, operations_for
from compiler.ir.replay import extract
from compiler.ir.sizes import ceil_div

NAME = "mma"
KNOBS = (
    Knob("kernel", (NAME,)),
    Knob("tile_m", tuple(range(16, 257, 16))),
    Knob("tile_n", tuple(range(8, 257, 8))),
    Knob("tile_k", (16, 32, 64, 128, 256, 512)),
    Knob("warp_m", tuple(range(16, 161, 16))),
    Knob("warp_n", tuple(range(8, 161, 8))),
    Knob("warp_k", (16, 32, 64, 128)),
    Knob("stages", (2, 3, 4, 5, 6, 7, 8)),
    Knob("swap_operands", (0, 1)),
    Knob("split_k", SPLITS),
    Knob("cluster_k", CLUSTERS),
)
MOST_ON_HOST = 2**28  # multiplications, which take it about a second
_TILE_KNOBS = [field.name for field in fields(Tile)]
_MOST_SEARCHED, _DIVISIONS_SEARCHED, _MOST_SLOWDOWN = 10, 2, 1.4


def why_unusable(problem: Problem) -> str | None:
    matmul, target = analyze(problem.fusion).matmul, problem.target
    if not matmul.dtype.is_float16:
        return f"the generated kernel takes float16 and bfloat16, and not {matmul.dtype.value}"
    if not target.has_mma:
        return f"the generated kernel needs sm_80 or later, and this is {target.name}"
    if target.arch is None and matmul.multiplications > MOST_ON_HOST:
        return "the host runs the generated kernel on at most 2^28 multiplications"
    return None


def why_invalid(problem: Problem, params: Params) -> str | None:
    if reason := why_unusable(problem):
        return reason
    return _why_unfit(problem, _config(params))


def _why_unfit(problem: Problem, config: MmaConfig) -> str | None:
    costs, target, tile = _costs(problem), problem.target, config.tile
    if reason := tile.why_invalid():
        return reason
    if reason := target.why_no_cluster(config.cluster):
        return reason
    if (size := costs.shared_bytes(config)) > target.shared_bytes:
        return f"this tile takes {size:,} bytes of shared memory, and {target.shared_bytes:,} fit"
    right = costs.sides(config)[1]
    if right.route == Route.BYTES and right.is_transposed and tile.tile_n % 16:
        return "8-bit elements are copied 16 at a time, so tile_n must be a multiple of 16"
    return "the grid would have 2^31 blocks or more" if costs.blocks(config) >= 2**31 else None


@functools.lru_cache(maxsize=16)
def _ranked(problem: Problem) -> list[tuple[float, MmaConfig]]:
    """With each one's microseconds, the fastest first."""
    costs = _costs(problem)
    wholes = (MmaConfig(tile, is_swapped) for tile in TILES for is_swapped in costs.orientations)
    configs = (
        config
        for whole in wholes
        if _why_unfit(problem, whole) is None
        for config in costs.divisions(whole, problem.target.cluster_limit)
    )
    return sorted(((costs.estimate(each), each) for each in configs), key=lambda each: each[0])


def default(problem: Problem) -> Params:
    return _params(_ranked(problem)[0][1])


def estimate(problem: Problem) -> float:
    """The rule's microseconds."""
    return _ranked(problem)[0][0]


def complete(problem: Problem, manual: Params) -> Params:
    """The fastest that has these values. A tile that is set by hand is not swapped or split."""
    points: list[Params] = [{**_params(MmaConfig(tile, False)), **manual} for tile in TILES]
    if why_unusable(problem) or why_out_of_range(KNOBS, points[0]):
        return points[0]
    if manual.keys() == {"kernel"}:
        return default(problem)
    fitting = [point for point in points if not why_invalid(problem, point)]
    fitting = fitting or [p for p in _with_any_warps(points, manual) if not why_invalid(problem, p)]
    costs = _costs(problem)
    return min(fitting, key=lambda point: costs.estimate(_config(point)), default=points[0])


def _with_any_warps(points: list[Params], manual: Params) -> Iterator[Params]:
    for point in points:
        warps = []
        for knob in (knob for knob in KNOBS if knob.name.startswith("warp")):
            size = int(point[knob.name.replace("warp", "tile")])
            warps.append(Knob(knob.name, tuple(n for n in knob.values if size % int(n) == 0)))
        for others in every_combination((*warps, Knob("stages", (point["stages"], 2)))):
            yield {**point, **others, **manual}


def shortlist(problem: Problem) -> list[Params]:
    """The likeliest first."""
    chosen: list[MmaConfig] = []
    for time, config in _ranked(problem):
        alike = sum((t.tile, t.is_swapped) == (config.tile, config.is_swapped) for t in chosen)
        if time > _MOST_SLOWDOWN * estimate(problem) or len(chosen) == _MOST_SEARCHED:
            break
        if alike < _DIVISIONS_SEARCHED:
            chosen.append(config)
    return list(map(_params, chosen))


def features(problem: Problem) -> Features:
    """Those beyond CUTLASS's."""
    analysis, found = analyze(problem.fusion), dict[str, int]()
    for name, matrix, feed in zip("ab", analysis.matrices, analysis.feeds, strict=True):
        work = instruction_count(operations_for([matrix.tensor])) + matrix.has_prologue
        found |= {f"{name}_route": int(feed.route), f"{name}_instructions": work}
        found[f"{name}_bytes"] = analysis.source_bytes(matrix)
    return found


@functools.lru_cache(maxsize=16)
def _costs(problem: Problem) -> Costs:
    analysis = analyze(problem.fusion)
    matmul = analysis.matmul
    known = {
        **features(problem),
        "m": matmul.m,
        "n": matmul.n,
        "k": matmul.k,
        "batch": matmul.batch,
        "a_transposed": matmul.a.is_transposed,
        "b_transposed": matmul.b.is_transposed,
        "epilogue_instructions": analysis.epilogue_instructions,
        "multiprocessors": problem.target.multiprocessors,
    }
    return _costs_of(known)


def _costs_of(known: Features) -> Costs:
    names = ("transposed", "route", "instructions", "bytes")
    a, b = (
        Side(known[size], *(known[f"{side}_{name}"] for name in names))
        for side, size in ("am", "bn")
    )
    return Costs(a, b, *(known[field.name] for field in fields(Costs)[2:]))


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    costs, config = _costs_of(features), _config(params)
    area, parts = config.tile.tile_m * config.tile.tile_n, config.splits * config.cluster
    accumulators = costs.a.size * costs.b.size * costs.batch * parts
    return {
        "estimate/rule": 1000 * costs.estimate(config) / features["rule_ns"],
        "tile_area": area,
        "steps": ceil_div(ceil_div(costs.k, config.tile.tile_k), parts),
        **filling(accumulators, area, costs.blocks(config), costs.multiprocessors),
    }


def schedule(problem: Problem, params: Params) -> Implementation:
    config, target = _config(params), problem.target
    analysis = Analysis.of(extract(problem.fusion.inputs, problem.fusion.outputs))
    fusion, matmul, splits = analysis.fusion, analysis.matmul, config.splits
    accumulators = rewrites.accumulators_like(
        analysis.result, DataType.Float, splits, analysis.along_m
    )
    after = rewrites.after_accumulators(fusion, analysis.operation, accumulators, adds_bias=True)
    own = after if splits == 1 else launches.storing(fusion, accumulators)
    a, b = analysis.feeds
    a.insert_loads()
    b.insert_loads()
    mma = Mma(
        fusion=fusion,
        matmul=matmul.swapped() if config.is_swapped else matmul,
        feeds=(b, a) if config.is_swapped else (a, b),
        after=own,
        orientation=analysis.orientation(splits, config.is_swapped),
        tile=config.tile,
        splits=splits,
        cluster=config.cluster,
        is_dependent_launch=target.has_clusters,  # both came with Hopper
    )
    if splits == 1:
        return generate_mma(mma, fusion)
    first = generate_mma(mma, Fusion(fusion.inputs, own.outputs))
    return launches.adding_splits(fusion, first, after, target)


def _params(config: MmaConfig) -> Params:
    values = (NAME, *astuple(config.tile), int(config.is_swapped), config.splits, config.cluster)
    return dict(zip((knob.name for knob in KNOBS), values, strict=True))


def _config(params: Params) -> MmaConfig:
    *sizes, is_swapped, splits, cluster = (int(params[knob.name]) for knob in KNOBS[1:])
    return MmaConfig(Tile(*sizes), bool(is_swapped), splits, cluster)
