"""NumPy's ufuncs in `ops`, with NumPy's dtypes. CuPy's and SciPy's have the same names."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler.frontend.traced import Traced, ops
from compiler.frontend.traced.indexing import as_stand_in
from compiler.frontend.varying import Varying
from compiler.ir.dtypes import Category, DataType
from compiler.runtime.arrays import as_dtype, library_of

Formula = Callable[..., Any]


def _logaddexp(a: Traced, b: Traced) -> Traced:
    larger, gap = ops.maximum(a, b), ops.abs(ops.sub(a, b))
    return ops.where(ops.eq(a, b), ops.add(a, math.log(2)), larger + ops.log1p(ops.exp(-gap)))


def _hypot(a: Traced, b: Traced) -> Traced:
    a, b = ops.abs(a), ops.abs(b)
    larger, ratio = ops.maximum(a, b), ops.truediv(ops.minimum(a, b), ops.maximum(a, b))
    found = ops.where(larger == 0, 0.0, larger * ops.sqrt(1 + ratio * ratio))
    return ops.where(ops.isinf(a) | ops.isinf(b), math.inf, found)


def _copysign(a: Traced, b: Traced) -> Traced:
    return ops.where(ops.signbit(b), -ops.abs(a), ops.abs(a))


def _cbrt(a: Traced) -> Traced:
    root = ops.abs(a) ** (1 / 3)
    better = root - (root - ops.abs(a) / (root * root)) / 3  # since 1 / 3 is not exact
    return _copysign(ops.where(ops.isfinite(better), better, root), a)


def _power(a: Traced, b: Any) -> Traced:
    return a * a if type(b) in (int, float) and b == 2 else ops.pow(a, b)


def _skipping_nan(extreme: Formula) -> Formula:
    return lambda a, b: ops.where(ops.isnan(a), b, ops.where(ops.isnan(b), a, extreme(a, b)))


def _same(names: str) -> dict[str, Formula]:
    """The ufuncs that are one of our ops, by the same name or as `theirs:ours`."""
    pairs = (name.partition(":") for name in names.split())
    return {theirs: getattr(ops, ours or theirs) for theirs, _, ours in pairs}


UFUNCS: dict[str, Formula] = {
    **_same("add subtract:sub multiply:mul divide:truediv true_divide:truediv floor_divide fmod"),
    **_same("remainder negative:neg positive:set absolute:abs fabs:abs reciprocal sqrt gcd"),
    **_same("exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin:asin"),
    **_same("arccos:acos arctan:atan arctan2:atan2 arcsinh:asinh arccosh:acosh arctanh:atanh"),
    **_same("ceil floor trunc rint:round maximum minimum nextafter isfinite isinf isnan signbit"),
    **_same("equal:eq not_equal:ne less:lt less_equal:le greater:gt greater_equal:ge matmul"),
    **_same("logical_and logical_or logical_not bitwise_and bitwise_or bitwise_xor"),
    **_same("invert:bitwise_not left_shift:bitwise_left_shift right_shift:bitwise_right_shift"),
    **_same("erf erfc erfinv erfcinv gammaln:lgamma expit:sigmoid"),
    "power": _power,
    "float_power": _power,
    "square": lambda a: a * a,
    "sign": lambda a: ops.where(ops.isnan(a), a, ops.sign(a)),
    "cbrt": _cbrt,
    "hypot": _hypot,
    "copysign": _copysign,
    "logaddexp": _logaddexp,
    "fmax": _skipping_nan(ops.maximum),
    "fmin": _skipping_nan(ops.minimum),
    "heaviside": lambda a, b: ops.where(ops.eq(a, 0), b, ops.where(ops.isnan(a), a, a > 0)),
    "logical_xor": lambda a, b: ops.ne(ops.logical_not(a), ops.logical_not(b)),
    "conjugate": lambda a: (
        ops.complex(ops.real(a), -ops.imag(a)) if a.dtype.is_complex else ops.set(a)
    ),
    **dict.fromkeys(("deg2rad", "radians"), lambda a: a * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda a: a * (180 / math.pi)),
    "ndtr": lambda a: 0.5 * ops.erfc(a * -math.sqrt(0.5)),
    "ndtri": lambda a: ops.erfcinv(2 * a) * -math.sqrt(2),
    "logit": lambda a: ops.log(a / (1 - a)),
    "xlogy": lambda a, b: ops.where(ops.eq(a, 0) & ~ops.isnan(b), 0.0, ops.mul(a, ops.log(b))),
}


def applied(name: str, operands: Sequence[Any], dtype: object = None) -> Traced:
    """A ufunc's result, computed in the types of the loop that NumPy would choose."""
    operands = [as_stand_in(each) if _is_array(each) else each for each in operands]
    # SciPy's are not imported for this. They take their dtypes as NumPy's own float functions do.
    ufunc = getattr(np, name, None) or (np.exp, np.arctan2)[len(operands) - 1]
    wanted: Any = (
        {} if dtype is None else {"signature": (*[None] * ufunc.nin, as_dtype(dtype).numpy)}
    )
    kinds = [kind_of(each) for each in operands]
    if all(
        isinstance(each, type) for each in kinds
    ):  # only Python's numbers, which are not weak then
        kinds = list(map(np.dtype, kinds))
    *loop, result = map(
        as_dtype, ufunc.resolve_dtypes((*kinds, None), casting="same_kind", **wanted)
    )
    if result is DataType.Bool and int in kinds:  # so that no number wraps before it is compared
        loop = [DataType.Int if each.category is Category.INTEGER else each for each in loop]
    return typed(UFUNCS[name](*map(converted, operands, loop)), result)


