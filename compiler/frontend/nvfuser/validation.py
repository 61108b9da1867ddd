"""Compares a fusion's results with references, within what rounding can account for."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from compiler.errors import ValidationError
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation
from compiler.ir.products import PRODUCTS
from compiler.ir.reference import Values
from compiler.runtime.executor import Executor
from compiler.runtime.libraries import Array, as_dtype, library_of
from compiler.runtime.pipeline import prepare

NARROW_TOLERANCES = {
    DataType.Float8_e8m0fnu: 1,
    DataType.Float8_e5m2: 2**-2,
    DataType.Float8_e4m3fn: 2**-3,
    DataType.BFloat16: 2**-6,
    DataType.Half: 2**-9,
}
_TOLERANCES = NARROW_TOLERANCES | {DataType.Float: 1e-5, DataType.Double: 1e-12}


def validated(
    executor: Executor, arguments: Sequence[object], references: Sequence[Array] | None
) -> list[Array]:
    """A call's outputs, if they match the references, or else the evaluator's results."""
    definition, call = executor.define(arguments)
    fusion = prepare(definition.fusion, call.arguments)
    if references is None:  # which also checks the inputs that were written over
        every, expected = executor.run_beside_evaluator(arguments)
        _compare(every, expected, fusion)
        return list(definition.finish(every))
    outputs: list[Array] = executor.run(arguments)
    _compare(outputs, references, fusion)
    return outputs


def _compare(outputs: Sequence[Array], references: Sequence[Array], fusion: Fusion) -> None:
    """`fusion` is the concretized graph, whose dtypes and longest sum set the tolerance."""
    if len(outputs) != len(references):
        raise ValidationError(f"there are {len(outputs)} outputs and {len(references)} references")
    # One flipped rounding of a narrow intermediate shows in a wide result too.
    computed = [op.output.dtype.real for op in fusion.operations() if op.tensor_inputs]
    longest = max(map(_terms, fusion.operations()), default=1)
    for number, pair in enumerate(zip(outputs, references, strict=True)):
        actual, expected = map(_in_numpy, pair)
        if actual.shape != expected.shape:
            raise ValidationError(
                f"output {number} has size {actual.shape}, and its reference {expected.shape}"
            )
        dtype = as_dtype(actual.dtype)
        if dtype.is_inexact:
            rounding = max(_TOLERANCES.get(each, 0) for each in (dtype.real, *computed))
            tolerance = rounding + _TOLERANCES[dtype.real.widened] * math.sqrt(longest) / 8
            wide = np.complex128 if "c" in (actual.dtype.kind, expected.dtype.kind) else np.float64
            with np.errstate(invalid="ignore"):  # a signalling NaN
                actual, expected = actual.astype(wide), expected.astype(wide)
            is_right = _are_close(actual, expected, tolerance, longest > 1)
        else:
            is_right = np.asarray(actual == expected)
        if not is_right.all():
            first = tuple(map(int, np.argwhere(~is_right)[0]))
            raise ValidationError(
                f"output {number} differs in {(~is_right).sum():,} of {is_right.size:,} elements: "
                f"at {first} it is {actual[first]}, and should be {expected[first]}"
            )


def _are_close(actual: Values, expected: Values, tolerance: float, has_sums: bool) -> Values:
    """Near zero, an error is judged against the typical size, since terms of that size cancel."""
    sizes = np.abs(expected[np.isfinite(expected)])
    typical = float(np.median(sizes)) if sizes.size else 0.0
    if has_sums and sizes.size < 16:
        typical = max(typical, 1.0)  # too few to tell how large the terms were
    with np.errstate(invalid="ignore", over="ignore"):
        is_near = np.abs(actual - expected) <= tolerance * (np.abs(expected) + typical)
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.asarray(is_same | (is_near & np.isfinite(expected)))


def _terms(operation: Operation) -> int:
    """How many elements go into one of the result's."""
    if operation.name in PRODUCTS:
        return operation.tensor_inputs[0].shape[-1 - PRODUCTS[operation.name].a]
    if operation.name in ("sum", "prod", "cumsum", "cumprod"):
        return math.prod(operation.tensor_inputs[0].shape[axis] for axis in operation.dims)
    return 1


def _in_numpy(array: Array) -> Values:
    kind = library_of(type(array))
    return kind.holding(array).download(array) if kind else np.asarray(array)
