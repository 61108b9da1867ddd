"""Decides whether a result is right, on the device that holds it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from compiler.frontend.nvfuser.validation import NARROW_TOLERANCES
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Value
from compiler.ir.products import PRODUCTS
from compiler.ir.reference import Values
from compiler.passes.concretize import ArraySpec
from compiler.runtime.libraries import Allocator, Array, Library, as_dtype

_TOLERANCES = NARROW_TOLERANCES | {
    DataType.Float: 1e-4,
    DataType.Double: 1e-9,
    DataType.ComplexFloat: 1e-4,
    DataType.ComplexDouble: 1e-9,
}
_TF32_TOLERANCE = 2**-7  # its operands keep 11 bits
# NumPy's sin and the device's differ in the last bit, and a comparison after it can turn that into
# any difference at all. Two kernels for one device have no such excuse.
_OUTLIERS = 1e-3
# Likewise where terms as large as the inputs cancel, and leave little but their rounding errors.
_NOISE_ULPS = 16
_SUBNORMAL_STEP = 2**-24  # of float16, in which small gradients have only a few bits


def poisoning(library: Library) -> Allocator:
    """Allocates outputs that show an element left unwritten, and never holds an earlier result."""

    def allocator(spec: ArraySpec) -> Callable[[], Array]:
        allocate = library.allocator(spec)

        def poisoned() -> Array:
            array = allocate()
            array[...] = math.nan if spec.dtype.is_inexact else 113
            return array

        return poisoned

    return allocator


def _tolerances(fusion: Fusion) -> list[float]:
    """For each output, that of the coarsest rounding which the order of a sum can tip.

    So `(x @ w).to(Float)` of bfloat16 operands is only as exact as bfloat16.
    """
    inherited: dict[Value, float] = {}
    for op in fusion.operations():
        upstream = [inherited[each] for each in op.inputs if each in inherited]
        if op.name in PRODUCTS and op.is_rough:
            upstream.append(_TF32_TOLERANCE)
        if upstream or op.name in (*PRODUCTS, "sum", "prod", "cumsum", "cumprod"):
            inherited[op.output] = max([_TOLERANCES.get(op.output.dtype, 0), *upstream])
    return [inherited.get(each, _TOLERANCES.get(each.dtype, 0)) for each in fusion.outputs]


class Checker:
    """Holds results to the evaluator's until one of our own kernels passes, and then to that."""

    def __init__(self, fusion: Fusion, expected: Sequence[Array], library: Library) -> None:
        """`expected` has NumPy's arrays, or the library's own."""
        self._library, self._tolerances = library, _tolerances(fusion)
        self._expected = [library.upload(e) if isinstance(e, np.ndarray) else e for e in expected]
        flat = (each.reshape(-1) for each in self._expected)
        samples = (library.download(each[:: max(len(each) // 9973, 1)]) for each in flat)
        self._scales = list(map(_typical_size, samples))
        self._outliers = _OUTLIERS

    def why_wrong(self, outputs: Sequence[Array], by_library: bool = False) -> str | None:
        """cuBLAS may round the parts of a long sum to 16 bits, so no result is held to its own."""
        outliers = _OUTLIERS if by_library else self._outliers
        cases = zip(outputs, self._expected, self._scales, self._tolerances, strict=True)
        for number, (actual, expected, scale, tolerance) in enumerate(cases):
            with np.errstate(all="ignore"):
                different, unwritten = self._count(actual, expected, scale, tolerance)
            size = math.prod(expected.shape)
            if unwritten or different > outliers * size:
                return f"{different:,} of the {size:,} elements of output {number} are wrong"
        if self._outliers and not by_library:
            self._expected, self._outliers = list(outputs), 0
        return None

    def _count(
        self, actual: Array, expected: Array, scale: float, tolerance: float
    ) -> tuple[int, int]:
        dtype = as_dtype(expected.dtype)
        if not dtype.is_inexact:
            return int((actual != expected).sum()), 0
        actual, expected = (
            self._library.cast(array, dtype.widened) for array in (actual, expected)
        )
        is_nan, should_be_nan = actual != actual, expected != expected
        error = abs(actual - expected)
        # As a ratio, so that an infinite expected value does not make the tolerance infinite.
        close = error / (abs(expected) + scale) <= tolerance
        close |= error <= _SUBNORMAL_STEP * (dtype is DataType.Half)
        if self._outliers:
            close |= error <= _NOISE_ULPS * float(np.finfo(dtype.widened.value).eps)
        right = close | (actual == expected) | (is_nan & should_be_nan)
        return int((~right).sum()), int((is_nan & ~should_be_nan).sum())


def _typical_size(values: Values) -> float:
    """Errors near a zero crossing are judged against this, and not against the tiny value there."""
    sample = np.abs(values.astype(np.complex128 if values.dtype.kind == "c" else np.float64))
    sample = sample[np.isfinite(sample) & (sample > 0)]
    return float(np.median(sample)) if sample.size else 1e-30
