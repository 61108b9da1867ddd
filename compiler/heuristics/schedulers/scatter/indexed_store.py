"""The scheduler for a scatter that stores each value at its position, as it is computed.

That is a `write_at`, whose positions are distinct, or an atomic update of integers, for which a
first launch copies the target. The loops are those of `pointwise`, over the values.
"""

from __future__ import annotations

from compiler.codegen.kernel import Order, generate
from compiler.heuristics.problem import Problem
from compiler.heuristics.scheduler import CandidateFeatures, Features
from compiler.heuristics.schedulers import pointwise
from compiler.heuristics.schedulers.walk import walks
from compiler.heuristics.space import Params, Space, every_combination
from compiler.ir.building import looked_up, stretchable
from compiler.ir.domain import LoopDomain
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation, Tensor, operations_for
from compiler.ir.layout import allocated, copy_of
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.ops.record import Scatter
from compiler.ir.replay import extract, same_layout
from compiler.launch.builder import ProgramBuilder
from compiler.launch.program import Program

NAME, KERNEL = "indexed_store", None
VERSION = 1
KNOBS = pointwise.KNOBS[:3]


def why_declined(problem: Problem) -> str | None:
    fusion = problem.fusion
    operations = fusion.operations()
    before, last = operations[:-1], operations[-1] if operations else None
    if last is None or not isinstance(last.kind, Scatter) or len(fusion.outputs) > 1:
        return "the segment's one output is not a scatter"
    if found := next((op for op in before if op.is_opaque or op.is_collective), None):
        return f"{found.name} is not elementwise"
    values, target, *_ = last.tensor_inputs
    if last.kind.is_update:
        read = {
            *last.read_inputs,
            *(each for op in operations_for(last.read_inputs) for each in op.inputs),
        }
        return "the target is read while it is being written" if target in read else None
    is_atomic = values.dtype in (DataType.Int, DataType.Int32) and last.kind.combine not in (
        None,
        "mul",
    )
    return (
        None if is_atomic and values.size else "only execute gives this scatter a form that can run"
    )


def space(problem: Problem) -> Space:
    points = every_combination(KNOBS)
    return Space(
        KNOBS, shortlist=lambda: [p for p in points if int(p["vector"]) * int(p["unroll"]) <= 16]
    )


def default(problem: Problem) -> Params:
    accesses = _accesses(problem.fusion)
    rows = [walk.loads[0].slopes[-1] == 1 and walk.sizes[-1] for walk in walks(accesses)]
    vector = pointwise.full_vector(accesses) if any(rows) else 1
    while vector > 1 and any(length % vector for length in rows):
        vector //= 2
    is_large = accesses.outputs[0].size >= pointwise.LARGE
    return {"vector": vector, "unroll": 4 if is_large and vector == 1 else 1, "block": 128}


def schedule(problem: Problem, params: Params) -> Program:
    fusion = extract(problem.fusion.inputs, problem.fusion.outputs)
    (result,), scatter = fusion.outputs, fusion.operations()[-1]
    builder, order = ProgramBuilder(fusion.inputs), Order(problem.target.has_dependent_launch)
    if not scatter.kind.is_update:
        copy = copy_of(scatter.tensor_inputs[1])
        copy.allocation = same_layout(result, copy)
        copying = Problem(extract(fusion.inputs, [copy]), problem.target)
        scheduled = pointwise.scheduled(copying.fusion, pointwise.default(copying.typical))
        builder.launch(generate(scheduled, "_0", order), fusion.inputs, [result])
    result.loop = LoopDomain.over([axis.copy() for axis in scatter.tensor_inputs[0].axes])
    for walk in walks(_accesses(problem.fusion)):
        result.loop.follow(walk.runs, dict(zip(walk.runs.roots, result.loop.roots, strict=True)))
        pointwise.spread(result.loop, walk, {**params, "grid": "flat"})
    builder.launch(generate(fusion, order=order), fusion.inputs, [result])
    return builder.finish(fusion.outputs)


def _accesses(fusion: Fusion) -> Fusion:
    """An elementwise fusion with a scatter's accesses, which reads what that would write."""
    scatter: Operation = fusion.operations()[-1]
    (values, old, *positions), (result,) = scatter.tensor_inputs, fusion.outputs
    old = Tensor(old.dtype, tuple(axis.copy() for axis in result.axes))
    old.allocation, inputs = same_layout(result, old), [old, *fusion.inputs]
    for dim, own in zip(scatter.dims, positions, strict=True):
        old = looked_up(old, own, dim)
    both = apply_to_tensors("add", [old, cast_tensor(stretchable(values), old.dtype)], old.dtype)
    both.order = tuple(map(result.axes.index, result.layout.axes))
    return extract(inputs, [allocated(both)])


def features(problem: Problem) -> Features:
    return pointwise.features(Problem(_accesses(problem.fusion), problem.target))


def candidate_features(features: Features, params: Params) -> CandidateFeatures:
    return pointwise.candidate_features(features, {**params, "grid": "flat"})
