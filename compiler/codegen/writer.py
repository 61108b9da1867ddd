"""Writes indented C++ with its index arithmetic, and collects the sizes to pass at launch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from compiler.codegen.stages import Loop
from compiler.codegen.tiles import safe_iterations
from compiler.ir.domain import ParallelType
from compiler.ir.index import INT32_LIMIT, Atom, Index, Lookup, Predicate, Quotient, Variable
from compiler.ir.sizes import ceil_div, example, is_one, is_static, is_symbolic, plain
from compiler.ir.symbols import Formula, applied, bounds_of


@dataclass
class _Scope:
    """The names that one C++ block has declared, and the predicates that hold in it."""

    names: set[str] = field(default_factory=set)
    predicates: list[Predicate] = field(default_factory=list)  # that hold in it
    unrolled: Variable | None = None  # the loop's counter, if this is an unrolled loop's body
    named: dict[Quotient | Index, str] = field(default_factory=dict)


class Writer:
    """Collects the lines of a kernel's body, and the sizes that those take as launch arguments."""

    def __init__(self, persistent_bytes: int = 0, goes_backward: bool = False) -> None:
        self._goes_backward = goes_backward
        self.arena_bytes = self._persistent_bytes = persistent_bytes
        self.lines: list[str] = []
        # The line number of the last cluster barrier, if it is in no loop and no all-reduce
        # follows.
        self.final_barrier: int | None = None
        self.lookups: dict[Lookup, str] = {}  # the C++ for each gather's loaded index
        self._sizes: dict[int, str] = {}
        self._inverses: dict[int, str] = {}
        self._scopes = [_Scope()]
        self._magnitudes: dict[int, None] = {}  # bounds on all that is computed in `index_t`

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._scopes) + text)

    @property
    def is_outermost(self) -> bool:
        return len(self._scopes) == 1

    def arena(self, start: int) -> str:
        """The C++ for the address `start` bytes into dynamic shared memory."""
        return f"ft::arena() + {self.integer(start)}" if start else "ft::arena()"

    def scratch(self, size: int) -> str:
        """Reserves `size` bytes of shared memory, and returns their address in C++.

        All of a kernel's all-reduces reuse the same scratch, which follows the persistent buffers.
        """
        self.arena_bytes = max(self.arena_bytes, self._persistent_bytes + size)
        return self.arena(self._persistent_bytes)

    def reserve(self, size: int, at_first: int) -> int:
        """Sets aside `size` bytes of shared memory until the kernel ends, and returns their offset.

        Until the next all-reduce, `at_first` bytes may be used from there on.
        """
        start, self._persistent_bytes = self._persistent_bytes, self._persistent_bytes + size
        self.arena_bytes = max(self.arena_bytes, start + max(size, at_first))
        return start

    def fresh(self, stem: str) -> str:
        """A name to declare in the current block, which hides no other."""
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        name = next(n for n in names if not any(n in scope.names for scope in self._scopes))
        self._scopes[-1].names.add(name)
        return name

    @contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.line(f"{opening} {{")
        self._scopes.append(_Scope())
        yield
        self._scopes.pop()
        self.line(closing)

    @contextmanager
    def loops(self, loops: Iterable[Loop]) -> Iterator[None]:
        with ExitStack() as stack:
            for loop in loops:
                if loop.parallel is not ParallelType.serial:
                    self.line("#pragma unroll")
                name, extent = loop.variable.name, self.integer(loop.variable.extent)
                opening = f"for (index_t {name} = 0; {name} < {extent}; ++{name})"
                if loop.parallel is ParallelType.serial and self._goes_backward:
                    opening = f"for (index_t {name} = {extent} - 1; {name} >= 0; --{name})"
                stack.enter_context(self.block(opening))
                if loop.parallel is ParallelType.unroll:
                    self._scopes[-1].unrolled = loop.variable
            yield

    @contextmanager
    def predicated(self, predicates: Iterable[Predicate], test: str = "") -> Iterator[None]:
        """Encloses code in an `if` on the predicates and on the C++ `test`, if it needs one."""
        predicates = list(predicates)
        condition = " && ".join(filter(None, [test, self.condition(predicates)]))
        with ExitStack() as stack:
            if condition:
                stack.enter_context(self.block(f"if ({condition})"))
                self._scopes[-1].predicates = predicates
            yield

    def condition(self, predicates: Iterable[Predicate]) -> str:
        """The C++ that tests the predicates, or "" if enclosing blocks have tested them all."""
        return " && ".join(map(self._predicate, self.unknown(predicates)))

    def unknown(self, predicates: Iterable[Predicate]) -> list[Predicate]:
        """The predicates that no enclosing block has tested."""
        return [predicate for predicate in dict.fromkeys(predicates) if not self._holds(predicate)]

    def unneeded(self, predicate: Predicate) -> str:
        """The C++ test for the unrolled iterations in which a predicate surely holds, or "".

        The compiler folds that test, and so drops the predicate from those iterations.
        """
        for variable in (scope.unrolled for scope in self._scopes if scope.unrolled):
            if safe := safe_iterations(predicate, variable):
                bound = f"<= {safe[-1]}" if safe[0] == 0 else f">= {safe[0]}"
                return f"{variable.name} {bound}"
        return ""

    def _holds(self, predicate: Predicate) -> bool:
        return any(predicate in scope.predicates for scope in self._scopes)

    def _predicate(self, predicate: Predicate) -> str:
        if is_one(predicate.limit) and next(iter(predicate.index.terms.values()), 0) < 0:
            test = f"{self.index(predicate.index * -1)} >= 0"
        else:
            test = f"{self.index(predicate.index)} < {self.integer(predicate.limit)}"
        return f"({known} || {test})" if (known := self.unneeded(predicate)) else test

    def integer(self, value: int) -> str:
        """The C++ for an integer: a literal, or a launch argument's name if it is not static."""
        self._magnitudes.update(dict.fromkeys((value, -value)))
        return self._spell(value)

    def _spell(self, value: int) -> str:
        if not is_static(value):
            return self._sizes.setdefault(value, f"n{len(self._sizes)}")
        return str(value)

    def index(self, index: Index, bound: int | None = None) -> str:
        """An index as C++. Its quotients and any long sum are first declared in the current block.

        Where its predicates hold, its absolute value is at most `bound`. If only that fits in 32
        bits, the terms are left to wrap around.
        """
        wraps = bound is not None and bound < INT32_LIMIT < index.magnitude
        if not wraps:
            self._magnitudes.update(dict.fromkeys((index.maximum, (index * -1).maximum)))
        lanes: dict[Atom, int] = {
            a: c for a, c in index.terms.items() if isinstance(a, Variable) and a.is_lane
        }
        shared = Index({atom: c for atom, c in index.terms.items() if atom not in lanes})
        if wraps or len(shared.terms) < 3:
            return self._sum(index, wraps)
        name = self._find(shared) or self._declare(shared, "p", self._sum(shared))
        return self._sum(Index({Variable(name, 0): 1, **lanes}, index.constant))

    def _sum(self, index: Index, wraps: bool = False) -> str:
        terms = [(self._atom(atom), coefficient) for atom, coefficient in index.terms.items()]
        terms += [("", index.constant)] if index.constant else []
        parts = []
        for name, number in sorted(terms, key=lambda term: (not term[0], _is_negative(term[1]))):
            sign, size = ("-", -number) if _is_negative(number) else ("+", number)
            factors = [name] if name else []
            if not name or not is_one(size):
                factors.append(self._spell(size) if wraps else self.integer(size))
            if wraps:
                factors[0] = f"unsigned({factors[0]})"
            parts.append(f"{sign} {' * '.join(factors)}")
        text = " ".join(parts).removeprefix("+ ") or "0"
        return f"int({text})" if wraps else text

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Variable):
            return atom.name
        if isinstance(atom, Lookup):
            return self.lookups[atom]
        if name := self._find(atom):
            return name
        divisor = self.integer(atom.divisor)
        if not is_static(atom.divisor):
            inverse = self._inverses.setdefault(atom.divisor, f"{divisor}_inverse")
            call = f"divide({self.index(atom.dividend, atom.bound)}"
            if lane := self._counting_lane(atom.dividend):
                call = f"divide_lane({self.index(atom.dividend.at(lane, 0))}, {lane.name}"
            return self._declare(atom, "q", f"ft::{call}, {divisor}, {inverse})")
        dividend = self.index(atom.dividend, atom.bound)
        dividend = dividend if dividend.isidentifier() else f"({dividend})"
        if atom.divisor.bit_count() == 1:
            return self._declare(atom, "q", f"{dividend} >> {atom.divisor.bit_length() - 1}")
        return self._declare(atom, "q", f"{dividend} / {divisor}")

    def _counting_lane(self, index: Index) -> Variable | None:
        """The lane that adds 0, 1, 2, ... to a non-negative rest of the index, if there is one."""
        for lane in index.terms:
            if isinstance(lane, Variable) and lane.is_lane and is_one(index.slope(lane)):
                first = index.at(lane, 0)
                is_plain = (
                    not first.nonlinear and min(first.constant, 0, *first.terms.values()) >= 0
                )
                if lane.extent <= 16 and (is_plain or self._holds(Predicate(first * -1, 1))):
                    return lane
        return None

    def _find(self, part: Quotient | Index) -> str | None:
        return next((scope.named[part] for scope in self._scopes if part in scope.named), None)

    def _declare(self, part: Quotient | Index, stem: str, value: str) -> str:
        name = self._scopes[-1].named[part] = self.fresh(stem)
        self.line(f"const index_t {name} = {value};")
        return name

    @property
    def index_type(self) -> str:
        """The narrowest type that holds every index written so far."""
        fits = all(example(each) < INT32_LIMIT for each in self._magnitudes)  # wide needs no guard
        return (
            "int" if fits and all(each < INT32_LIMIT for each in self._magnitudes) else "long long"
        )

    def parameters(self) -> dict[tuple[str, str], int]:
        """The type and name of each launch-time integer, with its value."""
        sizes = {("index_t", name): plain(value) for value, name in self._sizes.items()}
        inverses = {
            ("ft::Inverse", name): applied(_inverse, d) for d, name in self._inverses.items()
        }
        return sizes | inverses


def _is_negative(number: int) -> bool:
    return bounds_of(number)[1] < 0 and (is_symbolic(number) or not isinstance(number, Formula))


def shift_for(divisor: int) -> int:
    """The shift with which, after `multiplier_for`, a 32-bit multiplication divides."""
    return (divisor - 1).bit_length()


def multiplier_for(divisor: int) -> int:
    return (((1 << shift_for(divisor)) - divisor) << 32) // divisor + 1


def _inverse(divisor: int) -> int:
    """The fields of `ft::Inverse`, as one little-endian 64-bit value."""
    lanes = ceil_div(2**12, min(divisor, 16))
    return lanes << 48 | shift_for(divisor) << 32 | multiplier_for(divisor)
