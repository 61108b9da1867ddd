"""The scheduler for elementwise work whose operands and output differ in their innermost axis.

A block takes a tile of `tile_in` elements along the operands' innermost axis by `tile_out` along
the output's. Its `threads` load those operands in vectors of `vector_in` and leave them in shared
memory. Then they compute and store in vectors of `vector_out`. In this module, `along` is the
operands' innermost axis, and `across` is the output's.

Quantized results are narrower than their operands. So they are computed along the operands, and it
is they that go through shared memory. The same nest then stores any outputs that lie as the
operands do, and a tensor that is wanted in both layouts is read and computed only once.

A partial vector is slow to store. So where the output's row length is not a multiple of the vector,
a tile that holds whole rows is stored as one contiguous range, and longer rows are best stored one
element at a time.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compiler.codegen.kernel import generate
from compiler.codegen.limits import MAX_BYTES
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers import pointwise
from compiler.heuristics.schedulers.walk import Load, Walk, walks
from compiler.heuristics.space import Knob, Params, Space, every_combination
from compiler.ir.domain import IterDomain, LoopDomain, ParallelType
from compiler.ir.graph import MAX_ALIGNMENT, Fusion, MemoryType, SharedTranspose, Tensor
from compiler.ir.replay import extract
from compiler.ir.sizes import (
    capacity,
    ceil_div,
    ceil_power,
    clamp,
    hidden,
    power_dividing,
    reserve,
    round_up,
    typical,
)
from compiler.launch.builder import single_launch
from compiler.launch.program import Program

NAME, KERNEL = "transpose", None
VERSION = 1

_SIDES = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
KNOBS = (
    Knob("tile_in", _SIDES),
    Knob("tile_out", _SIDES),
    Knob("vector_in", (1, 2, 4, 8, 16)),
    Knob("vector_out", (1, 2, 4, 8, 16)),
    Knob("threads", (64, 128, 256, 512)),
)
_SHARED_BYTES = 32 * 1024  # the rule's limit for the tiles, without their padding
_MOST_BYTES_AN_ELEMENT = 32  # summed over the transposed loads; any others are read directly
_MINOR = 16  # a nest is a small part if another has so many times its elements
_WIDEST_PATCH = 4
_LONG_SIDE = 64  # elements; a shorter run is joined with the one that continues it
_SHORTEST_ROW = 8  # with shorter output rows, a warp's direct loads use whole sectors anyway


@dataclass(frozen=True)
class _Crossing:
    """The loads of one loop nest that are transposed through shared memory."""

    walk: Walk
    run: int  # the index of the run that is innermost in the loaded tensors
    loads: tuple[Load, ...]
    results: int = 0  # how many outputs of single bytes are transposed in their place

    @property
    def itemsizes(self) -> list[int]:
        """Those of its tiles in shared memory."""
        return [1] * self.results or [load.tensor.dtype.itemsize for load in self.loads]


def why_declined(problem: Problem) -> str | None:
    if reason := pointwise.why_declined(problem):
        return reason
    if not _crossings(problem):
        return "no operand lies across the output's rows, or those are too short for it to matter"
    crossed = max(math.prod(map(typical, each.walk.sizes)) for each in _crossings(problem))
    if max(typical(each.size) for each in problem.fusion.outputs) > max(
        _MINOR * crossed, pointwise.LARGE
    ):
        return "only a small part of the work is transposed, and its tiles would not suit the rest"
    return None


def space(problem: Problem) -> Space:
    def shortlist() -> list[Params]:
        rule, vector = default(problem), pointwise.full_vector(problem.fusion)
        least = 1 if any(each.results for each in _crossings(problem)) else 0.5  # for whole sectors
        tile_in, tile_out = (
            Knob(name, tuple(side for side in _SIDES if least <= side / int(rule[name]) <= 2))
            for name in ("tile_in", "tile_out")
        )
        return [
            point
            for point in every_combination((tile_in, tile_out, *KNOBS[2:]))
            if point["vector_in"] in (1, rule["vector_in"], vector)
            and point["vector_out"] in (1, min(vector, int(point["tile_out"])))
            and 8 <= int(point["tile_in"]) * int(point["tile_out"]) / int(point["threads"]) <= 64
        ]

    return Space(KNOBS, functools.partial(_why_invalid, _crossings(problem)), shortlist)


def default(problem: Problem) -> Params:
    crossings = _crossings(problem)
    main = _heaviest(crossings)
    if math.prod(main.walk.sizes) < pointwise.LARGE:
        return {"tile_in": 32, "tile_out": 32, "vector_in": 1, "vector_out": 1, "threads": 128}
    itemsize = max(load.tensor.dtype.itemsize for load in main.loads)
    vector_in, vector_out = MAX_ALIGNMENT // itemsize, pointwise.full_vector(problem.fusion)
    walk, along, across = main.walk, main.walk.sizes[main.run], main.walk.sizes[-1]
    tile_in, tile_out, per_thread = 64, min(_side(across), 64), 16
    if walk.is_ragged(vector_out) and across <= 512 and walk.strides[main.run] == across:
        tile_out = _side(across)
        tile_in = 64 if across <= 32 else max(8192 // tile_out, 32)
        per_thread = 32 if 4 * across > 3 * tile_out else 64  # about 32 of them are in bounds
        vector_in = vector_in if across <= 64 else 1  # shared memory takes single lanes anyway
    elif walk.is_ragged(vector_out):
        vector_out = 1
        if sum(load.is_streamed for load in walk.loads) == len(main.loads):
            tile_in, tile_out, per_thread = 32, min(_side(across), 256), 32  # fewer split sectors
    elif along < 64:
        tile_in, per_thread = min(_side(along), 32), 32
        tile_out = min(_side(across), 4096 // tile_in)
    tile_in = clamp(tile_in, 2048 // tile_out, _side(along))
    while tile_in * max(tile_out, 16) * _bytes_an_element(crossings) > _SHARED_BYTES:
        tile_in, tile_out = (tile_in // 2, tile_out) if tile_in > 16 else (tile_in, tile_out // 2)
    return {
        "tile_in": tile_in,
        "tile_out": tile_out,
        "vector_in": vector_in if min(along, tile_in) >= vector_in else 1,
        "vector_out": min(vector_out, tile_out),
        "threads": clamp(tile_in * tile_out // per_thread, 64, 512),
    }


def schedule(problem: Problem, params: Params) -> Program:
    fusion = extract(problem.fusion.inputs, problem.fusion.outputs)
    crossings = {each.walk.outputs: each for each in _crossings(problem)}
    plain = {
        "vector": params["vector_out"],
        "unroll": 1,
        "block": params["threads"],
        "grid": "flat",
    }
    for walk in walks(problem.fusion):
        for number in walk.outputs:
            output = fusion.outputs[number]
            if walk.outputs in crossings:
                _tile(output, number, crossings[walk.outputs], params)
            elif host := next((c for c in crossings.values() if _lies_along(walk, c)), None):
                _tile_along(walk.start(output), host, params)
            else:
                pointwise.spread(walk.start(output), walk, plain)
    return single_launch(generate(fusion, order=pointwise.order_for(problem)))


def features(problem: Problem) -> Features:
    main = _heaviest(_crossings(problem))
    along, across = main.walk.sizes[main.run], main.walk.sizes[-1]
    return {
        "along": along,
        "across": across,
        "along_alignment": power_dividing(along),
        "rows_adjoin": main.walk.strides[main.run] == across,
        "crossing_loads": len(main.loads),
        "crossing_itemsize": max(load.tensor.dtype.itemsize for load in main.loads),
    }


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    tile_in, tile_out, vector_in, vector_out, threads = (int(params[k.name]) for k in KNOBS)
    along, across, itemsize = features["along"], features["across"], features["crossing_itemsize"]
    tiles = ceil_div(along, tile_in) * ceil_div(across, tile_out)
    blocks = tiles * features["elements"] / (along * across) / features["multiprocessors"]
    return {
        "thread_elements": tile_in * tile_out / threads,
        "tile_bytes": tile_in * tile_out * itemsize * features["crossing_loads"],
        "tile_in_bytes": tile_in * itemsize,
        "tile_out_bytes": MAX_ALIGNMENT * tile_out / features["full_vector"],
        "busy_share": along * across / (tiles * tile_in * tile_out),
        "blocks_per_sm": blocks,
        "threads_per_sm": blocks * threads,
        "whole_rows": tile_out >= across,
        "ragged_in": along % vector_in != 0,
        "ragged": across % vector_out != 0,
    }


def _tile(output: Tensor, number: int, crossing: _Crossing, params: Params) -> None:
    """Schedules one output: its tiled loops, and the loops that load into shared memory."""
    tile_in, tile_out, vector_in, vector_out, threads = (int(params[k.name]) for k in KNOBS)
    walk, loop = crossing.walk, crossing.walk.start(output)
    row_strides = dict(zip(loop.axes[:-1], walk.strides, strict=False))
    length, is_ragged = walk.sizes[-1], vector_out > 1 and walk.is_ragged(vector_out)
    is_one_stretch = (
        is_ragged and capacity(length) <= tile_out and walk.strides[crossing.run] == length
    )
    loop.reorder({crossing.run: -2})
    run, tiles_along = loop.axis(-2), _into_tiles(loop, params, is_one_stretch)
    _, along, across = loop.axes

    paths = tuple(t.path for t in crossing.loads if t.output == number and not crossing.results)
    if paths or crossing.results:
        reader = loop.branch()
        if is_one_stretch:  # the tile is laid out in shared memory as it will be in the output
            reader.widen(2, min(round_up(reserve(length), 16), tile_out))
            output.shared_transpose = SharedTranspose(
                reader, ((along, tile_in), (across, length)), paths
            )
        else:
            itemsize = max(load.tensor.dtype.itemsize for load in crossing.loads)
            skew = vector_out, max(_gap_bytes(params) // itemsize, 1)
            output.shared_transpose = SharedTranspose(
                reader, ((across, tile_out), (along, tile_in)), paths, skew
            )
        reader.reorder({1: 2})
        _share_out(reader, vector_in, threads, ParallelType.unroll)
    if is_one_stretch:
        loop.merge(1, 2)
        row_strides[tiles_along] = row_strides.pop(run) * tile_in
    if is_ragged:
        loop.peel(-1, vector_out, row_strides)
    _share_out(
        loop, vector_out, threads, ParallelType.serial if is_one_stretch else ParallelType.unroll
    )


def _into_tiles(loop: LoopDomain, params: Params, is_one_stretch: bool = False) -> IterDomain:
    """Turns loops that end in `along` and `across` into one over tiles, and one for each side.

    Returns the axis that counts the tiles along.
    """
    loop.split(-2, int(params["tile_in"]))
    tiles_along = loop.axis(-3)
    if not is_one_stretch:
        loop.split(-1, int(params["tile_out"]))
        loop.reorder({-3: -2})
    if params["vector_in"] == params["vector_out"] == 1:
        # Alignment is then irrelevant, so the counts of tiles are hidden.
        for unknown, tiles in enumerate(loop.axes[-4:-2]):
            tiles.size = hidden(tiles.known_size, 1 + unknown)
    while len(loop.axes) > 3:
        loop.merge(0, 1)
    return tiles_along


def _lies_along(walk: Walk, crossing: _Crossing) -> bool:
    """Whether a nest is over the matrix in which a crossing computes its results."""
    sizes = crossing.walk.sizes[::-1]
    is_same = crossing.results and len(sizes) == 2 and walk.sizes in (sizes, [math.prod(sizes)])
    return bool(is_same) and not any(
        walk.is_ragged(MAX_ALIGNMENT) for walk in (walk, crossing.walk)
    )


def _tile_along(loop: LoopDomain, crossing: _Crossing, params: Params) -> None:
    """Gives such a nest the loops in which that is done, so that the two become one."""
    if len(loop.axes) == 1:
        loop.split(0, crossing.walk.sizes[0])
    loop.reorder({0: 1})
    _into_tiles(loop, params)
    loop.reorder({1: 2})
    _share_out(loop, int(params["vector_in"]), int(params["threads"]), ParallelType.unroll)


def _share_out(loop: LoopDomain, vector: int, threads: int, iterations: ParallelType) -> None:
    """Distributes a tile's vectors over a block's threads, in row-major order.

    `iterations` is the parallel type of the loop in which a thread takes its several vectors.
    """
    loop.split(-1, vector)
    if len(loop.axes) > 3:
        loop.merge(1, 2)
    loop.split(1, threads)
    kinds = (ParallelType.grid_x, iterations, ParallelType.block_x, ParallelType.vectorize)
    for axis, kind in zip(loop.axes, kinds, strict=True):
        axis.parallelize(kind)


def _gap_bytes(params: Params) -> int:
    """The padding between groups of a tile's rows in shared memory, against bank conflicts.

    A warp reads one element from each of several rows, which must lie in different banks.
    """
    return 4 if int(params["tile_out"]) // int(params["vector_out"]) >= 32 else 16


def _crossings(problem: Problem) -> list[_Crossing]:
    """For each loop nest that has some, the loads to transpose.

    Of the loads whose innermost run is not the output's, these share the run with the most bytes.
    """
    crossings: list[_Crossing] = []
    for walk in (
        walk for walk in walks(problem.fusion) if typical(walk.sizes[-1]) >= _SHORTEST_ROW
    ):
        runs = [
            (load, run)
            for load in walk.loads
            if (run := _innermost_run(load, walk.sizes)) is not None
        ]
        traffic: Counter[int] = Counter()
        for load, run in runs:
            traffic[run] += load.tensor.distinct_bytes
        for best, _ in traffic.most_common(1):
            room = _MOST_BYTES_AN_ELEMENT - _bytes_an_element(crossings)
            loads = []
            for load in (load for load, run in runs if run == best):
                room -= load.tensor.dtype.itemsize
                loads += [load] if room >= 0 else []
            results = _results_to_transpose(problem.fusion, walk, loads)
            crossings += (
                [_lengthened(_Crossing(walk, best, tuple(loads), results))] if loads else []
            )
    return crossings


def _results_to_transpose(fusion: Fusion, walk: Walk, loads: Sequence[Load]) -> int:
    """The number of a nest's outputs, if they are bytes and narrower than these loads, or 0."""
    is_narrower = len(walk.outputs) < sum(load.tensor.dtype.itemsize for load in loads)
    are_bytes = all(fusion.outputs[n].dtype.itemsize == 1 for n in walk.outputs)
    are_all = all(load in loads for load in walk.loads if load.is_streamed)
    return len(walk.outputs) * (is_narrower and are_bytes and are_all and not fusion.updates())


