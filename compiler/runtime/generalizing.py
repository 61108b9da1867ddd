"""Decides which of a function's sizes become symbols: those that have changed between its calls."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from compiler.ir.array_spec import ArraySpec
from compiler.ir.symbols import Formula, Sizes, Symbol, symbols_of, value_at


@dataclass(frozen=True)
class History:
    """What the calls of one kind have shown of each of their arrays' sizes and strides.

    Numbers that have been equal in every call are in one group, and share a symbol.
    """

    first: tuple[int, ...]
    groups: tuple[int, ...]
    varied: frozenset[int] = frozenset()  # the places of the numbers that have changed

    @staticmethod
    def after(history: History | None, arguments: Sequence[object]) -> History:
        """A history with one more call, whose arguments have an `ArraySpec` for each array."""
        numbers = _numbers(arguments)
        history = history or History(numbers, (0,) * len(numbers))
        pairs = list(zip(history.groups, numbers, strict=True))
        firsts: dict[tuple[int, int], int] = {}
        groups = tuple(firsts.setdefault(pair, place) for place, pair in enumerate(pairs))
        changed = (place for place, first in enumerate(history.first) if numbers[place] != first)
        return History(history.first, groups, history.varied.union(changed))

    def first_sizes(self, general: Sequence[object]) -> dict[str, int]:
        """What the symbols in some `generalized` arguments were in the first call."""
        pairs = zip(_numbers(general), self.first, strict=True)
        return {repr(size): first for size, first in pairs if repr(size) in symbols_of(size)}

    def generalized(self, arguments: Sequence[object]) -> tuple[tuple[object, ...], dict[str, int]]:
        """The latest call's arguments with formulas for what has varied, and the symbols' values.

        The first call's sizes are never generalized, and nor are 0 and 1.
        """
        sizes: dict[str, int] = {}
        names: dict[int, str] = {}
        places = itertools.count()

        def general(place: int, value: int) -> int:
            if place not in self.varied or abs(value) < 2:
                return value
            name = names.setdefault(self.groups[place], f"s{len(names)}")
            sizes[name] = abs(value)
            return Formula.of(Symbol(name)) * (1 if value > 0 else -1)

        def for_array(spec: ArraySpec) -> ArraySpec:
            of_shape, of_strides = ([next(places) for _ in spec.shape] for _ in range(2))
            if 0 in spec.shape:
                return spec
            shape = tuple(map(general, of_shape, spec.shape))
            fixed = [axis for axis, place in enumerate(of_strides) if place not in self.varied]
            strides = strides_like(
                spec.strides, shape, sizes, lambda n: general(of_strides[n], spec.strides[n]), fixed
            )
            return replace(spec, shape=shape, strides=strides)

        if _numbers(arguments) == self.first:
            return tuple(arguments), {}
        return tuple(for_array(a) if isinstance(a, ArraySpec) else a for a in arguments), sizes


def strides_like(
    strides: Sequence[int],
    shape: Sequence[int],
    sizes: Sizes,
    otherwise: Callable[[int], int],
    fixed: Sequence[int] = (),
) -> tuple[int, ...]:
    """Formulas for an array's strides, given those for its shape.

    An axis that steps over the whole of another gets that as its formula, unless it is `fixed`.
    Any other gets `otherwise(axis)`.
    """
    found, spans = list(strides), list[int]()
    for axis in sorted(range(len(shape)), key=lambda axis: abs(strides[axis])):
        if shape[axis] == 1:
            continue
        if axis not in fixed:
            signed = (each for span in reversed(spans) for each in (span, -span))
            equals = (each for each in signed if value_at(each, sizes) == strides[axis])
            found[axis] = next(equals, None) or otherwise(axis)
        spans += [found[axis] * shape[axis]] * (found[axis] != 0)
    return tuple(found)


def _numbers(arguments: Sequence[object]) -> tuple[int, ...]:
    specs = (each for each in arguments if isinstance(each, ArraySpec))
    return tuple(number for spec in specs for number in (*spec.shape, *spec.strides))
