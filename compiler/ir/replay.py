"""Copies part of a graph onto other inputs, which reruns each op's shape checks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from compiler.errors import InputError, ProgramError, ScheduleError
from compiler.ir.domain import AxisPairs, IterDomain
from compiler.ir.generic import apply_generic
from compiler.ir.graph import (
    Allocation,
    Fusion,
    Operation,
    Scalar,
    Tensor,
    Value,
    as_tensor,
    operations_for,
)
from compiler.ir.layout import allocate
from compiler.ir.operations import apply_op
from compiler.ir.ops.catalog import OPS


def replay(
    inputs: Mapping[Value, Value],
    outputs: Sequence[Tensor],
    measure: Callable[[int | Value], int] | None = None,
    keep_schedule: bool = False,
    keeps_gradients: bool = False,
) -> Fusion:
    """The fusion that computes `outputs`, with each key of `inputs` replaced by its value.

    The new inputs have sizes and allocation domains, and so every tensor gets them. `measure` makes
    an int of each amount, unless they are ints already. Custom gradients are dropped, unless it
    `keeps_gradients`.
    """
    copies = dict(inputs)

    def copy_of(value: Value) -> Value:
        if isinstance(value, Scalar) and value.constant is not None:
            return value
        if value not in copies:
            raise InputError("this fusion uses a tensor or scalar that belongs to another one")
        return copies[value]

    operations = operations_for(outputs, inputs.__contains__)
    for operation in operations:
        if operation.is_custom_gradient and not keeps_gradients:
            copies[operation.output] = copy_of(operation.inputs[0])
            continue
        try:
            amounts = [
                measure(copy_of(each) if isinstance(each, Scalar) else each) if measure else each
                for each in operation.amounts
            ]
            operands = list(map(copy_of, operation.inputs))
            results = _copy(operation, operands, amounts, keep_schedule)
            copies.update(zip(operation.outputs, results, strict=True))
        except ProgramError as error:
            error.location = operation.location
            raise
        if keep_schedule and operation.leaves_parts:
            _copy_schedule(operation.output, copies[operation.output], _twins(copies))
    if keep_schedule:  # last, since a loop domain may borrow the axes of a later tensor
        twins = _twins(copies)
        for old in (each for op in operations if not op.leaves_parts for each in op.outputs):
            _copy_schedule(old, copies[old], twins)
    return Fusion(list(inputs.values()), [as_tensor(copy_of(output)) for output in outputs])


def with_replacements(fusion: Fusion, replaced: Mapping[Value, Tensor]) -> Fusion:
    """A concretized fusion with new tensors in place of some. This changes its argument.

    A new tensor may be computed from old ones, which are then replaced in turn.
    """
    if not replaced:
        return fusion
    outputs = [replaced.get(output, output) for output in fusion.outputs]
    for op in operations_for([*fusion.outputs, *replaced.values()]):
        op.inputs = tuple(replaced.get(value, value) for value in op.inputs)
    return copied(Fusion(fusion.inputs, outputs, fusion.seed))


def copied(fusion: Fusion) -> Fusion:
    """A copy of a whole concretized fusion, whose results are laid out anew."""
    inputs = {value: as_input(value) for value in fusion.inputs}
    seeds: dict[Value, Value] = {fusion.seed: as_input(fusion.seed)} if fusion.seed else {}
    seed = next((each for each in seeds.values() if isinstance(each, Tensor)), None)
    return Fusion(list(inputs.values()), replay({**inputs, **seeds}, fusion.outputs).outputs, seed)


def extract(
    inputs: Sequence[Value], outputs: Sequence[Tensor], keep_schedule: bool = False
) -> Fusion:
    """Copies the part of a concretized graph from `inputs` to `outputs` as a separate fusion."""
    fusion = replay({value: as_input(value) for value in inputs}, outputs, None, keep_schedule)
    for old, new in zip(outputs, fusion.outputs, strict=True):
        new.allocation, new.is_view = same_layout(old, new), old.is_view
    return fusion


def _copy(
    operation: Operation,
    operands: Sequence[Value],
    amounts: Sequence[int | Scalar],
    keep_schedule: bool,
) -> Sequence[Value]:
    """The results of the same operation on other operands."""
    kind, dims = operation.kind, operation.dims
    if kind.name == "size" and operands and isinstance(tensor := operands[0], Tensor):
        operands, amounts, dims = [], [tensor.axes[dims[0]].known_size], ()
    elif not keep_schedule and operation.combines_parts:
        kind, dims, amounts = OPS["cast"], (), ()  # without rfactor, one reduction does it all
    results: Sequence[Value] = (
        [apply_generic(operation.generic, operands)]
        if operation.generic
        else apply_op(kind, operands, [each.dtype for each in operation.outputs], dims, amounts)
    )
    copy = results[0].definition
    assert copy is not None
    copy.location, copy.note = operation.location, operation.note
    copy.flags = operation.flags
    copy.leaves_parts = keep_schedule and operation.leaves_parts
    for old, new in zip(operation.outputs, results, strict=True):
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            new.order = old.order
            allocate(new, copy)
    return results


def as_input(value: Value) -> Value:
    """A fresh input that stands for a value of a concretized graph, with the same layout."""
    if isinstance(value, Scalar):
        return Scalar(value.dtype)
    # The graph has been checked, so any axis of size 1 may now stretch.
    axes = (IterDomain.new_broadcast() if axis.is_unit else axis.copy() for axis in value.axes)
    tensor = Tensor(value.dtype, tuple(axes))
    tensor.allocation = replace(same_layout(value, tensor), offset=0)
    return tensor


def same_layout(old: Tensor, new: Tensor) -> Allocation:
    """The allocation domain of `old`, on the axes of `new`."""
    return old.layout.on(dict(zip(old.axes, new.axes, strict=True)))


def _twins(copies: Mapping[Value, Value]) -> AxisPairs:
    """Maps each axis of a copied tensor to the same axis of its copy."""
    return {
        axis: twin
        for old, new in copies.items()
        if isinstance(old, Tensor) and isinstance(new, Tensor)
        for axis, twin in zip(
            old.loop.roots if new.definition else old.axes, new.loop.roots, strict=True
        )
    }


def _copy_schedule(old: Value, new: Value, twins: AxisPairs) -> None:
    if not isinstance(old, Tensor) or not isinstance(new, Tensor):
        return
    roots = dict(zip(old.loop.roots, new.loop.roots, strict=True))
    paired = new.loop.imitate(old.loop, roots, twins)
    if any(axis.size is None for axis in new.loop.all_ids()):
        raise ScheduleError("a loop domain borrows an axis of a tensor that no output depends on")
    new.memory, new.inlined, new.stand_ins = old.memory, old.inlined, old.stand_ins
    if old.is_partial:  # an rfactor turns reduced loops into logical axes
        new.logical = tuple(paired[axis] for axis in old.logical)
        new.allocation = Allocation.dense(new.axes)
