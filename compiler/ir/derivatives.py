"""The gradient rules of pointwise ops that are too long to stand in their records.

Each takes the result's gradient `g`, the result `y` and the operands, and agrees with PyTorch at
ties and kinks.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from compiler.ir.terms import Masked, Term

ERF_SLOPE = 2 / math.sqrt(math.pi)  # at 0
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def flat(g: Term, y: Term, *operands: Term) -> None:
    """The rule of a step function, whose gradient is 0."""


def unchanged(g: Term, *_: Term) -> Term:
    return g


def of_abs(g: Term, y: Term, a: Term) -> Term | Masked:
    return (g * a.conj() / y).only_where(y.ne(0)) if a.dtype.is_complex else g * a.sign()


def of_product(g: Term, y: Term, a: Term, b: Term) -> tuple[Term, ...]:
    return (g * 2 * a,) if a.value is b.value else (g * b, g * a)


def of_quotient(g: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    return g / b, -(g * y) / b


def of_rest(rounding: str) -> Callable[..., tuple[Term, Term]]:
    """The rule of a remainder, whose quotient is rounded by this op."""
    return lambda g, y, a, b: (g, -g * (a / b).apply(rounding))


def of_power(g: Term, y: Term, a: Term, b: Term) -> tuple[Term | Masked, Masked]:
    of_exponent = (g * y * a.log()).only_where(a.ne(0) | (b.to(b.dtype.real) < 0))
    if b.constant in (2, 3):
        return g * b * (a if b.constant == 2 else a * a), of_exponent
    return (g * b * a.pow(b - 1)).only_where(b.ne(0)), of_exponent


def of_extreme(loses: str) -> Callable[..., tuple[Masked, Masked]]:
    """The rule of `maximum` or `minimum`. An operand `loses` by this comparison, and ties share."""

    def rule(g: Term, y: Term, a: Term, b: Term) -> tuple[Masked, Masked]:
        share = ((a <= b) & (a >= b)).where(g * 0.5, g)
        first, second = (~getattr(one, loses)(other) for one, other in ((a, b), (b, a)))
        return share.only_where(first), share.only_where(second)

    return rule


def of_atan2(g: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    share = g / (a * a + b * b)
    return share * b, -share * a


def of_gelu_derivative(g: Term, y: Term, a: Term) -> Term:
    return g * (a * a * -0.5).exp() * (2 - a * a) * (1 / math.sqrt(math.tau))


def of_gelu_tanh_derivative(g: Term, y: Term, a: Term) -> Term:
    gate = (a * (1 + _GELU_CUBIC * a * a) * _GELU_SCALE).tanh()
    slope = (1 + 3 * _GELU_CUBIC * a * a) * _GELU_SCALE
    bend = 3 * _GELU_CUBIC * _GELU_SCALE * a - gate * slope * slope
    return g * (1 - gate * gate) * (slope + a * bend)


def of_silu(g: Term, y: Term, a: Term) -> Term:
    if not a.dtype.is_complex:
        return g * a.silu_derivative()
    return g * (y + a.sigmoid() * (1 - y))


def of_silu_derivative(g: Term, y: Term, a: Term) -> Term:
    gate = a.sigmoid()
    return g * gate * (1 - gate) * (2 + a * (1 - 2 * gate))
