"""Maps Dynamo's symbols to ours, and so each size of a trace to a formula."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import fx

from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.ir.sizes import dynamic, plain
from compiler.ir.symbols import Formula, Symbol, symbols_of
from compiler.nested import Nested

NUMBERS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
UNKNOWN = object()
# The functions of ints in Dynamo's expressions, by the names of their classes.
_FUNCTIONS: dict[str, Callable[..., int]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Identity": lambda size: size,
    "Max": max,
    "Min": min,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural"), lambda base, power: math.prod([base] * power)),
}
_FINEST = 2**10  # the largest denominator of a float by which multiplying a size is surely exact


@dataclass(frozen=True)
class Geometry:
    """A plain tensor's dtype, device, sizes and place in its storage."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> Geometry:
        layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return Geometry(tensor.dtype, tensor.device, *layout)

    @property
    def spec(self) -> ArraySpec | None:
        """Its type, sizes and strides, or None if it has a dtype that we lack."""
        dtype = DataType.named(self.dtype)
        return dtype and ArraySpec(dtype, self.shape, self.strides)


@dataclass(frozen=True)
class TracedNumber:
    """A number that Dynamo has as symbolic."""

    kind: type  # int, float or bool
    expression: sympy.Expr

    @staticmethod
    def of(number: Nested) -> Nested:
        """One of the `NUMBERS` as its expression. A plain int stays as it is."""
        kind = NUMBERS.get(type(number))
        return TracedNumber(kind, number.node.expr) if kind else number


@dataclass(frozen=True)
class TracedTensor:
    """What a trace knows of a plain tensor. Each number is an int or a `TracedNumber`."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[Nested, ...]
    strides: tuple[Nested, ...]
    offset: Nested

    @staticmethod
    def of(fake: torch.Tensor) -> TracedTensor:
        shape, strides = (tuple(map(TracedNumber.of, each)) for each in (fake.shape, fake.stride()))
        offset = TracedNumber.of(fake.storage_offset())
        return TracedTensor(fake.dtype, fake.device, shape, strides, offset)


def is_plain(tensor: Nested) -> bool:
    """Whether it is an ordinary strided tensor, whose memory holds its values as they are."""
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj() or tensor.is_quantized)
    )


def sizing_symbols(nodes: Iterable[fx.Node]) -> set[sympy.Symbol]:
    """The symbols in the sizes, strides and offsets of these nodes' tensors."""
    return symbols_in([node.meta.get("val") for node in nodes], with_numbers=False)


def symbols_in(traced: Nested, with_numbers: bool) -> set[sympy.Symbol]:
    if isinstance(traced, tuple | list):
        return set().union(*(symbols_in(each, with_numbers) for each in traced))
    if is_plain(traced):
        return symbols_in((*traced.shape, *traced.stride(), traced.storage_offset()), True)
    return traced.node.expr.free_symbols if with_numbers and type(traced) in NUMBERS else set()


