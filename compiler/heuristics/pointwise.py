"""One kernel for elementwise ops, broadcasts and permutes whose outputs have one shape.

Each thread handles `unroll` vectors of `vector` elements, in blocks of `block` threads. A `flat`
grid walks the output as one long row. A `rows` grid unrolls down the rows instead, so that an
operand shared by all rows, such as a bias, is loaded once for all of them.
"""

from __future__ import annotations

import itertools

from compiler.codegen.elements import plan_elements
from compiler.codegen.kernel import Kernel, generate
from compiler.heuristics.problem import Problem
from compiler.heuristics.space import Knob, Params, Space, every_combination
from compiler.ir.domain import ParallelType
from compiler.ir.graph import MAX_ALIGNMENT, Fusion, Tensor
from compiler.ir.index import Index, Variable
from compiler.ir.operations import PRODUCTS, VIEWS
from compiler.ir.replay import extract
from compiler.ir.solver import solve_from_loops

NAME = "pointwise"
VERSION = 1

_KNOBS = (
    Knob("vector", (1, 2, 4, 8, 16)),
    Knob("unroll", (1, 2, 4, 8)),
    Knob("block", (64, 128, 256, 512, 1024)),
    Knob("grid", ("flat", "rows")),
)
# On 16-bit data these take about as long as the memory does, so a thread's set-up begins to show.
_LONG_OPS = ("acosh", "asinh", "atanh", "erf", "expm1", "log", "log10", "log1p", "log2")


def why_declined(problem: Problem) -> str | None:
    operations = problem.fusion.operations()
    for operation in operations:
        if operation.name in (*PRODUCTS, "sum"):
            return f"{operation.name} is not elementwise"
    if any(output.size == 0 for output in problem.fusion.outputs):
        return "the output is empty"
    if all(operation.name in VIEWS for operation in operations):
        return "a view needs no kernel"
    return None


def space(problem: Problem) -> Space:
    def shortlist() -> list[Params]:
        has_rows = _row_axis_count(problem.fusion) > 0
        widest = 2 * _full_vector(problem.fusion)
        return [
            point
            for point in every_combination(_KNOBS)
            if int(point["vector"]) <= widest and (has_rows or point["grid"] == "flat")
        ]

    return Space(_KNOBS, shortlist=shortlist)


def default(problem: Problem) -> Params:
    vector = _full_vector(problem.fusion)
    if vector == 8 and any(op.name in _LONG_OPS for op in problem.fusion.operations()):
        vector = 16
    return {"vector": vector, "unroll": 1, "block": 128, "grid": "flat"}


def schedule(problem: Problem, params: Params) -> Kernel:
    fusion = extract(problem.fusion.inputs, problem.fusion.outputs)
    order = _memory_order(fusion.outputs[0])
    row_axes = _row_axis_count(fusion) if params["grid"] == "rows" else 0
    for output in fusion.outputs:
        if output.rank > 0:
            _schedule_output(output, order, row_axes, params)
    return generate(fusion)


def _schedule_output(output: Tensor, order: list[int], row_axes: int, params: Params) -> None:
    loop = output.loop
    loop.reorder({old: new for new, old in enumerate(order)})
    for _ in range(output.rank - row_axes - 1):
        loop.merge(-2, -1)
    for _ in range(row_axes - 1):
        loop.merge(0, 1)
    loop.split(-1, int(params["vector"]))
    loop.split(-2, int(params["block"]))
    loop.split(0, int(params["unroll"]))
    if row_axes:
        loop.merge(0, 2)  # grid_y would stop at 65,535 rows
    kinds = (ParallelType.grid_x, ParallelType.unroll, ParallelType.block_x, ParallelType.vectorize)
    for axis, kind in zip(loop.axes, kinds, strict=True):
        axis.parallelize(kind)


def _full_vector(fusion: Fusion) -> int:
    """The elements in 16 bytes of the widest tensor that is streamed and not reused."""
    size = fusion.outputs[0].size
    streamed = [t for t in fusion.inputs if isinstance(t, Tensor) and t.size == size]
    return MAX_ALIGNMENT // max(tensor.dtype.itemsize for tensor in streamed + fusion.outputs)


def _memory_order(output: Tensor) -> list[int]:
    return [output.axes.index(axis) for axis in output.layout.axes]


def _row_axis_count(fusion: Fusion) -> int:
    """How many outer axes lie beyond the innermost run that is contiguous in every operand."""
    output = fusion.outputs[0]
    variables = [Variable(f"x{place}", size) for place, size in enumerate(output.shape)]
    solutions = {
        each: solve_from_loops(
            each.loop, dict(zip(each.axes, map(Index.of, variables), strict=True))
        )
        for each in fusion.outputs
    }
    steps = plan_elements(solutions, buffered=())
    addresses = [step.element.address.terms for step in steps if not step.operands]
    ordered = [variables[place] for place in _memory_order(output)]
    moving = [variable for variable in ordered if variable.extent > 1]
    for outer, inner in reversed(list(itertools.pairwise(moving))):
        if any(
            strides.get(outer, 0) != strides.get(inner, 0) * inner.extent for strides in addresses
        ):
            return ordered.index(inner)
    return 0
