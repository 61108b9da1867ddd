"""`kernel=mma`: the generated tensor-core kernel, which needs no alignment and takes prologues."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import astuple, fields

from compiler.codegen.kernel import Kernel
from compiler.codegen.matmul.mma.kernel import Mma, generate_mma
from compiler.codegen.matmul.mma.tiles import Tile
from compiler.heuristics.problem import Problem, Target
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers.matmul import (
    cutlass_costs,
    launches,
    mma_costs,
    norms,
    policy,
    streaming,
    support,
)
from compiler.heuristics.schedulers.matmul.analysis import Analysis, analyze
from compiler.heuristics.schedulers.matmul.cutlass_costs import SPLITS, filling
from compiler.heuristics.schedulers.matmul.mma_costs import CLUSTERS, TILES, MmaConfig
from compiler.heuristics.space import Knob, Params, Space, every_combination, why_out_of_range
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion
from compiler.ir.replay import extract
from compiler.ir.sizes import ceil_div
from compiler.launch.program import Program
from compiler.passes import matmul_rewrites

NAME, KERNEL = support.NAME, support.MMA
VERSION = support.VERSION
KNOBS = (
    Knob("kernel", (KERNEL,)),
    Knob("tile_m", tuple(range(16, 257, 16))),
    Knob("tile_n", tuple(range(8, 257, 8))),
    Knob("tile_k", (16, 32, 64, 128, 256, 512, 1024, 2048)),
    Knob("warp_m", tuple(range(16, 161, 16))),
    Knob("warp_n", tuple(range(8, 161, 8))),
    Knob("warp_k", (16, 32, 64, 128, 256)),
    Knob("stages", (2, 3, 4, 5, 6, 7, 8)),
    Knob("swap_operands", (0, 1)),
    Knob("split_k", SPLITS),
    Knob("cluster_k", CLUSTERS),
)
_TILE_KNOBS = [field.name for field in fields(Tile)]
_MOST_SEARCHED, _DIVISIONS_SEARCHED, _MOST_SLOWDOWN = 10, 2, 1.4


def why_declined(problem: Problem) -> str | None:
    return support.why_no_kernel(problem) or support.why_no_mma(problem)


def space(problem: Problem) -> Space:
    def worth_trying() -> list[Params]:
        if support.why_cutlass_needs_copies(problem):
            return _shortlist(problem)
        slowdown = mma_costs.estimate(problem) / cutlass_costs.estimate(problem)
        return policy.as_rivals(_shortlist(problem), slowdown)

    return Space(
        KNOBS,
        constraint=functools.partial(_why_invalid, problem),
        shortlist=worth_trying,
        complete=functools.partial(_complete, problem),
        baselines=lambda: [] if analyze(problem.fusion).has_prologue else worth_trying()[:1],
        is_preferred=policy.preferred_kernel(problem) == KERNEL,
    )


def _why_invalid(problem: Problem, params: Params) -> str | None:
    return mma_costs.why_unfit(problem, _config(params))


def default(problem: Problem) -> Params:
    return _params(streaming.config_for(problem) or mma_costs.ranked(problem)[0][1])


def _complete(problem: Problem, manual: Params) -> Params:
    """Fills in the parameters that the user left out, for the least estimated time.

    If any but `kernel` is set, the matmul is neither swapped nor split unless the user asks for it.
    """
    points: list[Params] = [{**_params(MmaConfig(tile, False)), **manual} for tile in TILES]
    if why_out_of_range(KNOBS, points[0]):
        return points[0]
    if manual.keys() <= {"kernel"}:
        return default(problem)
    fitting = [point for point in points if not _why_invalid(problem, point)]
    fitting = fitting or [
        p for p in _with_any_warps(points, manual) if not _why_invalid(problem, p)
    ]
    costs = mma_costs.costs_of(problem)
    return min(fitting, key=lambda point: costs.estimate(_config(point)), default=points[0])


def _with_any_warps(points: list[Params], manual: Params) -> Iterator[Params]:
    """Variants of the points, with each warp tile that divides the block's, and with two stages."""
    for point in points:
        warps = []
        for knob in (knob for knob in KNOBS if knob.name.startswith("warp")):
            size = int(point[knob.name.replace("warp", "tile")])
            warps.append(Knob(knob.name, tuple(n for n in knob.values if size % int(n) == 0)))
        for others in every_combination((*warps, Knob("stages", (point["stages"], 2)))):
            yield {**point, **others, **manual}


