"""The scheduler for ragged reductions, which fold a scatter's runs or an embedding's bags.

Each thread takes one `vector` of a result, and goes through its range `unroll` terms at a time,
computing those on the way. If results are few, several `threads` share each range.
"""

from __future__ import annotations

import functools

from compiler.codegen.kernel import Order, generate
from compiler.errors import ScheduleError
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers.reduction.results import Results
from compiler.heuristics.space import Knob, Params, Space, every_combination
from compiler.ir.domain import IterDomain, LoopDomain, ParallelType, real_axes
from compiler.ir.graph import MAX_ALIGNMENT, Fusion, Tensor
from compiler.ir.replay import extract
from compiler.ir.sizes import ceil_div, ceil_power, clamp, power_dividing
from compiler.launch.builder import single_launch
from compiler.launch.program import Program

NAME, KERNEL = "ragged", None
VERSION = 1
KNOBS = (
    Knob("threads", (1, 2, 4, 8, 16, 32)),
    Knob("vector", (1, 2, 3, 4, 8, 16)),
    Knob("unroll", (1, 2, 4, 8)),
    Knob("block", (64, 128, 256)),
)


class _Ranges(Results):
    """A segment's ragged reductions, and what follows from their results."""

    def __init__(self, fusion: Fusion) -> None:
        self.own = [op for op in fusion.operations() if op.is_ragged]
        if not self.own:
            raise ScheduleError("the segment has no ragged reduction")
        super().__init__(fusion)
        self.row = self.reference.axes[self.own[0].dims[0]]

    @property
    def columns(self) -> IterDomain | None:
        """The axis that vectors lie along, unless the ranges' own axis is the innermost."""
        last = real_axes(self.reference.axes)[-1:]
        return last[0] if last and last[0] is not self.row else None


@functools.lru_cache(maxsize=8)
def why_declined(problem: Problem) -> str | None:
    try:
        _Ranges(problem.fusion)
    except ScheduleError as error:
        return error.cause
    return None


def space(problem: Problem) -> Space:
    def shortlist() -> list[Params]:
        rule = default(problem)
        return [
            point
            for point in every_combination(KNOBS)
            if point["block"] == rule["block"]
            if all(0.5 <= int(point[name]) / int(rule[name]) <= 2 for name in ("threads", "vector"))
        ]

    return Space(KNOBS, shortlist=shortlist)


def default(problem: Problem) -> Params:
    """Threads share a range only while the GPU would be idle, or to read adjacent terms."""
    counts = features(problem)
    vector, length = (
        min(counts["full_vector"], counts["row_alignment"]),
        ceil_power(counts["range"]),
    )
    if vector < min(counts["full_vector"], 4) and counts["row"] >= 32:
        vector = 4 if counts["row"] % 3 else 3
    busy = problem.target.multiprocessors * 1024
    threads = clamp(ceil_power(busy * vector // counts["elements"]), 1, min(length, 32))
    if counts["row"] == 1:
        threads = max(threads, clamp(length // 4, 1, 8))
    return {
        "threads": threads,
        "vector": vector,
        "unroll": clamp(length // threads // 8, 1, 4),
        "block": 128,
    }


def schedule(problem: Problem, params: Params) -> Program:
    threads, vector, unroll, block = (int(params[knob.name]) for knob in KNOBS)
    ranges = _Ranges(extract(problem.fusion.inputs, problem.fusion.outputs))
    reference, near, far = ranges.reference, ParallelType.block_x, ParallelType.block_y
    loop, kept, lanes = LoopDomain.over(reference.logical), [*reference.axes], list[IterDomain]()
    if columns := ranges.columns:
        # Where rows are not aligned, a thread's columns lie apart, so that a warp's are adjacent.
        parts = loop.split_axis(
            columns, vector, is_inner := power_dividing(columns.known_size) % vector == 0
        )
        kept[kept.index(columns)], lane = parts if is_inner else parts[::-1]
        lane.parallel = ParallelType.vectorize if is_inner else ParallelType.unroll
        lanes.append(lane)
    blocks, results = loop.split_axis(loop.merge_axes(kept), block // threads)
    rest, sharers = loop.split_axis(reference.logical[-1], threads)
    iterations, terms = loop.split_axis(rest, unroll)
    loop.axes = [blocks, results, sharers, iterations, terms, *lanes]
    kinds = (ParallelType.serial, ParallelType.unroll)
    spread = (ParallelType.grid_x, *((near, far) if columns else (far, near)))
    for axis, kind in zip(loop.axes, (*spread, *kinds), strict=False):
        axis.parallel = kind
    ranges.give_loops(loop)
    order = Order(problem.target.has_dependent_launch)
    return single_launch(generate(ranges.fusion, order=order))


def features(problem: Problem) -> Features:
    ranges = _Ranges(problem.fusion)
    columns = ranges.columns.known_size if ranges.columns else 1
    tensors = [
        each for each in (*ranges.fusion.inputs, *ranges.fusion.outputs) if isinstance(each, Tensor)
    ]
    largest = max(tensors, key=lambda each: each.distinct_bytes)
    lengths = (op.tensor_inputs[0].shape[op.dims[0]] for op in ranges.own)
    return {
        "elements": ranges.reference.size,
        "row": columns,
        "row_alignment": power_dividing(columns),
        "range": min(ceil_div(max(lengths), ranges.row.known_size), 1024),
        "full_vector": MAX_ALIGNMENT // largest.dtype.itemsize,
    }


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    threads, vector, unroll = (int(params[name]) for name in ("threads", "vector", "unroll"))
    return {
        "iterations": features["range"] / (threads * unroll),
        "threads_per_sm": features["elements"] * threads / vector / features["multiprocessors"],
    }
