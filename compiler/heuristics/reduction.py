"""One kernel for reductions over the same rows, and the elementwise work before and after them.

Each row has `threads` threads, which go over it once for each reduction and once for the outputs.
It is right for every shape. It never spreads a row over several blocks, so it is slow when there
are few rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from compiler.codegen.kernel import Kernel, generate
from compiler.codegen.lowering import lower
from compiler.errors import ScheduleError
from compiler.heuristics.problem import Problem
from compiler.heuristics.space import Knob, Params, Space
from compiler.ir.domain import ParallelType
from compiler.ir.graph import Fusion, Tensor
from compiler.ir.operations import PRODUCTS
from compiler.ir.replay import extract
from compiler.ir.scheduling import rfactor

NAME = "reduction"
VERSION = 1

_BLOCK = 256
_MOST_REDUCTIONS = 8


@functools.lru_cache(maxsize=8)
def why_declined(problem: Problem) -> str | None:
    fusion = problem.fusion
    if not any(output.size for output in fusion.outputs):
        return "the output is empty"
    if any(operation.name in PRODUCTS for operation in fusion.operations()):
        return "the segment has a matmul or linear"
    reductions = _reductions(fusion)
    if not reductions:
        return "the segment has no reduction"
    if len(reductions) > _MOST_REDUCTIONS:
        return f"the segment has over {_MOST_REDUCTIONS} reductions"
    if len({(each.size, _row_length(each)) for each in reductions}) > 1:
        return "the reductions differ in the number or the length of their rows"
    try:
        lower(_scheduled(fusion, threads=32))
    except ScheduleError as error:
        return error.cause
    return None


def space(problem: Problem) -> Space:
    return Space((Knob("threads", (2, 8, 32, 128, 256)),))


def default(problem: Problem) -> Params:
    return {"threads": 256 if _row_length(_reductions(problem.fusion)[0]) >= 2048 else 32}


def schedule(problem: Problem, params: Params) -> Kernel:
    return generate(_scheduled(problem.fusion, int(params["threads"])))


def _scheduled(original: Fusion, threads: int) -> Fusion:
    fusion = extract(original.inputs, original.outputs)
    reductions = _reductions(fusion)
    rows = reductions[0].size
    row_axes = {
        tuple(int(axis.known_size) for axis in each.logical): _reduced_places(each)
        for each in reversed(reductions)
    }
    for output in fusion.outputs:
        if output.is_reduction or output.size == 0:
            continue
        if output.size != rows and output.shape not in row_axes:
            raise ScheduleError(
                f"an output of size {output.shape} is neither a row's result nor all the rows"
            )
        _spread(output, [] if output.size == rows else row_axes[output.shape], rows, threads)
    for each in reductions:
        _spread(each, _reduced_places(each), rows, threads)
        if each.size:
            rfactor(each, [-2])
    return fusion


def _spread(tensor: Tensor, along: Sequence[int], rows: int, threads: int) -> None:
    """Give the rows to blocks and their `y` threads, and the axes `along` a row to `x` threads."""
    loop = tensor.loop
    kept = len(loop.axes) - len(along)
    loop.reorder({old: kept + new for new, old in enumerate(along)})
    for _ in along[1:]:
        loop.merge(-2, -1)
    for _ in range(kept - 1):
        loop.merge(0, 1)
    if along:
        loop.split(-1, threads)
        loop.axis(-1).parallelize(ParallelType.block_x)
    if rows > 1:
        loop.split(0, _BLOCK // threads)
        loop.axis(0).parallelize(ParallelType.grid_x)
        loop.axis(1).parallelize(ParallelType.block_y)


def _reductions(fusion: Fusion) -> list[Tensor]:
    return [tensor for tensor in fusion.tensors() if tensor.is_reduction]


def _reduced_places(tensor: Tensor) -> list[int]:
    return [place for place, axis in enumerate(tensor.logical) if axis.is_reduction()]


def _row_length(tensor: Tensor) -> int:
    return math.prod(int(axis.known_size) for axis in tensor.logical if axis.is_reduction())
