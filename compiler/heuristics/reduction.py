"""One kernel for a sum and the elementwise ops before it, with `threads` threads to each result.

It is right for every shape. It never spreads one result over several blocks, so it is slow when
there are few results.
"""

from __future__ import annotations

import math

from compiler.codegen.kernel import Kernel, generate
from compiler.heuristics.problem import Problem
from compiler.heuristics.space import Knob, Params, Space
from compiler.ir.domain import ParallelType
from compiler.ir.replay import extract
from compiler.ir.scheduling import rfactor

NAME = "reduction"
VERSION = 1

_BLOCK = 256


def why_declined(problem: Problem) -> str | None:
    output = problem.fusion.outputs[0]
    if not output.is_reduction:
        return "the segment does not end in a sum"
    return "the output is empty" if output.size == 0 else None


def space(problem: Problem) -> Space:
    return Space((Knob("threads", (2, 8, 32, 128, 256)),))


def default(problem: Problem) -> Params:
    summed = [axis for axis in problem.fusion.outputs[0].logical if axis.is_reduction()]
    return {"threads": 256 if math.prod(axis.known_size for axis in summed) >= 2048 else 32}


def schedule(problem: Problem, params: Params) -> Kernel:
    fusion = extract(problem.fusion.inputs, problem.fusion.outputs)
    total, threads = fusion.outputs[0], int(params["threads"])
    loop, kept = total.loop, total.rank
    loop.reorder({loop.axes.index(axis): place for place, axis in enumerate(total.axes)})
    while len(loop.axes) > kept + 1:
        loop.merge(-2, -1)
    while len(loop.axes) > 2:
        loop.merge(0, 1)
    loop.split(-1, threads)
    loop.axis(-1).parallelize(ParallelType.block_x)
    if kept:
        loop.split(0, _BLOCK // threads)
        loop.axis(0).parallelize(ParallelType.grid_x)
        loop.axis(1).parallelize(ParallelType.block_y)
    rfactor(total, [-2])
    return generate(fusion)
