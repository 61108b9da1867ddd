"""Gives a model's tensors better strides than the array library would, where no one can tell.

Convolutions on tensor cores want their channels last, and matmuls want aligned rows. Whatever
reaches the user or another library call has the library's own strides, by a copy if need be.
"""

from __future__ import annotations

from typing import TypeGuard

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
from compiler.ir.ops.imported import COPY, SHARING, Family, LibraryCall
from compiler.ir.sizes import is_symbolic, known_divisor
from compiler.ir.strides import (
    Strides,
    dense_strides,
    is_dense,
    order_of,
    padded_length,
    same_strides,
)
from compiler.nested import map_leaves

_CHANNELS_LAST = (0, 2, 3, 1)
_SHORTEST_PADDED = 1024  # elements in a row
_WORTH_PADDING = 2**20  # elements


def choose_layouts(model: Model) -> Model:
    """Chooses the strides of a model's results, and inserts the copies that this takes."""
    _Chooser(model).run()
    return model


def _is_image(value: Value) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.rank == 4 and elements(value) > 0


def _channels_last_strides(image: Tensor) -> Strides:
    return dense_strides(image.shape, _CHANNELS_LAST)


def _has_channels_last(value: Value) -> bool:
    if not _is_image(value) or (value.is_view and not is_as_eager(value)):
        return False
    return same_strides(value.shape, value.strides, _channels_last_strides(value))


def _is_turned(value: Value) -> bool:
    """Whether we have put a tensor's channels last, where the library would not."""
    return not is_as_eager(value) and _has_channels_last(base(value))


def _wants_channels_last(op: Operation) -> bool:
    return isinstance(op.kind, LibraryCall) and op.kind.wants_channels_last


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
    def __init__(self, model: Model) -> None:
        self._model, self._readers = model, model.readers()
        self._returned = set(map(base, model.outputs))
        self._visible = set(map(base, model.visible_outputs))
        self._copies: dict[tuple[Tensor, Strides], Tensor] = {}

    def run(self) -> None:
        model = self._model
        for op in model.take_body():
            if family(op) is Family.EXTERN:
                self._arrange_call(op)
            elif family(op) is Family.MATMUL:
                op.inputs = tuple(map(self._with_aligned_rows, op.tensor_inputs))
            elif family(op) not in SHARING:
                for result in (each for each in op.outputs if isinstance(each, Tensor)):
                    if elements(result) and (strides := self._better_strides(result, op)):
                        store_with(result, strides)
            model.body.append(op)
        visible, saved = model.returns[: model.visible], model.returns[model.visible :]
        model.returns = map_leaves(visible, Tensor, self._as_eager)
        model.returns += map_leaves(saved, Tensor, lambda t: self._as_eager(t) if t.is_view else t)

    def _arrange_call(self, op: Operation) -> None:
        """Gives a library call channels-last operands if it gains by them, and else its own."""
        turns = _wants_channels_last(op)
        op.inputs = tuple(
            self._channels_last(each) if turns and _is_image(each) else self._as_eager(each)
            for each in op.inputs
        )
        for result in filter(_is_image, op.outputs if turns else ()):
            store_with(result, _channels_last_strides(result))

    def _better_strides(self, result: Tensor, op: Operation) -> Strides | None:
        """The strides that the readers of one of our results would like it stored with, if any."""
        readers = self._readers.get(result, [])
        calls = [each for each in readers if family(each) is Family.EXTERN]
        if _is_image(result) and result not in self._visible:
            is_wanted = any(result in each.inputs for each in calls)
            is_led = any(_is_turned(each) and _is_image(each) for each in op.inputs)
            if (is_wanted or is_led) and all(map(_wants_channels_last, calls)):
                return _channels_last_strides(result)
        is_factor = not calls and Family.MATMUL in map(family, readers)
        return _padded(result) if is_factor and result not in self._returned else None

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

    def _channels_last(self, image: Tensor) -> Tensor:
        if _has_channels_last(image):
            return image
        return self._copy(image, _channels_last_strides(image))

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
