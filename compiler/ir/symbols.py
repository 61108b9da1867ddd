"""The three kinds of size: a plain int, a `Dynamic` one, and a `Formula` over symbols.

| kind | is the same | in a kernel, is |
| --- | --- | --- |
| `int` | in every launch of the kernel | a literal |
| `Dynamic` | in every call of the plan | an argument, so that other plans share the kernel |
| `Formula` | only as a formula, such as `768*s0` | an argument, which each call computes |

A `Formula` stands wherever an int does. `==` asks whether two sizes are the same formula, and so
equal in every call, and `%` gives 0 only if every call would. An order, such as `<`, that the
symbols' bounds do not decide is decided by the call that is being planned, and recorded as a guard.
So is `int()`, whose guard admits only that one value.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from compiler.lazy import cached_property

if TYPE_CHECKING:
    from compiler.ir.guards import Guards

    _Number = int  # so that a size is annotated as an int, whichever kind it is
else:
    _Number = object

RECORDING: ContextVar[Guards | None] = ContextVar("recording", default=None)
Sizes: TypeAlias = Mapping[str, int]  # a value for each symbol, by its name
_remembered = functools.lru_cache(maxsize=2**14)


def _contagious(operation: Callable[[int, int], int]) -> Callable[[int, int], int]:
    """Makes an arithmetic method of `Dynamic`, whose result is `Dynamic` in turn."""

    def method(self: int, other: int) -> int:
        if not isinstance(other, int):
            return NotImplemented
        return Dynamic(operation(int(self), int(other)))

    return method


class Dynamic(int):
    """A size or stride that is fixed for one plan, but is an argument of the kernel.

    Whatever is computed from one is dynamic too. Code generation may look at its value, to see that
    it is a multiple of 8, say. Two plans share a kernel if its source comes out the same.
    """

    __add__ = __radd__ = _contagious(operator.add)
    __mul__ = __rmul__ = _contagious(operator.mul)
    __sub__ = _contagious(operator.sub)
    __rsub__ = _contagious(lambda self, other: other - self)
    __floordiv__ = _contagious(operator.floordiv)
    __rfloordiv__ = _contagious(lambda self, other: other // self)

    def __neg__(self) -> int:
        return self * -1


@dataclass(frozen=True)
class Symbol:
    """A number that each call gives, divided by `step`, of which it is a positive multiple.

    A name that starts with `s` is for a size or a stride. That is at least 2, since a plan for 0 or
    1 has it as a constant. A name that starts with `k` is for any int, such as a pad's width.
    """

    name: str
    step: int = 1  # a power of two
    most = math.inf

    @property
    def least(self) -> float:
        return 1 if self.step > 1 else 2 if self.name.startswith("s") else -math.inf

    def __str__(self) -> str:
        """Its value in Python. Sizes compare by their text, so this is not a floor division's."""
        return self.name if self.step == 1 else f"({self.name}>>{self.step.bit_length() - 1})"

    @property
    def symbols(self) -> frozenset[str]:
        return frozenset([self.name])


@dataclass(frozen=True)
class Applied:
    """A function of sizes that no polynomial gives, such as a floor division, with its bounds."""

    function: Callable[..., int]
    operands: tuple[int, ...]
    least: float = -math.inf
    most: float = math.inf

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        if self.function is not operator.floordiv:
            return f"{self.function.__name__}({', '.join(map(repr, self.operands))})"
        texts = map(repr, self.operands)
        return "({}//{})".format(*(each if each.isalnum() else f"({each})" for each in texts))

    @property
    def symbols(self) -> frozenset[str]:
        return symbols_of(*self.operands)


Atom: TypeAlias = Symbol | Applied
Monomial: TypeAlias = tuple[Atom, ...]  # a product, in the order of the atoms' text
Terms: TypeAlias = dict[Monomial, int]


def _arithmetic(operation: Callable[[int, int], int], reflected: bool = False) -> Any:
    """Makes an arithmetic method of `Formula`. With a float, it records a guard on the value."""

    def method(self: int, other: object) -> object:
        if isinstance(other, float):
            self = int(self)
        elif not isinstance(other, int | Formula):
            return NotImplemented
        operands: tuple[Any, Any] = (other, self) if reflected else (self, other)
        return _ON_FLOATS[operation](*operands) if type(self) is int else operation(*operands)

    return method


