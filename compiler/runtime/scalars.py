"""Computes a call's run-time scalars on the CPU, so that no thread repeats that arithmetic.

The NumPy evaluator would cost a warm call more than its launch does. So the usual arithmetic is
done on Python's numbers, and wherever Python raises, as on 1 / 0.0, the evaluator gives the value.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence

from compiler.errors import InputError
from compiler.ir.dtypes import DataType, Number
from compiler.ir.evaluate import evaluate_scalar, evaluate_values
from compiler.ir.graph import Scalar, Value, operations_for

_CODES = {DataType.Bool: "?", DataType.UInt64: "Q"}
_FLOAT32 = struct.Struct("<f")

_ON_INTEGERS: dict[str, Callable[..., Number]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "cast": operator.pos,
}
_ON_FLOATS = _ON_INTEGERS | {"truediv": operator.truediv, "pow": math.pow, "sqrt": math.sqrt}


def _as_float32(number: Number) -> float:
    rounded: float = _FLOAT32.unpack(_FLOAT32.pack(number))[0]
    return rounded


def _as_int64(number: Number) -> int:
    if not -(2**63) <= number < 2**63:
        raise OverflowError
    return int(number)


_ROUNDINGS: dict[DataType, Callable[[Number], Number]] = {
    DataType.Double: float,
    DataType.Float: _as_float32,
    DataType.Int: _as_int64,
}


class ScalarProgram:
    """Computes `results` from the values of `inputs`, and remembers its last answer."""

    def __init__(self, results: Sequence[Scalar]) -> None:
        self._results = results
        involved = [*results, *(value for op in operations_for(results) for value in op.inputs)]
        self.inputs = [
            value
            for value in dict.fromkeys(involved)
            if isinstance(value, Scalar) and value.definition is None and value.constant is None
        ]
        codes = ("d" if s.dtype.is_floating else _CODES.get(s.dtype, "q") for s in self.inputs)
        self._pack = struct.Struct("".join(codes)).pack  # unlike ==, it tells 0.0 from -0.0
        self._last: tuple[bytes | None, list[Number]] = (None, [])
        self._in_python = _in_python(self.inputs, results) or self._in_numpy

    def run(self, *numbers: Number) -> list[Number]:
        try:
            key = self._pack(*numbers)
        except (struct.error, OverflowError):
            raise InputError(f"a number among {list(numbers)} does not fit in 64 bits") from None
        last = self._last
        if last[0] != key:
            try:
                values = self._in_python(*numbers)
            except (ArithmeticError, ValueError):
                values = self._in_numpy(*numbers)
            last = self._last = (key, values)
        return last[1]

    def _in_numpy(self, *numbers: Number) -> list[Number]:
        values = evaluate_values(self._results, dict(zip(self.inputs, numbers, strict=True)))
        return [value.item() for value in values]


def _in_python(
    inputs: Sequence[Scalar], results: Sequence[Scalar]
) -> Callable[..., list[Number]] | None:
    """The program as a function, unless it has an op or a type that Python's numbers lack."""
    names: dict[Value, str] = {value: f"s{place}" for place, value in enumerate(inputs)}
    scope: dict[str, object] = _ON_FLOATS | {f"as_{t.name}": f for t, f in _ROUNDINGS.items()}
    lines = [f"def run({', '.join(names.values())}):"]

    def spell(value: Value) -> str:
        if value not in names:
            names[value] = f"s{len(names)}"
            if value.definition is None:
                scope[names[value]] = evaluate_scalar(value)
        return names[value]

    steps: list[tuple[Value, str]] = [(value, spell(value)) for value in inputs]
    for op in operations_for(results):
        if op.name not in (_ON_FLOATS if op.output.dtype.is_floating else _ON_INTEGERS):
            return None
        steps.append((op.output, f"{op.name}({', '.join(map(spell, op.inputs))})"))
    if any(value.dtype not in _ROUNDINGS for value, _ in steps):
        return None
    lines += [f"{spell(value)} = as_{value.dtype.name}({text})" for value, text in steps]
    lines.append(f"return [{', '.join(map(spell, results))}]")
    exec(compile("\n    ".join(lines), "<fusetune scalars>", "exec"), scope)
    run = scope["run"]
    assert callable(run)
    return run