def kind_of(operand: Any) -> Any:
    """An operand's dtype, or for one of Python's numbers its type, which NumPy takes as weak."""
    if isinstance(operand, Traced) and operand._is_tensor:
        return operand.dtype.numpy
    kind = operand._real_class if isinstance(operand, Traced | Varying) else type(operand)
    if issubclass(kind, np.generic | bool):
        return np.dtype(kind)
    return next((each for each in (int, float, complex) if issubclass(kind, each)), kind)


def common_type(*operands: Any) -> DataType:
    """NumPy's `result_type`."""
    kinds = map(kind_of, operands)
    return as_dtype(np.result_type(*(each() if isinstance(each, type) else each for each in kinds)))


def converted(operand: Any, dtype: DataType) -> Any:
    """An operand in `dtype`. A number stays one, and only joins that type's category."""
    if isinstance(operand, Traced) and operand._is_tensor:
        return operand if operand.dtype is dtype else operand.to(dtype)
    if isinstance(operand, np.generic):
        operand = operand.item()
    kind = (bool, int, float, complex)[dtype.category]
    if isinstance(operand, Traced | Varying):
        return ops.cast(Traced(ops._operand(operand)), DataType.of_number(kind()))
    return kind(operand)


def typed(result: Traced, dtype: DataType) -> Traced:
    """A result with the dtype that NumPy gives it. A number becomes one of NumPy's scalars."""
    if result._is_tensor:
        return converted(result, dtype)  # type: ignore[no-any-return]
    result = Traced(ops.cast(ops.cast(result, dtype), dtype.widened)._operand)
    result._real_class = dtype.numpy.type
    return result


def _is_array(operand: object) -> bool:
    return isinstance(operand, list | tuple) or (
        not isinstance(operand, Traced) and library_of(type(operand)) is not None
    )


def operand(given: Any) -> Any:
    """A stand-in for a real array or a list. A stand-in or a number stays as it is."""
    return as_stand_in(given) if _is_array(given) else given


def array(given: Any, dtype: object = None) -> Traced:
    """NumPy's `asarray`: a stand-in for a tensor, whose sizes are known."""
    own = operand(given)
    if not (isinstance(own, Traced) and own._is_tensor):
        own = ops.full([], own, dtype or common_type(own))
    found: Traced = converted(own._sized(), own.dtype if dtype is None else as_dtype(dtype))
    return found
