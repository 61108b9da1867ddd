"""Runs a half-precision matmul or linear on CUTLASS, reading each operand where it lies."""

from __future__ import annotations

from dataclasses import asdict

from compiler.heuristics import expr_eval
from compiler.heuristics.problem import Problem
from compiler.heuristics.space import Knob, Params, Space
from compiler.ir.products import PRODUCTS
from compiler.matmul_cutlass.gemm import RASTERS, Gemm
from compiler.matmul_cutlass.layouts import Product, UnsupportedError, analyze_product
from compiler.matmul_cutlass.tiles import AS_MANY_AS_FIT, COOPERATIVE, PINGPONG, PROVEN_TILES, Tile

NAME = "matmul"
VERSION = 1

_KNOBS = (
    Knob("tile_m", (64, 128, 256)),
    Knob("tile_n", (16, 32, 64, 128, 192, 256)),
    Knob("tile_k", (64, 128, 256)),
    Knob("cluster_m", (1, 2)),
    Knob("cluster_n", (1, 2)),
    Knob("schedule", (COOPERATIVE, PINGPONG)),
    Knob("stages", (AS_MANY_AS_FIT, 2, 3, 4, 5, 6, 7, 8)),
    Knob("raster", RASTERS),
    Knob("swizzle", (1, 2, 4, 8)),
)
_TILES_SEARCHED = 5


def why_declined(problem: Problem) -> str | None:
    if problem.fusion.operations()[-1].name not in PRODUCTS:
        return "the segment has no matmul or linear"
    if len(expr_eval.work(problem.fusion)) > 1 or len(problem.fusion.outputs) > 1:
        return "the segment has work besides its product"
    try:
        _product(problem)
    except UnsupportedError as reason:
        return str(reason)
    if problem.target.arch != "sm_90a":
        return f"the CUTLASS kernels need a Hopper GPU (sm_90a), and this is {problem.target.name}"
    return None


def space(problem: Problem) -> Space:
    def shortlist() -> list[Params]:
        # The order in which tiles are visited is a launch argument, so it costs no build.
        orders = [("auto", 1)] + [(raster, size) for raster in RASTERS[1:] for size in (2, 8)]
        tiles = _ranked_tiles(problem)[:_TILES_SEARCHED]
        return [_params(tile, *order) for order in orders for tile in tiles]

    return Space(_KNOBS, lambda params: _tile(params).why_invalid(), shortlist)


def default(problem: Problem) -> Params:
    return _params(_ranked_tiles(problem)[0], raster="auto", swizzle=1)


def schedule(problem: Problem, params: Params) -> Gemm:
    raster, swizzle = str(params["raster"]), int(params["swizzle"])
    return Gemm(problem.fusion, _product(problem), _tile(params), raster, swizzle)


def _product(problem: Problem) -> Product:
    return analyze_product(problem.fusion.operations()[-1])


def _ranked_tiles(problem: Problem) -> list[Tile]:
    product, multiprocessors = _product(problem), problem.target.multiprocessors
    return sorted(
        PROVEN_TILES,
        key=lambda tile: tile.estimated_cost(product.m, product.n, product.batch, multiprocessors),
    )


def _params(tile: Tile, raster: str, swizzle: int) -> Params:
    return asdict(tile) | {"raster": raster, "swizzle": swizzle}


def _tile(params: Params) -> Tile:
    m, n, k, cluster_m, cluster_n = (int(params[knob.name]) for knob in _KNOBS[:5])
    return Tile(m, n, k, cluster_m, cluster_n, str(params["schedule"]), int(params["stages"]))