class Formula(_Number):
    """A polynomial with integer coefficients, in normal form, that is not just a constant."""

    terms: Terms
    symbols: frozenset[str]
    _text: str

    @staticmethod
    def of(atom: Atom) -> int:
        return _polynomial({(atom,): 1})

    def __reduce__(self) -> tuple[Callable[[Terms], int], tuple[Terms]]:
        return _polynomial, (self.terms,)

    def __repr__(self) -> str:
        return self._text

    def __str__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        """Its value in the call that is being planned, as a message should give it."""
        guards = RECORDING.get()
        return format(guards.example(self), spec) if guards else self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __lt__(self, other: float) -> bool:
        return not self >= other

    def __gt__(self, other: float) -> bool:
        return not self <= other

    def __ge__(self, other: float) -> bool:
        if isinstance(other, float):
            return other < 0 if math.isinf(other) else self >= math.ceil(other)
        return _is_nonnegative(self - other)

    def __le__(self, other: float) -> bool:
        return -self >= -other

    def __index__(self) -> int:
        return recording(self).fix(self) if self.symbols else int(value_at(self, {}))

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __truediv__(self, other: float) -> float:
        return int(self) / other

    def __rtruediv__(self, other: float) -> float:
        return other / int(self)

    @cached_property
    def least(self) -> float:
        """A lower bound, found by writing each atom as its own bound plus something not negative.

        That shows that `s0*s1 - s0` is at least 2, which the bounds of its two terms do not.
        """
        above: Counter[Monomial] = Counter()
        for monomial, coefficient in self.terms.items():
            if any(atom.least == -math.inf for atom in monomial):
                return -math.inf
            for stays in itertools.product((True, False), repeat=len(monomial)):
                bounds = (int(a.least) for a, own in zip(monomial, stays, strict=True) if not own)
                above[*itertools.compress(monomial, stays),] += coefficient * math.prod(bounds)
        total: float = above.pop((), 0)
        for monomial, coefficient in above.items():
            ranges = [atom.most - atom.least for atom in monomial]
            total += coefficient * math.prod(ranges) if coefficient < 0 and all(ranges) else 0
        return total


def _polynomial(terms: Terms) -> int:
    """The size with these terms, which is `Dynamic` if they come to a constant."""
    if not any(terms[monomial] for monomial in terms if monomial):
        return Dynamic(terms.get((), 0))
    formula = Formula()
    formula.terms = {m: terms[m] for m in sorted(terms, key=_rank) if terms[m]}
    formula.symbols = frozenset(s for m in formula.terms for atom in m for s in atom.symbols)
    formula._text = spell(formula, str)
    return formula


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    """A sort key that puts the highest degree first."""
    return -len(monomial), list(map(str, monomial))


def spell(formula: Formula, name: Callable[[Atom], str]) -> str:
    """A formula as a Python expression, in which `name` gives each atom."""
    parts = []
    for monomial, coefficient in formula.terms.items():
        factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
        parts.append(
            f"{'-' if coefficient < 0 else '+'} {'*'.join([*factors, *map(name, monomial)])}"
        )
    text = " ".join(parts)
    return text[2:] if text[0] == "+" else f"-{text[2:]}"


def terms_of(size: int) -> Terms:
    return size.terms if isinstance(size, Formula) else {(): int(size)}


def symbols_of(*sizes: int) -> frozenset[str]:
    return frozenset[str]().union(*(each.symbols for each in sizes if isinstance(each, Formula)))


def bounds_of(size: int) -> tuple[float, float]:
    """Numbers that a size lies between in every call."""
    if not isinstance(size, Formula):
        return int(size), int(size)
    negated = -size
    assert isinstance(negated, Formula)
    return size.least, -negated.least


def recording(size: int) -> Guards:
    """The guards that a question about `size` is to be recorded in."""
    if (guards := RECORDING.get()) is None:
        raise AssertionError(f"{size!r} differs between calls, and no call is being planned")
    return guards


def _is_nonnegative(size: int) -> bool:
    least, most = bounds_of(size)
    return least >= 0 or (most >= 0 and recording(size).is_nonnegative(size))


@_remembered
def _sum(a: int, b: int) -> int:
    terms = dict(terms_of(a))
    for monomial, coefficient in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + coefficient
    return _polynomial(terms)


def _difference(a: int, b: int) -> int:
    return _sum(a, -b)


@_remembered
def _product(a: int, b: int) -> int:
    terms: Counter[Monomial] = Counter()
    for (left, c), (right, d) in itertools.product(terms_of(a).items(), terms_of(b).items()):
        terms[*sorted(left + right, key=str),] += c * d
    return _polynomial(terms)


