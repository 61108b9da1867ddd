"""Computes a call's run-time scalars on the CPU.

That way no GPU thread repeats the arithmetic, and no float64 enters a float32 kernel.

The NumPy evaluator would cost a warm call more than its launch does. So the usual arithmetic is
done on Python's numbers, and wherever Python raises, as on 1 / 0.0, the evaluator gives the value.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence

import numpy as np

from compiler.errors import ArgumentTypeError, InputError
from compiler.ir.dtypes import DataType, Number, Real
from compiler.ir.evaluate import evaluate_scalar, evaluate_values
from compiler.ir.graph import Scalar, Value, operations_for
from compiler.runtime.straight_line import define

_CODES = {DataType.Bool: "?", DataType.UInt64: "Q"}
_FLOAT32 = struct.Struct("<f")

_ARITHMETIC: dict[str, Callable[..., Number]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}
_ON_INTEGERS = _ARITHMETIC | {"cast": operator.pos}
_ON_FLOATS = _ON_INTEGERS | {
    "truediv": operator.truediv,
    "pow": math.pow,
    "sqrt": math.sqrt,
    "maximum": lambda a, b: a if a > b else b if a < b else float(np.maximum(a, b)),
}
# The exact results of the ops that can overflow int64 or be undefined, to check NumPy's against.
# None means that the result is not an integer. Huge powers and shifts are capped, and still
# overflow.
_EXACTLY: dict[str, Callable[..., Number | None]] = {
    **_ARITHMETIC,
    "pow": lambda a, b: a ** min(b, 64 + b % 2) if b >= 0 else None,
    "bitwise_left_shift": lambda a, b: a << min(b, 64) if b >= 0 else None,
    "floor_divide": lambda a, b: a // b if b else None,
    "remainder": lambda a, b: a % b if b else None,
}


def _as_float32(number: Real) -> float:
    rounded: float = _FLOAT32.unpack(_FLOAT32.pack(number))[0]
    return rounded


def _as_int64(number: Real) -> int:
    if not -(2**63) <= number < 2**63:
        raise OverflowError
    return int(number)


_ROUNDINGS: dict[DataType, Callable[[Real], Real]] = {
    DataType.Double: float,
    DataType.Float: _as_float32,
    DataType.Int: _as_int64,
}


class ScalarProgram:
    """Computes `results` from the values of `inputs`, and remembers its last answer."""

    def __init__(self, inputs: Sequence[Scalar], results: Sequence[Scalar]) -> None:
        self.inputs, self._results = inputs, results
        codes = ("d" if s.dtype.is_floating else _CODES.get(s.dtype, "q") for s in self.inputs)
        # Unlike ==, these keys tell 0.0 from -0.0.
        self._pack: Callable[..., object] = struct.Struct("".join(codes)).pack
        if any(scalar.dtype.is_complex for scalar in self.inputs):
            self._pack = lambda *numbers: repr(numbers)
        self._last: tuple[object, list[Number]] = (None, [])
        self._in_python = _in_python(self.inputs, results) or self._in_numpy

    def run(self, *numbers: Number) -> list[Number]:
        try:
            key = self._pack(*numbers)
        except (struct.error, OverflowError):
            raise ArgumentTypeError(
                f"a number among {list(numbers)} does not fit in int64"
            ) from None
        last = self._last
        if last[0] != key:
            try:
                values = self._in_python(*numbers)
            except (ArithmeticError, ValueError):
                values = self._in_numpy(*numbers)
            last = self._last = (key, values)
        return last[1]

    def _in_numpy(self, *numbers: Number) -> list[Number]:
        """The slow path, by the evaluator. Raises `InputError` if int64 arithmetic goes wrong."""
        on_integers = [
            op
            for op in operations_for(self._results)
            if op.name in _EXACTLY and op.output.dtype is DataType.Int and not op.may_wrap
        ]
        wanted = [*self._results, *(v for op in on_integers for v in (*op.inputs, op.output))]
        values = evaluate_values(wanted, dict(zip(self.inputs, numbers, strict=True)))
        known = {value: result.item() for value, result in zip(wanted, values, strict=True)}
        for op in on_integers:
            operands = [known[value] for value in op.inputs]
            if _EXACTLY[op.name](*operands) != known[op.output]:
                raise InputError(f"{op.name} of the ints {operands} gives no int64: pass floats")
        return [known[result] for result in self._results]


def _in_python(
    inputs: Sequence[Scalar], results: Sequence[Scalar]
) -> Callable[..., list[Number]] | None:
    """The fast path, as a generated function, or None if an op or a dtype rules it out."""
    names: dict[Value, str] = {value: f"s{place}" for place, value in enumerate(inputs)}
    scope: dict[str, object] = _ON_FLOATS | {f"as_{t.name}": f for t, f in _ROUNDINGS.items()}

    def spell(value: Value) -> str:
        if value not in names:
            names[value] = f"s{len(names)}"
            if value.definition is None:
                scope[names[value]] = evaluate_scalar(value)
        return names[value]

    steps: list[tuple[Value, str]] = [(value, spell(value)) for value in inputs]
    for op in operations_for(results, inputs.__contains__):
        if op.name == "size":
            scope[spell(op.output)] = evaluate_scalar(op.output)
            continue
        if op.name not in (_ON_FLOATS if op.output.dtype.is_floating else _ON_INTEGERS):
            return None
        steps.append((op.output, f"{op.name}({', '.join(map(spell, op.inputs))})"))
    if any(value.dtype not in _ROUNDINGS for value, _ in steps):
        return None
    lines = [f"{spell(value)} = as_{value.dtype.name}({text})" for value, text in steps]
    lines.append(f"return [{', '.join(map(spell, results))}]")
    return define(", ".join(map(spell, inputs)), lines, scope)
