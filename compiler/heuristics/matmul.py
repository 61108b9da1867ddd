"""Runs a product and its epilogue as one CUTLASS kernel, reading each operand where it lies.

With `split_k`, that leaves partial sums, and a pointwise kernel adds them and does the epilogue.
With `kernel=library`, the vendor library multiplies, and a pointwise kernel does the rest.
"""

from __future__ import annotations

import functools
from dataclasses import asdict, dataclass, fields, replace

from compiler.codegen.kernel import Order, generate
from compiler.heuristics import pointwise, transpose
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import (
    NEEDS_BUILD,
    Chain,
    Features,
    LibraryCall,
    Link,
    Scheduler,
    Traits,
)
from compiler.heuristics.space import Knob, Params, Space
from compiler.heuristics.tile_costs import RULE_TILES, SPLITS, TUNER_TILES, Costs, Tiling
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation, Tensor
from compiler.ir.layout import copy_of
from compiler.ir.operations import viewed
from compiler.ir.replay import extract
from compiler.ir.sizes import ceil_div
from compiler.matmul_cutlass import dataflow
from compiler.matmul_cutlass.epilogue import Orientation, instruction_count
from compiler.matmul_cutlass.gemm import RASTERS, Gemm
from compiler.matmul_cutlass.layouts import Product, UnsupportedError, analyze_product
from compiler.matmul_cutlass.tiles import AS_MANY_AS_FIT, COOPERATIVE, PINGPONG, Tile

NAME = "matmul"
VERSION = 2

