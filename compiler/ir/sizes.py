"""Sizes that are known when a call is planned, and that its kernels take as arguments."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any


def _contagious(
    operation: Callable[[Any, Any], Any], on_shadows: Callable[[Any, Any], Any] | None = None
) -> Callable[[int, int], int]:
    """Makes an arithmetic method of `Dynamic`, whose result is `Dynamic` or `Opaque` in turn."""

    def method(self: int, other: int) -> int:
        if not isinstance(other, int):
            return NotImplemented
        value = operation(int(self), int(other))
        if not isinstance(self, Opaque) and not isinstance(other, Opaque):
            return Dynamic(value)
        shadow = (on_shadows or operation)(_shadow(self), _shadow(other))
        return Dynamic(value) if shadow == value else Opaque(value, shadow)

    return method


class Dynamic(int):
    """A size or stride that is known when a call is planned, but is an argument of the kernel.

    Whatever is computed from one is dynamic too. Code generation may look at its value, to see that
    it is a multiple of 8, say: a call with other sizes generates its source anew, and shares a
    kernel only if that source comes out the same.
    """

    __add__ = __radd__ = _contagious(operator.add)
    __mul__ = __rmul__ = _contagious(operator.mul)
    __sub__ = _contagious(operator.sub)
    __rsub__ = _contagious(lambda self, other: other - self)
    __floordiv__ = _contagious(operator.floordiv, operator.truediv)
    __rfloordiv__ = _contagious(lambda self, other: other // self, lambda self, other: other / self)

    def __neg__(self) -> int:
        return self * -1


class Opaque(Dynamic):
    """A dynamic size whose value must not shape the source, such as a run-time pad width.

    Calls with other values then share the kernel. To hide the value, each has a `shadow`: an
    arbitrary fraction that goes through the same arithmetic. So it is never 0, a multiple of 8 or
    equal to another size by luck, yet `(start + 16) - start` is plainly 16.
    """

    shadow: Fraction

    def __new__(cls, value: int, shadow: Fraction) -> Opaque:
        self = super().__new__(cls, value)
        self.shadow = shadow
        return self

    @staticmethod
    def numbered(number: int, value: int) -> Opaque:
        """An opaque size for the unknown with this number. Equal numbers give equal shadows."""
        return Opaque(value, Fraction(pow(7919, number + 3, 2**61 - 1), 2**31 - 1))

    def __reduce__(self) -> tuple[type[Opaque], tuple[int, Fraction]]:
        return Opaque, (int(self), self.shadow)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and (int(self), self.shadow) == (int(other), other.shadow)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((int(self), self.shadow.numerator))

    def __bool__(self) -> bool:
        return True

    def __mod__(self, divisor: int) -> int:
        return Opaque(int(self) % int(divisor), self.shadow)

    def __rmod__(self, dividend: int) -> int:
        return Opaque(int(dividend) % int(self), self.shadow)


def _shadow(size: int) -> Fraction:
    return size.shadow if isinstance(size, Opaque) else Fraction(int(size))


def is_static(size: int) -> bool:
    """Whether a size is the same in every launch of the kernel."""
    return not isinstance(size, Dynamic)


def is_one(size: int | None) -> bool:
    """Whether a size is 1 in every launch of the kernel."""
    return size == 1 and not isinstance(size, Dynamic)


def with_value(size: int, value: int) -> int:
    """`value` as the same kind of size as `size`, except that a `Dynamic` 0 becomes static."""
    if isinstance(size, Opaque):
        return Opaque(int(value), size.shadow)
    return int(value) if is_static(size) or value == 0 else Dynamic(value)


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def clamp(number: int, least: int, most: int) -> int:
    return min(max(number, least), most)


def ceil_power(number: int) -> int:
    """The least power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


def power_dividing(*numbers: int) -> int:
    """The largest power of two, up to 64, that divides all the numbers."""
    return math.gcd(64, *numbers)
