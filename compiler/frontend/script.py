"""Writes down a definition's calls as they are made, as Python that would make them again."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from compiler.ir.graph import Fusion, Tensor, Value
from compiler.runtime.libraries import as_dtype


class Named:
    """A value of one definition, which its script has a name for."""

    def __init__(self, script: Script, value: Value) -> None:
        self._script, self._value = script, value


class Script:
    """One definition's graph, and its text."""

    def __init__(self) -> None:
        self.fusion = Fusion()
        self._lines: list[str] = []
        self._names: dict[Value, str] = {}
        self._count = 0

    def __str__(self) -> str:
        heading = "def nvfuser_fusion(fd : FusionDefinition) -> None :"
        return "\n    ".join([heading, *(self._lines or ["pass"])]) + "\n"

    def record(
        self, call: str, args: Sequence[object], kwargs: Mapping[str, object], result: object = None
    ) -> None:
        arguments = [*map(self._spell, args), *(f"{k}={self._spell(v)}" for k, v in kwargs.items())]
        target = ""
        if isinstance(result, Sequence):
            target = f"[{', '.join(map(self._name, result))}] = "
        elif result is not None:
            target = f"{self._name(result)} = "
        self._lines.append(f"{target}fd.{call}({', '.join(arguments)})")

    def alias(self, staged: Value, original: Value) -> None:
        """A schedule is not written down, so a tensor that one adds goes by its original's name."""
        self._names[staged] = self._names[original]

    def _name(self, handle: object) -> str:
        assert isinstance(handle, Named)
        name = f"{'T' if isinstance(handle._value, Tensor) else 'S'}{self._count}"
        self._names[handle._value], self._count = name, self._count + 1
        return name

    def _spell(self, argument: object) -> str:
        argument = argument.item() if isinstance(argument, np.generic) else argument
        if isinstance(argument, bool | None):
            return repr(argument)
        if isinstance(argument, float):
            return (
                repr(float(argument)) if math.isfinite(argument) else f'float("{float(argument)}")'
            )
        if isinstance(argument, int):
            return repr(int(argument))
        if isinstance(argument, str):
            return str.__repr__(argument)
        if isinstance(argument, Sequence | np.ndarray):
            return f"[{', '.join(map(self._spell, argument))}]"
        if isinstance(argument, Named):
            return self._names[argument._value]
        return f"DataType.{as_dtype(argument).name}"
