"""Decides which of a model's images have their channels last, by the least cost over the graph.

An image is any tensor of three to five axes, of which the second counts as its channels. Costs are
in bytes of extra traffic. Each op pays for an operand in another layout than its result, since that
takes a transpose, and convolutions and some of our kernels are faster in one layout of the two.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import TypeGuard

from compiler.ir.dtypes import DataType
from compiler.ir.graph import MAX_ALIGNMENT, Operation, Tensor, Value, as_tensor
from compiler.ir.model import (
    Model,
    base,
    elements,
    family,
    is_as_eager,
    is_primitive,
    strides_in_eager,
)
from compiler.ir.ops.convolutions import channels_last
from compiler.ir.ops.imported import SHARING, Family, LibraryCall
from compiler.ir.sizes import typical
from compiler.ir.strides import Strides, dense_strides, order_of, same_strides
from compiler.ir.tf32 import Tf32
from compiler.passes.min_cut import Labelling
from compiler.passes.packing import packing_of

# Each of these counts passes over a tensor.
_COPY, _FUSED_TRANSPOSE, _EPILOGUE_TRANSPOSE, _NEVER = 2, 1, 0.25, 2**20
_SMALL_IMAGE = 512  # pixels; with fewer, a channel's are too few for a kernel's rows
_THIN = 8  # channels, below which cuDNN gains nothing from having them last
_STREAMED = 64  # an op's operand is a weight or a statistic if another is this many times larger


def is_image(value: Value) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and 3 <= value.rank <= 5 and elements(value) > 0


def strides_for(image: Tensor, has_channels_last: bool) -> Strides:
    return dense_strides(image.shape, channels_last(image.rank) if has_channels_last else None)


def lies_with(image: Tensor, has_channels_last: bool) -> bool:
    """Whether an image is dense in a layout. A view of a tensor in our own layout is in none."""
    is_known = not image.is_view or is_as_eager(image)
    wanted = strides_for(image, has_channels_last)
    return is_known and same_strides(image.shape, image.strides, wanted)


def is_convolution(op: Operation) -> bool:
    """Whether an operation is a dense convolution of ours."""
    return is_primitive(op, "convolution")


def is_library_convolution(op: Operation) -> bool:
    return isinstance(op.kind, LibraryCall) and op.kind.groups is not None


def uses_tensor_cores(dtype: DataType, tf32: Tf32) -> bool:
    return dtype.is_float16 or (dtype is DataType.Float and Tf32.CONVOLUTIONS in tf32)


def is_aligned(size: int, dtype: DataType) -> bool:
    return size * dtype.itemsize % MAX_ALIGNMENT == 0


def is_plain(op: Operation) -> bool:
    """Whether a convolution of ours will run as a plain matmul, as far as its sizes tell."""
    (images, filters), result = op.tensor_inputs, as_tensor(op.output)
    has_one_tap = math.prod(filters.shape[2:]) == 1 and images.shape[2:] == result.shape[2:]
    return has_one_tap and images.dtype.is_float16


def takes_planes(op: Operation) -> bool:
    """Whether a convolution of ours is as fast on images that have their channels first."""
    images = op.tensor_inputs[0]
    return is_plain(op) and is_aligned(math.prod(images.shape[2:]), images.dtype)


def choose_channels(model: Model, tf32: Tf32) -> dict[Hashable, bool]:
    """Whether the channels go last, for each result and library call where it matters."""
    costs = _Costs(model, tf32)
    for op in model.body:
        costs.add(op)
    return {
        node: label for node, label in costs.labels.solve().items() if node not in costs.regrouped
    }


def label_of(image: Tensor, strides: Strides) -> bool | None:
    """Whether these strides have an image's channels last, or None if they do not say."""
    moving = [axis for axis in order_of(strides) if image.shape[axis] != 1 and strides[axis]]
    if image.shape[1] == 1 or not set(moving) - {0, 1}:
        return None
    return {1: True, max(moving): False}.get(moving[-1])


def _bytes(*values: Value) -> int:
    return sum(elements(each) * each.dtype.itemsize for each in values)


