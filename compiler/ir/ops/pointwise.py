"""The pointwise ops. One call of `_define` gives an op to `ops` and to `fd.ops` alike.

`Pointwise` in record.py describes each field. The frontends insert the casts that `typing` asks
for, so `cuda` and `numpy` see operands of one type, and float32 in place of any narrower float.
So does `gradient`, which takes the result's gradient `g`, the result `y` and the operands.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from compiler.ir import derivatives as d
from compiler.ir import reference
from compiler.ir.ops.grouped import checked_ends
from compiler.ir.ops.record import (
    Approximation,
    Pointwise,
    RelativeError,
    Rounding,
    Typing,
    register,
)
from compiler.ir.reference import special
from compiler.ir.shapes import broadcast_operands

T = Typing
POINTWISE: dict[str, Pointwise] = {}
SAME = "the same"  # for `cuda_complex`: the expression for floats serves complex numbers too
# The default `instructions` for an op of each typing. Any other typing's is 1.
_INSTRUCTIONS = {T.FLOATING: 20, T.FLOAT_ONLY: 20, T.PARTS: 0}


def _define(
    name: str,
    typing: Typing,
    cuda: str,
    numpy: Callable[..., ArrayLike],
    cuda_integer: str | None = None,
    *,
    cuda_complex: str | None = None,
    instructions: int | None = None,
    gradient: Callable[..., Any] | None = None,
    is_public: bool = True,
    **other_fields: Any,
) -> None:
    record = Pointwise(
        name=name,
        axes=broadcast_operands,
        reference=lambda _, *operands: numpy(*operands),
        gradient=gradient and (lambda _, *terms: gradient(*terms)),
        typing=typing,
        cuda=cuda,
        numpy=numpy,
        cuda_integer=cuda_integer,
        cuda_complex=cuda if cuda_complex is SAME else cuda_complex,
        instructions=instructions or _INSTRUCTIONS.get(typing, 1),
        **other_fields,
    )
    register(record)
    if is_public:
        POINTWISE[name] = record


# Functions of one float.
_define(
    "acos",
    T.FLOATING,
    "acos({a})",
    np.arccos,
    cuda_complex=SAME,
    autocasts=True,
    gradient=lambda g, y, a: -g * (1 - a * a).rsqrt(),
)
_define(
    "acosh",
    T.FLOATING,
    "acosh({a})",
    np.arccosh,
    cuda_complex=SAME,
    rivals_memory=True,
    gradient=lambda g, y, a: g * (a + 1).rsqrt() * (a - 1).rsqrt(),
)
_define(
    "asin",
    T.FLOATING,
    "asin({a})",
    np.arcsin,
    cuda_complex=SAME,
    autocasts=True,
    gradient=lambda g, y, a: g * (1 - a * a).rsqrt(),
)
_define(
    "asinh",
    T.FLOATING,
    "asinh({a})",
    np.arcsinh,
    cuda_complex=SAME,
    rivals_memory=True,
    gradient=lambda g, y, a: g * (1 + a * a).rsqrt(),
)
_define(
    "atan",
    T.FLOATING,
    "atan({a})",
    np.arctan,
    cuda_complex=SAME,
    gradient=lambda g, y, a: g / (1 + a * a),
)
_define(
    "atanh",
    T.FLOATING,
    "atanh({a})",
    np.arctanh,
    cuda_complex=SAME,
    rivals_memory=True,
    gradient=lambda g, y, a: g / (1 - a * a),
)
_define(
    "cos",
    T.FLOATING,
    "cos({a})",
    np.cos,
    cuda_complex=SAME,
    has_slow_path=True,
    gradient=lambda g, y, a: -g * a.sin(),
)
_define(
    "cosh",
    T.FLOATING,
    "cosh({a})",
    np.cosh,
    cuda_complex=SAME,
    autocasts=True,
    gradient=lambda g, y, a: g * a.sinh(),
)
_define(
    "erf",
    T.FLOATING,
    "erf({a})",
    special("erf"),
    rivals_memory=True,
    gradient=lambda g, y, a: g * (-a * a).exp() * d.ERF_SLOPE,
)
_define(
    "erfc",
    T.FLOATING,
    "erfc({a})",
    special("erfc"),
    gradient=lambda g, y, a: g * (-a * a).exp() * -d.ERF_SLOPE,
)
_define(
    "erfcinv",
    T.FLOATING,
    "erfcinv({a})",
    special("erfcinv"),
    has_slow_path=True,
    gradient=lambda g, y, a: g * (y * y).exp() * (-1 / d.ERF_SLOPE),
)
_define(
    "erfinv",
    T.FLOATING,
    "erfinv({a})",
    special("erfinv"),
    has_slow_path=True,
    autocasts=True,
    gradient=lambda g, y, a: g * (y * y).exp() * (1 / d.ERF_SLOPE),
)
_define(
    "exp",
    T.FLOATING,
    "exp({a})",
    np.exp,
    cuda_complex=SAME,
    approximation=Approximation("ft::approx_exp({a})", 2**-16),
    instructions=6,
    autocasts=True,
    gradient=lambda g, y, a: g * y,
)
_define(
    "exp2",
    T.FLOATING,
    "exp2({a})",
    np.exp2,
    cuda_complex=SAME,
    instructions=6,
    gradient=lambda g, y, a: g * y * math.log(2),
)
_define(
    "expm1",
    T.FLOATING,
    "ft::exp_minus_one({a})",
    np.expm1,
    cuda_complex="expm1({a})",
    rivals_memory=True,
    autocasts=True,
    gradient=lambda g, y, a: g * (y + 1),
)
_define(
    "lgamma",
    T.FLOATING,
    "lgamma({a})",
    reference.lgamma,
    rounding=Rounding.OF_OPERANDS,
    has_slow_path=True,
    gradient=lambda g, y, a: g * a.apply("digamma"),
)
_define(
    "log",
    T.FLOATING,
    "log({a})",
    np.log,
    cuda_complex=SAME,
    rivals_memory=True,
    autocasts=True,
    gradient=lambda g, y, a: g / a,
)
_define(
    "log10",
    T.FLOATING,
    "log10({a})",
    np.log10,
    cuda_complex=SAME,
    rivals_memory=True,
    autocasts=True,
    gradient=lambda g, y, a: g / (a * math.log(10)),
)
_define(
    "log1p",
    T.FLOATING,
    "ft::log_one_plus({a})",
    reference.log1p,
    cuda_complex="log1p({a})",
    rivals_memory=True,
    autocasts=True,
    gradient=lambda g, y, a: g / (a + 1),
)
_define(
    "log2",
    T.FLOATING,
    "log2({a})",
    np.log2,
    cuda_complex=SAME,
    rivals_memory=True,
    autocasts=True,
    gradient=lambda g, y, a: g / (a * math.log(2)),
)
_define(
    "reciprocal",
    T.FLOATING,
    "1 / {a}",
    np.reciprocal,
    cuda_complex=SAME,
    approximation=Approximation("ft::approx_divide(1, {a})", 2**-22),
    instructions=6,
    relative_error=RelativeError.ADDED,
    autocasts=True,
    gradient=lambda g, y, a: -g * y * y,
)
_define(
    "rsqrt",
    T.FLOATING,
    "rsqrt({a})",
    lambda a: 1 / np.sqrt(a),
    cuda_complex=SAME,
    instructions=6,
    autocasts=True,
    gradient=lambda g, y, a: g * -0.5 * y * y * y,
)
_define(
    "sigmoid",
    T.FLOATING,
    "ft::sigmoid({a})",
    reference.sigmoid,
    cuda_complex=SAME,
    approximation=Approximation("ft::approx_sigmoid({a})", 2**-16),
    gradient=lambda g, y, a: g * (1 - y) * y,
)
_define(
    "sin",
    T.FLOATING,
    "sin({a})",
    np.sin,
    cuda_complex=SAME,
    has_slow_path=True,
    gradient=lambda g, y, a: g * a.cos(),
)
_define(
    "sinh",
    T.FLOATING,
    "sinh({a})",
    np.sinh,
    cuda_complex=SAME,
    autocasts=True,
    gradient=lambda g, y, a: g * a.cosh(),
)
_define(
    "sqrt",
    T.FLOATING,
    "sqrt({a})",
    np.sqrt,
    cuda_complex=SAME,
    instructions=6,
    gradient=lambda g, y, a: g / (2 * y),
)
_define(
    "tan",
    T.FLOATING,
    "tan({a})",
    np.tan,
    cuda_complex=SAME,
    has_slow_path=True,
    autocasts=True,
    gradient=lambda g, y, a: g * (1 + y * y),
)
_define(
    "tanh",
    T.FLOATING,
    "tanh({a})",
    np.tanh,
    cuda_complex=SAME,
    approximation=Approximation("ft::approx_tanh({a})", 2**-11),
    gradient=lambda g, y, a: g * (1 - y * y),
)
_define(
    "gelu",
    T.FLOATING,
    "ft::gelu({a})",
    lambda a: a * special("ndtr")(a),
    approximation=Approximation("ft::approx_gelu({a})", 2**-16),
    rounding=Rounding.OF_OPERANDS,
    gradient=lambda g, y, a: g * a.gelu_derivative(),
)
_define(
    "gelu_tanh",
    T.FLOATING,
    "ft::gelu_tanh({a})",
    reference.gelu_tanh,
    approximation=Approximation("ft::approx_gelu_tanh({a})", 2**-15),
    rounding=Rounding.OF_OPERANDS,
    gradient=lambda g, y, a: g * a.gelu_tanh_derivative(),
)
_define(
    "gelu_derivative",
    T.FLOATING,
    "ft::gelu_derivative({a})",
    lambda a: special("ndtr")(a) + a * np.exp(a * a / -2) / math.sqrt(math.tau),
    approximation=Approximation("ft::approx_gelu_derivative({a})", 2**-13),
    rounding=Rounding.OF_OPERANDS,
    gradient=d.of_gelu_derivative,
)
_define(
    "gelu_tanh_derivative",
    T.FLOATING,
    "ft::gelu_tanh_derivative({a})",
    reference.gelu_tanh_derivative,
    approximation=Approximation("ft::approx_gelu_tanh_derivative({a})", 2**-15),
    rounding=Rounding.OF_OPERANDS,
    gradient=d.of_gelu_tanh_derivative,
)
_define(
    "silu_derivative",
    T.FLOATING,
    "ft::silu_derivative({a}, ft::sigmoid({a}))",
    lambda a: reference.sigmoid(a) * (1 + a * reference.sigmoid(-a)),
    approximation=Approximation("ft::silu_derivative({a}, ft::approx_sigmoid({a}))", 2**-16),
    rounding=Rounding.OF_OPERANDS,
    gradient=d.of_silu_derivative,
)

# Other functions of one operand.
_define(
    "neg",
    T.NUMERIC,
    "-{a}",
    np.negative,
    "ft::negate({a})",
    cuda_complex=SAME,
    rounding=Rounding.NONE,
    relative_error=RelativeError.KEPT,
    gradient=lambda g, y, a: -g,
)
_define(
    "set",
    T.SAME,
    "{a}",
    np.copy,
    cuda_complex=SAME,
    rounding=Rounding.NONE,
    relative_error=RelativeError.KEPT,
    gradient=d.unchanged,
)
# A copy that forces a cut: its readers go in a later kernel.
_define(
    "segment_set",
    T.SAME,
    "{a}",
    np.copy,
    cuda_complex=SAME,
    rounding=Rounding.NONE,
    relative_error=RelativeError.KEPT,
    gradient=d.unchanged,
)
_define(
    "abs",
    T.SAME,
    "fabs({a})",
    np.abs,
    "ft::magnitude({a})",
    cuda_complex=SAME,
    rounding=Rounding.NONE,
    relative_error=RelativeError.KEPT,
    gradient=d.of_abs,
)
_define(
    "ceil",
    T.SAME,
    "ceil({a})",
    reference.on_floats(np.ceil),
    "{a}",
    rounding=Rounding.WHOLE,
    gradient=d.flat,
)
_define(
    "floor",
    T.SAME,
    "floor({a})",
    reference.on_floats(np.floor),
    "{a}",
    rounding=Rounding.WHOLE,
    gradient=d.flat,
)
_define(
    "round",
    T.SAME,
    "rint({a})",
    reference.on_floats(np.rint),
    "{a}",
    rounding=Rounding.WHOLE,
    gradient=d.flat,
)
_define(
    "trunc",
    T.SAME,
    "trunc({a})",
    reference.on_floats(np.trunc),
    "{a}",
    rounding=Rounding.WHOLE,
    gradient=d.flat,
)
_define("frac", T.SAME, "{a} - trunc({a})", reference.frac, "0", gradient=d.unchanged)
_define(
    "relu",
    T.SAME,
    "{a} < 0 ? 0 : {a}",
    lambda a: np.maximum(a, np.zeros_like(a)),
    rounding=Rounding.NONE,
    gradient=lambda g, y, a: g.only_where(~(y <= 0)),
)
_define(
    "sign",
    T.SAME,
    "({a} > 0) - ({a} < 0)",
    lambda a: 1 * (a > 0) - 1 * (a < 0),
    rounding=Rounding.NONE,
    gradient=d.flat,
)
_define(
    "silu",
    T.FLOAT_ONLY,
    "{a} * ft::sigmoid({a})",
    lambda a: a * reference.sigmoid(a),
    cuda_complex=SAME,
    approximation=Approximation("{a} * ft::approx_sigmoid({a})", 2**-16),
    gradient=d.of_silu,
)
_define("bitwise_not", T.BITWISE, "ft::bitwise_not({a})", np.invert)
_define("isfinite", T.PREDICATE, "isfinite({a})", np.isfinite, "true", cuda_complex=SAME)
_define("isinf", T.PREDICATE, "isinf({a})", np.isinf, "false", cuda_complex=SAME)
_define("isnan", T.PREDICATE, "{a} != {a}", np.isnan, cuda_complex=SAME)
_define("isneginf", T.PREDICATE, "isinf({a}) && {a} < 0", lambda a: a == -np.inf, "false")
_define("isposinf", T.PREDICATE, "isinf({a}) && {a} > 0", lambda a: a == np.inf, "false")
_define("signbit", T.PREDICATE, "signbit({a})", np.signbit, "{a} < 0")
_define("logical_not", T.LOGICAL, "!{a}", np.logical_not)

# Functions of two operands.
_define(
    "add",
    T.PROMOTED,
    "{a} + {b}",
    np.add,
    "ft::add({a}, {b})",
    cuda_complex=SAME,
    gradient=lambda g, y, a, b: (g, g),
)
_define(
    "sub",
    T.NUMERIC,
    "{a} - {b}",
    np.subtract,
    "ft::subtract({a}, {b})",
    cuda_complex=SAME,
    gradient=lambda g, y, a, b: (g, -g),
)
_define(
    "mul",
    T.PROMOTED,
    "{a} * {b}",
    np.multiply,
    "ft::multiply({a}, {b})",
    cuda_complex=SAME,
    relative_error=RelativeError.ADDED,
    gradient=d.of_product,
)
_define(
    "div",
    T.NUMERIC,
    "{a} / {b}",
    reference.div,
    "ft::quotient({a}, {b})",
    cuda_complex=SAME,
    approximation=Approximation("ft::approx_divide({a}, {b})", 2**-22),
    instructions=6,
    relative_error=RelativeError.ADDED,
    divides=True,
    gradient=d.of_quotient,
)
_define(
    "truediv",
    T.FLOATING,
    "{a} / {b}",
    np.true_divide,
    cuda_complex=SAME,
    approximation=Approximation("ft::approx_divide({a}, {b})", 2**-22),
    instructions=6,
    relative_error=RelativeError.ADDED,
    gradient=d.of_quotient,
)
_define(
    "floor_divide",
    T.NUMERIC,
    "ft::floor_divide({a}, {b})",
    np.floor_divide,
    "ft::floor_quotient({a}, {b})",
    rounding=Rounding.WHOLE,
    divides=True,
    gradient=d.flat,
)
_define(
    "mod",
    T.NUMERIC,
    "fmod({a}, {b})",
    np.fmod,
    "ft::rest({a}, {b})",
    divides=True,
    has_slow_path=True,
    gradient=d.of_rest("trunc"),
)
_define(
    "fmod",
    T.NUMERIC,
    "fmod({a}, {b})",
    np.fmod,
    "ft::rest({a}, {b})",
    divides=True,
    has_slow_path=True,
    gradient=d.of_rest("trunc"),
)
_define(
    "remainder",
    T.NUMERIC,
    "ft::remainder({a}, {b})",
    np.remainder,
    "ft::floor_rest({a}, {b})",
    divides=True,
    has_slow_path=True,
    gradient=d.of_rest("floor"),
)
_define(
    "pow",
    T.NUMERIC,
    "ft::power({a}, {b})",
    reference.power,
    "ft::integer_power({a}, {b})",
    cuda_complex="pow({a}, {b})",
    autocasts=True,
    gradient=d.of_power,
)
_define(
    "minimum",
    T.PROMOTED,
    "ft::lesser({a}, {b})",
    np.minimum,
    "{a} < {b} ? {a} : {b}",
    rounding=Rounding.NONE,
    gradient=d.of_extreme("gt"),
)
_define(
    "maximum",
    T.PROMOTED,
    "ft::greater({a}, {b})",
    np.maximum,
    "{a} > {b} ? {a} : {b}",
    rounding=Rounding.NONE,
    gradient=d.of_extreme("lt"),
)
_define("atan2", T.FLOATING, "atan2({a}, {b})", np.arctan2, gradient=d.of_atan2)
_define("nextafter", T.FLOAT_ONLY, "nextafter({a}, {b})", np.nextafter, gradient=d.unchanged)
_define("eq", T.PREDICATE, "{a} == {b}", np.equal, cuda_complex=SAME)
_define("ne", T.PREDICATE, "{a} != {b}", np.not_equal, cuda_complex=SAME)
_define("lt", T.PREDICATE, "{a} < {b}", np.less)
_define("le", T.PREDICATE, "{a} <= {b}", np.less_equal)
_define("gt", T.PREDICATE, "{a} > {b}", np.greater)
_define("ge", T.PREDICATE, "{a} >= {b}", np.greater_equal)
_define("logical_and", T.LOGICAL, "{a} && {b}", np.logical_and)
_define("logical_or", T.LOGICAL, "{a} || {b}", np.logical_or)
_define("bitwise_and", T.BITWISE, "{a} & {b}", np.bitwise_and)
_define("bitwise_or", T.BITWISE, "{a} | {b}", np.bitwise_or)
_define("bitwise_xor", T.BITWISE, "{a} ^ {b}", np.bitwise_xor)
_define("bitwise_left_shift", T.INTEGER, "ft::shift_left({a}, {b})", np.left_shift)
_define("bitwise_right_shift", T.INTEGER, "ft::shift_right({a}, {b})", np.right_shift)
_define("logical_right_shift", T.INTEGER, "ft::shift_in_zeros({a}, {b})", reference.shift_in_zeros)
_define("gcd", T.INTEGER, "ft::gcd({a}, {b})", np.gcd, has_slow_path=True)

# Functions of three, and the parts of complex numbers.
_define(
    "where",
    T.SELECT,
    "{a} ? {b} : {c}",
    np.where,
    cuda_complex=SAME,
    rounding=Rounding.NONE,
    relative_error=RelativeError.KEPT,
    gradient=lambda g, y, a, b, c: (None, g.only_where(a), g.only_where(~a)),
)
_define(
    "lerp",
    T.FLOATING,
    "ft::lerp({a}, {b}, {c})",
    reference.lerp,
    cuda_complex="fabs({c}) < 0.5f ? {a} + {c} * ({b} - {a}) : {b} - ({b} - {a}) * (1 - {c})",
    instructions=6,
    rounding=Rounding.OF_OPERANDS,
    gradient=lambda g, y, a, b, c: (g * (1 - c), g * c, g * (b - a)),
)
_define(
    "imag",
    T.PARTS,
    "{a}.im",
    np.imag,
    cuda_complex=SAME,
    gradient=lambda g, y, a: g.full(0).complex(-g),
)
_define(
    "complex",
    T.PARTS,
    "ft::from_parts({a}, {b})",
    reference.from_parts,
    gradient=lambda g, y, a, b: (g, -g.imag()),
)

_define(
    "digamma",
    T.FLOATING,
    "ft::digamma({a})",
    special("digamma"),
    rounding=Rounding.OF_OPERANDS,
    has_slow_path=True,
    is_public=False,
)

# These two serve attention. The second is exp(a) / 2^b, by which its backward pass gets a
# probability back from a score, less its row's peak, and the logarithm of the row's total.
_define(
    "fma",
    T.FLOAT_ONLY,
    "fma({a}, {b}, {c})",
    lambda a, b, c: a.astype(float) * b + c,
    is_public=False,
)
_define(
    "group_end",  # from the end, the group's start, and the most that the end may be
    T.INTEGER,
    "{a} /* from {b} to {c} */",
    checked_ends,
    is_public=False,
)
_define(
    "probability",
    T.FLOAT_ONLY,
    "exp({a}) * exp2(-{b})",
    lambda a, b: np.exp(a) * np.exp2(-b),
    approximation=Approximation("ft::approx_exp2(fmaf({a}, 1.44269504f, -{b}))", 2**-16),
    is_public=False,
    gradient=lambda g, y, a, b: (g * y, g * y * -math.log(2)),
)
