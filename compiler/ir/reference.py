"""NumPy definitions of the pointwise ops that NumPy itself lacks, or defines otherwise."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from compiler.ir.dtypes import DataType

Values: TypeAlias = NDArray[Any]  # the element type is known only at run time


def special(name: str) -> Callable[[Values], Values]:
    """A function of `scipy.special`, which is slow to import, and so imported when called."""

    def call(a: Values) -> Values:
        import scipy.special

        return np.asarray(getattr(scipy.special, name)(a))

    return call


def on_floats(rounding: Callable[[Values], Values]) -> Callable[[Values], Values]:
    return lambda a: rounding(a) if a.dtype.kind == "f" else a


def cast(a: Values, dtype: DataType) -> Values:
    if dtype.is_narrow:
        a = a.astype(np.float32)  # PyTorch also rounds a float64 twice
    elif a.dtype.kind not in "biu" and dtype in (DataType.Int8, DataType.UInt8, DataType.Int16):
        a = a.astype(np.int64)
    return a.astype(dtype.numpy, copy=False)


def frac(a: Values) -> Values:
    return a - np.trunc(a) if a.dtype.kind == "f" else np.zeros_like(a)


def lgamma(a: Values) -> Values:
    return np.where(np.isinf(a), np.inf, special("gammaln")(a))


def gelu_tanh(a: Values) -> Values:
    return np.asarray(0.5 * a * (1 + np.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a * a * a))))


def div(a: Values, b: Values) -> Values:
    """Division that truncates integers toward zero."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def power(a: Values, b: Values) -> Values:
    if a.dtype.kind != "i":
        return np.asarray(np.power(a, b))
    # NumPy refuses a negative integer exponent. Only the bases 1 and -1 survive one.
    return np.where(b >= 0, a ** np.maximum(b, 0), np.where(np.abs(a) == 1, a ** (b & 1), 0))


def shift_in_zeros(a: Values, b: Values) -> Values:
    unsigned = np.dtype(f"u{a.itemsize}")
    return np.asarray(a.astype(unsigned) >> b.astype(unsigned))


def lerp(start: Values, end: Values, weight: Values) -> Values:
    step = end - start
    near_start = np.abs(weight) < 0.5
    return np.asarray(np.where(near_start, start + weight * step, end - step * (1 - weight)))
