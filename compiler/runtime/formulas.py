"""Writes the lines of Python that compute formulas, for a plan's function and for its guards."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence

from compiler.ir.sizes import is_symbolic
from compiler.ir.symbols import Applied, Atom, Formula, spell, symbols_of
from compiler.runtime.straight_line import define


class FormulaWriter:
    """Gives each formula a variable, which is computed once. A symbol's variable has its name."""

    def __init__(self, scope: dict[str, object]) -> None:
        self._scope, self._lines = scope, list[str]()
        self._names: dict[str, str] = {}  # by expression
        self._spelled: dict[int, str] = {}

    def take_lines(self) -> list[str]:
        """The lines that compute what has been spelled since the last call of this."""
        lines, self._lines = self._lines, []
        return lines

    def spell(self, size: int) -> str:
        if not is_symbolic(size):
            return repr(int(size))
        assert isinstance(size, Formula)
        if size not in self._spelled:
            self._spelled[size] = self._named(spell(size, self._atom))
        return self._spelled[size]

    def spell_all(self, sizes: Sequence[int]) -> str:
        """A tuple of sizes."""
        text = f"({''.join(f'{self.spell(each)}, ' for each in sizes)})"
        return self._named(text) if symbols_of(*sizes) else text

    def tests(self, conditions: Iterable[int]) -> list[str]:
        """Lines that return False if one of these sizes is negative.

        They go in order, since an early one may be what keeps a later one from dividing by zero.
        """
        lines = []
        for name in map(self.spell, dict.fromkeys(conditions)):
            lines += [*self.take_lines(), f"if {name} < 0: return False"]
        return lines

    def _atom(self, atom: Atom) -> str:
        if not isinstance(atom, Applied):
            return self._named(str(atom))
        operands = list(map(self.spell, atom.operands))
        if atom.function is operator.floordiv:
            return self._named(" // ".join(operands))
        self._scope[atom.function.__name__] = atom.function
        return self._named(f"{atom.function.__name__}({', '.join(operands)})")

    def _named(self, expression: str) -> str:
        if not expression.isidentifier() and expression not in self._names:
            self._names[expression] = f"f{len(self._names)}"
            self._lines.append(f"{self._names[expression]} = {expression}")
        return self._names.get(expression, expression)


def test_of(conditions: Iterable[int], symbols: Sequence[str]) -> Callable[..., bool]:
    """A function of the symbols' values, which says whether none of these sizes is negative."""
    scope: dict[str, object] = {}
    return define(
        ", ".join(symbols), [*FormulaWriter(scope).tests(conditions), "return True"], scope
    )