def _shortlist(problem: Problem) -> list[Params]:
    """The candidates worth measuring, the rule's first and then by estimated time."""
    chosen = list(filter(None, [streaming.config_for(problem)]))
    for time, config in mma_costs.ranked(problem):
        alike = sum((t.tile, t.is_swapped) == (config.tile, config.is_swapped) for t in chosen)
        if time > _MOST_SLOWDOWN * mma_costs.estimate(problem) or len(chosen) == _MOST_SEARCHED:
            break
        if alike < _DIVISIONS_SEARCHED and config not in chosen:
            chosen.append(config)
    return list(map(_params, chosen))


def features(problem: Problem) -> Features:
    return policy.features(problem)


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    costs, config = mma_costs.costs_from(features), _config(params)
    area, parts = config.tile.tile_m * config.tile.tile_n, config.splits * config.cluster
    accumulators = costs.a.size * costs.b.size * costs.batch * parts
    return {
        "estimate/rule": 1000 * costs.estimate(config) / features["rule_ns"],
        "tile_area": area,
        "steps": ceil_div(ceil_div(costs.k, config.tile.tile_k), parts),
        **filling(accumulators, area, costs.blocks(config), costs.multiprocessors),
    }


def schedule(problem: Problem, params: Params) -> Program:
    config, target = _config(params), problem.target
    if mma_costs.costs_of(problem.typical).is_apart(config):
        fusion = analyze(problem.fusion).fusion
        return launches.with_epilogue_apart(
            fusion, lambda bare: _launching(bare, config, target), target
        )
    return _launching(problem.fusion, config, target)


def _launching(segment: Fusion, config: MmaConfig, target: Target) -> Program:
    analysis = Analysis.of(extract(segment.inputs, segment.outputs))
    matmul, tile, splits, is_swapped = (
        analysis.matmul,
        config.tile,
        config.splits,
        config.is_swapped,
    )
    accumulators = matmul_rewrites.accumulators_like(
        analysis.result, DataType.Float, splits, analysis.domain.along_m
    )
    (a, b), orientation = analysis.feeds, analysis.orientation(splits, is_swapped)
    stream = streaming.stream_of(analysis, config, target)
    if distance := orientation.domain.distance:
        b = b.folded(distance, (tile.tile_m if is_swapped else tile.tile_n) // 2)

    def kernel(after: Fusion, arguments: Fusion) -> Kernel:
        norm = norms.scheduled_norm(analysis, tile.threads, target)
        a.insert_loads()
        b.insert_loads()
        mma = Mma(
            fusion=analysis.fusion,
            matmul=matmul.swapped() if is_swapped else matmul,
            feeds=(b, a) if is_swapped else (a, b),
            after=after,
            orientation=orientation,
            tile=tile,
            splits=splits,
            cluster=config.cluster,
            is_dependent_launch=target.has_dependent_launch,
            norm=norm,
            stream=stream,
        )
        return generate_mma(mma, arguments)

    span = orientation.reduced_side(tile.tile_m, tile.tile_n)
    return launches.in_tiles(analysis, accumulators, True, span, kernel, target)


def _params(config: MmaConfig) -> Params:
    values = (KERNEL, *astuple(config.tile), int(config.is_swapped), config.splits, config.cluster)
    return dict(zip((knob.name for knob in KNOBS), values, strict=True))


def _config(params: Params) -> MmaConfig:
    *sizes, is_swapped, splits, cluster = (int(params[knob.name]) for knob in KNOBS[1:])
    return MmaConfig(Tile(*sizes), bool(is_swapped), splits, cluster)
