"""`kernel=cutlass`: a CUTLASS mainloop, after a padding copy of what TMA cannot read."""

from __future__ import annotations

import functools
from dataclasses import asdict, fields, replace

from compiler.codegen.matmul import dataflow, rewrites
from compiler.codegen.matmul.operands import Matrix
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import NEEDS_BUILD, CandidateFeatures, Features, Implementation
from compiler.heuristics.schedulers.matmul import launches
from compiler.heuristics.schedulers.matmul.analysis import Analysis, analyze
from compiler.heuristics.schedulers.matmul.cutlass_costs import (
    RULE_TILES,
    SPLITS,
    TUNER_TILES,
    Costs,
    CutlassConfig,
    filling,
)
from compiler.heuristics.space import Knob, Params, why_out_of_range
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion
from compiler.ir.sizes import ceil_div
from compiler.matmul_cutlass import tma
from compiler.matmul_cutlass.gemm import RASTERS, Gemm
from compiler.matmul_cutlass.tiles import AS_MANY_AS_FIT, COOPERATIVE, PINGPONG, Tile

NAME, LIBRARY = "cutlass", "library"
KNOBS = (
    Knob("kernel", (NAME, LIBRARY)),
    Knob("tile_m", (64, 128, 192, 256)),
    Knob("tile_n", (16, 32, 64, 96, 128, 144, 160, 192, 224, 256)),
    Knob("tile_k", (64, 128, 256)),
    Knob("cluster_m", (1, 2)),
    Knob("cluster_n", (1, 2)),
    Knob("schedule", (COOPERATIVE, PINGPONG)),
    Knob("stages", (AS_MANY_AS_FIT, 2, 3, 4, 5, 6, 7, 8)),
    Knob("swap_operands", (0, 1)),
    Knob("split_k", SPLITS),
    Knob("raster", RASTERS),
    Knob("swizzle", (1, 2, 4, 8, 16)),
)
_TILE_KNOBS = [field.name for field in fields(Tile)]
_MAINLOOPS_SEARCHED, _SPLITS_SEARCHED, _MOST_SLOWDOWN = 6, 3, 1.3
_ORDERS = (("along_n", 1), ("along_n", 4), ("along_m", 4))
_COPY_US = 2.0


def _awkward(analysis: Analysis) -> list[Matrix]:
    return [each for each in analysis.matrices if tma.why_not_in_place(analysis.matmul, each)]


@functools.lru_cache(maxsize=16)
def _staging(fusion: Fusion) -> launches.Staging:
    analysis = analyze(fusion)
    copies = {each.place: launches.padded(each) for each in _awkward(analysis)}
    return launches.Staging.of(analysis.fusion, copies)


def _staged(problem: Problem) -> Analysis:
    staging = _staging(problem.fusion)
    return analyze(staging.rest if staging.copies else problem.fusion)


def why_not_hopper(problem: Problem) -> str | None:
    if problem.target.arch == "sm_90a":
        return None
    return f"the CUTLASS kernels need a Hopper GPU (sm_90a), and this is {problem.target.name}"


def why_unusable(problem: Problem) -> str | None:
    """Even after copies."""
    return why_not_hopper(problem) or tma.why_unreadable(_staged(problem).matmul)


def why_invalid(problem: Problem, params: Params) -> str | None:
    if params["kernel"] == NAME and (reason := why_unusable(problem)):
        return reason
    tile = _tile(params)
    if int(params["split_k"]) > (steps := _costs(problem).steps(tile)):
        return f"K is {steps} steps of this tile, too few for {params['split_k']} splits"
    blocks = tile.cluster_m * tile.cluster_n if params["kernel"] == NAME else 1
    return tile.why_invalid() or problem.target.why_no_cluster(blocks)


def default(problem: Problem) -> Params:
    return _params(_costs(problem).by_rule[1])


def complete(problem: Problem, manual: Params) -> Params:
    """A tile that is set by hand runs as it is, whatever the rule does with its own."""
    if not manual.keys() & _TILE_KNOBS:
        return {**default(problem), **manual}
    plain = [
        t for _, t in _costs(problem).ranked(RULE_TILES) if t == CutlassConfig(t.tile, False, 1)
    ]
    points = [{**_params(config), **manual} for config in plain]
    usable = (point for point in points if not why_out_of_range(KNOBS, point))
    return next((point for point in usable if not why_invalid(problem, point)), points[0])


