"""The scheduler for elementwise ops and data movement: a loop nest for each shape of output.

Each thread handles `unroll` vectors of `vector` elements, in blocks of `block` threads.

| grid | walks the output |
| --- | --- |
| `flat` | as one long row |
| `rows` | with unrolling down the rows, so that a bias is loaded once for all of them |
| `peeled` | with each row's vectors on aligned addresses, and a partial vector at either end |
"""

from __future__ import annotations

import math
from dataclasses import replace

from compiler.codegen.kernel import Order, generate
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers.in_place import overwritable
from compiler.heuristics.schedulers.walk import Walk, walks
from compiler.heuristics.space import Knob, Params, Space, every_combination
from compiler.ir.domain import LoopDomain, ParallelType
from compiler.ir.graph import MAX_ALIGNMENT, Fusion, Operation, Tensor, operations_for
from compiler.ir.ops.record import Pointwise
from compiler.ir.replay import extract
from compiler.ir.sizes import hidden, power_dividing, round_up, typical
from compiler.ir.symbols import symbols_of
from compiler.launch.builder import ProgramBuilder, single_launch
from compiler.launch.program import Program

NAME, KERNEL = "pointwise", None
VERSION = 1

KNOBS = (
    Knob("vector", (1, 2, 4, 8, 16)),
    Knob("unroll", (1, 2, 4, 8)),
    Knob("block", (64, 128, 256, 512, 1024)),
    Knob("grid", ("flat", "rows", "peeled")),
)
LARGE = 2**20  # elements; less work takes about as long as a launch, so one kernel serves it
_MINOR = 64  # a tensor is small if another has so many times its elements
_SHORT_BYTES = 16 * 2**20  # of outputs, which take an H100 about 10 µs to read and write


def why_declined(problem: Problem) -> str | None:
    fusion = problem.fusion
    if not any(output.size for output in fusion.outputs):
        return "the output is empty"
    for operation in fusion.operations():
        if operation.is_opaque or operation.is_collective:
            return f"{operation.name} is not elementwise"
    if all(output.is_view for output in fusion.outputs):
        return "a view needs no kernel"
    for update, target in fusion.updates().items():
        if _would_race(fusion, update, target):
            return "an input is updated in place, and its old values are read elsewhere"
    return None


def space(problem: Problem) -> Space:
    def shortlist() -> list[Params]:
        full = full_vector(fusion := _walked(problem))
        with_rows = [walk for walk in walks(fusion) if len(walk.sizes) > 1]
        crossed = [walk for walk in with_rows if walk.sizes[-1] >= 8 and walk.crossing_loads]
        if any(math.prod(walk.sizes) >= 4 * LARGE for walk in crossed):
            return [default(problem)]  # `transpose` wins by far

        large = (walk for walk in with_rows if math.prod(walk.sizes) >= 4 * LARGE)
        short = (walk for walk in large if walk.sizes[-1] < 16 * full)
        even = [walk for walk in short if _has_broken_rows(walk, full) and _even_lanes(walk, full)]

        peelable = [walk for walk in with_rows if not _gathers_lanes(walk)]

        def is_promising(point: Params) -> bool:
            vector, unroll, block = (int(point[name]) for name in ("vector", "unroll", "block"))
            if vector > 2 * full or not full <= 4 * vector * unroll <= 16 * full:
                return False
            if any(walk.is_ragged(vector) or vector * unroll < 2 * full for walk in even):
                return False  # scalar loads need more of them in flight at once
            if crossed and (block != 128 or unroll not in (1, 4)):
                return False
            if point["grid"] == "rows":  # a block takes a part of one row
                return any(2 * walk.sizes[-1] > vector * block for walk in with_rows)
            return point["grid"] == "flat" or any(walk.is_ragged(vector) for walk in peelable)

        return list(filter(is_promising, every_combination(KNOBS)))

    return Space(KNOBS, shortlist=shortlist)


