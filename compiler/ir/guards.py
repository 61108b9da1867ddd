"""The guards of a plan: what planning has assumed of its symbols, and so what a call must meet.

A plan is made for one call, whose values of the symbols are the examples. Whatever correctness
rests on is decided by those, and recorded here. Choices that only affect speed are made for the
typical values of the example's bucket, and record nothing.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from compiler.ir.symbols import RECORDING, Formula, Sizes, Symbol, symbols_of, terms_of, value_at

ALIGNED = 8  # elements; a symbol is planned as a multiple of this, or else as any number


def bucket_of(value: int) -> tuple[int, int]:
    """The first and the last value of a size's bucket. Buckets end at 2, 3, 4, 6, 8, 12, 16, ...

    Those of negative numbers, such as a bound that counts from the end, mirror these.
    """
    if value < 0:
        first, last = bucket_of(-value)
        return -last, -first
    if value <= 4:
        return value, value
    width = 1 << ((value - 1).bit_length() - 2)
    first = (value - 1) // width * width
    return first + 1, first + width


class Guards:
    """Collects the conditions on some symbols, while a call with these `examples` is planned."""

    def __init__(self, examples: Sizes) -> None:
        self.examples, self.typical = examples, examples
        self.extremes: tuple[Sizes, ...] = (examples,)  # these, and the bucket's two ends
        self.bucket: tuple[int, ...] = ()  # sizes that are not negative in the example's bucket
        self.has_capacity = False  # whether some kernel has room only for sizes up to the bucket's
        self._least: dict[int, int] = {}  # for each formula, the least that it may be
        self._zeros: list[int] = []

    @contextmanager
    def recording(self) -> Iterator[Guards]:
        token = RECORDING.set(self)
        try:
            yield self
        finally:
            RECORDING.reset(token)

    def consulting(self) -> AbstractContextManager[Guards]:
        """Answers questions about a finished plan's sizes, and leaves its guards as they are."""
        return copy.deepcopy(self).recording()

    @property
    def conditions(self) -> tuple[int, ...]:
        """The sizes that must not be negative in a call."""
        return tuple(formula - least for formula, least in self._least.items())

    def admits(self, sizes: Sizes) -> bool:
        return _hold(self.conditions, sizes)

    def example(self, size: int) -> int:
        return int(value_at(size, self.examples))

    def is_nonnegative(self, size: int) -> bool:
        holds = self.example(size) >= 0
        self._require(size if holds else -1 - size)
        return holds

    def is_zero(self, size: int) -> bool:
        if size >= 0 and size <= 0:  # each comparison records its outcome
            self._zeros.append(size)
            return True
        return False

    def fix(self, size: int) -> int:
        """A size's value in the example, which every call must then share."""
        self.is_zero(size - (value := self.example(size)))
        return value

    def assume(self, conditions: Iterable[int]) -> None:
        """Adopts the conditions of an earlier step, such as a trace, which hold for the example."""
        conditions = [each for each in conditions if symbols_of(each) <= self.examples.keys()]
        self._zeros += (each for each in conditions if -each in conditions)
        for condition in conditions:
            self._require(condition)

    def _require(self, size: int) -> None:
        constant = terms_of(size).get((), 0)
        self._least[size - constant] = max(self._least.get(size - constant, -constant), -constant)

    def solved(self) -> dict[str, int]:
        """What the guards make some symbols equal to: from `s1 - s0 - 1 == 0`, `{s1: s0 + 1}`.

        With those put in, sizes that must be equal are the same formula.
        """
        found: dict[str, int] = {}
        for zero in self._zeros:
            if isinstance(zero := value_at(zero, found), Formula) and (new := _solve(zero)):
                found = {name: value_at(value, new) for name, value in found.items()} | new
        return found

    def aligned(self, names: Iterable[str]) -> dict[str, int]:
        """These symbols as multiples of `ALIGNED`, where the example has them so."""
        found = {}
        for name in (name for name in names if self.examples[name] > 0):
            if not self.examples[name] % ALIGNED:
                found[name] = ALIGNED * Formula.of(Symbol(name, ALIGNED))
                self._require(found[name] - _symbol(name))
                self._require(_symbol(name) - ALIGNED)
        return found

    def choose_bucket(self, names: Collection[str], ragged: Collection[str]) -> None:
        """Sets the sizes that choices are made for, which the whole bucket of these symbols shares.

        They are the bucket's furthest from 0, but odd for the `ragged` symbols, which misalign some
        rows. If the guards so far rule those sizes out, the example stands for them.
        """
        bucket, (typical, firsts, lasts) = [], (dict(self.examples) for _ in range(3))
        for name in sorted(names):
            symbol, (first, last) = _symbol(name), bucket_of(self.examples[name])
            sign, end = (1, last) if last > 0 else (-1, -first)
            typical[name] = sign * (end - (name in ragged and end > 4))
            firsts[name], lasts[name] = first, last
            bucket += [symbol - first, last - symbol]
            bucket += [symbol % ALIGNED - 1] * (name in ragged and self.examples[name] > 0)
        self.bucket, self.extremes = tuple(bucket), (self.examples, firsts, lasts)
        self.typical = typical if _hold(self.conditions, typical) else self.examples

    def set_apart(self, sizes: Sizes) -> None:
        """Makes a bucket of these values of some symbols alone, unless they are typical."""
        distance = sum(
            (_symbol(name) - value) * (_symbol(name) - value) for name, value in sizes.items()
        )
        if value_at(distance, self.typical) and _hold(self.bucket, {**self.examples, **sizes}):
            self.bucket += (distance - 1 if self.example(distance) else -distance,)


def current_guards() -> Guards:
    """The guards that are being recorded, or empty ones for a plan that has no symbols."""
    return RECORDING.get() or Guards({})


def _hold(conditions: Sequence[int], sizes: Sizes) -> bool:
    return all(value_at(each, sizes) >= 0 for each in conditions)


def _symbol(name: str) -> int:
    return Formula.of(Symbol(name))


def _solve(zero: Formula) -> dict[str, int]:
    """A value for the last symbol that can be solved for, in an equation `zero == 0`."""
    for monomial, coefficient in reversed(zero.terms.items()):
        match monomial:
            case (Symbol(name, step=1) as symbol,):
                rest = zero - coefficient * Formula.of(symbol)
                if name not in symbols_of(rest) and rest % coefficient == 0:
                    return {name: -rest // coefficient}
    return {}
