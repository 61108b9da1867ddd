"""The sizes and strides of the calls that one plan serves, and how to read its symbols from one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from compiler.ir.symbols import Formula, Sizes, Symbol, symbols_of
from compiler.lazy import cached_property
from compiler.runtime.arrays import Library
from compiler.runtime.formulas import FormulaWriter
from compiler.runtime.straight_line import define


class Strided(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def strides(self) -> tuple[int, ...]: ...


@dataclass(frozen=True)
class Pattern:
    """What a plan expects of some of a call's arguments, by their positions.

    Each symbol stands alone somewhere, as a size, a stride or a number.
    """

    library: Library
    arrays: Mapping[int, Strided]
    numbers: Mapping[int, int]  # each a formula, or the one value that the plan is for
    conditions: tuple[int, ...] = ()  # sizes that must not be negative
    # Values of the symbols that have a better plan of their own, which a guard must leave to it.
    taken: Sizes = field(default_factory=dict)

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        return tuple(self._sources)

    @property
    def is_general(self) -> bool:
        """Whether the arguments' signature is not enough to tell the calls that fit."""
        return bool(self.symbols or self.numbers)

    @cached_property
    def varying(self) -> list[int]:
        """The positions of the arrays that have symbols."""
        return [n for n, each in self.arrays.items() if symbols_of(*each.shape, *each.strides)]

    def reader(self) -> Callable[[Sequence[object]], tuple[int, ...]]:
        """A function from the arguments of a call that fits to the values of `symbols`."""
        values = "".join(f"{each}, " for each in self._sources.values())
        return define("arguments", [f"return ({values})"], {"strides": self.library.strides})

    def test(
        self, arrays: Sequence[int], but: Sizes | None = None
    ) -> Callable[[Sequence[object]], bool]:
        """A test of the numbers, the conditions, and the arrays at these positions.

        It takes arguments of the same types and ranks as the pattern's. It also fails if the
        symbols have the values in `but`.
        """
        scope: dict[str, object] = {"strides": self.library.strides}
        writer = FormulaWriter(scope)
        lines = [f"{name} = {source}" for name, source in self._sources.items()]
        bounded = (name for name in self.symbols if Symbol(name).least == 2)
        lines += (f"if {name} < 2: return False" for name in bounded)
        if but:
            lines.append(f"if {' and '.join(f'{s} == {n}' for s, n in but.items())}: return False")
        lines += writer.tests(self.conditions)
        for place, number in self.numbers.items():
            scope[f"number{place}"] = number
            wanted = writer.spell(number) if isinstance(number, Formula) else f"number{place}"
            lines += [*writer.take_lines(), f"if arguments[{place}] != {wanted}: return False"]
        for place in arrays:
            shape, strides = self.arrays[place].shape, self.arrays[place].strides
            tests = [f"array.shape != {writer.spell_all(shape)}"]
            moving = (axis for axis, size in enumerate(shape) if size != 1)
            tests += (f"steps[{axis}] != {writer.spell(strides[axis])}" for axis in moving)
            lines += [*writer.take_lines(), f"steps = strides(array := arguments[{place}])"]
            lines.append(f"if {' or '.join(tests)}: return False")
        return define("arguments", [*lines, "return True"], scope)

    @cached_property
    def _sources(self) -> dict[str, str]:
        """The Python expression that reads each symbol from `arguments`."""
        sources: dict[str, str] = {}
        for size, source in self._places():
            for name in symbols_of(size) - sources.keys():
                if size in (symbol := Formula.of(Symbol(name)), -symbol):
                    sources[name] = source if size == symbol else f"-{source}"
        return dict(sorted(sources.items()))

    def _places(self) -> Iterator[tuple[int, str]]:
        for place, number in self.numbers.items():
            yield number, f"int(arguments[{place}])"
        for place, array in self.arrays.items():
            for axis, size in enumerate(array.shape):
                yield size, f"arguments[{place}].shape[{axis}]"
        for place, array in self.arrays.items():
            for axis, stride in enumerate(array.strides):
                yield stride, f"strides(arguments[{place}])[{axis}]"
