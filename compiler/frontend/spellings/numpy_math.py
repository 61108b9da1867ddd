"""NumPy's reductions, products and other functions of values. Each takes NumPy's arguments."""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler.errors import ProgramError
from compiler.frontend.spellings.numpy_ufuncs import (
    Formula,
    applied,
    array,
    common_type,
    converted,
    operand,
    typed,
)
from compiler.frontend.traced import Traced, ops
from compiler.frontend.traced.shapes import count, sizes, wide
from compiler.ir.domain import position, positions
from compiler.ir.dtypes import DataType
from compiler.runtime.arrays import as_dtype

Axis = int | Sequence[int] | None


def _axes(x: Traced, axis: Axis) -> list[int]:
    given = range(x.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    return sorted(positions(given, x.ndim))


def _result_type(function: Formula, x: Traced, dtype: object = None) -> DataType:
    """The dtype that one of NumPy's reductions gives."""
    return as_dtype(function(np.ones(1, x.dtype.numpy)).dtype if dtype is None else dtype)


def _folded(name: str, x: Traced, axis: Axis, keepdims: bool, dtype: DataType) -> Traced:
    x, dims = converted(x, dtype), _axes(x, axis)
    return typed(getattr(ops, name)(x, dims, bool(keepdims)) if dims else ops.set(x), dtype)


def _total(name: str, identity: int) -> Formula:
    def function(
        a: Any,
        axis: Axis = None,
        dtype: object = None,
        keepdims: bool = False,
        *,
        where: Any = True,
    ) -> Traced:
        x = array(a)
        kind = _result_type(np.sum, x, dtype)
        x = x if where is True else ops.where(operand(where), converted(x, kind), identity)
        return _folded(name, x, axis, keepdims, kind)

    return function


def _extreme(name: str) -> Formula:
    def function(
        a: Any, axis: Axis = None, *, keepdims: bool = False, initial: Any = None
    ) -> Traced:
        found = _folded(name, x := array(a), axis, keepdims, x.dtype)
        return (
            found
            if initial is None
            else typed(getattr(ops, f"{name}imum")(found, initial), x.dtype)
        )

    return function


def _truth(name: str) -> Formula:
    def function(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Traced:
        dims = _axes(x := array(a), axis)
        return getattr(ops, name)(x, dims, keepdims) if dims else x != 0

    return function


def _position(name: str) -> Formula:
    return lambda a, axis=None, *, keepdims=False: getattr(ops, name)(array(a), axis, keepdims)


def _scan(name: str) -> Formula:
    def function(a: Any, axis: int | None = None, dtype: object = None) -> Traced:
        x = array(a).reshape(-1) if axis is None else array(a)
        kind = x.dtype if name in ("cummax", "cummin") else _result_type(np.sum, x, dtype)
        return typed(getattr(ops, name)(converted(x, kind), axis or 0), kind)

    return function


total, largest, least = _total("sum", 0), _extreme("max"), _extreme("min")


def mean(a: Any, axis: Axis = None, dtype: object = None, keepdims: bool = False) -> Traced:
    kind = _result_type(np.mean, x := array(a), dtype)
    return typed(_folded("sum", x, axis, keepdims, kind.widened) / count(x, _axes(x, axis)), kind)


def var(
    a: Any, axis: Axis = None, dtype: object = None, *, ddof: Any = 0, keepdims: bool = False
) -> Traced:
    kind = _result_type(np.mean, x := array(a), dtype)
    return typed(
        ops.var(converted(x, kind), _axes(x, axis) or None, float(ddof), keepdims), kind.real
    )


def average(a: Any, axis: Axis = None, weights: Any = None, *, keepdims: bool = False) -> Traced:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    x, shares = array(a), array(weights)
    if shares.ndim != x.ndim:
        shares = ops.broadcast(shares, [n not in _axes(x, axis) for n in range(x.ndim)])
    sums = (total(e, axis, keepdims=keepdims) for e in (applied("multiply", [x, shares]), shares))
    return applied("divide", [*sums])


def _numbers(x: Traced) -> Traced:
    return ops.where(ops.isnan(x), False, x)


def nanmean(a: Any, axis: Axis = None, dtype: object = None, keepdims: bool = False) -> Traced:
    kind = _result_type(np.mean, x := array(a), dtype)
    terms = total(_numbers(x), axis, kind.widened, keepdims)
    return typed(terms / total(x == x, axis, keepdims=keepdims), kind)


def norm(x: Any, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Traced:
    kind = _result_type(np.mean, x := array(x)).real
    x, dims = wide(converted(abs(x), kind)), _axes(x, axis)
    if len(dims) > 1 and ord not in (None, "fro"):
        raise ProgramError("of a matrix's norms, a fused function has only Frobenius's")
    power = 2 if ord in (None, "fro") else float(ord)
    if math.isinf(power):
        return typed((largest if power > 0 else least)(x, dims, keepdims=keepdims), kind)
    terms = x != 0 if power == 0 else x * x if power == 2 else x if power == 1 else x**power
    found = total(terms, dims, x.dtype, keepdims)
    return typed(found if power in (0, 1) else found ** (1 / power), kind)


def sort(a: Any, axis: int | None = -1, kind: object = None, *, stable: object = None) -> Traced:
    return ops.sort(array(a).reshape(-1) if axis is None else array(a), axis or 0)[0]


def argsort(a: Any, axis: int | None = -1, kind: object = None, *, stable: object = None) -> Traced:
    return ops.argsort(array(a).reshape(-1) if axis is None else array(a), axis or 0)


def median(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Traced:
    ordered, dim = sort(x := array(a), axis), 0 if axis is None else position(axis, array(a).ndim)
    size, kind = sizes(ordered)[dim], _result_type(np.mean, x)
    low, high, last = (
        converted(ops.select(ordered, n, dim), kind) for n in ((size - 1) // 2, size // 2, -1)
    )
    found = typed(ops.where(ops.isnan(last), last, (low + high) / 2), kind)
    return ops.broadcast(found, [n in _axes(x, axis) for n in range(x.ndim)]) if keepdims else found


def where(condition: Any, x: Any = None, y: Any = None) -> Traced:
    if x is None or y is None:
        raise ProgramError(
            "where needs both of its values: with neither, its result's size is not known"
        )
    x, y = operand(x), operand(y)
    kind, mask = common_type(x, y), array(condition, bool)
    if not any(isinstance(each, Traced) and each.ndim for each in (x, y)):
        x = ops.expand(array(x, kind), [1] * mask.ndim)  # so that it decides the dtype
    return typed(ops.where(mask, converted(x, kind), converted(y, kind)), kind)


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Traced:
    pairs = reversed(list(zip(condlist, choicelist, strict=True)))
    return functools.reduce(lambda rest, pair: where(pair[0], pair[1], rest), pairs, default)  # type: ignore[no-any-return]


def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Traced:
    for name, bounds in (("maximum", (a_min, min)), ("minimum", (a_max, max))):
        for bound in (each for each in bounds if each is not None):
            a = applied(name, [a, bound])
    return ops.set(a) if all(each is None for each in (a_min, a_max, min, max)) else a


def rounded(a: Any, decimals: int = 0) -> Traced:
    x, scale = array(a), 10.0 ** abs(int(decimals))
    if decimals == 0 or (decimals > 0 and not x.dtype.is_inexact):
        return ops.round(x)
    own = x if x.dtype.is_inexact else x.to(DataType.Double)
    return typed(
        ops.round(own * scale) / scale if decimals > 0 else ops.round(own / scale) * scale, x.dtype
    )


def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Traced:
    if not (x := array(x)).dtype.is_floating:
        return ops.set(x)
    import ml_dtypes

    most = float(ml_dtypes.finfo(x.dtype.numpy).max)
    x = ops.where(ops.isnan(x), nan, x)
    x = ops.where(ops.isposinf(x), most if posinf is None else posinf, x)
    return ops.where(ops.isneginf(x), -most if neginf is None else neginf, x)


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Traced:
    kind = common_type(operand(a), operand(b), 1.0)
    a, b = array(a, kind), array(b, kind)
    found: Traced = ((abs(a - b) <= atol + rtol * abs(b)) & ops.isfinite(b)) | (a == b)
    return found | (ops.isnan(a) & ops.isnan(b)) if equal_nan else found


def sinc(x: Any) -> Traced:
    angle = applied("multiply", [array(x), math.pi])
    return ops.where(angle == 0, 1.0, ops.sin(angle) / angle)


def diff(a: Any, n: int = 1, axis: int = -1) -> Traced:
    x, before = array(a), (slice(None),) * position(axis, array(a).ndim)
    for _ in range(n):
        later, earlier = x[*before, 1:], x[*before, :-1]
        x = later != earlier if x.dtype is DataType.Bool else later - earlier
    return x


def einsum(subscripts: str, *operands: Any, optimize: object = False) -> Traced:
    kind = common_type(*(given := list(map(array, operands))))
    return typed(ops.einsum(subscripts, [converted(each, kind) for each in given]), kind)


def tensordot(a: Any, b: Any, axes: Any = 2) -> Traced:
    a, b = array(a), array(b)
    own, other = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    pairs = zip(
        *(
            positions(e if isinstance(e, Sequence) else [e], x.ndim)
            for e, x in ((own, a), (other, b))
        ),
        strict=True,
    )
    left, right = string.ascii_lowercase[: a.ndim], [*string.ascii_uppercase[: b.ndim]]
    for first, second in pairs:
        right[second] = left[first]
    kept = [each for each in (*left, *right) if not (each in left and each in right)]
    return einsum(f"{left},{''.join(right)}->{''.join(kept)}", a, b)


def dot(a: Any, b: Any) -> Traced:
    a, b = array(a), array(b)
    if not (a.ndim and b.ndim):
        return applied("multiply", [a, b])
    return applied("matmul", [a, b]) if b.ndim < 3 else tensordot(a, b, (-1, -2))


MATH: dict[str, Formula] = {
    "sum": total,
    "prod": _total("prod", 1),
    **dict.fromkeys(("max", "amax"), largest),
    **dict.fromkeys(("min", "amin"), least),
    "ptp": lambda a, axis=None, *, keepdims=False: (
        largest(a, axis, keepdims=keepdims) - least(a, axis, keepdims=keepdims)
    ),
    **{name: _truth(name) for name in ("any", "all")},
    **{name: _position(name) for name in ("argmax", "argmin")},
    **{name: _scan(name) for name in ("cumsum", "cumprod", "cummax", "cummin")},
    "count_nonzero": lambda a, axis=None, *, keepdims=False: total(
        array(a) != 0, axis, None, keepdims
    ),
    "nansum": lambda a, *args, **kwargs: total(_numbers(array(a)), *args, **kwargs),
    "std": lambda *args, **kwargs: ops.sqrt(var(*args, **kwargs)),
    **dict.fromkeys(("round", "around"), rounded),
    "real": lambda val: ops.real(array(val)),
    "imag": lambda val: (
        ops.imag(x) if (x := array(val)).dtype.is_complex else ops.full(x.shape, 0, x.dtype)
    ),
    "angle": lambda z: applied("arctan2", [MATH["imag"](z), MATH["real"](z)]),
    "isposinf": lambda x: ops.isposinf(array(x)),
    "isneginf": lambda x: ops.isneginf(array(x)),
    "inner": lambda a, b: tensordot(a, b, (-1, -1)),
    "outer": lambda a, b: applied("multiply", [array(a).reshape(-1, 1), array(b).reshape(1, -1)]),
    **{
        f.__name__: f
        for f in (mean, var, average, nanmean, norm, sort, argsort, median, where, select)
    },
    **{f.__name__: f for f in (clip, nan_to_num, isclose, sinc, diff, einsum, tensordot, dot)},
}
