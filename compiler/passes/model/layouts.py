"""Gives a model's tensors better strides than the array library would, where no one can tell.

`channels.py` says which images have their channels last, and matmuls want aligned rows. Whatever
reaches the user or another library call has the library's own strides, by a copy if need be.
"""

from __future__ import annotations

from collections.abc import Sequence

from compiler.ir.graph import MAX_ALIGNMENT, Operation, Tensor, Value, as_tensor
from compiler.ir.model import (
    Model,
    base,
    elements,
    family,
    is_as_eager,
    store_with,
    stored_tensor,
    strides_in_eager,
)
from compiler.ir.ops.convolutions import channels_last
from compiler.ir.ops.imported import SHARING, Family
from compiler.ir.sizes import is_symbolic, known_divisor
from compiler.ir.strides import (
    Strides,
    dense_strides,
    is_dense,
    order_of,
    padded_length,
    same_strides,
)
from compiler.ir.tf32 import Tf32
from compiler.nested import map_leaves
from compiler.passes.model.channels import (
    choose_channels,
    is_convolution,
    is_image,
    is_library_convolution,
    is_plain,
    label_of,
    lies_with,
    strides_for,
)
from compiler.passes.model.copies import COPY, RESIZE
from compiler.passes.model.widths import library_widths, own_width

_SHORTEST_PADDED = 1024  # elements in a row
_WORTH_PADDING = 2**20  # elements


def choose_layouts(model: Model, tf32: Tf32) -> Model:
    """Chooses the strides of a model's results, and inserts the copies that this takes."""
    _Chooser(model, tf32).run()
    return model


def _channels_last(like: Tensor, shape: Sequence[int]) -> Tensor:
    return stored_tensor(like.dtype, shape, dense_strides(shape, channels_last(like.rank)))


def _padded(tensor: Tensor) -> Strides | None:
    """Strides with aligned rows for a large 16-bit matrix that lacks them, or else None.

    A vocabulary's logits are the usual case.
    """
    if elements(tensor) < _WORTH_PADDING or tensor.dtype.itemsize != 2 or tensor.rank < 2:
        return None
    *outer, row = shape = tensor.shape
    is_ragged = not is_symbolic(row) and row % 8 and row > _SHORTEST_PADDED
    if not is_ragged or not same_strides(shape, tensor.strides, dense_strides(shape)):
        return None
    return dense_strides([*outer, padded_length(row, tensor.dtype.itemsize)])


