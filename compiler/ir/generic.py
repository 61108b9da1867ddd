"""Checks a `generic` against its operands, and works out the sizes of its loops."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from compiler.errors import ShapeError
from compiler.ir.domain import IterDomain
from compiler.ir.evaluate import evaluate_values
from compiler.ir.graph import Generic, Operation, Scalar, Tensor, Value, operations_for
from compiler.ir.operations import apply
from compiler.ir.ops.catalog import OPS
from compiler.ir.shapes import differ, format_shape
from compiler.ir.sizes import plain

MOST_INDICES_CHECKED = 2**24


def apply_generic(generic: Generic, inputs: Sequence[Value]) -> Tensor:
    """Adds a `generic` op to the graph, and returns its result.

    `inputs` are the indexed operands, and then any other values that the body reads. The op stays
    one node until its sizes are known, so that its indices can be checked against them. Then
    passes/spell_out.py replaces it.
    """
    operands = indexed_operands(generic, inputs)
    loops = loop_axes(generic, operands)
    if all(map(IterDomain.extent, loops)):  # otherwise some loop is empty, or of unknown size
        for place, operand in enumerate(operands):
            _check_bounds(generic, loops, place, operand)
    if generic.is_einsum:
        axes = [loops[generic.loops.index(index)] for index in generic.maps[-1]]
    else:
        axes = list(operands[-1].axes)
    result = Tensor(generic.dtype, tuple(IterDomain(axis.size, axis.kind) for axis in axes))
    result.definition = Operation(OPS["generic"], tuple(inputs), (result,), generic=generic)
    return result


def indexed_operands(generic: Generic, inputs: Sequence[Value]) -> list[Tensor]:
    """The tensors that `generic.maps` index: the inputs, then the output unless it is an einsum."""
    operands = inputs[: len(generic.maps) - generic.is_einsum]
    return [operand for operand in operands if isinstance(operand, Tensor)]


def loop_axes(generic: Generic, operands: Sequence[Tensor]) -> list[IterDomain]:
    """For each loop, an operand's axis that it runs along."""
    chosen = []
    for loop, label in zip(generic.loops, generic.labels, strict=True):
        axes = [
            axis
            for operand, indices in zip(operands, generic.maps, strict=False)
            for axis, index in zip(operand.axes, indices, strict=True)
            if index is loop
        ]
        if not axes:
            raise ShapeError(
                f"generic's loop {label} has no size: it must index some operand's axis by itself"
            )
        if generic.is_einsum:
            axes = [axis for axis in axes if not axis.is_broadcast()] or axes
        first = min(axes, key=lambda axis: axis.size is None)
        for other in (axis for axis in axes if differ(first, axis)):
            shapes = " and ".join(format_shape(operand.axes) for operand in operands)
            raise ShapeError(
                f"{generic.name} cannot combine sizes {shapes}: {label} runs over {first.size} "
                f"on one side and {other.size} on the other"
            )
        chosen.append(first)
    return chosen


def instantiate(result: Value, given: Mapping[Value, Value]) -> Value:
    """Copies the ops that compute a body or an index, with the `given` values substituted.

    The substitutes may have more axes than the values that they replace.
    """
    copies = dict(given)
    for op in operations_for([result], given.__contains__):
        operands = [copies.get(value, value) for value in op.inputs]
        copies[op.output] = apply(op.name, operands, op.output.dtype, op.dims, op.amounts)
    return copies.get(result, result)


def dependents(results: Sequence[Value], sources: Sequence[Value]) -> set[Value]:
    """The sources, and what is computed from them on the way to `results`."""
    found = set(sources)
    for op in operations_for(results):
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def _check_bounds(
    generic: Generic, loops: Sequence[IterDomain], place: int, operand: Tensor
) -> None:
    for number, (axis, index) in enumerate(zip(operand.axes, generic.maps[place], strict=True)):
        if index in generic.loops or axis.size is None:
            continue
        sizes = {
            loop: plain(extent.known_size)
            for loop, extent in zip(generic.loops, loops, strict=True)
            if index in dependents([index], [loop])
        }
        lowest, highest = _extremes(index, sizes)
        if lowest < 0 or highest >= axis.size:
            raise ShapeError(
                f"generic's map {place} reaches index {lowest if lowest < 0 else highest} on axis "
                f"{number} of {format_shape(operand.axes)}"
            )


def _extremes(index: Scalar, sizes: Mapping[Scalar, int]) -> tuple[int, int]:
    """The lowest and the highest value of an index, over loops of these sizes."""
    is_linear = all(
        op.name in ("add", "sub", "neg") or (op.name == "mul" and any(map(_is_constant, op.inputs)))
        for op in operations_for([index])
    )
    if is_linear:  # its slope along each loop says at which end it is lowest
        first = dict.fromkeys(sizes, 0)
        corners = (first, *(first | {loop: 1} for loop in sizes))
        start, *ends = (int(evaluate_values([index], dict(each.items()))[0]) for each in corners)
        reaches = [
            (end - start) * (size - 1) for end, size in zip(ends, sizes.values(), strict=True)
        ]
        return start + sum(r for r in reaches if r < 0), start + sum(r for r in reaches if r > 0)
    if math.prod(sizes.values()) > MOST_INDICES_CHECKED:
        raise ShapeError(
            "an index that is not linear is checked at each point of its loops, and at most "
            f"{MOST_INDICES_CHECKED:,} are allowed: use ops.take_along_axis"
        )
    points = [np.arange(int(size)) for size in sizes.values()]
    (values,) = evaluate_values([index], dict(zip(sizes, np.ix_(*points), strict=True)))
    return int(values.min()), int(values.max())


def _is_constant(value: Value) -> bool:
    return isinstance(value, Scalar) and value.constant is not None