class Bindings:
    """The formulas for a trace's sizes, in the calls that are like one.

    A symbol that is 0 or 1 in that call is a constant. `sizes` has the values of the others.
    Those that are equal become one, such as the length of each layer's cache. The layers are then
    equal, and are planned once.
    """

    def __init__(self, arguments: Sequence[tuple[Nested, Nested]]) -> None:
        """Takes pairs of a traced argument and the real one, which is an int or a `Geometry`."""
        self.sizes: dict[str, int] = {}
        self._bound: dict[sympy.Expr, int] = {}
        self._examples: dict[sympy.Expr, sympy.Integer] = {}
        self._convert = functools.cache(self._converted)
        tensors = [(a, b) for a, b in arguments if type(a) is TracedTensor and type(b) is Geometry]
        sizes = [pair for pair in arguments if type(pair[0]) is TracedNumber]
        sizes += (pair for a, b in tensors for pair in zip(a.shape, b.shape, strict=False))
        strides = [pair for a, b in tensors for pair in zip(a.strides, b.strides, strict=False)]
        sizes, strides = (_expressions(each) for each in (sizes, strides))
        # Sizes come before strides, which a saved tensor need not have kept. A size such as
        # `s0*s1` gets a symbol of its own, if no argument gives its parts.
        bare = (pair for pair in (*sizes, *strides) if pair[0].is_Symbol)
        for expression, value in (*bare, *sizes):
            if not self._knows(expression):
                self._bind(expression, value)
        # Views need only the differences of offsets, in which a symbol that no call gives cancels.
        offsets = _expressions([(traced.offset, 0) for traced, _ in tensors])
        for symbol in {each for offset, _ in offsets for each in offset.free_symbols}:
            self._bound.setdefault(symbol, Formula.of(Symbol(f"k_{symbol}")))
            self._examples.setdefault(symbol, sympy.Integer(0))

    def bind(self, expression: sympy.Expr, name: str, value: int) -> None:
        """Makes an expression stand for one of our symbols, which has this value in the call."""
        self._bound[expression] = Formula.of(Symbol(name))
        self.sizes[name], self._examples[expression] = value, sympy.Integer(value)

    def _bind(self, expression: sympy.Expr, value: int) -> None:
        self._bound[expression], self._examples[expression] = value, sympy.Integer(value)
        if value not in (0, 1):
            fresh = f"{'s' if value > 0 else 'k'}{len(self.sizes)}"
            name = next((each for each, own in self.sizes.items() if own == value), fresh)
            self.bind(expression, name, value)

    def _knows(self, expression: sympy.Expr) -> bool:
        return not expression.xreplace(self._examples).free_symbols

    def value(self, traced: Nested) -> Nested:
        """A traced number as a size or a constant, or `UNKNOWN` if only running the graph gives it.

        An int that Dynamo has as symbolic is never static, so that its other values share kernels.
        """
        if type(traced) is not TracedNumber:
            return traced
        if traced.kind is int:
            size = self._convert(traced.expression)
            return (
                UNKNOWN if size is None or symbols_of(size) - self.sizes.keys() else dynamic(size)
            )
        return UNKNOWN if traced.expression.free_symbols else traced.kind(traced.expression)

    def geometry(self, traced: Nested) -> Geometry | None:
        if type(traced) is not TracedTensor:
            return None
        values, offset = [*map(self.value, (*traced.shape, *traced.strides))], traced.offset
        offset = self._convert(offset.expression) if type(offset) is TracedNumber else offset
        if offset is None or any(each is UNKNOWN for each in values):
            return None
        *sizes, offset = map(plain, (*values, offset))
        rank = len(traced.shape)
        shape = tuple(size if size >= 2 else int(size) for size in sizes[:rank])
        return Geometry(traced.dtype, traced.device, shape, tuple(sizes[rank:]), offset)

    def _converted(self, expression: sympy.Expr) -> int | None:
        """An integer expression as a size. If no formula can follow it, its symbols are fixed."""
        if expression in self._bound:
            return self._bound[expression]
        if expression.is_Integer:
            return int(expression)
        if not self._knows(expression):
            return None
        name, operands = type(expression).__name__, expression.args
        if name in _FUNCTIONS and all(each.is_integer for each in operands):
            sizes = list(map(self._convert, operands))
            if None not in sizes:
                return _FUNCTIONS[name](*sizes)
        if name in ("FloorToInt", "CeilToInt", "TruncToInt") and (
            ratio := self._ratio(operands[0])
        ):
            above, below = ratio
            if above >= 0 and below > 0:
                return (above + (below - 1) * (name == "CeilToInt")) // below
        for known, size in self._bound.items():
            if known.free_symbols & expression.free_symbols:
                int(size)  # which records the guard
        return int(expression.xreplace(self._examples))

    def _ratio(self, expression: sympy.Expr) -> tuple[int, int] | None:
        """A float expression as a quotient of sizes, if that rounds to the same int."""
        name, operands = type(expression).__name__, expression.args
        if expression.is_integer:
            return None if (size := self._convert(expression)) is None else (size, 1)
        if expression.is_Float:
            above, below = float(expression).as_integer_ratio()
            return (above, below) if below <= _FINEST else None
        parts = [self._ratio(each) for each in operands]
        match name, parts:
            case "ToFloat", [ratio]:
                return ratio
            case "IntTrueDiv" | "FloatTrueDiv", [(a, 1), (b, 1)]:
                return a, b
            case "Mul", [(a, b), (c, 1)] if operands[0].is_Float:
                return a * c, b
        return None


def _expressions(pairs: Sequence[tuple[Nested, int]]) -> list[tuple[sympy.Expr, int]]:
    return [(size.expression, value) for size, value in pairs if type(size) is TracedNumber]
