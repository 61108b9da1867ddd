"""Evaluates indices and predicates for every column of a matmul's result.

Which slice, head or half a column lies in is a question of remainders, and of sizes that are the
kernel's arguments. Index arithmetic cannot settle it, but trying each column can.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from compiler.ir.index import Index, Predicate, Quotient, Variable
from compiler.ir.sizes import example, is_symbolic


@dataclass(frozen=True)
class Columns:
    """Some columns, as the value in each of them of the variables that count columns."""

    counters: Mapping[Variable, NDArray[np.int64]]

    @property
    def _shape(self) -> tuple[int, ...]:
        return next(iter(self.counters.values())).shape

    def values(self, index: Index) -> NDArray[np.int64]:
        """An index in each column, where all other variables are 0."""
        total = np.full(self._shape, example(index.constant), np.int64)
        for atom, factor in index.terms.items():
            if isinstance(atom, Quotient):
                total += example(factor) * (self.values(atom.dividend) // example(atom.divisor))
            elif isinstance(atom, Variable) and atom in self.counters:
                total += example(factor) * self.counters[atom]
        return total

    def where(self, predicates: Iterable[Predicate]) -> NDArray[np.bool_]:
        """The columns in which all these predicates may hold."""
        found = np.ones(self._shape, bool)
        for each in filter(self._settles, predicates):
            found &= self.values(each.index) < int(each.limit)
        return found

    def undecided(
        self, predicates: Iterable[Predicate], given: Iterable[Predicate] = ()
    ) -> tuple[Predicate, ...] | None:
        """The predicates that need a test where the `given` ones hold. None if they never pass."""
        predicates, among = tuple(predicates), self.where(given)
        if not self.where(predicates)[among].any():
            return None
        return tuple(
            p for p in predicates if not (self._settles(p) and self.where([p])[among].all())
        )

    def _settles(self, predicate: Predicate) -> bool:
        is_known = goes_by(predicate.index, self.counters.keys())
        return is_known and not is_symbolic(predicate.limit)


def goes_by(index: Index, variables: Iterable[Variable]) -> bool:
    """Whether an index depends on nothing but these variables, and is the same in every call."""
    variables = frozenset(variables)
    return not is_symbolic(index.constant) and all(
        not is_symbolic(factor)
        and (
            not is_symbolic(atom.divisor) and goes_by(atom.dividend, variables)
            if isinstance(atom, Quotient)
            else atom in variables
        )
        for atom, factor in index.terms.items()
    )
