"""Index arithmetic: sums of loop variables and quotients, with integer coefficients.

There is no remainder: `m % n` is `m - n * (m // n)`. So when merged axes are contiguous in memory,
`n * (m // n) + m % n` cancels to `m` by addition alone, and no division reaches the kernel.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property


def _contagious(operation: Callable[[int, int], int]) -> Callable[[int, int], int]:
    def method(self: int, other: int) -> int:
        if not isinstance(other, int):
            return NotImplemented
        return Dynamic(operation(int(self), int(other)))

    return method


class Dynamic(int):
    """A size or stride that is known now, but that the kernel takes as an argument.

    Whatever is computed from one is dynamic too. Code generation may look at its value, to see that
    it is a multiple of 8, say: a call with other sizes generates its source anew, and shares a
    kernel only if that source comes out the same.
    """

    __add__ = __radd__ = _contagious(operator.add)
    __mul__ = __rmul__ = _contagious(operator.mul)
    __sub__ = _contagious(operator.sub)
    __rsub__ = _contagious(lambda self, other: other - self)
    __floordiv__ = _contagious(operator.floordiv)
    __rfloordiv__ = _contagious(lambda self, other: other // self)

    def __neg__(self) -> int:
        return Dynamic(-int(self))


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


@dataclass(frozen=True)
class Variable:
    """A loop counter or a thread's coordinate, from 0 up to but not including `extent`."""

    name: str
    extent: int

    @property
    def maximum(self) -> int:
        return max(self.extent - 1, 0)


@dataclass(frozen=True)
class Quotient:
    """`dividend // divisor`. The dividend is never negative, so C's truncation is right too."""

    dividend: Index
    divisor: int

    @property
    def maximum(self) -> int:
        return self.dividend.maximum // self.divisor


Atom = Variable | Quotient


@dataclass(frozen=True, eq=False)
class Index:
    """The sum of `coefficient * atom` over `terms`, none of whose coefficients is 0."""

    terms: Mapping[Atom, int] = field(default_factory=dict)
    constant: int = 0

    @staticmethod
    def of(atom: Atom) -> Index:
        return Index({atom: 1})

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Index)
            and self.constant == other.constant
            and self.terms == other.terms
        )

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    def __add__(self, other: Index) -> Index:
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient
        nonzero = {atom: coefficient for atom, coefficient in terms.items() if coefficient}
        return Index(nonzero, self.constant + other.constant)

    def __mul__(self, factor: int) -> Index:
        if factor == 0:
            return ZERO
        if factor == 1:
            return self
        terms = {atom: coefficient * factor for atom, coefficient in self.terms.items()}
        return Index(terms, self.constant * factor if self.constant else 0)

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        if not self.terms:
            return Index(constant=self.constant // divisor)
        dividend = self.without_lane(divisor)
        match list(dividend.terms.items()), dividend.constant:
            case [(Quotient() as inner, 1)], 0:
                return inner.dividend // (inner.divisor * divisor)
        return Index.of(Quotient(dividend, divisor))

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        quotient = self // divisor
        return quotient, self + quotient * -divisor

    def without_lane(self, boundary: int) -> Index:
        """Drop a term too fine to carry this index across any multiple of `boundary`.

        With v < 8 and n a multiple of 8, (8 * t + v) // n is (8 * t) // n, and 8 * t + v < n
        exactly when 8 * t < n. That is what lets the 8 lanes of a vector share one access.
        """
        for atom, coefficient in self.terms.items():
            if coefficient != 1 or not isinstance(atom, Variable):
                continue
            if isinstance(atom.extent, Dynamic) or boundary % atom.extent:
                continue
            rest = self.at(atom, 0)
            if rest.is_multiple_of(atom.extent):
                return rest
        return self

    def is_multiple_of(self, factor: int) -> bool:
        return all(part % factor == 0 for part in (self.constant, *self.terms.values()))

    def variables(self) -> Iterator[Variable]:
        for atom in self.terms:
            if isinstance(atom, Variable):
                yield atom
            else:
                yield from atom.dividend.variables()

    def slope(self, variable: Variable) -> int | None:
        """How far one step of `variable` moves this index, or None if that varies."""
        for atom in self.terms:
            if isinstance(atom, Quotient) and variable in atom.dividend.variables():
                return None
        return self.terms.get(variable, 0)

    def at(self, variable: Variable, value: int) -> Index:
        """This index with a fixed value for a variable in which it has a slope."""
        terms = dict(self.terms)
        return Index(terms, self.constant + terms.pop(variable, 0) * value)

    @property
    def maximum(self) -> int:
        """An upper bound on this index, and on each partial sum of its terms."""
        rising = sum(c * atom.maximum for atom, c in self.terms.items() if c > 0)
        return rising + max(self.constant, 0)

    @property
    def magnitude(self) -> int:
        """The largest absolute value that evaluating this index can meet."""
        return max(self.maximum, (self * -1).maximum)


ZERO = Index()


@dataclass(frozen=True)
class Guard:
    """The condition `index < limit`."""

    index: Index
    limit: int
