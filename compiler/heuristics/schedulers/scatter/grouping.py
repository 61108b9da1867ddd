"""The scheduler for `group`: a radix sort of a scatter's positions, and a search for their runs.

It sorts only the bits that the indexed axis needs, in passes of up to `bits` each. A thread takes
`items` entries at a time. The kernels are those of codegen/headers/tally_digits.cuh.
"""

from __future__ import annotations

from compiler.codegen.grouping import THREADS, Pass, bounds_kernel, counting_kernel, moving_kernel
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.space import Knob, Params, Space
from compiler.ir.building import counting
from compiler.ir.graph import Tensor, as_tensor
from compiler.ir.layout import allocated
from compiler.ir.ops.record import Grouping
from compiler.ir.sizes import ceil_div, dynamic, reserve, smaller, typical
from compiler.launch.builder import ProgramBuilder
from compiler.launch.program import Program

NAME, KERNEL = "grouping", None
VERSION = 1
KNOBS = (Knob("bits", (6, 7, 8, 9)), Knob("items", (1, 2, 4, 8)))


def why_declined(problem: Problem) -> str | None:
    kinds = [op.kind for op in problem.fusion.operations() if not op.may_view]
    is_lone = len(kinds) == 1 and isinstance(kinds[0], Grouping)
    return None if is_lone else "the segment is not a lone grouping of a scatter's positions"


def space(problem: Problem) -> Space:
    return Space(KNOBS)


def default(problem: Problem) -> Params:
    count = features(problem)["entries"]
    return {
        "bits": 9,
        "items": 4 if count <= 4 * THREADS else 2 if count <= 2**15 else 4 if count <= 2**18 else 8,
    }


def schedule(problem: Problem, params: Params) -> Program:
    fusion, target, items = problem.fusion, problem.target, int(params["items"])
    op = fusion.operations()[-1]
    (positions,), (order, keys, bounds) = op.tensor_inputs, map(as_tensor, op.outputs)
    count, needed = positions.shape[0], max(int(reserve(op.numbers[0])) - 1, 1).bit_length()
    passes, tile = ceil_div(needed, int(params["bits"])), items * THREADS
    bits, tiles = ceil_div(needed, passes), ceil_div(count, tile)
    is_alone = typical(count) <= tile and count <= tile
    share = tile * ceil_div(tiles, smaller(tiles, target.multiprocessors))
    blocks = 1 if is_alone else ceil_div(count, share)

    def scratch(length: int) -> Tensor:
        return allocated(counting(length))

    builder, entries = ProgramBuilder(fusion.inputs), [positions]
    for number in range(passes):
        own = Pass(op, bits, items, number, dynamic(share), blocks, target.has_dependent_launch)
        counts = [] if is_alone else [scratch(blocks * 2**bits)]
        if counts:
            builder.launch(counting_kernel(own, entries, counts), entries, counts)
        moved = [keys, order] if number == passes - 1 else [scratch(count), scratch(count)]
        builder.launch(moving_kernel(own, entries, counts, moved), [*entries, *counts], moved)
        entries = moved
    builder.launch(bounds_kernel(own, keys, bounds), [keys], [bounds])
    return builder.finish(fusion.outputs)


def features(problem: Problem) -> Features:
    op = problem.fusion.operations()[-1]
    return {"entries": op.tensor_inputs[0].size, "places": op.numbers[0]}


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    passes = ceil_div(max(features["places"] - 1, 1).bit_length(), int(params["bits"]))
    return {
        "passes": passes,
        "tiles": ceil_div(features["entries"], int(params["items"]) * THREADS),
    }