@_remembered
def _quotient(dividend: int, divisor: int) -> int:
    """`dividend // divisor`, with all that divides exactly taken out of the floor division."""
    if not isinstance(divisor, Formula) and divisor < 0:
        return _quotient(-dividend, -divisor)
    whole, rest = _long_division(dividend, divisor)
    if rest == 0:
        return whole
    if isinstance(divisor, Formula):
        return whole + _floor(rest, divisor)
    if not isinstance(rest, Formula):
        return whole + rest // divisor
    # (4*s0 + 7) // 8 is (s0 + 1) // 2, and (s0//8 + 3) // 4 is (s0 + 24) // 32.
    carried, constant = divmod(rest.terms.get((), 0), int(divisor))
    common = math.gcd(divisor, *(c for monomial, c in rest.terms.items() if monomial))
    terms = {monomial: c // common for monomial, c in rest.terms.items() if monomial}
    whole, constant, divisor = whole + carried, constant // common, int(divisor) // common
    match list(terms.items()):
        case [((Applied(operator.floordiv, (inner, int(by))),), 1)]:
            return whole + (inner + constant * by) // (by * divisor)
    return whole + _floor(_polynomial(terms | {(): constant}), divisor)


def _long_division(dividend: int, divisor: int) -> tuple[int, int]:
    """A quotient, and a rest of which the divisor's leading term divides no term."""
    (leading, factor), whole = next(iter(terms_of(divisor).items())), 0
    while True:
        for monomial, coefficient in terms_of(dividend).items():
            if coefficient and not coefficient % factor and Counter(leading) <= Counter(monomial):
                others = (Counter(monomial) - Counter(leading)).elements()
                part = _polynomial({(*others,): coefficient // factor})
                whole, dividend = whole + part, dividend - part * divisor
                break
        else:
            return whole, dividend


def _floor(dividend: int, divisor: int) -> int:
    least, most, by = -math.inf, math.inf, bounds_of(divisor)
    if by[0] >= 1:
        least, most = (
            _bound_of_quotient(f, n, by)
            for f, n in zip((min, max), bounds_of(dividend), strict=True)
        )
    if least == most and symbols_of(dividend, divisor):
        return Dynamic(least)
    return Formula.of(Applied(operator.floordiv, (dividend, divisor), least, most))


def _bound_of_quotient(
    extreme: Callable[..., float], dividend: float, divisors: tuple[float, float]
) -> float:
    return dividend if math.isinf(dividend) else int(extreme(dividend // each for each in divisors))


def _remainder(dividend: int, divisor: int) -> int:
    return dividend - dividend // divisor * divisor


_ON_FLOATS: dict[Callable[[int, int], int], Callable[[Any, Any], Any]] = {
    _sum: operator.add,
    _difference: operator.sub,
    _product: operator.mul,
    _quotient: operator.floordiv,
    _remainder: operator.mod,
}
for _operation, _plain in _ON_FLOATS.items():
    setattr(Formula, f"__{_plain.__name__}__", _arithmetic(_operation))
    setattr(Formula, f"__r{_plain.__name__}__", _arithmetic(_operation, reflected=True))


def applied(function: Callable[..., int], *operands: int) -> int:
    """`function(*operands)`, which each call computes anew if an operand has symbols."""
    if function is operator.floordiv:
        return operands[0] // operands[1]
    if not symbols_of(*operands):
        return function(*map(int, operands))
    if function not in (min, max):
        return Formula.of(Applied(function, operands))
    a, b = operands
    least, most = bounds_of(a - b)
    if least >= 0 or most <= 0:
        return a if (least >= 0) == (function is max) else b
    least, most = map(function, bounds_of(a), bounds_of(b))
    return Formula.of(Applied(function, (*sorted(operands, key=repr),), least, most))


def value_at(size: int, sizes: Sizes) -> int:
    """A size, with each symbol that `sizes` names replaced by its number or formula there."""

    def value(atom: Atom) -> int:
        if isinstance(atom, Applied):
            return applied(atom.function, *(value_at(each, sizes) for each in atom.operands))
        return sizes[atom.name] // atom.step if atom.name in sizes else Formula.of(atom)

    if not isinstance(size, Formula):
        return size
    return sum(c * math.prod(map(value, monomial)) for monomial, c in size.terms.items())