def default(problem: Problem) -> Params:
    fusion = _walked(problem)
    vector, unroll, grid = full_vector(fusion), 1, "flat"
    large = [walk for walk in walks(fusion) if math.prod(walk.sizes) >= LARGE]
    broken = [walk for walk in large if _has_broken_rows(walk, vector)]
    tables = (load for walk in large for load in walk.loads if load.slopes[-1] == 1)
    if any(walk.sizes[-1] >= 16 * vector and not _gathers_lanes(walk) for walk in broken):
        grid = "peeled"
    elif broken:
        # A partial vector is slow to store, so vectors span short rows, and are loaded one lane at
        # a time. With fewer lanes, each such load of a warp touches fewer cache lines.
        lanes = _even_lanes(broken[0], vector)
        vector, unroll = (lanes, 2 * vector // lanes) if lanes else (max(vector // 2, 1), 2)
    elif any(load.tensor.dtype.itemsize * vector > MAX_ALIGNMENT for load in tables):
        unroll = 2  # overlaps the latency of a wide operand in L2 with that of memory
    elif vector == 8 and any(map(_rivals_memory, fusion.operations())):
        vector = 16  # amortizes each thread's set-up, as the kernel is almost compute-bound
    return {"vector": vector, "unroll": unroll, "block": 128, "grid": grid}


def _gathers_lanes(walk: Walk) -> bool:
    """Whether each lane has a position of its own, as in a reflection, so no peeling aligns it."""
    return bool(walk.loads) and all(
        load.is_gathered and load.slopes[-1] != 1 for load in walk.loads
    )


def order_for(problem: Problem) -> Order:
    """Dependent launch, if the kernel is short.

    A long one would gain under 3%. Without `__restrict__` it may take more registers, and so lose
    more than that.
    """
    is_short = sum(each.distinct_bytes for each in problem.fusion.outputs) <= _SHORT_BYTES
    return Order(problem.target.has_dependent_launch and is_short)


def schedule(problem: Problem, params: Params) -> Program:
    fusion, parts = problem.fusion, problem.parts
    order = order_for(problem)
    if parts is None:
        kernel = generate(scheduled(fusion, params), order=order)
        pairs = overwritable(fusion)
        if symbols_of(*kernel.numbers):
            # One source then serves, whichever the memory planner picks.
            kernel = kernel.overwriting(pairs)
        return single_launch(replace(kernel, may_overwrite=pairs))
    builder = ProgramBuilder(fusion.inputs)
    kernel = generate(scheduled(parts.fusion, params), order=order)
    builder.launch(kernel, fusion.inputs, parts.places)
    return builder.finish(fusion.outputs)


def features(problem: Problem) -> Features:
    fusion = _walked(problem)
    walk = max(walks(fusion), key=lambda each: math.prod(each.sizes), default=None)
    if walk is None:
        return {"elements": 1, "row": 1, "full_vector": 1}
    vector, streamed = full_vector(fusion), [load for load in walk.loads if load.is_streamed]
    tensors = [*fusion.outputs, *(load.tensor for load in streamed)]
    return {
        "elements": math.prod(walk.sizes),
        "row": walk.sizes[-1],
        "runs": len(walk.sizes),
        "row_alignment": power_dividing(walk.sizes[-1], *walk.strides[:-1]),
        "full_vector": vector,
        "narrowest_itemsize": min(tensor.dtype.itemsize for tensor in tensors),
        "broken_rows": _has_broken_rows(walk, vector),
        "outputs": len(fusion.outputs),
        "streamed_loads": len(streamed),
        "row_loads": sum(not load.is_streamed and load.slopes[-1] != 0 for load in walk.loads),
        "column_loads": sum(load.slopes[-1] == 0 for load in walk.loads),
        "strided_loads": sum(load.slopes[-1] not in (0, 1) for load in walk.loads),
        "gathers": sum(load.is_gathered for load in walk.loads),
    }


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    vector, unroll, block = (int(params[name]) for name in ("vector", "unroll", "block"))
    row, width = features["row"], vector * block if params["grid"] == "rows" else 1
    blocks = features["elements"] * round_up(row, width) / row / (vector * unroll * block)
    return {
        "vector_bytes": MAX_ALIGNMENT * vector / features["full_vector"],
        "thread_bytes": MAX_ALIGNMENT * vector * unroll / features["full_vector"],
        "busy_share": row / round_up(row, width),
        "blocks_per_sm": blocks / features["multiprocessors"],
        "threads_per_sm": blocks * block / features["multiprocessors"],
        "ragged": row % vector != 0 and row < features["elements"],
    }


def scheduled(original: Fusion, params: Params) -> Fusion:
    """A copy of a fusion, with its outputs' loops scheduled for these parameters."""
    fusion = extract(original.inputs, original.outputs)
    for walk in walks(original):
        for number in walk.outputs:
            spread(walk.start(fusion.outputs[number]), walk, params)
    return fusion


def spread(loop: LoopDomain, walk: Walk, params: Params) -> None:
    """Splits the loops over an output's runs into blocks, unrolling, threads and vector lanes."""
    vector, grid = int(params["vector"]), params["grid"] if len(loop.axes) > 1 else "flat"
    if grid == "peeled" and not walk.is_ragged(vector):
        grid = "flat"
    if grid == "peeled":
        loop.peel(-1, vector, dict(zip(loop.axes[:-1], walk.strides, strict=False)))
    while len(loop.axes) > (1 if grid == "flat" else 2):
        loop.merge(0, 1)
    if grid == "flat" and (len(walk.sizes) == 1 or walk.is_ragged(vector)):
        # One kernel for every length, whether or not that is a whole number of vectors.
        loop.axis(0).size = hidden(loop.axis(0).known_size)
    loop.split(-1, vector)
    if grid == "peeled":
        loop.merge(0, 1)
    loop.split(-2, int(params["block"]))
    loop.split(0, int(params["unroll"]))
    if grid == "rows":
        loop.merge(0, 2)  # grid_y would stop at 65,535 rows
    kinds = (ParallelType.grid_x, ParallelType.unroll, ParallelType.block_x, ParallelType.vectorize)
    for axis, kind in zip(loop.axes, kinds, strict=True):
        axis.parallelize(kind)


def full_vector(fusion: Fusion) -> int:
    """The number of elements in 16 bytes of the widest dtype among outputs and streamed loads.

    A tensor that is small beside the others, as a weight's copy is, has no say.
    """
    loads = [load for walk in walks(fusion) for load in walk.loads]
    streamed = [*fusion.outputs, *(load.tensor for load in loads if load.is_streamed)]
    least = min(max(typical(each.size) for each in streamed) // _MINOR, LARGE)
    return MAX_ALIGNMENT // max(t.dtype.itemsize for t in streamed if typical(t.size) >= least)


def _would_race(fusion: Fusion, update: Tensor, target: Tensor) -> bool:
    """Whether an updated input's element is read outside the iteration that overwrites it.

    Nests over different shapes are fused only with some parameters, so a read from another nest
    always counts as a race.
    """
    number = fusion.outputs.index(update)
    loads = (load for walk in walks(fusion) for load in walk.loads if load.tensor is target)
    if any(number not in load.stored_over for load in loads):
        return True
    in_no_walk = [output for output in fusion.outputs if output.size == 1]
    return update.size > 1 and any(target in op.inputs for op in operations_for(in_no_walk))


def _walked(problem: Problem) -> Fusion:
    """The fusion that the kernel computes: the problem's, with any outputs split into parts."""
    return problem.parts.fusion if problem.parts else problem.fusion


def _rivals_memory(op: Operation) -> bool:
    return isinstance(op.kind, Pointwise) and op.kind.rivals_memory


def _even_lanes(walk: Walk, vector: int) -> int | None:
    """The lanes in a half or a quarter of a vector, if every row is aligned to so many."""
    fewer = (max(vector // 2, 2), max(vector // 4, 2))
    return next((lanes for lanes in fewer if not walk.is_ragged(lanes)), None)


def _has_broken_rows(walk: Walk, vector: int) -> bool:
    """Whether some vector would span two rows that are not contiguous in a streamed tensor."""
    if len(walk.sizes) == 1 or not walk.is_ragged(vector):
        return False
    streams = [walk.strides, *(load.slopes for load in walk.loads if load.is_streamed)]
    return any(slopes[-2:] != (walk.sizes[-1], 1) for slopes in streams)