class _Chooser:
    def __init__(self, model: Model, tf32: Tf32) -> None:
        self._model, self._readers, self._tf32 = model, model.readers(), tf32
        self._channels_last = choose_channels(model, tf32)
        self._returned = set(map(base, model.outputs))
        self._copies: dict[tuple[Tensor, Strides], Tensor] = {}
        self._widened: dict[tuple[Tensor, tuple[int, ...]], Tensor] = {}

    def run(self) -> None:
        model = self._model
        for op in model.take_body():
            if is_library_convolution(op):
                self._add_library_convolution(op)
                continue
            if family(op) is Family.EXTERN:
                op.inputs = tuple(map(self._as_eager, op.inputs))
            elif is_convolution(op):
                op.inputs = self._convolution_operands(op)
                self._arrange_results(op)
            elif family(op) is Family.MATMUL:
                op.inputs = tuple(map(self._with_aligned_rows, op.tensor_inputs))
            elif family(op) not in SHARING:
                self._arrange_results(op)
            model.body.append(op)
        visible, saved = model.returns[: model.visible], model.returns[model.visible :]
        model.returns = map_leaves(visible, Tensor, self._as_eager)
        model.returns += map_leaves(saved, Tensor, lambda t: self._as_eager(t) if t.is_view else t)

    def _add_library_convolution(self, op: Operation) -> None:
        """Gives all its images one layout, in which the library then gives its results."""
        is_last, results = self._channels_last.get(op, False), op.outputs
        widths = library_widths(op, self._readers, self._tf32) if is_last else {}

        def aligned(image: Tensor, is_filters: bool) -> tuple[int, ...]:
            sides = [widths.get(each, each) for each in image.shape[:2]]
            return sides[0] if is_filters else image.shape[0], sides[1], *image.shape[2:]

        places = [place for place, each in enumerate(op.inputs) if is_image(each)]
        op.inputs = tuple(
            self._in(v, is_last, aligned(v, n == places[-1])) if is_image(v) else self._as_eager(v)
            for n, v in enumerate(op.inputs)
        )
        self._model.body.append(op)
        for place, result in ((n, each) for n, each in enumerate(results) if is_image(each)):
            store_with(result, strides_for(result, is_last))
            if (shape := aligned(result, is_filters=place == 1)) != result.shape:
                wide = _channels_last(result, shape)
                wide.definition, op.outputs = op, (*op.outputs[:place], wide, *results[place + 1 :])
                self._model.add(RESIZE, [wide], [result])

    def _convolution_operands(self, op: Operation) -> tuple[Tensor, ...]:
        """The operands as tensor cores want them: with their channels last, and aligned by zeros.

        A kernel that makes the images then makes this copy too.
        """
        operands = images, filters = op.tensor_inputs
        if (width := own_width(op, self._tf32)) is None:
            return tuple(operands)
        if is_plain(op) and width == images.shape[1]:  # it reads its filters either way
            return self._in(images, True, images.shape), filters
        return tuple(self._in(t, True, (t.shape[0], width, *t.shape[2:])) for t in operands)

    def _arrange_results(self, op: Operation) -> None:
        for result in (each for each in op.outputs if isinstance(each, Tensor) and elements(each)):
            is_last = self._channels_last.get(result)
            if is_last is not None and label_of(result, result.strides) == (not is_last):
                store_with(result, strides_for(result, is_last))
            elif self._is_only_a_factor(result) and not is_convolution(op):
                store_with(result, _padded(result) or result.strides)

    def _is_only_a_factor(self, result: Tensor) -> bool:
        """Whether a matmul reads a result, and nothing outside our kernels does."""
        readers = self._readers.get(result, [])
        families = {family(each) for each in readers if not is_convolution(each)}
        is_ours = Family.EXTERN not in families and result not in self._returned
        return is_ours and Family.MATMUL in families

    def _with_aligned_rows(self, operand: Tensor) -> Tensor:
        """A matmul's operand, from a padded copy if several matmuls read its unaligned rows.

        Each matmul would otherwise pad a copy of its own.
        """
        stored = as_tensor(base(operand))
        matmuls = [each for each in self._readers.get(stored, ()) if family(each) is Family.MATMUL]
        if len(matmuls) < 2 or not is_as_eager(stored) or not (strides := _padded(stored)):
            return operand
        return self._same_view(operand, self._copy(stored, stored.strides, strides))

    def _as_eager(self, value: Value) -> Value:
        """The value, or a copy of it, with the strides that the array library gives it."""
        stored = base(value)
        if not isinstance(stored, Tensor) or stored.eager_strides is None:
            return value
        tensor = as_tensor(value)
        if is_dense(stored.shape, stored.eager_strides):
            return self._same_view(tensor, self._copy(stored, stored.eager_strides))
        # This is a gradient that came with other strides than in the trace.
        order = order_of(strides_in_eager(tensor))
        return self._copy(tensor, dense_strides(tensor.shape, order))

    def _in(self, image: Tensor, has_channels_last: bool, shape: tuple[int, ...]) -> Tensor:
        """An image or a copy of it, with its channels last or first, and zeros up to a shape."""
        if shape == image.shape:
            strides = strides_for(image, has_channels_last)
            return image if lies_with(image, has_channels_last) else self._copy(image, strides)
        if (image, shape) not in self._widened:
            self._widened[image, shape] = _channels_last(image, shape)
            self._model.add(RESIZE, [image], [self._widened[image, shape]])
        return self._widened[image, shape]

    def _copy(self, tensor: Tensor, strides: Strides, padded: Strides | None = None) -> Tensor:
        """A copy with these strides, as its views see it. It is stored with `padded`, if given."""
        key = tensor, padded or strides
        if key not in self._copies:
            copy = self._copies[key] = stored_tensor(tensor.dtype, tensor.shape, strides)
            store_with(copy, padded or strides)
            self._model.add(COPY, [tensor], [copy])
        return self._copies[key]

    def _same_view(self, view: Tensor, copy: Tensor) -> Tensor:
        """The view of `copy` that `view` is of its base."""
        op = view.definition
        if op is None or family(op) is not Family.VIEW:
            return copy
        operand, start = self._same_view(op.tensor_inputs[0], copy), as_tensor(base(view)).layout
        results = []
        for old in map(as_tensor, op.outputs):
            offset = old.layout.offset - start.offset
            alignment = known_divisor(MAX_ALIGNMENT, offset * old.dtype.itemsize)
            results.append(stored_tensor(old.dtype, old.shape, old.strides, alignment, offset))
            results[-1].is_view = True
        self._model.add(op.kind, [operand], results)
        return results[op.outputs.index(view)]