def shortlist(problem: Problem) -> list[Params]:
    """The likeliest first. They need few mainloops, and the order of tiles needs no build."""
    costs = _costs(problem)
    best, by_rule = costs.by_rule
    configs, built = [by_rule], {(by_rule.tile, by_rule.is_swapped)}
    for estimate, config in costs.ranked(TUNER_TILES):
        wider = built | {(config.tile, config.is_swapped)}
        is_likely = estimate < _MOST_SLOWDOWN * best and len(wider) <= _MAINLOOPS_SEARCHED
        splits_tried = sum(
            (t.tile, t.is_swapped) == (config.tile, config.is_swapped) for t in configs
        )
        if is_likely and splits_tried < _SPLITS_SEARCHED and config != by_rule:
            configs, built = [*configs, config], wider
    points = [_params(config) for config in configs]
    if costs.least_bytes > problem.target.cache_bytes / 2:
        whole = [point for point in points if point["split_k"] == 1][:3]
        points += ({**point, "raster": r, "swizzle": s} for point in whole for r, s in _ORDERS)
    return points


def estimate(problem: Problem) -> float:
    """The rule's microseconds, with the copies."""
    return _costs(problem).by_rule[0] + _copying_us(problem)


def _copying_us(problem: Problem) -> float:
    analysis, copies = analyze(problem.fusion), _staging(problem.fusion).copies
    read = sum(map(analysis.source_bytes, _awkward(analysis)))
    written = sum(each.distinct_bytes for each in copies)
    return len(copies) * _COPY_US + (read + written) / launches.BYTES_A_US


@functools.lru_cache(maxsize=16)
def _costs(problem: Problem) -> Costs:
    matmul, own = _staged(problem).matmul, analyze(problem.fusion)
    multiprocessors = problem.target.multiprocessors
    return Costs.of(matmul, own.epilogue_instructions, own.epilogue_bytes, multiprocessors)


def features(problem: Problem) -> Features:
    costs = _costs(problem)
    return asdict(costs) | {
        "shorter_side": min(costs.m, costs.n),
        "multiplications": costs.m * costs.n * costs.k * costs.batch,
        "rule_ns": round(1000 * estimate(problem)),
        "copying_ns": round(1000 * _copying_us(problem)),
    }


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    costs = Costs(*(features[field.name] for field in fields(Costs)))
    tile, splits = _tile(params), int(params["split_k"])
    config = CutlassConfig(tile, bool(params["swap_operands"]), splits)
    accumulators = costs.m * costs.n * costs.batch * splits
    area, nanoseconds = tile.tile_m * tile.tile_n, 1000 * costs.estimate(config)
    return {
        NEEDS_BUILD: 1,
        "estimate/rule": (nanoseconds + features["copying_ns"]) / features["rule_ns"],
        "tile_area": area,
        "cluster": tile.cluster_m * tile.cluster_n,
        "steps": ceil_div(costs.steps(tile), splits),
        **filling(accumulators, area, costs.blocks(config), costs.multiprocessors),
    }


def schedule(problem: Problem, params: Params) -> Implementation:
    if params["kernel"] == LIBRARY:
        return launches.by_library(problem)
    analysis = _staged(problem)
    fusion, operation, matmul = analysis.fusion, analysis.operation, analysis.matmul
    tile, splits, is_swapped = _tile(params), int(params["split_k"]), bool(params["swap_operands"])

    # A linear's bias comes before the rounding. Where the wait for it is hidden, it is added at
    # once, so that the sums take half the registers and half the time to rearrange.
    is_hidden = splits == 1 and tile.schedule == PINGPONG and not is_swapped
    early_bias = dataflow.paired_bias(fusion, operation) if is_hidden else None
    is_rounded = splits == 1 and (len(operation.inputs) == 2 or early_bias is not None)
    dtype = analysis.result.dtype if is_rounded else DataType.Float
    accumulators = rewrites.accumulators_like(analysis.result, dtype, splits, analysis.along_m)
    after = rewrites.after_accumulators(
        fusion, operation, accumulators, adds_bias=early_bias is None
    )
    gemm = Gemm(
        fusion=fusion,
        matmul=matmul.swapped() if is_swapped else matmul,
        after=after,
        orientation=replace(analysis.orientation(splits, is_swapped), bias=early_bias),
        tile=tile,
        splits=splits,
        raster=str(params["raster"]),
        swizzle=int(params["swizzle"]),
        multiprocessors=problem.target.multiprocessors,
    )
    whole: Implementation = gemm
    if splits > 1:
        storing = launches.storing(fusion, accumulators)
        first = replace(gemm, fusion=Fusion(fusion.inputs, storing.outputs), after=storing)
        whole = launches.adding_splits(fusion, first, after, problem.target)
    return _staging(problem.fusion).before(whole, problem.target)


def _params(config: CutlassConfig) -> Params:
    order = {"raster": "auto", "swizzle": 8}
    division = {"swap_operands": int(config.is_swapped), "split_k": config.splits}
    return {"kernel": NAME, **asdict(config.tile), **division, **order}


def _tile(params: Params) -> Tile:
    m, n, k, cluster_m, cluster_n = (int(params[name]) for name in _TILE_KNOBS[:5])
    return Tile(m, n, k, cluster_m, cluster_n, str(params["schedule"]), int(params["stages"]))
