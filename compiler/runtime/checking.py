"""Decides whether a fusion's results are right. `validate` and the tuner both use this rule.

An element's error must be within the sum of two tolerances. One is relative, to its own magnitude
and to that of its neighbours. The other bounds what the program's own rounding can do to it, on
these inputs. That needs the evaluator, so it is computed only if the first is not enough.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Value
from compiler.ir.reference import Values
from compiler.ir.rounding import ROUNDING, rounding_errors, summing_error, tensor_core_error
from compiler.lazy import cached_property
from compiler.runtime.arrays import Array, Library, as_dtype

_SHARES = ROUNDING | {
    DataType.BFloat16: 2**-6,
    DataType.Half: 2**-9,
    DataType.Float: 1e-5,
    DataType.Double: 1e-12,
}
_SAMPLE = 9973  # elements, from which an output's typical size is taken


class Checker:
    """Compares a fusion's outputs with their reference values."""

    def __init__(
        self,
        fusion: Fusion,
        expected: Sequence[Array],
        library: Library,
        inputs: Callable[[], Sequence[object]],
    ) -> None:
        """Takes the `expected` outputs, as NumPy's arrays or the library's.

        `inputs` returns the evaluator's arguments, and is called only if they are needed.
        """
        self._fusion, self._library, self._inputs = fusion, library, inputs
        self._expected = [library.upload(e) if isinstance(e, np.ndarray) else e for e in expected]
        self._shares = _shares(fusion)
        flat = (each.reshape(-1) for each in self._expected)
        samples = (library.download(each[:: max(len(each) // _SAMPLE, 1)]) for each in flat)
        self._typical_sizes = list(map(_typical_size, samples))

    def why_wrong(self, outputs: Sequence[Array]) -> str | None:
        """A description of the first output that is wrong, or None if all are right."""
        for number, (actual, expected) in enumerate(zip(outputs, self._expected, strict=True)):
            if tuple(actual.shape) != tuple(expected.shape):
                sizes = f"{tuple(actual.shape)}, and its reference {tuple(expected.shape)}"
                return f"output {number} has size {sizes}"
            with np.errstate(all="ignore"):
                if self._are_right(number, actual, 0.0).all():
                    continue
                bounds = np.array(self._rounding_errors[number])
                if is_chaotic := np.isinf(bounds).mean() > 0.5:  # then anything would pass
                    bounds[np.isinf(bounds)] = 0
                errors = self._library.upload(bounds)
                is_wrong = ~self._library.download(self._are_right(number, actual, errors))
            if is_wrong.any():
                first = tuple(map(int, np.argwhere(is_wrong)[0]))
                found, wanted = (self._library.download(e[*first, ...]) for e in (actual, expected))
                return (
                    f"output {number} differs in {is_wrong.sum():,} of {is_wrong.size:,} elements: "
                    f"at {first} it is {found}, and should be {wanted}"
                ) + (", though one rounding can change it at will" if is_chaotic else "")
        return None

    @cached_property
    def _rounding_errors(self) -> list[Values]:
        return rounding_errors(self._fusion, self._inputs())

    def _are_right(self, number: int, actual: Array, errors: Array) -> Array:
        """A mask of the elements that are within tolerance, given bounds on their rounding.

        It is computed on the arrays' own device, with the operators that all the libraries share.
        """
        expected, cast = self._expected[number], self._library.cast
        if not as_dtype(actual.dtype).is_inexact:
            is_same = actual == expected
            if isinstance(errors, float):
                return is_same
            distance = abs(cast(actual, DataType.Double) - cast(expected, DataType.Double))
            return is_same | ((distance <= errors) & (errors > 0))
        actual, expected = (cast(e, as_dtype(e.dtype).widened) for e in (actual, expected))
        share, size = self._shares[number], abs(expected)
        excess = abs(actual - expected) - errors - share * size  # NaN where either is not finite
        is_near = excess <= share * self._typical_sizes[number]
        if size.ndim > 1 and size.shape[-1]:  # a row of small values has its own typical size
            is_near &= ~(excess > share * (size / size.shape[-1]).sum(-1)[..., None])
        is_same = (actual == expected) | ((actual != actual) & (expected != expected))
        return is_near | is_same | (errors == math.inf)


def _shares(fusion: Fusion) -> list[float]:
    """The relative tolerance of each output.

    It is that of the output's dtype, or of any coarser dtype that a sum was rounded to on the way,
    since the order of the additions can tip that rounding. So `(x @ w).to(Float)` of bfloat16
    operands is only as exact as bfloat16.
    """

    def of_dtype(dtype: DataType) -> float:
        return _SHARES.get(dtype.real, 0.0)

    inherited: dict[Value, float] = {}
    for op in fusion.operations():
        upstream = [inherited[each] for each in op.inputs if each in inherited]
        if op.is_matmul and tensor_core_error(op):
            upstream.append(tensor_core_error(op))
        if upstream or summing_error(op):
            for output in op.outputs:
                inherited[output] = max([of_dtype(output.dtype) + summing_error(op), *upstream])
    return [inherited.get(each, of_dtype(each.dtype)) for each in fusion.outputs]


def _typical_size(values: Values) -> float:
    """The median magnitude, ignoring zeros and any value that fills a tenth, as a mask's does."""
    sizes = np.abs(values.astype(np.complex128 if values.dtype.kind == "c" else np.float64))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    distinct, counts = np.unique(sizes, return_counts=True)
    sizes = sizes[~np.isin(sizes, distinct[counts > max(len(sizes) / 10, 1)])]
    return float(np.median(sizes)) if sizes.size else 0.0
