"""Writes a pure fusion as JSON and reads it back, so that one of PyTorch's graphs can hold it.

docs/formats.md describes the format. Values are numbered: the inputs first, and then the ops.
"""

from __future__ import annotations

import math
import operator
from typing import Any

from compiler.errors import InputError
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Scalar, Tensor, Value, as_tensor
from compiler.ir.operations import apply_op
from compiler.ir.ops.catalog import OPS
from compiler.ir.shapes import new_axis
from compiler.ir.symbols import Applied, Atom, Formula, Symbol, applied

_FUNCTIONS: dict[str, Any] = {"floordiv": operator.floordiv, "min": min, "max": max}


def as_data(fusion: Fusion) -> dict[str, Any]:
    """A concretized fusion as lists, strings and numbers."""
    numbers = {value: number for number, value in enumerate(fusion.inputs)}

    def operand(value: Value) -> object:
        if not isinstance(value, Scalar) or value.constant is None:
            return numbers[value]
        parts = [value.constant.real, value.constant.imag]
        return [value.dtype.value, *(parts if value.dtype.is_complex else [value.constant])]

    steps = []
    for op in fusion.operations():
        result, operands = op.output, list(map(operand, op.inputs))
        order = result.order if isinstance(result, Tensor) else None
        amounts, flags = list(map(size_as_data, op.numbers)), list(map(int, op.flags))
        steps.append(
            [op.name, operands, result.dtype.value, op.dims, amounts, flags, order, op.location]
        )
        numbers[result] = len(numbers)
    inputs = [
        [each.dtype.value, *([*map(size_as_data, own)] for own in (each.shape, each.strides))]
        if isinstance(each, Tensor)
        else [each.dtype.value]
        for each in fusion.inputs
    ]
    return {"inputs": inputs, "ops": steps, "outputs": list(map(operand, fusion.outputs))}


def from_data(data: dict[str, Any]) -> tuple[Fusion, list[ArraySpec | None]]:
    """The fusion as it would have been traced, and the layout of each of its tensor inputs."""
    specs = [
        ArraySpec(DataType(dtype), *(tuple(map(size_from_data, each)) for each in layout))  # type: ignore[arg-type]
        if layout
        else None
        for dtype, *layout in data["inputs"]
    ]
    values: list[Value] = [
        Tensor(spec.dtype, tuple(map(new_axis, spec.shape))) if spec else Scalar(DataType(own[0]))
        for spec, own in zip(specs, data["inputs"], strict=True)
    ]

    def operand(given: Any) -> Value:
        if isinstance(given, int):
            return values[given]
        return Scalar(DataType(given[0]), complex(*given[1:]) if given[2:] else given[1])

    for name, operands, dtype, dims, amounts, flags, order, location in data["ops"]:
        if name not in OPS:
            raise InputError(f"this graph has an op {name!r}, which fusetune does not know")
        sizes = list(map(size_from_data, amounts))
        (result,) = apply_op(
            OPS[name], [*map(operand, operands)], [DataType(dtype)], dims, sizes, location
        )
        if result.definition:
            result.definition.flags = tuple(map(bool, flags))  # type: ignore[assignment]
        if isinstance(result, Tensor) and order:
            result.order = tuple(order)
        values.append(result)
    return Fusion(values[: len(specs)], [as_tensor(values[n]) for n in data["outputs"]]), specs


def size_as_data(size: int) -> Any:
    """An int as it is, and a formula as its terms, each a coefficient and then its factors."""
    if not isinstance(size, Formula):
        return int(size)
    return [[int(c), *map(_atom_as_data, monomial)] for monomial, c in size.terms.items()]


def _atom_as_data(atom: Atom) -> object:
    if isinstance(atom, Applied):
        return [atom.function.__name__, *map(size_as_data, atom.operands)]
    return atom.name


def size_from_data(data: Any) -> int:
    if isinstance(data, int):
        return data
    size: int = sum(int(c) * math.prod(map(_atom_from_data, factors)) for c, *factors in data)
    return size


def _atom_from_data(data: Any) -> int:
    if not isinstance(data, str):
        return applied(_FUNCTIONS[data[0]], *map(size_from_data, data[1:]))
    return Formula.of(Symbol(checked_symbol(data)))


def checked_symbol(name: str) -> str:
    """A symbol's name from a file. It becomes a variable of generated Python, so it is checked."""
    if not (name[:1] in ("s", "k") and name[1:].isascii() and name[1:].isdigit()):
        raise InputError(f"this graph has {name!r} where the name of a size should be")
    return name
