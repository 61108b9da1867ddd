"""The scheduler for elementwise work with windows: pools, resampling and depthwise convolutions.

Each thread takes a tile of an output: a `vector` along its innermost axis, by `rows` along the next
and `planes` along the third. It loads the patch under that tile once, for all the taps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from compiler.codegen.kernel import generate
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers import pointwise
from compiler.heuristics.schedulers.walk import Walk, walks
from compiler.heuristics.schedulers.window.tiles import Reach, split_into_tiles
from compiler.heuristics.space import Knob, Params, Space, every_combination
from compiler.ir.domain import ParallelType, real_axes
from compiler.ir.elements import taps_of
from compiler.ir.replay import extract
from compiler.ir.sizes import ceil_div, power_dividing
from compiler.launch.builder import single_launch
from compiler.launch.program import Program

NAME, KERNEL = "window", None
VERSION = 1
KNOBS = (
    Knob("vector", (1, 2, 4, 8, 16)),
    Knob("rows", (1, 2, 3, 4, 7, 8, 14, 16)),
    Knob("planes", (1, 2, 3, 4, 7, 8)),
    Knob("block", (64, 128, 256)),
)
_MOST_TERMS = 2048  # a tile's results times their taps, all of which are unrolled


def why_declined(problem: Problem) -> str | None:
    if not any(
        op.is_window or op.name in ("stretch", "dilate") for op in problem.fusion.operations()
    ):
        return "the segment has no window"
    if problem.fusion.updates():
        return "a tile's patch may hold elements that other threads update in place"
    return pointwise.why_declined(problem) or (
        None if walks(problem.fusion) else "it has one result"
    )


def _taps(problem: Problem) -> int:
    windows = (op for op in problem.fusion.operations() if op.is_window)
    return max((math.prod(tap.extent for tap in taps_of(op)) for op in windows), default=1)


def _tile(params: Params) -> tuple[int, ...]:
    return tuple(int(params[knob.name]) for knob in KNOBS[:3])


def _has_taps(walk: Walk) -> bool:
    return any(load.has_taps for load in walk.loads)


def _main(problem: Problem) -> Walk:
    """The nest with the most terms, which the tile is chosen for."""
    taps = _taps(problem)

    def terms(walk: Walk) -> int:
        return math.prod(walk.sizes) * (taps if _has_taps(walk) else 1)

    return max(walks(problem.fusion), key=terms)


def space(problem: Problem) -> Space:
    def why_invalid(params: Params) -> str | None:
        results = math.prod(_tile(params))
        is_large = results > 128 or results * _taps(problem) > _MOST_TERMS
        return (
            f"a thread would take over 128 results or {_MOST_TERMS:,} terms" if is_large else None
        )

    def shortlist() -> list[Params]:
        return [_params(tile, block) for tile in _ranked(problem)[:12] for block in (128, 256)]

    return Space(KNOBS, why_invalid, shortlist)


def default(problem: Problem) -> Params:
    return _params(_ranked(problem)[0], 128)


def _params(tile: Sequence[int], block: int) -> Params:
    return dict(zip((knob.name for knob in KNOBS), (*tile, block), strict=True))


def _ranked(problem: Problem) -> list[tuple[int, ...]]:
    """The tiles, from the one that is likely to be quickest."""
    walk, taps = _main(problem), _taps(problem)
    outputs = [problem.fusion.outputs[number] for number in walk.outputs]
    reach = Reach.of(outputs, walk.unmerged, taps, problem.target)
    tiles = dict.fromkeys(map(_tile, every_combination(KNOBS)))
    fitting = (t for t in tiles if math.prod(t) <= min(128, _MOST_TERMS // taps) and reach.suits(t))
    return sorted(fitting, key=reach.cost)


def schedule(problem: Problem, params: Params) -> Program:
    fusion = extract(problem.fusion.inputs, problem.fusion.outputs)
    vector, main = pointwise.full_vector(fusion), _main(problem)
    plain = {"vector": vector, "unroll": 1, "block": params["block"], "grid": "flat"}
    for walk in walks(problem.fusion):
        for output in (fusion.outputs[number] for number in walk.outputs):
            if _has_taps(main) and not _has_taps(walk):
                pointwise.spread(walk.start(output), walk, plain)
                continue
            loop, output.loads_patches = output.loop, True
            loop.follow(walk.unmerged, dict(zip(walk.unmerged.roots, output.logical, strict=True)))
            tiles, own = split_into_tiles(loop, real_axes(loop.axes), _tile(params))
            blocks, threads = loop.split_axis(loop.merge_axes(tiles), int(params["block"]))
            blocks.parallel, threads.parallel = ParallelType.grid_x, ParallelType.block_x
            loop.axes = [*(axis for axis in loop.axes if axis not in own), *own]
    return single_launch(generate(fusion, order=pointwise.order_for(problem)))


def features(problem: Problem) -> Features:
    sizes = [1, 1, *(axis.known_size for axis in real_axes(_main(problem).unmerged.axes))]
    return {
        "taps": _taps(problem),
        "tiled_row": sizes[-1],
        "tiled_rows": sizes[-2],
        "tiled_planes": sizes[-3],
        "tiled_alignment": power_dividing(sizes[-1]),
    }


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    sizes, tile = (features[f"tiled_{each}"] for each in ("row", "rows", "planes")), _tile(params)
    shares = (size / (ceil_div(size, n) * n) for size, n in zip(sizes, tile, strict=True))
    return {"thread_results": math.prod(tile), "busy_share": math.prod(shares)}
