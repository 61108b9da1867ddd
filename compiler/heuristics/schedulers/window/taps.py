"""The scheduler for a sum over an image for each tap, as in a depthwise weight's gradient.

A thread has an accumulator for each tap, and goes through tiles of the image, whose patches it
loads once. The `threads` of a block that share a sum, and then a `cluster` of blocks, add those up.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from compiler.codegen.kernel import Order, generate
from compiler.codegen.limits import MAX_UNROLLED
from compiler.errors import ScheduleError
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers.reduction.results import Results
from compiler.heuristics.schedulers.reduction.rules import most_cluster
from compiler.heuristics.schedulers.window.tiles import split_into_tiles
from compiler.heuristics.space import Knob, Params, Space, every_combination
from compiler.ir.access import feeding_axes
from compiler.ir.domain import CLUSTER, IterDomain, LoopDomain, ParallelType, real_axes
from compiler.ir.graph import MAX_ALIGNMENT, Fusion, as_tensor
from compiler.ir.ops.windows import MOST_TAPS
from compiler.ir.replay import extract
from compiler.ir.sizes import ceil_div, ceil_power, clamp, is_symbolic, power_dividing
from compiler.launch.builder import single_launch
from compiler.launch.program import Program

NAME, KERNEL = "tap_sums", None
VERSION = 1
KNOBS = (
    Knob("vector", (1, 2, 4, 8)),
    Knob("rows", (1, 2, 4, 7, 8)),
    Knob("planes", (1, 2, 4)),
    Knob("threads", tuple(2**n for n in range(9))),
    Knob("cluster", (1, 2, 4, 8)),
)
_BLOCK, _MOST_SUMS, _MOST_TERMS = 256, 128, MAX_UNROLLED


@dataclass(frozen=True)
class _Sums:
    """A segment's one sum, with its axes told apart."""

    results: Results
    taps: list[IterDomain]
    image: list[IterDomain]  # its other axes, in their order in memory

    @staticmethod
    def of(fusion: Fusion) -> _Sums:
        operations = fusion.operations()
        unfolded = [as_tensor(op.output).axes[-1] for op in operations if op.name == "unfold"]
        if not unfolded or [op.name for op in operations if op.is_reduction] != ["sum"]:
            raise ScheduleError("the segment is not one sum of an unfolded image")
        results = Results(fusion)
        total, axis_map = results.reference, results.axis_map
        assert total.definition is not None
        taps = [
            a for a in real_axes(total.axes) if any(axis_map.are_united(a, b) for b in unfolded)
        ]
        fed = feeding_axes(total.definition, 0)
        image = [
            fed[a]
            for a in total.definition.tensor_inputs[0].layout.moving_axes
            if fed[a] not in taps
        ]
        count = math.prod(axis.known_size for axis in taps)
        if (
            is_symbolic(count)
            or not 1 < count <= MOST_TAPS
            or not any(map(IterDomain.is_reduction, image))
        ):
            raise ScheduleError(f"the sum does not keep from 2 to {MOST_TAPS} taps of a window")
        return _Sums(results, taps, image)

    @property
    def is_inner(self) -> bool:
        return self.image[-1].is_reduction()

    @property
    def tiled(self) -> list[IterDomain]:
        """The axes that a tile lies along: the reduced ones, and the innermost."""
        return [axis for axis in self.image if axis.is_reduction() or axis is self.image[-1]]


@functools.lru_cache(maxsize=8)
def why_declined(problem: Problem) -> str | None:
    try:
        _Sums.of(problem.fusion)
    except ScheduleError as error:
        return error.cause
    return None


def space(problem: Problem) -> Space:
    sums = _Sums.of(problem.fusion)
    taps = math.prod(int(axis.known_size) for axis in sums.taps)

    def why_invalid(params: Params) -> str | None:
        vector, rows, planes, _, cluster = (int(params[knob.name]) for knob in KNOBS)
        if taps * (1 if sums.is_inner else vector) > _MOST_SUMS:
            return f"a thread would have over {_MOST_SUMS} accumulators"
        if taps * vector * rows * planes > _MOST_TERMS:
            return f"a thread would take over {_MOST_TERMS:,} terms at a time"
        return problem.target.why_no_cluster(cluster)

    def shortlist() -> list[Params]:
        rule = default(problem)
        near = (
            p
            for p in every_combination(KNOBS)
            if all(0.5 <= int(p[n]) / int(rule[n]) <= 2 for n in p)
        )
        return [point for point in near if sum(point[name] != rule[name] for name in point) <= 2]

    return Space(KNOBS, why_invalid, shortlist)


