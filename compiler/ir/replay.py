"""Copies part of a graph onto new inputs, checking it again and keeping its schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from compiler.errors import InputError, ProgramError
from compiler.ir.domain import IterDomain
from compiler.ir.graph import Allocation, Fusion, Operation, Scalar, Tensor, Value, operations_for
from compiler.ir.operations import PRODUCTS, VIEWS, apply, feeding_axes


def replay(inputs: Mapping[Value, Value], outputs: Sequence[Tensor]) -> Fusion:
    """The fusion that computes `outputs`, with each key of `inputs` replaced by its value.

    The new inputs have sizes and allocation domains, and so every tensor gets them.
    """
    copies = dict(inputs)

    def copy_of(value: Value) -> Value:
        if isinstance(value, Scalar) and value.constant is not None:
            return value
        if value not in copies:
            raise InputError("this fusion uses a tensor or scalar that belongs to another one")
        return copies[value]

    for operation in operations_for(outputs, inputs.__contains__):
        old = operation.output
        try:
            operands = [copy_of(value) for value in operation.inputs]
            new = copies[old] = apply(operation.name, operands, old.dtype, operation.dims)
        except ProgramError as error:
            error.location = operation.location
            raise
        assert new.definition is not None
        new.definition.location = operation.location
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            _copy_schedule(old, new)
            new.allocation = _allocate(new, new.definition)
    results = [copy for output in outputs if isinstance(copy := copy_of(output), Tensor)]
    return Fusion(list(inputs.values()), results)


def extract(inputs: Sequence[Value], outputs: Sequence[Tensor]) -> Fusion:
    """Part of a concretized graph, as a fusion of its own."""
    fusion = replay({value: _as_input(value) for value in inputs}, outputs)
    for old, new in zip(outputs, fusion.outputs, strict=True):
        new.allocation = _same_layout(old, new)
    return fusion


def _as_input(value: Value) -> Value:
    if isinstance(value, Scalar):
        return Scalar(value.dtype)
    tensor = Tensor(value.dtype, tuple(axis.copy() for axis in value.axes))
    tensor.allocation = _same_layout(value, tensor)
    return tensor


def _same_layout(old: Tensor, new: Tensor) -> Allocation:
    return old.layout.on(dict(zip(old.axes, new.axes, strict=True)))


def _copy_schedule(old: Tensor, new: Tensor) -> None:
    # An rfactor turns reduced loops into logical axes, so the kinds cannot be inferred again.
    roots = dict(zip(old.loop.roots, new.loop.roots, strict=True))
    paired = new.loop.imitate(old.loop, roots, same_kinds=True)
    new.logical = tuple(paired[axis] for axis in old.logical)
    new.memory, new.inlined = old.memory, old.inlined


def _allocate(tensor: Tensor, definition: Operation) -> Allocation:
    """A view keeps its operand's strides, and other results are dense.

    As in PyTorch, a pointwise result is in the order of its first full-sized operand.
    """
    if definition.name in VIEWS:
        (operand,) = definition.tensor_inputs
        fed = zip(feeding_axes(definition, operand), operand.axes, strict=True)
        strides = {axis: operand.layout.stride(source) for axis, source in fed}
        return Allocation.strided(
            tensor.axes, [strides.get(axis, 0) for axis in tensor.axes], operand.layout.alignment
        )
    order: list[IterDomain] = list(tensor.axes)
    if not tensor.is_reduction and definition.name not in PRODUCTS:
        moving = [axis for axis in order if axis.size != 1]
        for operand in definition.tensor_inputs:
            if len(operand.layout.moving_axes) == len(moving):
                fed_by = dict(zip(operand.axes, feeding_axes(definition, operand), strict=True))
                inherited = (fed_by[axis] for axis in operand.layout.moving_axes)
                order = [next(inherited) if axis in moving else axis for axis in order]
                break
    return Allocation.dense(order)