class _Costs:
    """Collects the costs of a model's layouts, one operation at a time."""

    def __init__(self, model: Model, tf32: Tf32) -> None:
        self.labels, self._tf32 = Labelling(), tf32
        self._visible = set(map(base, model.visible_outputs))
        # The results that are computed on a reshaped image, as within GroupNorm, each with the
        # image's batch and channels. They pass its layout on, but cannot be stored in it.
        self.regrouped: dict[Hashable, Strides] = {}
        for given in filter(is_image, model.inputs):
            self._prefer(given, label_of(given, given.strides), _NEVER)

    def add(self, op: Operation) -> None:
        if is_library_convolution(op):
            self._add_library_convolution(op)
        elif is_convolution(op):
            self._add_convolution(op)
        elif family(op) in (Family.EXTERN, Family.MATMUL):
            for each in filter(is_image, map(base, op.inputs)):
                self._prefer_eager(each, _COPY)
            for each in filter(is_image, op.outputs):
                self._prefer_eager(each, _NEVER)
        elif family(op) not in SHARING:
            self._add_kernel(op)
        for result in (each for each in op.outputs if is_image(each) and each in self._visible):
            self._prefer_eager(result, _COPY if op.is_extern else _NEVER)

    def _add_kernel(self, op: Operation) -> None:
        largest = max(map(elements, (*op.inputs, *op.outputs)))
        operands, results = (
            [each for each in own if is_image(each) and _STREAMED * elements(each) >= largest]
            for own in (op.inputs, op.outputs)
        )
        operands = [each for each in operands if _STREAMED * elements(base(each)) >= largest]
        passes = _COPY if is_primitive(op, "window") else _FUSED_TRANSPOSE
        for operand in operands:
            for result in results:
                self._connect(operand, result, passes * min(_bytes(result) / _bytes(operand), 1))
        if (frames := list(map(self._frame_behind, operands))) and all(frames):
            self.regrouped.update(dict.fromkeys(results, frames[0]))
        if family(op) in (Family.REDUCTION, Family.NORMALIZATION) and operands:
            self._prefer_long_rows(as_tensor(base(operands[0])))

    def _frame_behind(self, operand: Tensor) -> Strides:
        """The batch and channels of the image that an operand is a reshape of, if it is one."""
        stored = as_tensor(base(operand))
        is_whole = elements(stored) == elements(operand) and _keeps_order(operand)
        frame = self.regrouped.get(stored, stored.shape[:2] if is_whole else ())
        return () if frame == operand.shape[:2] else frame

    def _prefer_long_rows(self, image: Tensor) -> None:
        """A kernel that reduces is fastest where the innermost axis is long and aligned."""
        if is_image(image) and image not in self.regrouped and image.rank > 3:
            if not is_aligned(image.shape[1], image.dtype):
                self._prefer(image, False, 1 / 2)
            elif typical(math.prod(image.shape[2:])) < _SMALL_IMAGE:
                self._prefer(image, True, 1 / 2)

    def _add_convolution(self, op: Operation) -> None:
        (images, filters), result = op.tensor_inputs, as_tensor(op.output)
        if not uses_tensor_cores(images.dtype, self._tf32):
            self._connect(images, result, _COPY)
        elif takes_planes(op):
            self._connect(images, result, _EPILOGUE_TRANSPOSE)
        else:
            if is_plain(op) or not packing_of(op).folded:
                self._connect(images, True, _COPY)
                self._connect(filters, True, _COPY)
            self._prefer(result, True, _EPILOGUE_TRANSPOSE)

    def _add_library_convolution(self, op: Operation) -> None:
        """The call is a node itself. It gives its results in the layout of its operands."""
        *images, filters = filter(is_image, op.inputs)
        results = list(filter(is_image, op.outputs))
        for each in (*images, filters):
            self._connect(each, op, _COPY)
        for each in results:
            self.labels.tie(each, op, _NEVER * _bytes(each))
        gain = self._library_gain(op, filters)
        self.labels.prefer(op, gain > 0, abs(gain) * _bytes(*images, *results))

    def _library_gain(self, op: Operation, filters: Tensor) -> int:
        """The passes over a convolution's images that cuDNN saves if their channels are last.

        These are typical figures for an H100, and are negative where channels first are faster.
        """
        assert isinstance(op.kind, LibraryCall) and op.kind.groups  # noqa: PT018
        groups, dtype = op.kind.groups, filters.dtype
        sides = filters.shape[0] // groups, filters.shape[1]
        if not uses_tensor_cores(dtype, self._tf32):
            return -2
        if groups != 1:
            is_even = sides[0] == sides[1] and sides[0] % 4 == 0 and filters.rank == 4
            return 2 if is_even else -16 if 1 in sides else -4
        if all(is_aligned(each, dtype) for each in sides):
            return 3
        is_wide = min(map(typical, sides)) >= _THIN and math.prod(filters.shape[2:]) != 1
        return int(is_wide or dtype.is_float16)

    def _connect(self, operand: Tensor, node: Hashable, passes: float) -> None:
        """Adds the cost of an operand whose layout is not that of `node`, which may be a label."""
        stored, cost = as_tensor(base(operand)), int(passes * _bytes(operand))
        if _keeps_order(operand):
            if is_image(stored) and (stored.shape[1] != 1 or stored in self.regrouped):
                self.labels.tie(stored, node, cost)
            elif (label := label_of(operand, operand.strides)) is not None:
                self.labels.prefer(node, label, cost)
        else:
            self._connect_permuted(operand, node, passes)

    def _connect_permuted(self, view: Tensor, node: Hashable, passes: float) -> None:
        """Each side of a permutation prefers what suits the other's layout in eager.

        A minimum cut has no cost for two nodes that should have different labels.
        """
        stored, cost = as_tensor(base(view)), int(passes * _bytes(view))
        if (label := label_of(view, view.strides)) is not None:
            self.labels.prefer(node, label, cost)
        if isinstance(node, Tensor) and node.rank == view.rank and is_image(stored):
            innermost = [axis for axis in order_of(node.strides) if node.shape[axis] != 1][-1:]
            strides = strides_in_eager(stored)
            if [view.strides[axis] for axis in innermost] == [strides[1]]:
                self._prefer(stored, True, passes)
                return
        self._prefer_eager(stored, passes)

    def _prefer_eager(self, image: Tensor, passes: float) -> None:
        if is_image(image):
            self._prefer(image, label_of(image, strides_in_eager(image)), passes)

    def _prefer(self, image: Tensor, label: bool | None, passes: float) -> None:
        if label is not None:
            self.labels.prefer(image, label, int(passes * _bytes(image)))


def _keeps_order(view: Tensor) -> bool:
    """Whether a view's axes are in the order of its base's, as after a slice or a reshape."""
    while view.is_view and (op := view.definition):
        if is_primitive(op, "permute"):
            return False
        view = op.tensor_inputs[0]
    return True
