"""The pointwise op table. One row is all that an op needs to reach both frontends.

The operands of an op in the IR share one type, which is never a narrow float: the frontends
insert the casts. Functions named `ft::...` are defined in codegen/headers.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from compiler.ir import reference
from compiler.ir.reference import special


class Typing(enum.Enum):
    """How an op's operand and result types follow from the types that it is given."""

    FLOATING = enum.auto()  # integers and bools become float32
    FLOAT_ONLY = enum.auto()
    PROMOTED = enum.auto()
    NUMERIC = enum.auto()  # promoted; bools are refused
    SAME = enum.auto()  # the result keeps its type, a narrow one too
    BITWISE = enum.auto()  # integers and bools
    INTEGER = enum.auto()
    PREDICATE = enum.auto()  # promoted, and gives bool
    LOGICAL = enum.auto()  # each operand becomes bool
    SELECT = enum.auto()  # a bool, then operands that are promoted and keep their type
    PARTS = enum.auto()  # between a complex number and its parts


@dataclass(frozen=True)
class PointwiseOp:
    name: str
    typing: Typing
    cuda: str  # a C++ expression over {a}, {b} and {c}
    numpy: Callable[..., ArrayLike]
    cuda_integer: str | None = None  # the expression for integers and bools, where it differs

    @property
    def arity(self) -> int:
        return sum(f"{{{operand}}}" in self.cuda for operand in "abc")


Op, T = PointwiseOp, Typing

