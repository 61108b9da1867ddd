"""Arithmetic on sizes of any kind, and the questions that the compiler may ask of one.

What correctness rests on asks `equal`, `divides` or an order such as `<=`, each of which records a
guard if it must. A choice that only affects speed reads `typical`, and records nothing.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import TypeGuard

from compiler.ir.symbols import (
    Applied,
    Dynamic,
    Formula,
    applied,
    recording,
    terms_of,
    value_at,
)


def is_size(value: object) -> TypeGuard[int]:
    return isinstance(value, (int, Formula))


def is_static(size: int) -> bool:
    """Whether a size is the same in every launch of the kernel."""
    return not isinstance(size, (Dynamic, Formula))


def is_symbolic(size: int) -> bool:
    """Whether a size differs between the calls of one plan."""
    return isinstance(size, Formula) and bool(size.symbols)


def is_one(size: int | None) -> bool:
    """Whether a size is 1 in every launch of the kernel."""
    return size == 1 and not isinstance(size, Dynamic)


def plain(size: int) -> int:
    """A size as a plain int, unless it is symbolic."""
    return size if isinstance(size, Formula) and size.symbols else int(size)


def dynamic(size: int) -> int:
    """A size as an argument of the kernel, and not a literal."""
    return size if isinstance(size, Formula) else Dynamic(size)


def as_argument(size: int) -> int:
    """A size as `dynamic`, unless it is 0 or 1, which change what a kernel has to do."""
    return int(size) if size in (0, 1) else dynamic(size)


def hidden(size: int, number: int = 0) -> int:
    """A size whose value must not shape the source, so that plans for other values share a kernel.

    Like a symbol, it is never a multiple of 8 or equal to another size by luck. `number` tells
    apart the hidden sizes of one kernel.
    """
    if isinstance(size, Formula):
        return size
    return Formula.of(Applied(_first, (int(size), number), int(size), int(size)))


def _first(size: int, _: int) -> int:
    return size


def with_value(size: int, value: int) -> int:
    """`value` as the same kind of size as `size`, except that a `Dynamic` 0 becomes static."""
    return plain(value) if is_static(size) or value == 0 else dynamic(value)


def equal(a: int, b: int) -> bool:
    """Whether two sizes are equal, though they may be different formulas."""
    if a == b or not is_symbolic(difference := a - b):
        return a == b
    return recording(difference).is_zero(difference)


def divides(divisor: int, size: int) -> bool:
    return equal(size % divisor, 0)


def example(size: int) -> int:
    """A size's value in the call that is being planned. This records no guard."""
    return recording(size).example(size) if is_symbolic(size) else int(size)


def typical(size: int) -> int:
    """A size's value for choices that only affect speed. It is the same throughout a bucket."""
    is_formula = isinstance(size, Formula) and size.symbols
    return int(value_at(size, recording(size).typical) if is_formula else size)


def capacity(size: int) -> int:
    """Room for a size throughout its bucket. This records no guard."""
    if not is_symbolic(size):
        return int(size)
    values = []
    for sizes in recording(size).extremes:
        with suppress(ZeroDivisionError):  # the guards may rule out an end of the bucket
            values.append(int(value_at(size, sizes)))
    return max(values)


def reserve(size: int) -> int:
    """The `capacity` for a size, with a guard that a call's size fits in it."""
    room = capacity(size)
    if is_symbolic(size):
        recording(size).has_capacity = True
    return max(room, size)  # the comparison is what records the guard


def smaller(a: int, b: int) -> int:
    """`min`, as a formula where that saves a guard."""
    return applied(min, a, b) if is_symbolic(a) or is_symbolic(b) else min(a, b)


def larger(a: int, b: int) -> int:
    """`max`, as a formula where that saves a guard."""
    return applied(max, a, b) if is_symbolic(a) or is_symbolic(b) else max(a, b)


def common_divisor(*sizes: int) -> int:
    """The greatest common divisor of sizes that are not negative."""
    others = [size for size in sizes if size != 0]
    return others[0] if len(others) == 1 else applied(math.gcd, *others)


def known_divisor(*sizes: int) -> int:
    """The greatest number that divides all these sizes in every call."""
    return math.gcd(*(coefficient for size in sizes for coefficient in terms_of(size).values()))


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def clamp(number: int, least: int, most: int) -> int:
    return min(max(number, least), most)


def ceil_power(number: int) -> int:
    """The least power of two that is at least `number`."""
    return 1 << max(int(number) - 1, 0).bit_length()


def power_dividing(*numbers: int) -> int:
    """The largest power of two, up to 64, that divides all the numbers."""
    return known_divisor(64, *numbers)
