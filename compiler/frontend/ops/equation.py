"""Reads an einsum's equation."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from compiler.errors import ProgramError, ShapeError

Labels: TypeAlias = tuple[str, ...]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """A label for each axis of each operand, and of the output. Axes under `...` are numbered."""
    if not isinstance(equation, str):
        raise TypeError(f"einsum takes its equation first, as a string, not {equation!r}")
    left, arrow, right = "".join(equation.split()).partition("->")
    terms = [_split(term, equation) for term in left.split(",")]
    if len(terms) != len(ranks):
        raise ProgramError(f"{equation!r} names {len(terms)} operands, but einsum got {len(ranks)}")
    inputs, widest = [], 0
    for place, ((before, dots, after), rank) in enumerate(zip(terms, ranks, strict=True)):
        hidden = rank - len(before + after)
        if hidden < 0 or (hidden and not dots):
            raise ShapeError(
                f"{equation!r} names {len(before + after)} axes of operand {place}, "
                f"which has {rank}"
            )
        inputs.append((*before, *_hidden(hidden), *after))
        widest = max(widest, hidden)
    counts = Counter(label for before, _, after in terms for label in before + after)
    if not arrow:
        return inputs, (*_hidden(widest), *sorted(each for each in counts if counts[each] == 1))
    before, dots, after = _split(right, equation)
    for label, count in Counter(before + after).items():
        if count > 1 or label not in counts:
            fault = "twice" if count > 1 else "but no operand has it"
            raise ProgramError(f"the output of {equation!r} has {label} {fault}")
    return inputs, (*before, *_hidden(widest if dots else 0), *after)


def _split(term: str, equation: str) -> tuple[str, str, str]:
    if not (found := _TERM.fullmatch(term)):
        raise ProgramError(f"{term!r} in {equation!r} is not letters with at most one `...`")
    return found[1], found[2] or "", found[3]


def _hidden(count: int) -> Labels:
    """The labels of the axes under a `...`, which count from the end, as broadcasting does."""
    return tuple(f"...[{place}]" for place in range(-count, 0))
