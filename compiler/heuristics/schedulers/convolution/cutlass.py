"""`kernel=cutlass`: an implicit GEMM with our epilogue, after copying what TMA cannot read."""

from __future__ import annotations

import functools
import math
from dataclasses import asdict, fields

from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import NEEDS_BUILD, CandidateFeatures, Features
from compiler.heuristics.schedulers.convolution import support
from compiler.heuristics.schedulers.convolution.costs import Costs, costs_of
from compiler.heuristics.schedulers.matmul import cutlass as gemm
from compiler.heuristics.schedulers.matmul.cutlass_costs import SPLITS, CutlassConfig, filling
from compiler.heuristics.schedulers.matmul.support import CUTLASS, LIBRARY
from compiler.heuristics.space import Knob, Params, Space
from compiler.ir.sizes import typical
from compiler.launch.program import Program
from compiler.matmul_cutlass.convolution import ImplicitGemm
from compiler.matmul_cutlass.instantiate import IM2COL, Mainloop
from compiler.matmul_cutlass.tiles import COOPERATIVE, PINGPONG, Tile

NAME, KERNEL = support.NAME, CUTLASS
VERSION = support.VERSION
KNOBS = (
    Knob("kernel", (KERNEL, LIBRARY)),
    Knob("tile_m", (64, 128, 192, 256)),
    Knob("tile_n", (16, 32, 64, 96, 128, 192, 256)),
    Knob("tile_k", (16, 32, 64)),
    Knob("cluster_m", (1, 2)),
    Knob("schedule", (COOPERATIVE, PINGPONG)),
    Knob("split_k", SPLITS),
)
_SEARCHED = 6


def why_declined(problem: Problem) -> str | None:
    return support.why_no_kernel(problem)


def space(problem: Problem) -> Space:
    dtype = support.staged(problem).matmul.dtype
    return Space(
        KNOBS,
        constraint=functools.partial(_why_invalid, problem),
        shortlist=lambda: [_params(*each) for each in costs_of(problem).ranked()[:_SEARCHED]],
        mainloop=lambda params: Mainloop(dtype, IM2COL, _tile(params)),
    )


def _why_invalid(problem: Problem, params: Params) -> str | None:
    tile, matmul = _tile(params), support.staged(problem).matmul
    steps = tile.steps(typical(matmul.k) * matmul.dtype.itemsize) * math.prod(matmul.taps)
    if int(params["split_k"]) > steps:
        return f"K is {steps} steps of this tile, too few for {params['split_k']} splits"
    return tile.why_invalid() or problem.target.why_no_cluster(tile.cluster_m)


def default(problem: Problem) -> Params:
    return _params(*costs_of(problem).ranked()[0])


def features(problem: Problem) -> Features:
    return asdict(costs_of(problem))


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    costs = Costs(*(features[field.name] for field in fields(Costs)))
    tile, splits = _tile(params), int(params["split_k"])
    results, blocks = costs.pixels * costs.filters * splits, costs.blocks(tile) * splits
    return {
        NEEDS_BUILD: 1,
        "estimate": costs.estimate(tile, splits),
        **filling(results, tile.tile_m * tile.tile_n, blocks, costs.multiprocessors),
    }


def schedule(problem: Problem, params: Params) -> Program:
    config = CutlassConfig(_tile(params), False, int(params["split_k"]))
    # The blocks that run at once take all the filters for the same pixels, which L2 then holds.
    order: Params = {"raster": "along_n", "swizzle": 1}
    program = gemm.launching(ImplicitGemm, support.staged(problem), config, order, problem.target)
    return support.staging(problem.fusion).before(program, problem.target)


def _params(tile: Tile, splits: int) -> Params:
    given = {"kernel": KERNEL, **asdict(tile), "split_k": splits}
    return {knob.name: given[knob.name] for knob in KNOBS}


def _tile(params: Params) -> Tile:
    m, n, k, cluster = (int(params[knob.name]) for knob in KNOBS[1:5])
    return Tile(m, n, k, cluster, 1, str(params["schedule"]))