_ROWS = (
    Op("acos", T.FLOATING, "acos({a})", np.arccos),
    Op("acosh", T.FLOATING, "acosh({a})", np.arccosh),
    Op("asin", T.FLOATING, "asin({a})", np.arcsin),
    Op("asinh", T.FLOATING, "asinh({a})", np.arcsinh),
    Op("atan", T.FLOATING, "atan({a})", np.arctan),
    Op("atanh", T.FLOATING, "atanh({a})", np.arctanh),
    Op("cos", T.FLOATING, "cos({a})", np.cos),
    Op("cosh", T.FLOATING, "cosh({a})", np.cosh),
    Op("erf", T.FLOATING, "erf({a})", special("erf")),
    Op("erfc", T.FLOATING, "erfc({a})", special("erfc")),
    Op("erfcinv", T.FLOATING, "erfcinv({a})", special("erfcinv")),
    Op("erfinv", T.FLOATING, "erfinv({a})", special("erfinv")),
    Op("exp", T.FLOATING, "exp({a})", np.exp),
    Op("exp2", T.FLOATING, "exp2({a})", np.exp2),
    Op("expm1", T.FLOATING, "expm1({a})", np.expm1),
    Op("lgamma", T.FLOATING, "lgamma({a})", reference.lgamma),
    Op("log", T.FLOATING, "log({a})", np.log),
    Op("log10", T.FLOATING, "log10({a})", np.log10),
    Op("log1p", T.FLOATING, "log1p({a})", reference.log1p),
    Op("log2", T.FLOATING, "log2({a})", np.log2),
    Op("reciprocal", T.FLOATING, "1 / {a}", np.reciprocal),
    Op("rsqrt", T.FLOATING, "rsqrt({a})", lambda a: 1 / np.sqrt(a)),
    Op("sigmoid", T.FLOATING, "ft::sigmoid({a})", reference.sigmoid),
    Op("sin", T.FLOATING, "sin({a})", np.sin),
    Op("sinh", T.FLOATING, "sinh({a})", np.sinh),
    Op("sqrt", T.FLOATING, "sqrt({a})", np.sqrt),
    Op("tan", T.FLOATING, "tan({a})", np.tan),
    Op("tanh", T.FLOATING, "tanh({a})", np.tanh),
    Op("gelu", T.FLOATING, "ft::gelu({a})", lambda a: a * special("ndtr")(a)),
    Op("gelu_tanh", T.FLOATING, "ft::gelu_tanh({a})", reference.gelu_tanh),
    Op("neg", T.NUMERIC, "-{a}", np.negative, "ft::negate({a})"),
    Op("set", T.SAME, "{a}", np.copy),
    Op("segment_set", T.SAME, "{a}", np.copy),  # its readers go in a later kernel
    Op("abs", T.SAME, "fabs({a})", np.abs, "ft::magnitude({a})"),
    Op("ceil", T.SAME, "ceil({a})", reference.on_floats(np.ceil), "{a}"),
    Op("floor", T.SAME, "floor({a})", reference.on_floats(np.floor), "{a}"),
    Op("round", T.SAME, "rint({a})", reference.on_floats(np.rint), "{a}"),
    Op("trunc", T.SAME, "trunc({a})", reference.on_floats(np.trunc), "{a}"),
    Op("frac", T.SAME, "{a} - trunc({a})", reference.frac, "0"),
    Op("relu", T.SAME, "{a} < 0 ? 0 : {a}", lambda a: np.maximum(a, np.zeros_like(a))),
    Op("sign", T.SAME, "({a} > 0) - ({a} < 0)", lambda a: 1 * (a > 0) - 1 * (a < 0)),
    Op("silu", T.FLOAT_ONLY, "{a} * ft::sigmoid({a})", lambda a: a * reference.sigmoid(a)),
    Op("bitwise_not", T.BITWISE, "ft::bitwise_not({a})", np.invert),
    Op("isfinite", T.PREDICATE, "isfinite({a})", np.isfinite, "true"),
    Op("isinf", T.PREDICATE, "isinf({a})", np.isinf, "false"),
    Op("isnan", T.PREDICATE, "{a} != {a}", np.isnan),
    Op("isneginf", T.PREDICATE, "isinf({a}) && {a} < 0", lambda a: a == -np.inf, "false"),
    Op("isposinf", T.PREDICATE, "isinf({a}) && {a} > 0", lambda a: a == np.inf, "false"),
    Op("signbit", T.PREDICATE, "signbit({a})", np.signbit, "{a} < 0"),
    Op("logical_not", T.LOGICAL, "!{a}", np.logical_not),
    Op("add", T.PROMOTED, "{a} + {b}", np.add, "ft::add({a}, {b})"),
    Op("sub", T.NUMERIC, "{a} - {b}", np.subtract, "ft::subtract({a}, {b})"),
    Op("mul", T.PROMOTED, "{a} * {b}", np.multiply, "ft::multiply({a}, {b})"),
    Op("div", T.NUMERIC, "{a} / {b}", reference.div, "ft::quotient({a}, {b})"),
    Op("truediv", T.FLOATING, "{a} / {b}", np.true_divide),
    Op(
        "floor_divide",
        T.NUMERIC,
        "ft::floor_divide({a}, {b})",
        np.floor_divide,
        "ft::floor_quotient({a}, {b})",
    ),
    Op("mod", T.NUMERIC, "fmod({a}, {b})", np.fmod, "ft::rest({a}, {b})"),
    Op("fmod", T.NUMERIC, "fmod({a}, {b})", np.fmod, "ft::rest({a}, {b})"),
    Op("remainder", T.NUMERIC, "ft::remainder({a}, {b})", np.remainder, "ft::floor_rest({a}, {b})"),
    Op("pow", T.NUMERIC, "ft::power({a}, {b})", reference.power, "ft::integer_power({a}, {b})"),
    Op("minimum", T.PROMOTED, "{a} < {b} || {a} != {a} ? {a} : {b}", np.minimum),
    Op("maximum", T.PROMOTED, "{a} > {b} || {a} != {a} ? {a} : {b}", np.maximum),
    Op("atan2", T.FLOATING, "atan2({a}, {b})", np.arctan2),
    Op("nextafter", T.FLOAT_ONLY, "nextafter({a}, {b})", np.nextafter),
    Op("eq", T.PREDICATE, "{a} == {b}", np.equal),
    Op("ne", T.PREDICATE, "{a} != {b}", np.not_equal),
    Op("lt", T.PREDICATE, "{a} < {b}", np.less),
    Op("le", T.PREDICATE, "{a} <= {b}", np.less_equal),
    Op("gt", T.PREDICATE, "{a} > {b}", np.greater),
    Op("ge", T.PREDICATE, "{a} >= {b}", np.greater_equal),
    Op("logical_and", T.LOGICAL, "{a} && {b}", np.logical_and),
    Op("logical_or", T.LOGICAL, "{a} || {b}", np.logical_or),
    Op("bitwise_and", T.BITWISE, "{a} & {b}", np.bitwise_and),
    Op("bitwise_or", T.BITWISE, "{a} | {b}", np.bitwise_or),
    Op("bitwise_xor", T.BITWISE, "{a} ^ {b}", np.bitwise_xor),
    Op("bitwise_left_shift", T.INTEGER, "ft::shift_left({a}, {b})", np.left_shift),
    Op("bitwise_right_shift", T.INTEGER, "ft::shift_right({a}, {b})", np.right_shift),
    Op("logical_right_shift", T.INTEGER, "ft::shift_in_zeros({a}, {b})", reference.shift_in_zeros),
    Op("gcd", T.INTEGER, "ft::gcd({a}, {b})", np.gcd),
    Op("where", T.SELECT, "{a} ? {b} : {c}", np.where),
    Op("lerp", T.FLOATING, "ft::lerp({a}, {b}, {c})", reference.lerp),
    Op("imag", T.PARTS, "{a}.im", np.imag),
    Op("complex", T.PARTS, "ft::from_parts({a}, {b})", reference.from_parts),
)

