"""Makes a fusion of a region, by expanding each of its composite ops."""

from __future__ import annotations

from collections.abc import Collection

from compiler.ir.array_spec import ArraySpec
from compiler.ir.building import moved
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value, as_tensor
from compiler.ir.model import family, written
from compiler.ir.operand import Operand
from compiler.ir.operations import apply_to_tensors, compute, update
from compiler.ir.ops.convolutions import channels_last, has_channels_last
from compiler.ir.ops.imported import Composite, Family
from compiler.ir.strides import order_of
from compiler.passes.model.channels import is_convolution
from compiler.passes.model.region import Region


def example_arguments(region: Region) -> tuple[object, ...]:
    """What to plan a region's fusion for: each tensor's layout, and numbers of the right types."""
    return tuple(
        ArraySpec.of(each) if isinstance(each, Tensor) else 1.0 if each.dtype.is_floating else 1
        for each in (*region.inputs, *region.padded)
    )


def expand(region: Region, cuts: Collection[Value | Operation]) -> Fusion:
    """A region's fusion, whose inputs are the region's and then a buffer for each padded output.

    Its outputs are the region's, with the strides that they are stored with, and then its updates.
    A segment ends at each value in `cuts`, and in the middle of each operation there.
    """
    inputs = {value: _input_for(value) for value in region.inputs}
    buffers = {value: as_tensor(_input_for(value)) for value in region.padded}
    operands = {value: Operand.of(own) for value, own in inputs.items()}
    stored, updates = set[Value](region.outputs), dict[Value, Tensor]()
    for op in region.operations:
        assert isinstance(op.kind, Composite)
        results = op.kind.expand(op, [operands[each] for each in op.inputs], op in cuts)
        for value, result in zip(op.outputs, results, strict=True):
            if result is not None:
                if is_convolution(op):
                    result = _as_chosen(op, result)
                if value in cuts:
                    result = Operand.of(compute("segment_set", result.rounded))
                # All that read a stored tensor see the same rounded values.
                operands[value] = Operand.of(result.rounded) if value in stored else result
        for old in written(op):
            new, target = (as_tensor(operands[each].rounded) for each in (op.output, old))
            updates[op.output] = update(new, target)

    outputs: list[Tensor] = []
    for value in region.outputs:
        own = as_tensor(operands[value].rounded)
        if value.definition and family(value.definition) is Family.STORE:
            outputs.append(updates.pop(value))
        else:
            outputs.append(
                update(own, buffers[value]) if value in buffers else _own(own, value, outputs)
            )
    return Fusion([*inputs.values(), *buffers.values()], [*outputs, *updates.values()])


def _as_chosen(convolution: Operation, result: Operand) -> Operand:
    """A convolution's result with its channels last, if that was chosen and its images' are not.

    Within a fusion it would take the layout of its images.
    """
    images, chosen = convolution.tensor_inputs[0], as_tensor(convolution.output)
    if has_channels_last(images) or not has_channels_last(chosen):
        return result
    return Operand.of(moved("stride_order", as_tensor(result.rounded), channels_last(chosen.rank)))


def _input_for(value: Value) -> Value:
    if isinstance(value, Tensor):
        return Tensor(value.dtype, tuple(axis.copy() for axis in value.axes))
    return Scalar(value.dtype)


def _own(tensor: Tensor, like: Tensor, others: list[Tensor]) -> Tensor:
    """A tensor as an output with the strides of `like`, sharing memory with no other tensor."""
    definition = tensor.definition
    if definition is None or definition.may_view or tensor in others:
        tensor = apply_to_tensors("set", [tensor], tensor.dtype)
    tensor.order = order_of(like.strides)
    return tensor
