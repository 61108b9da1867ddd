"""What `x.shape[i]` gives in a fused function, for a size that varies between calls."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.frontend.disguise import Disguised
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Value
from compiler.ir.operations import apply, cast, constant, size_scalar
from compiler.ir.sizes import equal, example, is_size, is_symbolic, plain
from compiler.ir.symbols import RECORDING

_Operation = Callable[..., Any]


class Varying(Disguised):
    """A number that is computed from sizes that vary, and passes for an int or a float.

    Arithmetic keeps it symbolic. A comparison records a guard on its outcome. Any other use gets
    the plain number, and records a guard on the sizes that it came from.

    One that outlives its trace, in a list, a cache or an exception, is from then on the number that
    it was in that call. Its symbols would mean other sizes in another trace.
    """

    def __init__(self, operation: _Operation | None, *operands: Any) -> None:
        """Takes an operation that gives a float and its operands, or else None and a formula."""
        self._operation, self._operands = operation, operands
        self._real_class = float if operation else int
        self._guards = RECORDING.get()  # those of its trace

    @property
    def _formula(self) -> int | None:
        """Its value as a size, or None if it is a float."""
        if self._operation:
            return None
        size: int = self._operands[0]
        if self._guards and self._guards is not RECORDING.get():
            with self._guards.recording():  # a guard, in case its trace goes on in another thread
                return int(size)
        return size

    def _scalar(self) -> Value:
        """The number as a run-time scalar of the graph."""
        if (size := self._formula) is not None:
            return size_scalar(size)
        assert self._operation
        scalars = (n._scalar() if isinstance(n, Varying) else constant(n) for n in self._operands)
        wide = [cast(each, DataType.Double) for each in scalars]
        return apply(self._operation.__name__, wide, DataType.Double)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.array(as_number(self), *args)

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[Any]]:
        """Makes a copy or a pickle of it the plain number."""
        return self._real_class, (as_number(self),)

    def _spelled(self, name: str) -> Any:
        return getattr(as_number(self), name)


def varying(size: int) -> Any:
    """A size as the user's code gets it."""
    return Varying(None, size) if is_symbolic(size) else size


def as_number(number: Any) -> Any:
    """The plain number for a `Varying` one, which fixes its sizes. Anything else stays as it is."""
    if not isinstance(number, Varying):
        return number
    if (size := number._formula) is not None:
        return int(size)
    assert number._operation
    return number._operation(*map(as_number, number._operands))


def _on_formulas(operation: _Operation, *sizes: int) -> Any:
    """The result of an operation on ints as a formula or a bool, or None if it has no formula."""
    a, b = sizes[0], sizes[-1]
    if operation in (operator.eq, operator.ne):
        return equal(a, b) == (operation is operator.eq)
    if operation in (operator.lt, operator.le, operator.gt, operator.ge):
        return operation(a, b)
    if operation in (operator.add, operator.sub, operator.mul, operator.neg, operator.pos, abs):
        return varying(a if operation is operator.pos else operation(*sizes))
    if operation in (operator.floordiv, operator.mod, divmod) and b > 0:
        both = varying(a // b), varying(a % b)
        return both if operation is divmod else both[operation is operator.mod]
    if operation is operator.pow and not is_symbolic(b) and 0 <= b <= 4:
        return varying(math.prod([a] * plain(b)))
    return not equal(a, 0) if operation is bool else None


def _gives_a_float(operation: _Operation, numbers: list[Any]) -> bool:
    """Whether the graph can follow an operation: it gives a float, and raises in no call.

    `numbers` has None for a float that varies.
    """
    if any(is_size(each) and abs(example(each)) >= 2**63 for each in numbers):
        return False  # the graph's ints have 64 bits
    if operation is operator.pow:
        return not is_size(numbers[1]) and numbers[0] is not None and bool(numbers[0] > 0)
    if operation is operator.truediv:
        return numbers[1] is not None and bool(numbers[1] > 0)
    return operation in (operator.add, operator.sub, operator.mul)


def _apply(operation: _Operation, *operands: Any) -> Any:
    if not all(isinstance(each, Varying | int | float) for each in operands):
        if any(isinstance(each, Disguised) and not isinstance(each, Varying) for each in operands):
            return NotImplemented  # an op on a traced array or number
        return operation(*map(as_number, operands))
    sizes: list[Any] = [each._formula if isinstance(each, Varying) else each for each in operands]
    if len(sizes) > 2:  # only pow(a, b, modulus) has so many
        return pow(*map(as_number, operands))
    if all(map(is_size, sizes)) and (result := _on_formulas(operation, *sizes)) is not None:
        return result
    if _gives_a_float(operation, sizes):
        return Varying(operation, *operands)
    return operation(*map(as_number, operands))


def _reflected(operation: _Operation, self: Varying, other: Any) -> Any:
    return _apply(operation, other, self)


def _method(function: Callable[..., Any], operation: _Operation) -> Callable[..., Any]:
    return lambda *operands: function(operation, *operands)


_BINARY = "add sub mul truediv floordiv mod pow lshift rshift and or xor"
for _name in _BINARY.split():
    setattr(Varying, f"__{_name}__", _method(_apply, getattr(operator, f"__{_name}__")))
    setattr(Varying, f"__r{_name}__", _method(_reflected, getattr(operator, f"__{_name}__")))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "invert", "index"):
    setattr(Varying, f"__{_name}__", _method(_apply, getattr(operator, _name)))
_BUILT_IN: tuple[_Operation, ...] = (
    abs,
    bool,
    int,
    float,
    complex,
    hash,
    repr,
    str,
    format,
    round,
    divmod,
)
_ROUNDINGS: tuple[_Operation, ...] = (math.floor, math.ceil, math.trunc)
for _function in _BUILT_IN + _ROUNDINGS:
    setattr(Varying, f"__{_function.__name__}__", _method(_apply, _function))
Varying.__rdivmod__ = _method(_reflected, divmod)  # type: ignore[attr-defined]
