"""`kernel=cutlass`: a CUTLASS mainloop with our epilogue, after padding what TMA cannot read."""

from __future__ import annotations

import functools
from dataclasses import asdict, fields, replace

from compiler.codegen.matmul import dataflow
from compiler.codegen.matmul.epilogue import overwritable
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.scheduler import NEEDS_BUILD, CandidateFeatures, Features
from compiler.heuristics.schedulers.matmul import (
    cutlass_costs,
    launches,
    mma_costs,
    policy,
    support,
)
from compiler.heuristics.schedulers.matmul.analysis import Analysis, analyze
from compiler.heuristics.schedulers.matmul.cutlass_costs import (
    SPLITS,
    Costs,
    CutlassConfig,
    filling,
)
from compiler.heuristics.schedulers.matmul.demands import Demands
from compiler.heuristics.space import Knob, Params, Space, why_out_of_range
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion
from compiler.ir.operations import viewed
from compiler.ir.ops.matmuls import stored_operands
from compiler.ir.sizes import ceil_div, typical
from compiler.launch.program import Program
from compiler.matmul_cutlass.gemm import RASTERS, Gemm
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.matmul_cutlass.tiles import AS_MANY_AS_FIT, COOPERATIVE, PINGPONG, Tile
from compiler.passes import matmul_rewrites