def default(problem: Problem) -> Params:
    """About 32 results in a tile, and enough threads to a sum to fill the GPU."""
    sums, counts = _Sums.of(problem.fusion), features(problem)
    taps, sizes = counts["taps"], [axis.known_size for axis in sums.tiled[::-1]]
    vector = min(counts["full_vector"], power_dividing(sizes[0]), 8)
    while not sums.is_inner and vector > 1 and vector * taps > 40:
        vector //= 2
    room = max(min(32, 1024 // taps) // vector, 1)
    rows = 1 if len(sizes) < 2 else min(room, 8 if sums.is_inner else 4, ceil_power(sizes[1]))
    is_in_sevens = rows >= 4 and sizes[1] % 7 == 0 and sizes[1] % rows
    rows = 7 if is_in_sevens and 7 * vector * taps <= _MOST_TERMS else 1 << rows.bit_length() - 1
    planes = (
        1 if len(sizes) < 3 or sums.is_inner else clamp(ceil_power(room // rows + 1) // 2, 1, 4)
    )
    lanes = 1 if sums.is_inner else vector
    tiles, count = (
        ceil_div(counts["row"] * lanes, vector * rows * planes),
        counts["rows"] // (taps * lanes),
    )
    resident = 1024 if sums.is_inner else 512  # threads, which lanes of accumulators make fewer
    wanted = ceil_power(ceil_div(problem.target.multiprocessors * resident, max(count, 1)))
    sharers = clamp(
        wanted, min(ceil_power(tiles) // 2, 32) if sums.is_inner else 1, ceil_power(tiles) // 2
    )
    threads = clamp(sharers, 1, _BLOCK if sums.is_inner else _BLOCK // 8)
    cluster = clamp(sharers // threads, 1, most_cluster(problem.target))
    return {
        "vector": vector,
        "rows": rows,
        "planes": planes,
        "threads": threads,
        "cluster": cluster,
    }


def schedule(problem: Problem, params: Params) -> Program:
    *tile, threads, cluster = (int(params[knob.name]) for knob in KNOBS)
    sums = _Sums.of(extract(problem.fusion.inputs, problem.fusion.outputs))
    loop, near, far = (
        LoopDomain.over(sums.results.reference.logical),
        ParallelType.block_x,
        ParallelType.block_y,
    )
    rests, own = split_into_tiles(loop, sums.tiled, tile)
    rest, sharers = loop.split_axis(
        loop.merge_axes([a for a in rests if a.is_reduction()]), threads
    )
    iterations, blocks = loop.split_axis(rest, cluster)
    sharers.parallel, blocks.parallel = near if sums.is_inner else far, CLUSTER
    kept = [a for a in sums.image if a not in sums.tiled] + [
        a for a in rests if not a.is_reduction()
    ]
    if kept:
        outer, inner = loop.split_axis(loop.merge_axes(kept), _BLOCK // threads)
        outer.parallel, inner.parallel = ParallelType.grid_x, far if sums.is_inner else near
    for tap in sums.taps:
        tap.parallel = ParallelType.unroll
    lanes = [axis for axis in own if axis.parallel is ParallelType.vectorize]
    last = [iterations, *(axis for axis in own if axis not in lanes), *sums.taps, *lanes]
    loop.axes = [*(axis for axis in loop.axes if axis not in last), *last]
    sums.results.give_loops(loop)
    sums.results.reference.loads_patches = True
    order = Order(problem.target.has_dependent_launch)
    return single_launch(generate(sums.results.fusion, order=order))


def features(problem: Problem) -> Features:
    sums = _Sums.of(problem.fusion)
    total, inputs = (
        sums.results.reference,
        (each for each in problem.fusion.tensors() if not each.definition),
    )
    return {
        "taps": math.prod(axis.known_size for axis in sums.taps),
        "rows": total.size,
        "row": total.term_count // total.size,
        "full_vector": MAX_ALIGNMENT // max((each.dtype.itemsize for each in inputs), default=4),
    }


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    vector, rows, planes, threads, cluster = (int(params[knob.name]) for knob in KNOBS)
    return {
        "tile": vector * rows * planes,
        "iterations": features["row"] / (rows * planes * threads * cluster),
    }
