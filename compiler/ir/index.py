"""Index arithmetic: sums of loop variables and quotients, with integer coefficients.

A remainder `m % n` is written `m - n * (m // n)`. So when merged axes are contiguous in memory,
`n * (m // n) + m % n` cancels to `m` by addition alone, and no division reaches the kernel.

An index means something only where its predicates hold, and there no dividend is negative.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from compiler.ir.sizes import is_one, is_static, larger, plain, typical
from compiler.lazy import cached_property

INT32_LIMIT = 2**31 - 64  # with a margin, since a vector may start a few elements from the end


@dataclass(frozen=True)
class Variable:
    """A loop counter or a thread's coordinate, from 0 up to but not including `extent`."""

    name: str
    extent: int
    is_lane: bool = False  # whether it counts the lanes of a vector
    is_tap: bool = False  # whether it counts the taps of a window

    @property
    def maximum(self) -> int:
        return larger(self.extent - 1, 0)


@dataclass(frozen=True)
class Quotient:
    """The term `dividend // divisor`.

    `bound` is an upper bound on the dividend, given only where its terms overstate its range.
    """

    dividend: Index
    divisor: int
    bound: int | None = None

    @property
    def maximum(self) -> int:
        return (self.bound or self.dividend.maximum) // self.divisor


@dataclass(frozen=True)
class Lookup:
    """An index that is read from a tensor, as a gather's is, for an axis of size `extent`.

    One that is out of range takes the value `extent`.
    """

    element: Hashable
    extent: int
    variables: frozenset[Variable]  # the loop variables that it may depend on
    counts_from_end: bool = True  # if not, a negative index is out of range
    is_checked: bool = True  # if not, it is known to lie from 0 to `extent`

    @property
    def maximum(self) -> int:
        return self.extent


Atom = Variable | Quotient | Lookup