def _lengthened(crossing: _Crossing) -> _Crossing:
    """A crossing whose two runs, where they are short, are joined with those that continue them.

    Each would otherwise fill only part of a tile, and share its cache lines with other blocks. An
    operand that is broadcast, such as a statistic of each group of channels, leaves such runs.
    """
    walk, run, loads = crossing.walk, crossing.run, crossing.loads
    while run < len(walk.sizes) - 2 and typical(walk.sizes[-1]) < _LONG_SIDE:
        if (joined := walk.joined(len(walk.sizes) - 1)) is None:
            break
        walk = joined
    places = [crossing.walk.loads.index(load) for load in loads]
    while run and typical(walk.sizes[run]) < _LONG_SIDE and (joined := walk.joined(run)):
        if any(joined.loads[n].slopes[run - 1] is None for n in places):
            break
        walk, run = joined, run - 1
    return replace(crossing, walk=walk, run=run)


def _heaviest(crossings: list[_Crossing]) -> _Crossing:
    return max(crossings, key=lambda each: sum(load.tensor.distinct_bytes for load in each.loads))


def _innermost_run(load: Load, sizes: Sequence[int]) -> int | None:
    """The run along which to read a load's tiles, or None if it needs no transpose.

    That has the smallest stride, unless it is a patch's short side and the next run steps over
    those. If two runs have that stride, windows overlap, and their direct reads share sectors.
    """
    steps = {run: abs(typical(slope)) for run, slope in enumerate(load.slopes) if slope}
    if load.is_gathered or load.has_taps or not load.slopes[-1]:
        return None
    run, *others = sorted(steps, key=steps.__getitem__)
    if run == len(sizes) - 1 or steps[others[0]] == steps[run]:
        return None
    is_a_patch = steps[others[0]] <= _WIDEST_PATCH and others[0] != len(sizes) - 1
    return others[0] if is_a_patch and typical(sizes[others[0]]) >= _SHORTEST_ROW else run


def _bytes_an_element(crossings: list[_Crossing]) -> int:
    return sum(sum(each.itemsizes) for each in crossings)


def _side(size: int) -> int:
    """The smallest tile side that covers `size`, or the largest that there is."""
    return clamp(ceil_power(size), _SIDES[0], _SIDES[-1])


def _why_invalid(crossings: list[_Crossing], params: Params) -> str | None:
    tile_in, tile_out, vector_in, vector_out, threads = (int(params[k.name]) for k in KNOBS)
    if vector_in > tile_in or vector_out > tile_out:
        return "a vector is longer than the tile's side"
    if tile_in * tile_out > 128 * threads:
        return "a thread would take over 128 elements"
    gaps = tile_out // vector_out * _gap_bytes(params)
    itemsizes = (itemsize for each in crossings for itemsize in each.itemsizes)
    size = sum(tile_in * max(tile_out, 16) * itemsize + 2 * gaps for itemsize in itemsizes)
    if size > (most := MAX_BYTES[MemoryType.shared]):
        return f"the tiles take {size:,} bytes of shared memory, and at most {most:,} fit"
    return None
