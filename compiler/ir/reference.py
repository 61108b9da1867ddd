"""NumPy definitions of the ops that NumPy itself lacks, or defines otherwise."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from compiler.ir.dtypes import DataType

Values: TypeAlias = NDArray[Any]  # the element type is known only at run time


def special(name: str) -> Callable[[Values], Values]:
    """The named function of `scipy.special`. SciPy is slow to import, so that waits for a call."""

    def call(a: Values) -> Values:
        import scipy.special

        return np.asarray(getattr(scipy.special, name)(a))

    return call


def on_floats(rounding: Callable[[Values], Values]) -> Callable[[Values], Values]:
    """Wraps a rounding function so that it leaves integers and bools as they are."""
    return lambda a: rounding(a) if a.dtype.kind == "f" else a


def cast(a: Values, dtype: DataType) -> Values:
    """Converts an array to `dtype`, rounding, saturating and wrapping as the kernels do."""
    if a.dtype.kind == "c" and not dtype.is_complex:
        a = np.asarray(a != 0 if dtype is DataType.Bool else a.real)
    elif a.dtype.kind == "V" and a.dtype != dtype.numpy:
        a = a.astype(np.float32)  # ml_dtypes cannot convert between all of its types
    if dtype.is_narrow and a.dtype != dtype.numpy:
        a = a.astype(np.float32)  # PyTorch also rounds a float64 twice
        if dtype is DataType.Float8_e4m3fn:
            a = np.asarray(a.clip(-448, 448))
        elif dtype is DataType.Float8_e8m0fnu:
            a = np.asarray(np.maximum(np.abs(a), np.float32(2.0**-127)))
    elif a.dtype.kind not in "biu" and dtype in (DataType.Int8, DataType.UInt8, DataType.Int16):
        a = a.astype(np.int64)
    return a.astype(dtype.numpy, copy=False)


def widest(a: Values, result: DataType) -> Values:
    """The terms of a long sum, in double precision if its `result` type is a float or complex."""
    return a.astype(np.complex128 if result.is_complex else float) if result.is_inexact else a


def from_parts(re: Values, im: Values) -> Values:
    """The complex array with these parts. `re + 1j * im` would turn an infinity into NaN."""
    result = np.empty(np.broadcast_shapes(re.shape, im.shape), np.result_type(re, np.complex64))
    result.real, result.imag = re, im
    return result


def sigmoid(a: Values) -> Values:
    return np.asarray(1 / (1 + np.exp(-a))) if a.dtype.kind == "c" else special("expit")(a)


def log1p(a: Values) -> Values:
    """log(1 + a). NumPy's own `log1p` is inaccurate for a small complex number."""
    if a.dtype.kind != "c":
        return np.asarray(np.log1p(a))
    return np.where(np.abs(a) < 0.5, special("log1p")(a), np.log(from_parts(1 + a.real, a.imag)))


def frac(a: Values) -> Values:
    return a - np.trunc(a) if a.dtype.kind == "f" else np.zeros_like(a)


def lgamma(a: Values) -> Values:
    return np.where(np.isinf(a), np.inf, special("gammaln")(a))


def gelu_tanh(a: Values) -> Values:
    return np.asarray(0.5 * a * (1 + np.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a * a * a))))


def gelu_tanh_derivative(a: Values) -> Values:
    scale = math.sqrt(8 / math.pi)
    share = sigmoid(scale * (a + 0.044715 * a * a * a))
    return np.asarray(share + a * (share - share * share) * scale * (1 + 3 * 0.044715 * a * a))


def div(a: Values, b: Values) -> Values:
    """Division that truncates integers toward zero."""
    return np.asarray(a / b if a.dtype.kind in "fc" else (a - np.fmod(a, b)) // b)


def power(a: Values, b: Values) -> Values:
    if a.dtype.kind != "i":
        # For a single exponent of 0.5, NumPy would take a root.
        return np.asarray(np.power(a, np.broadcast_arrays(a, b)[1].copy()))
    # NumPy refuses a negative integer exponent. Only the bases 1 and -1 survive one.
    return np.where(b >= 0, a ** np.maximum(b, 0), np.where(np.abs(a) == 1, a ** (b & 1), 0))


def shift_in_zeros(a: Values, b: Values) -> Values:
    unsigned = np.dtype(f"u{a.itemsize}")
    return np.asarray(a.astype(unsigned) >> b.astype(unsigned))


def lerp(start: Values, end: Values, weight: Values) -> Values:
    step = end - start
    near_start = np.abs(weight) < 0.5
    return np.asarray(np.where(near_start, start + weight * step, end - step * (1 - weight)))


def pad(a: Values, widths: Sequence[tuple[int, int]], fill: Values) -> Values:
    """Pads each axis with `fill` by a width before and one after. A negative width crops."""
    for axis, (before, after) in enumerate(widths):
        size = a.shape[axis]
        wanted = np.arange(-before, size + after)
        border = np.full((*a.shape[:axis], 1, *a.shape[axis + 1 :]), fill, a.dtype)
        places = np.where((wanted >= 0) & (wanted < size), wanted, size)
        a = np.concatenate([a, border], axis).take(places, axis) if before or after else a
    return a


def argsort(a: Values, axis: int, descending: bool) -> Values:
    """The positions that sort `a` stably along an axis. NaN is larger than any number."""
    _, ranks = np.unique(a.astype(float) if a.dtype.kind == "V" else a, return_inverse=True)
    return np.argsort(ranks.reshape(a.shape) * (-1 if descending else 1), axis, kind="stable")


def scatter_max(index: Values, values: Values, axis: int, shape: Sequence[int]) -> Values:
    """An array that holds the largest of the values scattered to each place, or else 0.

    The writes go from the least value to the largest, so the last one to each place stays.
    """
    places: list[Values] = list(np.indices(index.shape))
    places[axis] = index
    order, result = np.argsort(values, None), np.zeros(shape, values.dtype)
    result[tuple(each.ravel()[order] for each in places)] = values.ravel()[order]
    return result


def philox(counter: Sequence[Values], key: tuple[int, int]) -> list[Values]:
    """Philox4x32-10, on 32-bit words that are held in uint64."""
    (a, b, c, d), (key_low, key_high) = counter, key
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = (second >> 32) ^ b ^ key_low, (first >> 32) ^ d ^ key_high
        b, d = second % 2**32, first % 2**32
        key_low, key_high = (key_low + 0x9E3779B9) % 2**32, (key_high + 0xBB67AE85) % 2**32
    return [a, b, c, d]


def uniform(seed: int, offset: int, count: int) -> Values:
    """`count` random floats in [0, 1), the same as a kernel draws.

    Value n is the top 24 bits of Philox's word n % 4, at the counter (n // 4, offset).
    """
    numbers = np.arange(-(-count // 4), dtype=np.uint64)
    stream = np.full_like(numbers, offset % 2**64)
    counter = [numbers % 2**32, numbers >> 32, stream % 2**32, stream >> 32]
    words = philox(counter, (seed % 2**32, (seed >> 32) % 2**32))
    return np.asarray((np.stack(words, 1).ravel()[:count] >> 8) * 2.0**-24)
