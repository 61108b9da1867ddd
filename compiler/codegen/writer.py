"""Writes indented C++ with its index arithmetic, and collects the sizes to pass at launch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from compiler.codegen.stages import Loop
from compiler.ir.domain import ParallelType
from compiler.ir.index import Atom, Dynamic, Guard, Index, Quotient, Variable

_INT32_MAX = 2**31 - 1


@dataclass
class _Scope:
    """What one C++ block has declared."""

    names: set[str] = field(default_factory=set)
    quotients: dict[Quotient, str] = field(default_factory=dict)


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._sizes: dict[int, str] = {}
        self._inverses: dict[int, str] = {}
        self._scopes = [_Scope()]
        self._largest = 0

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._scopes) + text)

    def fresh(self, stem: str) -> str:
        """A name to declare in the current block, which hides no other."""
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        name = next(n for n in names if not any(n in scope.names for scope in self._scopes))
        self._scopes[-1].names.add(name)
        return name

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{")
        self._scopes.append(_Scope())
        yield
        self._scopes.pop()
        self.line("}")

    @contextmanager
    def loops(self, loops: Iterable[Loop]) -> Iterator[None]:
        with ExitStack() as stack:
            for loop in loops:
                if loop.parallel is not ParallelType.serial:
                    self.line("#pragma unroll")
                name, extent = loop.variable.name, self.integer(loop.variable.extent)
                opening = f"for (index_t {name} = 0; {name} < {extent}; ++{name})"
                stack.enter_context(self.block(opening))
            yield

    @contextmanager
    def guarded(self, guards: Iterable[Guard]) -> Iterator[None]:
        condition = self.condition(guards)
        with ExitStack() as stack:
            if condition:
                stack.enter_context(self.block(f"if ({condition})"))
            yield

    def condition(self, guards: Iterable[Guard]) -> str:
        return " && ".join(f"{self.index(g.index)} < {self.integer(g.limit)}" for g in guards)

    def integer(self, value: int) -> str:
        self._largest = max(self._largest, int(value))
        if isinstance(value, Dynamic):
            return self._sizes.setdefault(int(value), f"n{len(self._sizes)}")
        return str(value)

    def index(self, index: Index) -> str:
        """An index as C++. Any quotient that it needs is first declared in the current block."""
        self._largest = max(self._largest, int(index.magnitude))
        parts = []
        for atom, coefficient in sorted(index.terms.items(), key=lambda term: term[1] < 0):
            sign, scale = ("+", coefficient) if coefficient > 0 else ("-", -coefficient)
            name = self._atom(atom)
            parts.append(f"{sign} {name}" + (f" * {self.integer(scale)}" if scale != 1 else ""))
        if (constant := index.constant) != 0:
            parts.append(
                f"+ {self.integer(constant)}" if constant > 0 else f"- {self.integer(-constant)}"
            )
        return " ".join(parts).removeprefix("+ ") or "0"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Variable):
            return atom.name
        for scope in self._scopes:
            if atom in scope.quotients:
                return scope.quotients[atom]
        dividend, divisor = self.index(atom.dividend), self.integer(atom.divisor)
        value = f"({dividend}) / {divisor}"
        if isinstance(atom.divisor, Dynamic):
            inverse = self._inverses.setdefault(int(atom.divisor), f"{divisor}_inverse")
            value = f"ft::divide({dividend}, {divisor}, {inverse})"
        name = self._scopes[-1].quotients[atom] = self.fresh("q")
        self.line(f"const index_t {name} = {value};")
        return name

    @property
    def index_type(self) -> str:
        """The narrowest type that holds every index written so far."""
        return "int" if self._largest <= _INT32_MAX else "long long"

    def parameters(self) -> dict[str, int]:
        """The declaration of each launch-time integer, with its value for this launch."""
        sizes = {f"index_t {name}": value for value, name in self._sizes.items()}
        return sizes | {f"ft::Inverse {name}": _inverse(d) for d, name in self._inverses.items()}


def _inverse(divisor: int) -> int:
    """The two fields of `ft::Inverse`, as one little-endian 64-bit value."""
    shift = (divisor - 1).bit_length()
    multiplier = (((1 << shift) - divisor) << 32) // divisor + 1
    return shift << 32 | multiplier
