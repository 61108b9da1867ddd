"""Goes between our formulas and PyTorch's symbolic ints."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from compiler.ir.array_spec import ArraySpec
from compiler.ir.symbols import Applied, Atom, Formula, Symbol
from compiler.runtime.arrays import as_dtype
from compiler.runtime.generalizing import strides_like

_FUNCTIONS: dict[object, Any] = {
    operator.floordiv: operator.floordiv,
    min: torch.sym_min,
    max: torch.sym_max,
}


def evaluated(size: int, values: Mapping[str, Any]) -> Any:
    """A size for these values of its symbols, which may be symbolic ints."""

    def value(atom: Atom) -> Any:
        if isinstance(atom, Applied):
            return _FUNCTIONS[atom.function](*(evaluated(each, values) for each in atom.operands))
        return values[atom.name]

    if not isinstance(size, Formula):
        return int(size)
    return sum(int(c) * math.prod(map(value, monomial)) for monomial, c in size.terms.items())


def hold(conditions: Iterable[int], values: Mapping[str, Any]) -> bool:
    """Whether some guards hold. Asking that of symbolic ints makes them PyTorch's guards too."""
    return all(evaluated(each, values) >= 0 for each in conditions)


def hint(number: Any) -> Any:
    """A number's value in the call that is being traced. Only one without any gets a guard."""
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return number
    kind = int if isinstance(number, torch.SymInt) else float
    return kind(number if number.node.hint is None else number.node.hint)


class Symbols:
    """Gives each of a traced call's symbolic ints a symbol of ours."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.examples: dict[str, int] = {}
        self._known: dict[object, int] = {}

    def size(self, number: Any, prefix: str = "s") -> int:
        if not isinstance(number, torch.SymInt) or number.node.expr.is_number:
            return int(number)
        if number.node.expr not in self._known:
            if prefix == "s" and number < 2:  # an axis of 0 or 1 has a plan of its own
                return int(number)
            name = f"{prefix}{len(self.values)}"
            self.values[name], self.examples[name] = number, hint(number)
            self._known[number.node.expr] = Formula.of(Symbol(name))
        return self._known[number.node.expr]

    def spec(self, tensor: torch.Tensor) -> ArraySpec:
        shape, strides = tuple(map(self.size, tensor.shape)), tuple(map(hint, tensor.stride()))
        found = strides_like(strides, shape, self.examples, lambda n: self.size(tensor.stride(n)))
        return ArraySpec(as_dtype(tensor.dtype), shape, found)
