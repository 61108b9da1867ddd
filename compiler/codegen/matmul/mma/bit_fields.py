"""Follows a prologue's shifts and masks, to the bits of a word that each of its integers is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from compiler.ir.dtypes import Category, DataType, Number
from compiler.ir.elements import Element, Step
from compiler.ir.evaluate import compute_results
from compiler.ir.graph import Scalar
from compiler.ir.sizes import is_symbolic
from compiler.ir.solver import flatten


@dataclass(frozen=True)
class Field:
    """An integer that is `bits` of some word, from bit `offset` on, plus `bias`."""

    holder: Element | int  # whose value that word is, or its number among those that were loaded
    offset: int
    bits: int
    is_signed: bool
    bias: int = 0

    @staticmethod
    def whole(dtype: DataType, holder: Element | int = 0, offset: int = 0) -> Field:
        return Field(holder, offset, 8 * dtype.itemsize, dtype.numpy.kind == "i")

    @property
    def bounds(self) -> tuple[int, int]:
        least = self.bias - self.is_signed * 2 ** (self.bits - 1)
        return least, least + 2**self.bits - 1

    def part(self, first: int, bits: int, is_signed: bool) -> Field | None:
        """Some of its bits, or None if its bias has changed them or it lacks them."""
        if self.bias or not 0 <= first < first + bits <= self.bits:
            return None
        return Field(self.holder, self.offset + first, bits, is_signed)


def fits(bounds: tuple[int, int], dtype: DataType) -> bool:
    least, most = Field.whole(dtype).bounds
    return least <= bounds[0] and bounds[1] <= most


class BitFields:
    """The field of each integer in some steps, and the value of each constant.

    `places` says which loaded word each read of a packed source is in, and where in that word.
    """

    def __init__(self, steps: Sequence[Step], places: Mapping[Element, tuple[int, int]]) -> None:
        self.steps = {step.element: step for step in steps}
        self.fields: dict[Element | Scalar, Field] = {}
        self._constants: dict[Element | Scalar, Number] = {}
        for element, step in self.steps.items():
            dtype = element.tensor.dtype
            if (value := self._evaluated(step)) is not None:
                self._constants[element] = value
            elif element in places and not dtype.is_floating:
                word, place = places[element]
                self.fields[element] = Field.whole(dtype, word, 8 * dtype.itemsize * place)
            elif dtype.category is Category.INTEGER:
                self.fields[element] = self._followed(step) or Field.whole(dtype, element)

    def constant(self, operand: Element | Scalar) -> Number | None:
        return operand.constant if isinstance(operand, Scalar) else self._constants.get(operand)

    def unmoved(self, operand: Element | Scalar) -> Element | Scalar:
        """The same value, before any ops that only moved it."""
        while isinstance(operand, Element) and _only_moves(step := self.steps[operand]):
            operand = step.operands[0]
        return operand

    def _evaluated(self, step: Step) -> Number | None:
        if (op := step.element.tensor.definition) is None or step.is_read:
            return None
        if op.name == "iota":
            number = flatten(step.element.index, step.element.tensor.axes)
            return None if number.terms or is_symbolic(number.constant) else int(number.constant)
        values = list(map(self.constant, step.operands))
        if None in values or not (op.is_elementwise or _only_moves(step)):
            return None
        if not op.is_elementwise:
            return values[0]
        arrays = [
            np.asarray(n).astype(v.dtype.numpy) for n, v in zip(values, op.inputs, strict=True)
        ]
        with np.errstate(all="ignore"):
            result: Number = compute_results(op, arrays)[0].item()
        return result

    def _followed(self, step: Step) -> Field | None:
        op, dtype = step.element.tensor.definition, step.element.tensor.dtype
        if op is None or step.is_read or not step.operands:
            return None
        first, *others = step.operands
        if op.name in ("add", "bitwise_and", "bitwise_xor") and first not in self.fields:
            first, others = others[0], [first]
        if (field := self.fields.get(first)) is None:
            return None
        if _only_moves(step) or op.name == "cast":
            own = Field.whole(dtype)
            return field if fits(field.bounds, dtype) else field.part(0, own.bits, own.is_signed)
        if len(others) != 1 or not isinstance(number := self.constant(others[0]), int):
            return None
        if op.name in ("add", "sub"):
            moved = replace(field, bias=field.bias + (number if op.name == "add" else -number))
            return moved if fits(moved.bounds, dtype) else None
        if op.name == "bitwise_xor" and number == 2 ** (field.bits - 1) and not field.is_signed:
            flipped = field.part(0, field.bits, True)
            return flipped and replace(flipped, bias=number)
        if op.name in ("bitwise_and", "remainder"):
            return _masked(field, number - (op.name == "remainder"))
        if op.name == "floor_divide" and number > 0 and number.bit_count() == 1:
            return self._shifted(first, number.bit_length() - 1)
        return self._shifted(first, number) if op.name == "bitwise_right_shift" else None

    def _shifted(self, operand: Element | Scalar, count: int) -> Field | None:
        """An integer shifted right. It may have been masked first, or shifted left for its sign."""
        field, source = self.fields[operand], self.unmoved(operand)
        if (
            isinstance(source, Element)
            and field.holder == source
            and not self.steps[source].is_read
        ):
            op, (before, *others) = source.tensor.definition, self.steps[source].operands
            number = self.constant(others[0]) if len(others) == 1 else None
            if op and before in self.fields and isinstance(number, int) and min(number, count) >= 0:
                if op.name == "bitwise_left_shift":
                    return self.fields[before].part(
                        count - number, field.bits - count, field.is_signed
                    )
                if op.name == "bitwise_and":
                    own = self.fields[before]
                    rest = own.part(count, own.bits - count, own.is_signed)
                    return rest and _masked(rest, number >> count)
        return field.part(count, field.bits - count, field.is_signed)


def _masked(field: Field, mask: int) -> Field | None:
    if mask <= 0 or mask & (mask + 1):
        return None
    return field.part(
        0, mask.bit_length() if field.is_signed else min(mask.bit_length(), field.bits), False
    )


def _only_moves(step: Step) -> bool:
    op = step.element.tensor.definition
    if op and op.is_gather:  # whose operand is at the position that it has looked up
        return True
    is_copy = op is not None and (op.is_movement or op.name == "set")
    return (
        is_copy
        and len(step.operands) == 1
        and step.element.tensor.dtype is _dtype(step.operands[0])
    )


def _dtype(operand: Element | Scalar) -> DataType:
    return operand.dtype if isinstance(operand, Scalar) else operand.tensor.dtype
