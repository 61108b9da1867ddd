"""Writes down a definition's calls as they are made, as Python that would make them again."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Fusion, Tensor, Value
from compiler.runtime.arrays import as_dtype


class Named:
    """A value of one definition, which its script has a name for."""

    def __init__(self, script: Script, value: Value) -> None:
        self._script, self._value = script, value


class Function:
    """An op's argument that is code. It has a name once it has been called."""

    name: str


class Script:
    """One definition's graph, and its text."""

    def __init__(self) -> None:
        self.fusion = Fusion()
        self._lines: list[str] = []
        self._names: dict[Value, str] = {}
        self._staged: set[Value] = set()
        self._count = 0
        self.depth = 0  # how many nested functions are being written down

    def __str__(self) -> str:
        heading = "def nvfuser_fusion(fd : FusionDefinition) -> None :"
        return "\n    ".join([heading, *(self._lines or ["pass"])]) + "\n"

    def record(
        self, call: str, args: Sequence[object], kwargs: Mapping[str, object], result: object = None
    ) -> None:
        """Writes the line `result = fd.call(arguments)`, with a fresh name for each result."""
        arguments = [*map(self._spell, args), *(f"{k}={self._spell(v)}" for k, v in kwargs.items())]
        target = ""
        if isinstance(result, Sequence):
            names = ("_" if each is None else self._name(each) for each in result)
            target = f"[{', '.join(names)}] = "
        elif result is not None:
            target = f"{self._name(result)} = "
        self._write(f"{target}fd.{call}({', '.join(arguments)})")

    @contextmanager
    def function(self, function: Function, parameters: Sequence[Named]) -> Iterator[list[object]]:
        """Writes the calls within this block as a `def`. Append its result to the yielded list."""
        names, start, results = dict(self._names), len(self._lines), list[object]()
        function.name, self._count = f"f{self._count}", self._count + 1
        self._write(f"def {function.name}({', '.join(map(self._name, parameters))}):")
        self.depth += 1
        try:
            yield results
            self._write(f"return {self._spell(results[0])}")
        except BaseException:
            del self._lines[start:]
            raise
        finally:
            self._names, self.depth = names, self.depth - 1

    def alias(self, staged: Value, original: Value) -> None:
        """Gives a tensor that a schedule adds its original's name, since no schedule is written."""
        self._names[staged] = self._names[original]
        self._staged.add(staged)

    def record_order(self, tensor: Tensor) -> None:
        """Writes down a tensor's allocation domain.

        Unlike the rest of a schedule, that shows in an output's strides.
        """
        if tensor.order and tensor in self._names and tensor not in self._staged:
            name = self._names[tensor]
            places = [tensor.logical.index(tensor.axes[place]) for place in tensor.order]
            axes = f"[{name}.get_logical_domain()[n] for n in {places}]"
            self._write(f"{name}.set_allocation_domain({axes}, True)")

    def _write(self, line: str) -> None:
        self._lines.append("    " * self.depth + line)

    def _name(self, handle: object) -> str:
        assert isinstance(handle, Named)
        name = f"{'T' if isinstance(handle._value, Tensor) else 'S'}{self._count}"
        self._names[handle._value], self._count = name, self._count + 1
        return name

    def _spell(self, argument: object) -> str:
        argument = argument.item() if isinstance(argument, np.generic) else argument
        if argument is None or isinstance(argument, Number):
            return "None" if argument is None else spell_number(argument)
        if isinstance(argument, str):
            return str.__repr__(argument)
        if isinstance(argument, Sequence | np.ndarray):
            return f"[{', '.join(map(self._spell, argument))}]"
        if isinstance(argument, Function):
            return argument.name
        if isinstance(argument, Named):
            return self._names[argument._value]
        return (
            f"DataType.{(argument if isinstance(argument, DataType) else as_dtype(argument)).name}"
        )


def spell_number(number: Number) -> str:
    if isinstance(number, complex):
        return f"complex({spell_number(number.real)}, {spell_number(number.imag)})"
    if isinstance(number, float):
        return repr(float(number)) if math.isfinite(number) else f'float("{float(number)}")'
    return repr(number if isinstance(number, bool) else int(number))