POINTWISE = {row.name: row for row in _ROWS}

# The ops that take complex operands, each with its expression for them.
COMPLEX = {
    name: POINTWISE[name].cuda
    for name in (
        *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan"),
        *("tanh", "exp", "exp2", "expm1", "log", "log10", "log1p", "log2", "rsqrt", "sqrt"),
        *("sigmoid", "silu", "neg", "reciprocal", "add", "sub", "mul", "div", "truediv", "abs"),
        *("imag", "isfinite", "isinf", "isnan", "eq", "ne", "where", "set", "segment_set"),
    )
} | {
    "pow": "pow({a}, {b})",
    "lerp": "fabs({c}) < 0.5f ? {a} + {c} * ({b} - {a}) : {b} - ({b} - {a}) * (1 - {c})",
}


def instructions(name: str) -> int:
    """About how many an op takes for one element."""
    if name == "philox":
        return 16
    if name not in POINTWISE or POINTWISE[name].typing is Typing.PARTS:
        return 0
    if name in ("div", "truediv", "reciprocal", "sqrt", "rsqrt", "exp", "exp2", "lerp"):
        return 6
    return 20 if POINTWISE[name].typing in (Typing.FLOATING, Typing.FLOAT_ONLY) else 1


@dataclass(frozen=True)
class Approximation:
    """A faster float32 form of an op, which passes/precision.py may choose."""

    cuda: str
    error: float  # at most, as a share of the result


APPROXIMATIONS = {
    "exp": Approximation("ft::approx_exp({a})", 2**-16),
    "sigmoid": Approximation("ft::approx_sigmoid({a})", 2**-16),
    "silu": Approximation("{a} * ft::approx_sigmoid({a})", 2**-16),
    "gelu": Approximation("ft::approx_gelu({a})", 2**-16),
    "gelu_tanh": Approximation("ft::approx_gelu_tanh({a})", 2**-15),
    "tanh": Approximation("ft::approx_tanh({a})", 2**-11),
    "div": Approximation("ft::approx_divide({a}, {b})", 2**-22),
    "truediv": Approximation("ft::approx_divide({a}, {b})", 2**-22),
    "reciprocal": Approximation("ft::approx_divide(1, {a})", 2**-22),
}
