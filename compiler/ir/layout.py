"""Gives an op's result its allocation domain: the strides that PyTorch's result would have."""

from __future__ import annotations

from compiler.errors import InputError
from compiler.ir.access import access, feeding_axes
from compiler.ir.domain import IterDomain
from compiler.ir.graph import Allocation, Operation, Scalar, Tensor, as_tensor, operations_for
from compiler.ir.index import ZERO, Index, Variable
from compiler.ir.operations import apply_to_tensors
from compiler.ir.ops.convolutions import has_channels_last
from compiler.ir.sizes import example, known_divisor, plain
from compiler.ir.solver import flatten

_IMAGE_OPS = ("unfold", "stretch", "dilate", "flip", "lookup")


def allocate(tensor: Tensor, definition: Operation) -> None:
    """Sets the allocation domain of an op's result.

    An update takes its target's. A movement is a view where it can be, and all else is dense.
    """
    if definition.kind.is_update:
        target = definition.tensor_inputs[1]
        if target.size and _may_overlap_itself(target.layout):
            shape, strides = (tuple(map(example, each)) for each in (target.shape, target.strides))
            raise InputError(
                f"an input with sizes {shape} and strides {strides} cannot be "
                "updated in place, because its elements share memory: copy it first"
            )
        tensor.allocation = target.layout.on(dict(zip(target.axes, tensor.axes, strict=True)))
    elif definition.is_custom_gradient:
        operand = definition.tensor_inputs[0]
        tensor.allocation = operand.layout.on(dict(zip(operand.axes, tensor.axes, strict=True)))
        tensor.is_view = definition.name == "detach"  # the others follow a tensor that is new
    elif definition.may_view and not tensor.order and (view := _view(tensor, definition)):
        tensor.allocation, tensor.is_view = view, True
    else:
        tensor.allocation = Allocation.dense(_order(tensor, definition))


def allocated(tensor: Tensor) -> Tensor:
    """Returns the tensor, after allocating it and any producers that have no allocation yet."""
    for op in operations_for([tensor], lambda v: isinstance(v, Scalar) or v.allocation is not None):
        for output in op.outputs:
            allocate(as_tensor(output), op)
    return tensor


def copy_of(tensor: Tensor) -> Tensor:
    """Adds a copy of a tensor to a concretized graph, with memory of its own."""
    copy = apply_to_tensors("set", [tensor], tensor.dtype)
    assert copy.definition is not None
    allocate(copy, copy.definition)
    return copy


def make_dense(tensor: Tensor) -> None:
    """Gives a view memory of its own, with its axes in the same order, for a kernel to write."""
    axes, layout = list(tensor.axes), tensor.layout
    moving = iter(layout.moving_axes)
    order = [next(moving) if axis in layout.moving_axes else axis for axis in axes]
    tensor.allocation, tensor.is_view = Allocation.dense(order), False


def _view(tensor: Tensor, definition: Operation) -> Allocation | None:
    """The layout of a movement's result as a view of its operand, or None if no strides give it."""
    (operand,) = definition.tensor_inputs
    if tensor.size == 0:
        return None
    variables = [Variable(str(place), axis.known_size) for place, axis in enumerate(tensor.axes)]
    index = [ZERO if each.extent == 1 else Index.of(each) for each in variables]
    read = zip(access(definition, 0, index).index, operand.axes, strict=True)
    address = sum((each * operand.layout.stride(axis) for each, axis in read), ZERO)
    if address.nonlinear or (
        definition.name == "contiguous" and address != flatten(index, tensor.axes)
    ):
        return None
    alignment = known_divisor(operand.layout.alignment, address.constant * tensor.dtype.itemsize)
    strides = [address.terms.get(variable, 0) for variable in variables]
    offset = operand.layout.offset + plain(address.constant)
    return Allocation.strided(tensor.axes, strides, alignment, offset)


def _order(tensor: Tensor, definition: Operation) -> list[IterDomain]:
    """The order in memory of a dense result's axes, outermost first."""
    axes, name = list(tensor.axes), definition.name
    if tensor.order or name == "stride_order":
        return [axes[place] for place in tensor.order or definition.dims]
    if name == "convolution" and has_channels_last(definition.tensor_inputs[0]):
        return [axes[0], *axes[2:], axes[1]]
    if name in ("pad", "cat") and len(axes) > 3:
        parts = (tensor for tensor in definition.tensor_inputs if tensor.rank)  # not a pad's fill
        if all(map(_is_channels_last, parts)):
            return [axes[0], *axes[2:], axes[1]]
    if name in _IMAGE_OPS or definition.is_window:  # these keep the channels where they are
        image = definition.tensor_inputs[0]
        places = [image.axes.index(axis) for axis in image.layout.moving_axes]
        inherited = iter([axes[place] for place in places if place < len(axes)])
        return [next(inherited) if place in places else axis for place, axis in enumerate(axes)]
    moving = [axis for axis in axes if axis.size != 1]
    if not definition.is_elementwise or len(moving) < 2:
        return axes
    # A pointwise result is in the order of its first full-sized operand.
    for place, operand in enumerate(definition.inputs):
        if isinstance(operand, Tensor) and len(operand.layout.moving_axes) == len(moving):
            inherited = map(feeding_axes(definition, place).__getitem__, operand.layout.moving_axes)
            return [next(inherited) if axis in moving else axis for axis in axes]
    return axes


def _is_channels_last(tensor: Tensor) -> bool:
    if tensor.rank not in (4, 5):
        return False
    batch, channels, *others = tensor.axes
    moving = tensor.layout.moving_axes
    expected = tuple(axis for axis in (batch, *others, channels) if axis in moving)
    return moving == expected != tuple(axis for axis in tensor.axes if axis in moving)


def _may_overlap_itself(layout: Allocation) -> bool:
    reach = 0
    for axis, stride in zip(layout.axes[::-1], layout.strides[::-1], strict=True):
        if axis.size != 1 and abs(stride) <= reach:
            return True
        reach += (axis.known_size - 1) * abs(stride)
    return False