@dataclass(frozen=True, eq=False)
class Index:
    """The sum of `coefficient * atom` over `terms`, none of whose coefficients is 0."""

    terms: Mapping[Atom, int] = field(default_factory=dict)
    constant: int = 0

    @staticmethod
    def of(atom: Atom) -> Index:
        return Index({atom: 1})

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Index)
            and self.constant == other.constant
            and self.terms == other.terms
        )

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, (self.constant + other) or 0) if other else self
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient
        nonzero = {atom: coefficient for atom, coefficient in terms.items() if coefficient}
        return Index(nonzero, (self.constant + other.constant) or 0)

    def __mul__(self, factor: int) -> Index:
        if factor == 0:
            return ZERO
        if is_one(factor):
            return self
        terms = {atom: coefficient * factor for atom, coefficient in self.terms.items()}
        return Index(terms, self.constant * factor if self.constant else 0)

    def __floordiv__(self, divisor: int) -> Index:
        return self.divide(divisor)[0]

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        return self.divide(divisor)

    def divide(self, divisor: int, bound: int | None = None) -> tuple[Index, Index]:
        """The quotient and the remainder of this index by `divisor`.

        `bound` is a number that the index is known to be below. It lets a transposed index, whose
        terms are far larger than their sum, stay in 32 bits.
        """
        quotient = self._quotient(divisor, bound)
        return quotient, self + quotient * -divisor

    def _quotient(self, divisor: int, bound: int | None) -> Index:
        if is_one(divisor):
            return self
        if not self.terms:
            return ZERO + self.constant // divisor if self.constant else ZERO
        dividend = self.without_lane(divisor)
        if is_static(divisor):
            whole = {a: c // divisor for a, c in dividend.terms.items() if not c % divisor}
            others = {a: c for a, c in dividend.terms.items() if a not in whole}
            rest = Index(others, dividend.constant)
            if all(part >= 0 for part in (rest.constant, *others.values())):
                if is_static(rest.maximum) and rest.maximum < divisor:
                    return Index(whole)
                if whole:
                    return Index(whole) + rest._quotient(divisor, None)
        match list(dividend.terms.items()), dividend.constant:
            case [(Quotient() as inner, 1)], 0:
                return inner.dividend._quotient(inner.divisor * divisor, inner.bound)
        is_overstated = bound is not None and bound < INT32_LIMIT < dividend.magnitude
        return Index.of(Quotient(dividend, divisor, bound if is_overstated else None))

    def floor_divide(self, divisor: int) -> Index:
        """The quotient by a small constant, as a multiple of the large terms plus a small rest.

        Unlike `//`, it does so though the rest may be negative: (8 * t + v - 1) // 2 becomes
        4 * t + (v + 1) // 2 - 1, whose quotient is a constant once the loop over v is unrolled.
        """
        whole = Index({a: c // divisor for a, c in self.terms.items() if not c % divisor})
        rest = self + whole * -divisor
        parts = (rest.constant, *rest.terms.values())
        if rest.nonlinear or not all(map(is_static, (*parts, *(v.extent for v in rest.variables)))):
            return self // divisor
        borrowed = -(-(rest * -1).maximum // divisor)
        return whole + (rest + borrowed * divisor) // divisor + -borrowed

    def without_lane(self, boundary: int) -> Index:
        """This index without a vector's lane, if that cannot cross a multiple of `boundary`.

        With v < 8 and n a multiple of 8, (8 * t + v) // n is (8 * t) // n, and 8 * t + v < n
        exactly when 8 * t < n. That is what lets the 8 lanes of a vector share one access.
        """
        for atom, coefficient in self.terms.items():
            if isinstance(atom, Variable) and atom.is_lane and coefficient == 1:
                rest = self.at(atom, 0)
                if not boundary % atom.extent and rest.is_multiple_of(atom.extent):
                    return rest if atom not in rest.variables else self
        return self

    def is_multiple_of(self, factor: int) -> bool:
        parts = (self.constant, *self.terms.values())
        return factor == 1 or not any(part % factor for part in parts)

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return self.nonlinear | {atom for atom in self.terms if isinstance(atom, Variable)}

    @cached_property
    def nonlinear(self) -> frozenset[Variable]:
        """The variables inside its quotients and lookups."""
        inside = (
            atom.dividend.variables if isinstance(atom, Quotient) else atom.variables
            for atom in self.terms
            if not isinstance(atom, Variable)
        )
        return frozenset[Variable]().union(*inside)

    @cached_property
    def lookups(self) -> tuple[Lookup, ...]:
        found = [atom for atom in self.terms if isinstance(atom, Lookup)]
        for atom in self.terms:
            found += atom.dividend.lookups if isinstance(atom, Quotient) else ()
        return tuple(dict.fromkeys(found))

    def mean_slope(self, variable: Variable) -> float:
        """How far a step of a variable moves the index on average, at typical sizes."""
        slope = 0.0
        for atom, factor in self.terms.items():
            if isinstance(atom, Quotient):
                slope += (
                    typical(factor) * atom.dividend.mean_slope(variable) / typical(atom.divisor)
                )
            elif atom == variable:
                slope += typical(factor)
        return slope

    def slope(self, variable: Variable) -> int | None:
        """How far one step of `variable` moves this index, or None if that varies."""
        return None if variable in self.nonlinear else self.terms.get(variable, 0)

    def at(self, variable: Variable, value: int) -> Index:
        """This index with a fixed value for a variable in which it has a slope."""
        terms = dict(self.terms)
        slope = terms.pop(variable, 0)
        return Index(terms, self.constant) + (slope * value if slope and value else 0)

    @cached_property
    def maximum(self) -> int:
        """An upper bound on this index, and on each partial sum of its terms."""
        rising = ((larger(c, 0), atom) for atom, c in self.terms.items())
        return sum(c * atom.maximum for c, atom in rising if c) + larger(self.constant, 0)

    @property
    def magnitude(self) -> int:
        """The largest absolute value that evaluating this index can meet."""
        return plain(larger(self.maximum, (self * -1).maximum))


ZERO = Index()


@dataclass(frozen=True)
class Predicate:
    """The condition `index < limit`."""

    index: Index
    limit: int

    @staticmethod
    def below(index: Index, limit: int) -> Predicate:
        """The predicate `index < limit`, in a form that a vector's lanes can share if possible.

        A quotient that contains a lane is multiplied out: with m >= 0, `m // n + i < limit` is
        `m + i * n < limit * n`, which is linear in m.
        """
        for atom, coefficient in index.terms.items():
            if isinstance(atom, Quotient) and is_one(coefficient) and atom.bound is None:
                rest = index + Index.of(atom) * -1
                if _has_lane(atom.dividend) and not _has_lane(rest):
                    return Predicate.below(
                        atom.dividend + rest * atom.divisor, limit * atom.divisor
                    )
        return Predicate(index.without_lane(limit), limit)

    @staticmethod
    def not_negative(index: Index) -> Predicate:
        """The predicate `index >= 0`, written as `-index < 1`."""
        return Predicate(index.without_lane(0) * -1, 1)


def _has_lane(index: Index) -> bool:
    return any(variable.is_lane for variable in index.variables)
