"""Gives PyTorch symbolic numbers for a trace's sizes and float arguments, and takes its guards."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from compiler.frontend.torch_backend.symbols import UNKNOWN, Bindings, TracedNumber
from compiler.frontend.traced import Traced
from compiler.frontend.traced.stand_in import current_trace
from compiler.frontend.varying import Varying, as_number
from compiler.ir.sizes import equal, example, plain
from compiler.ir.symbols import Formula, Symbol, symbols_of
from compiler.runtime.autograd.sizes import evaluated


class Symbolic:
    def __init__(self) -> None:
        self.environment, self._bindings = ShapeEnv(), Bindings([])
        self._sizes: dict[str, torch.SymInt] = {}
        self._floats: dict[sympy.Expr, Traced] = {}
        self._adopted = 0  # of the environment's guards

    def size(self, size: int) -> Any:
        """One of our sizes for PyTorch."""
        for name in symbols_of(size) - self._sizes.keys():
            value = example(Formula.of(Symbol(name)))
            symbol = self.environment.create_symbol(value, ConstantSource(name), DimDynamic.DYNAMIC)
            self._sizes[name] = self.environment.create_symintnode(symbol, hint=value)
            self._bindings.bind(symbol, name, value)
        return evaluated(size, self._sizes)

    def number(self, number: Traced | Varying, keeps_floats: bool) -> Any:
        """A number for PyTorch. Any that is neither a size nor a float is fixed at its value."""
        if isinstance(number, Varying):
            return as_number(number) if number._formula is None else self.size(number._formula)
        if not (keeps_floats and number.dtype.is_floating):
            return number._value().item()
        trace = current_trace()
        fixed = set(trace.fixed)
        value, trace.fixed = number._value().item(), fixed  # an example, which fixes nothing yet
        source = ConstantSource(f"f{len(self._floats)}")
        symbol = self.environment.create_unspecified_symbol(value, source, DimDynamic.DYNAMIC)
        self._floats[symbol] = number
        return self.environment.create_symfloatnode(symbol, hint=value)

    def ours(self, number: Any) -> Any:
        """One of PyTorch's numbers as a size, as the stand-in that it came from, or as it is."""
        if isinstance(number, torch.SymFloat):
            return (
                self._floats[number.node.expr]
                if number.node.expr in self._floats
                else float(number)
            )
        if not isinstance(number, torch.SymInt):
            return number
        size = self._bindings.value(TracedNumber.of(number))
        return int(number) if size is UNKNOWN else plain(size)

    def adopt_guards(self) -> None:
        """Records as our own all that PyTorch has assumed since the last time."""
        guards = self.environment.guards
        new, self._adopted = guards[self._adopted :], len(guards)
        for condition in (
            each for guard in new for each in guard.expr.atoms(sympy.Rel) or [guard.expr]
        ):
            self._adopt(condition)

    def _adopt(self, condition: sympy.Basic) -> None:
        for symbol in condition.free_symbols & self._floats.keys():
            self._floats[symbol]._value()
        sides = condition.args if isinstance(condition, sympy.Rel) else ()
        if (
            sides
            and all(each.is_integer for each in sides)
            and condition.free_symbols.isdisjoint(self._floats)
        ):
            a, b = (self._bindings.value(TracedNumber(int, each)) for each in sides)
            # Each of these records its outcome, which is the one that PyTorch saw.
            if isinstance(condition, sympy.Eq | sympy.Ne):
                equal(a, b)
            else:
                bool(a >= b if isinstance(condition, sympy.Ge | sympy.Lt) else a <= b)
            return
        for symbol in condition.free_symbols - self._floats.keys():
            int(self._bindings.value(TracedNumber(int, symbol)))