CUTLASS, LIBRARY = "cutlass", "library"
_KNOBS = (
    Knob("kernel", (CUTLASS, LIBRARY)),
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


@dataclass(frozen=True)
class _Analysis:
    operation: Operation
    result: Tensor
    product: Product
    along_m: bool


@functools.lru_cache(maxsize=8)
def _analyze(fusion: Fusion) -> _Analysis:
    operation, result = dataflow.only_product(fusion)
    product = analyze_product(operation)
    dataflow.check_elementwise(fusion, result)
    return _Analysis(operation, result, product, dataflow.runs_along_m(fusion, result))


def why_declined(problem: Problem) -> str | None:
    try:
        result = _analyze(problem.fusion).result
    except UnsupportedError as reason:
        return str(reason)
    if problem.target.arch != "sm_90a":
        return f"the CUTLASS kernels need a Hopper GPU (sm_90a), and this is {problem.target.name}"
    return pointwise.why_declined(_rest(problem, result)) if problem.fusion.updates() else None


def space(problem: Problem) -> Space:
    analysis = _analyze(problem.fusion)

    def why_invalid(params: Params) -> str | None:
        tile = _tile(params)
        if int(params["split_k"]) > (steps := analysis.product.steps(tile)):
            return f"K is {steps} steps of this tile, too few for {params['split_k']} splits"
        return tile.why_invalid()

    def complete(manual: Params) -> Params:
        """A tile that is set by hand runs as it is, whatever the rule does with its own."""
        if not manual.keys() & _TILE_KNOBS:
            return {**default(problem), **manual}
        plain = [t for _, t in _costs(problem).ranked(RULE_TILES) if t == Tiling(t.tile, False, 1)]
        points = [{**_params(tiling), **manual} for tiling in plain]
        return next((point for point in points if not why_invalid(point)), points[0])

    # Without an epilogue, the library's call is `expr_eval`'s to make.
    is_alone = problem.fusion.outputs == [analysis.result]
    library = () if is_alone else ({**default(problem), "kernel": LIBRARY},)
    return Space(_KNOBS, why_invalid, lambda: [*_shortlist(problem), *library], complete, library)


def default(problem: Problem) -> Params:
    return _params(_costs(problem).ranked(RULE_TILES)[0][1])


def _shortlist(problem: Problem) -> list[Params]:
    """The likeliest first. They need few mainloops, and the order of tiles needs no build."""
    costs = _costs(problem)
    best, by_rule = costs.ranked(RULE_TILES)[0]
    tilings, built = [by_rule], {(by_rule.tile, by_rule.is_swapped)}
    for estimate, tiling in costs.ranked(TUNER_TILES):
        wider = built | {(tiling.tile, tiling.is_swapped)}
        is_likely = estimate < _MOST_SLOWDOWN * best and len(wider) <= _MAINLOOPS_SEARCHED
        splits_tried = sum(
            (t.tile, t.is_swapped) == (tiling.tile, tiling.is_swapped) for t in tilings
        )
        if is_likely and splits_tried < _SPLITS_SEARCHED and tiling != by_rule:
            tilings, built = [*tilings, tiling], wider
    points = [_params(tiling) for tiling in tilings]
    if costs.least_bytes > problem.target.cache_bytes / 2:
        whole = [point for point in points if point["split_k"] == 1][:3]
        points += ({**point, "raster": r, "swizzle": s} for point in whole for r, s in _ORDERS)
    return points


def _costs(problem: Problem) -> Costs:
    fusion, analysis = problem.fusion, _analyze(problem.fusion)
    sources = set(map(viewed, analysis.operation.tensor_inputs[:2]))
    read = [each for each in fusion.inputs if isinstance(each, Tensor) and each not in sources]
    streams = sum(each.size == analysis.result.size for each in (*read, *fusion.outputs[1:]))
    instructions = instruction_count(fusion) + 4 * streams + len(analysis.operation.inputs) - 2
    other_bytes = sum(each.distinct_bytes for each in (*read, *fusion.outputs))
    return Costs.of(analysis.product, instructions, other_bytes, problem.target.multiprocessors)


def features(problem: Problem) -> Features:
    costs = _costs(problem)
    return asdict(costs) | {
        "shorter_side": min(costs.m, costs.n),
        "multiplications": costs.m * costs.n * costs.k * costs.batch,
        "rule_ns": round(1000 * costs.ranked(RULE_TILES)[0][0]),
    }


def traits(features: Features, params: Params) -> Traits:
    if params["kernel"] == LIBRARY:
        return {}
    costs = Costs(*(features[field.name] for field in fields(Costs)))
    tile, splits = _tile(params), int(params["split_k"])
    tiling = Tiling(tile, bool(params["swap_operands"]), splits)
    blocks, multiprocessors = costs.blocks(tiling), costs.multiprocessors
    area = tile.tile_m * tile.tile_n
    return {
        NEEDS_BUILD: 1,
        "estimate/rule": 1000 * costs.estimate(tiling) / features["rule_ns"],
        "tile_area": area,
        "cluster": tile.cluster_m * tile.cluster_n,
        "steps": ceil_div(costs.steps(tile), splits),
        "busy_share": costs.m * costs.n * costs.batch * splits / (blocks * area),
        "blocks_per_sm": blocks / multiprocessors,
        "wave_share": blocks / multiprocessors / ceil_div(blocks, multiprocessors),
    }


def schedule(problem: Problem, params: Params) -> Gemm | Chain:
    fusion, analysis = problem.fusion, _analyze(problem.fusion)
    operation, result, product = analysis.operation, analysis.result, analysis.product
    if params["kernel"] == LIBRARY:
        return _by_library(problem, result)
    tile, splits, is_swapped = _tile(params), int(params["split_k"]), bool(params["swap_operands"])

    # A linear's bias comes before the rounding. Where the wait for it is hidden, it is added at
    # once, so that the sums take half the registers and half the time to rearrange.
    is_hidden = splits == 1 and tile.schedule == PINGPONG and not is_swapped
    early_bias = dataflow.paired_bias(fusion, operation) if is_hidden else None
    is_rounded = splits == 1 and (len(operation.inputs) == 2 or early_bias is not None)
    dtype = result.dtype if is_rounded else DataType.Float
    sums = dataflow.sums_like(result, dtype, splits, analysis.along_m)
    after = dataflow.after_sums(fusion, operation, sums, adds_bias=early_bias is None)
    gemm = Gemm(
        fusion=fusion,
        product=product.swapped() if is_swapped else product,
        after=after,
        orientation=Orientation(
            product.is_tall, splits > 1, is_swapped, analysis.along_m, early_bias
        ),
        tile=tile,
        splits=splits,
        raster=str(params["raster"]),
        swizzle=int(params["swizzle"]),
        multiprocessors=problem.target.multiprocessors,
    )
    return gemm if splits == 1 else _in_two_launches(gemm, sums, result)


def _in_two_launches(gemm: Gemm, sums: Tensor, result: Tensor) -> Chain:
    """The splits are added in one order, so that every run gives the same bits."""
    fusion, partials = gemm.fusion, copy_of(sums)
    storing = extract([*fusion.inputs, sums], [partials])
    first = replace(gemm, fusion=Fusion(fusion.inputs, [partials]), after=storing)
    walk: Params = {
        "vector": 4 if result.size >= 2**16 else 1,
        "unroll": 1,
        "block": 128,
        "grid": "flat",
    }
    order = Order(starts_early=True, is_followed=True)
    second = generate(pointwise.scheduled(gemm.after, walk), order=order)
    links = (
        Link(first, tuple(fusion.inputs), (partials,)),
        Link(second, (*fusion.inputs, partials), tuple(fusion.outputs)),
    )
    return Chain(fusion, links)


def _by_library(problem: Problem, result: Tensor) -> Chain:
    fusion = problem.fusion
    inputs = tuple(fusion.inputs)
    links = [Link(LibraryCall(extract(inputs, [result])), inputs, (result,))]
    if others := tuple(output for output in fusion.outputs if output is not result):
        rest = _rest(problem, result)
        walker: Scheduler = pointwise if transpose.why_declined(rest) else transpose
        links.append(Link(walker.schedule(rest, walker.default(rest)), (*inputs, result), others))
    return Chain(fusion, tuple(links))


def _rest(problem: Problem, result: Tensor) -> Problem:
    """What is left to do once the product is in memory."""
    outputs = [output for output in problem.fusion.outputs if output is not result]
    return Problem(extract([*problem.fusion.inputs, result], outputs), problem.target)


def _params(tiling: Tiling) -> Params:
    order = {"raster": "auto", "swizzle": 8}
    division = {"swap_operands": int(tiling.is_swapped), "split_k": tiling.splits}
    return {"kernel": CUTLASS, **asdict(tiling.tile), **division, **order}


def _tile(params: Params) -> Tile:
    m, n, k, cluster_m, cluster_n = (int(params[name]) for name in _TILE_KNOBS[:5])
    return Tile(m, n, k, cluster_m, cluster_n, str(params["schedule"]), int(params["stages"]))
