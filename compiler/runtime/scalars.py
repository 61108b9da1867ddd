"""Computes a call's run-time scalars on the CPU, so that no thread repeats that arithmetic."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from compiler.errors import InputError
from compiler.ir.dtypes import DataType, Number
from compiler.ir.evaluate import evaluate_values
from compiler.ir.graph import Scalar, operations_for

_CODES = {DataType.Bool: "?", DataType.UInt64: "Q"}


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

    def run(self, *numbers: Number) -> list[Number]:
        try:
            key = self._pack(*numbers)
        except (struct.error, OverflowError):
            raise InputError(f"a number among {list(numbers)} does not fit in 64 bits") from None
        last = self._last
        if last[0] != key:
            values = evaluate_values(self._results, dict(zip(self.inputs, numbers, strict=True)))
            last = self._last = (key, [value.item() for value in values])
        return last[1]