NAME, KERNEL = support.NAME, support.CUTLASS
VERSION = support.VERSION
KNOBS = (
    Knob("kernel", (KERNEL, support.LIBRARY)),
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


def why_declined(problem: Problem) -> str | None:
    return support.why_no_kernel(problem) or support.why_no_cutlass(problem)


def space(problem: Problem) -> Space:
    has_prologue = analyze(problem.fusion).has_prologue

    def worth_trying() -> list[Params]:
        if support.why_cutlass_needs_copies(problem) is None:
            return _shortlist(problem)
        slowdown = cutlass_costs.estimate(problem) / mma_costs.estimate(problem)
        return policy.as_rivals(_shortlist(problem), slowdown)

    # CUTLASS needs a prologue's result in memory. The tuner may measure that, as a baseline, but
    # the shortlist is empty so that no model predicts it.
    return Space(
        KNOBS,
        constraint=functools.partial(_why_invalid, problem),
        shortlist=list if has_prologue else worth_trying,
        complete=functools.partial(_complete, problem),
        baselines=lambda: worth_trying()[:2] if has_prologue else [],
        mainloop=functools.partial(_mainloop, problem),
        is_preferred=policy.preferred_kernel(problem) == KERNEL,
    )


def _why_invalid(problem: Problem, params: Params) -> str | None:
    tile = _tile(params)
    matmul = support.staged(problem).matmul
    if int(params["split_k"]) > (steps := tile.steps(typical(matmul.k) * matmul.dtype.itemsize)):
        return f"K is {steps} steps of this tile, too few for {params['split_k']} splits"
    demands, division = (
        Demands.of(support.staged(problem)),
        (bool(params["swap_operands"]), int(params["split_k"])),
    )
    return demands.why_no_cutlass_tile(tile, *division) or problem.target.why_no_cluster(
        tile.cluster_m * tile.cluster_n
    )


def _mainloop(problem: Problem, params: Params) -> Mainloop:
    matmul = support.staged(problem).matmul
    return Mainloop.of(matmul.swapped() if params["swap_operands"] else matmul, _tile(params))


def default(problem: Problem) -> Params:
    return _params(cutlass_costs.costs_of(problem).by_rule[1])


def _complete(problem: Problem, manual: Params) -> Params:
    """Fills in the parameters that the user left out.

    If any of the tile's are set, the rest come from the fastest of the rule's tiles that is valid
    with them. The matmul is then neither swapped nor split, unless the user asks for that too.
    """
    if not manual.keys() & _TILE_KNOBS:
        return {**default(problem), **manual}
    costs = cutlass_costs.costs_of(problem)
    plain = [
        t for _, t in costs.ranked(costs.tiles.by_rule) if t == CutlassConfig(t.tile, False, 1)
    ]
    points = [{**_params(config), **manual} for config in plain]
    usable = (point for point in points if not why_out_of_range(KNOBS, point))
    return next((point for point in usable if not _why_invalid(problem, point)), points[0])


def _shortlist(problem: Problem) -> list[Params]:
    """The candidates worth measuring: the rule's first and then by estimated time.

    They share a few mainloops, since each is slow to build. Where the data takes over half of L2,
    other orders of visiting the tiles are added, which need no further build.
    """
    costs = cutlass_costs.costs_of(problem)
    best, by_rule = costs.by_rule
    configs, built = [by_rule], {(by_rule.tile, by_rule.is_swapped)}
    for estimate, config in costs.ranked(costs.tiles.tuned):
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


def features(problem: Problem) -> Features:
    return policy.features(problem)


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    costs = Costs.among(features)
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


def schedule(problem: Problem, params: Params) -> Program:
    config = CutlassConfig(_tile(params), bool(params["swap_operands"]), int(params["split_k"]))
    program = launching(Gemm, support.staged(problem), config, params, problem.target)
    return support.staging(problem.fusion).before(program, problem.target)


def launching(
    kind: type[Gemm], analysis: Analysis, config: CutlassConfig, order: Params, target: Target
) -> Program:
    """The launch of a kernel whose operands TMA can read, and then of any that finishes its work.

    `order` has the parameters `raster` and `swizzle`.
    """
    fusion, operation, matmul = analysis.fusion, analysis.operation, analysis.matmul
    tile, splits, is_swapped = config.tile, config.splits, config.is_swapped
    if Demands.of(analysis).is_apart_in_cutlass(tile, is_swapped, splits):
        return launches.with_epilogue_apart(
            fusion, lambda bare: launching(kind, analyze(bare), config, order, target), target
        )

    # Scales and a bias come before the result is rounded. If they go straight to the accumulators,
    # those can be rounded at once, and take half the registers and half the time to pass through
    # shared memory. For a bias alone that pays only where the pingpong schedule hides its load.
    is_hidden = tile.schedule == PINGPONG and not tile.is_folded(analysis.domain.distance)
    terms = dataflow.terms_of_sums(fusion, operation) if splits == 1 else None
    if terms and (is_swapped or not (is_hidden or operation.scales)):
        terms = None
    dtype = DataType.Float if terms is None else analysis.result.dtype
    accumulators = matmul_rewrites.accumulators_like(
        analysis.result, dtype, splits, analysis.domain.along_m
    )
    orientation = replace(analysis.orientation(splits, is_swapped), terms=terms or ())

    factors = list(map(viewed, stored_operands(operation)))

    def kernel(after: Fusion, arguments: Fusion) -> Gemm:
        pairs = overwritable(after, orientation)
        return kind(
            fusion=Fusion(fusion.inputs, arguments.outputs),
            matmul=matmul.swapped() if is_swapped else matmul,
            after=after,
            orientation=orientation,
            tile=tile,
            splits=splits,
            raster=str(order["raster"]),
            swizzle=int(order["swizzle"]),
            multiprocessors=target.multiprocessors,
            may_overwrite=tuple(each for each in pairs if fusion.inputs[each[1]] not in factors),
        )

    span = orientation.reduced_side(tile.slab, tile.tile_n)
    return launches.in_tiles(analysis, accumulators, terms is None, span, kernel, target)


def _params(config: CutlassConfig) -> Params:
    order = {"raster": "auto", "swizzle": 8}
    division = {"swap_operands": int(config.is_swapped), "split_k": config.splits}
    return {"kernel": KERNEL, **asdict(config.tile), **division, **order}


def _tile(params: Params) -> Tile:
    m, n, k, cluster_m, cluster_n = (int(params[name]) for name in _TILE_KNOBS[:5])
    return Tile(m, n, k, cluster_m, cluster_n, str(params["schedule"]), int(params["stages"]))
