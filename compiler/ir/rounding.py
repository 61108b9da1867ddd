"""Bounds how far rounding may move each element of a graph's results, by running error analysis.

Each of the evaluator's values carries a bound on its distance from any other correct computation.
An op propagates its operands' errors, by its sensitivity to them at those values, and adds its own
rounding. Independent errors add in quadrature, with a margin: each rounding counts at least twice
its largest size. Where a comparison could go either way, both outcomes are allowed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from compiler.ir import reference
from compiler.ir.dtypes import DataType
from compiler.ir.evaluate import compute_exactly, compute_results, inputs_of, interpret, values_of
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value, as_tensor
from compiler.ir.ops.attention import body_of
from compiler.ir.ops.matmuls import depth_of
from compiler.ir.ops.record import (
    Pointwise,
    Reduction,
    Rounding,
    Scan,
    Scatter,
    Tabulation,
    Window,
)
from compiler.ir.reference import Values

# The relative error that is allowed for one rounding to each type.
ROUNDING = {
    DataType.Float8_e8m0fnu: 1.0,
    DataType.Float8_e5m2: 2**-2,
    DataType.Float8_e4m3fn: 2**-3,
    DataType.BFloat16: 2**-7,
    DataType.Half: 2**-10,
    DataType.Float: 2**-20,
    DataType.Double: 2**-49,
}
TF32_ROUNDING = 2**-8  # for rounding both operands of a matmul to 11 bits
_ARITHMETIC = ("add", "sub", "mul")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ROUNDING_FOLDS = ("add", "mul", "logaddexp")
_NONE = np.zeros(())


class _Uncertain(NamedTuple):
    """An array, with a bound on the absolute error of each element."""

    value: Values
    error: Values = _NONE  # of the value's shape, unless there is none

    @property
    def wide(self) -> Values:
        """The value with floats widened to double precision, in which the analysis is done."""
        kind = self.value.dtype.kind
        return self.value if kind in "biu" else self.value.astype(complex if kind == "c" else float)

    @property
    def errors(self) -> Values:
        return np.broadcast_to(self.error, self.value.shape)


def rounding_errors(fusion: Fusion, arguments: Sequence[object]) -> list[Values]:
    """An error bound for each element of each output. The arguments are those of `evaluate`."""
    given = inputs_of(fusion, arguments)
    outputs = interpret(fusion.outputs, given, lambda v: _Uncertain(values_of(v, given)), _step)
    return [each.errors for each in outputs]


def summing_error(operation: Operation) -> float:
    """The error that the order of its terms may give a sum or a product, relative to its size."""
    if _combiner(operation) not in _ROUNDING_FOLDS or not operation.output.dtype.is_inexact:
        return 0.0
    first = operation.tensor_inputs[0]
    if operation.is_matmul:
        terms = depth_of(operation)
    else:
        terms = math.prod(first.shape[axis] for axis in operation.dims)
    # No kernel or library adds more than 2^16 terms serially.
    return ROUNDING[operation.output.dtype.real.widened] * math.sqrt(min(terms, 2**16))


def tensor_core_error(matmul: Operation) -> float:
    """The error, relative to a typical sum, that tensor cores may add to that of float32.

    Their sums of 8-bit floats have some 14 bits, and block scales may be rounded into the operands.
    """
    if not matmul.inputs[0].dtype.is_float8:
        return TF32_ROUNDING * matmul.is_approximate
    return TF32_ROUNDING * max(1, matmul.is_approximate * depth_of(matmul) / 1024)


def _combiner(op: Operation) -> str | None:
    """The pointwise op with which a reduction, a matmul or their like folds in its terms."""
    match op.kind:
        case Reduction(combine=name) | Scan(combine=name) | Scatter(combine=name):
            return name
        case Window(combine=name, gives_tap=False) | Tabulation(reduction=Reduction(combine=name)):
            return name
    return "add" if op.is_matmul else None


def _rounding(op: Operation) -> Rounding | None:
    return op.kind.rounding if isinstance(op.kind, Pointwise) else None


def _step(op: Operation, operands: list[_Uncertain]) -> list[_Uncertain]:
    if op.is_attention:
        given = dict(zip((body := body_of(op)).inputs, operands, strict=True))
        return interpret(
            body.outputs, given, lambda v: given.get(v) or _Uncertain(values_of(v, {})), _step
        )
    values = compute_results(op, [each.value for each in operands])
    return [_with_error(op, operands, value) for value in values]


def _with_error(op: Operation, operands: list[_Uncertain], value: Values) -> _Uncertain:
    if isinstance(op.outputs[0], Scalar) or not value.size:
        return _Uncertain(value)
    error = _passed_on(op, operands)
    if _rounds(op):
        size = np.abs(_Uncertain(value).wide)
        own = np.where(np.isfinite(size), _own_rounding(op, operands, size), 0)
        error = np.hypot(error, own) if error.any() else own
    if not error.any():
        return _Uncertain(value)
    return _Uncertain(value, np.broadcast_to(np.where(np.isnan(error), np.inf, error), value.shape))


def _rounds(op: Operation) -> bool:
    dtype = op.outputs[0].dtype
    if not dtype.is_inexact or _rounding(op) in (Rounding.NONE, Rounding.WHOLE):
        return False
    if op.name == "cast":
        return dtype.real.itemsize <= op.inputs[0].dtype.real.itemsize
    return op.is_elementwise or _combiner(op) in _ROUNDING_FOLDS


def _own_rounding(op: Operation, operands: Sequence[_Uncertain], size: Values) -> Values | float:
    """The error that an op adds by its own rounding, to a result of magnitude `size`."""
    dtype = op.output.dtype
    share = ROUNDING[dtype.real] * (16 if dtype.is_complex else 1)
    least: Values | float = _least_step(dtype.real)
    if _combiner(op) == "add":
        # A library may round the parts of a matmul's sum, which are as large as a typical sum.
        coarse = max(tensor_core_error(op), share) if op.is_matmul else 0.0
        typical = np.sqrt(_folded(op, operands, lambda each: np.abs(each.wide) ** 2.0))
        of_parts = (coarse + summing_error(op)) * np.maximum(size, typical)
        return np.maximum(share * size + least, of_parts)
    if op.name == "cast":
        source = operands[0]
        is_exact = (source.wide == _Uncertain(reference.cast(source.value, dtype)).wide) & (
            source.error == 0
        )
        may_overflow = np.abs(np.abs(source.wide) - _largest(dtype)) < source.error
        own = np.where(is_exact, 0, share * size + least)
        return own if dtype is DataType.Float8_e4m3fn else np.where(may_overflow, np.inf, own)
    if op.name == "logcumsumexp":  # whose logarithm has an absolute error
        least = least + share + summing_error(op)
    if _rounding(op) is Rounding.OF_OPERANDS:
        terms = sum(np.abs(each.wide) for each in operands) + 4 * (op.name == "lgamma")
        least = least + share / 4 * terms
    approximate = 2 * op.approximation.error if op.approximation else 0.0
    return (share + approximate + summing_error(op)) * size + least


def _least_step(dtype: DataType) -> float:
    """The absolute error near 0: one subnormal step, or the least normal if those may flush."""
    if dtype is DataType.Double:
        return 2.0**-1022
    steps = {
        DataType.Half: 2.0**-24,
        DataType.Float8_e5m2: 2.0**-16,
        DataType.Float8_e4m3fn: 2.0**-9,
    }
    return steps.get(dtype, 2.0**-126)


def _largest(dtype: DataType) -> float:
    """The magnitude from which a cast to this type overflows."""
    limits = {DataType.Half: 65520.0, DataType.Float8_e5m2: 61440.0, DataType.Double: math.inf}
    return limits.get(dtype.real, 2.0**128)


def _passed_on(op: Operation, operands: Sequence[_Uncertain]) -> Values:
    """The error that an op's result inherits from its operands."""
    if not any(each.error.any() for each in operands):
        return _NONE
    run = functools.partial(compute_exactly, op)
    first, dims = operands[0], op.dims
    if any(each.error.any() for each in operands[_terms_of(op) :]):  # a position is in doubt
        is_gather = op.is_gather and first.value.size
        any_other = 2 * np.max(np.abs(first.wide) + first.error) * 1.0 if is_gather else np.inf
        moved = run([first.errors, operands[1].value]) if is_gather else 0
        return moved + np.where(operands[1].error if is_gather else True, any_other, 0)
    if _combiner(op) == "add":
        return _of_a_sum(op, operands)
    if _combiner(op) == "mul":
        largest = _folded(op, operands, lambda each: np.abs(each.wide) + each.error)
        return _distance(largest, _folded(op, operands, lambda each: np.abs(each.wide)))
    if _combiner(op):
        high = _folded(op, operands, lambda each: each.wide + each.error)
        low = _folded(op, operands, lambda each: each.wide - each.error)
        middle = _folded(op, operands, lambda each: each.wide + 0.0)
        most = first.value.size / middle.size - 1 if _is_a_position(op) else np.inf
        return np.minimum(np.maximum(_distance(high, middle), _distance(low, middle)), most)
    if op.name in _COMPARISONS:
        return _of_a_comparison(op, *operands)
    if op.name == "cast" and op.inputs[0].dtype.is_floating and op.output.dtype.is_floating:
        return np.where(np.isfinite(first.wide) | np.isinf(first.error), first.error, 0)
    if op.is_elementwise:
        return _of_a_function(op, operands)
    if op.name in ("argsort", "select_top"):
        return _of_a_sort(op, first)
    if op.name == "window_argmax":
        return np.where(first.errors.any(dims), math.prod(first.value.shape[dims[0] :]), 0.0)
    if op.is_opaque:  # nothing is known of how it passes errors on
        return np.asarray(np.inf)
    terms = operands[: _terms_of(op)]  # it only moves those
    return run([*(e.errors for e in terms), *(e.value for e in operands[len(terms) :])])


def _terms_of(op: Operation) -> int:
    """How many of an op's operands are its values. Any after those are positions."""
    if op.is_gather or op.is_ragged or isinstance(op.kind, Tabulation):
        return 1
    return 2 if op.is_scatter or op.is_grouped else len(op.inputs)


def _is_a_position(op: Operation) -> bool:
    """Whether an op is argmax's last step, which takes the first position of the extreme."""
    choice = op.inputs[0].definition
    places = choice.inputs[1].definition if choice and choice.name == "where" else None
    return op.name == "min" and places is not None and places.name == "iota"


def _folded(
    op: Operation, operands: Sequence[_Uncertain], term: Callable[[_Uncertain], Values]
) -> Values:
    """Applies a fold to real floats that stand for its terms, whatever type those have."""
    count, wide = _terms_of(op), Tensor(DataType.Double, as_tensor(op.output).logical)
    terms = [np.asarray(np.real(term(each)), float) for each in operands[:count]]
    wide.definition = twin = replace(op, outputs=(wide,))
    return compute_exactly(twin, [*terms, *(each.value for each in operands[count:])])


def _total(op: Operation, offsets: Sequence[_Uncertain], *factors: Values) -> Values:
    """Applies a matmul to the squares of real factors, even if the op's own are complex."""
    squares = [np.asarray(each, float) ** 2 for each in factors]
    return np.real(compute_exactly(op, [*squares, *(each.value for each in offsets)]))


def _finite_size(operand: _Uncertain) -> Values:
    return np.nan_to_num(np.abs(operand.wide), posinf=0)


def _of_a_sum(op: Operation, operands: Sequence[_Uncertain]) -> Values:
    """The error that a sum or a matmul inherits from its terms.

    Independent errors add in quadrature. Those that share a cause, such as one rounded mean, add
    linearly.
    """
    if op.is_matmul:
        factors, offsets = operands[: 2 + len(op.scales)], operands[2:] if op.is_grouped else ()
        total, sizes = functools.partial(_total, op, offsets), list(map(_finite_size, factors))
        largest = [size + each.error for size, each in zip(sizes, factors, strict=True)]
        inherited = (
            total(*sizes[:n], each.errors, *largest[n + 1 :])
            for n, each in enumerate(factors)
            if each.error.any()
        )
        biases = operands[len(factors) + len(offsets) :]
        scattered = np.sqrt(sum(inherited)) + sum(each.error for each in biases)
        typical, shared = np.sqrt(total(*sizes)), _NONE
    else:
        fold = functools.partial(_folded, op, operands)
        scattered, linear = np.sqrt(fold(lambda e: e.errors**2)), fold(lambda e: e.errors)
        if not op.output.dtype.is_inexact:
            return linear
        typical = np.sqrt(fold(lambda e: _finite_size(e) ** 2))
        fine = 64 * ROUNDING[op.output.dtype.real.widened]
        shared = np.minimum(linear, fine * fold(_finite_size))
    result = np.nan_to_num(np.abs(compute_exactly(op, [e.wide for e in operands])), posinf=0)
    # All the terms may be off by the same share, as when one rounded factor scales them.
    share = np.where(typical > 0, np.minimum(scattered / typical, ROUNDING[DataType.BFloat16]), 0)
    return np.asarray(np.hypot(scattered, share * result) + shared)


def _of_a_comparison(op: Operation, a: _Uncertain, b: _Uncertain) -> Values:
    """The error of a comparison: 1 where its operands' errors could flip it, and else 0."""
    reach = a.error + b.error
    is_open = (_distance(a.wide * 1.0, b.wide * 1.0) <= reach) & (reach > 0)
    if dims := _dims_of_own_extreme(*op.inputs):  # as in argmax: a lone candidate is certain
        is_open &= is_open.sum(dims, keepdims=True) > 1
    return np.asarray(is_open, float)


def _dims_of_own_extreme(values: Value, other: Value) -> tuple[int, ...]:
    """The reduced axes if `other` is the broadcast max or min of `values`, or else ()."""
    kept = other.definition
    extreme = kept.inputs[0].definition if kept and kept.name == "broadcast" else None
    is_own = extreme is not None and extreme.name in ("max", "min") and extreme.inputs[0] is values
    return extreme.dims if extreme and is_own else ()


def _of_a_function(op: Operation, operands: Sequence[_Uncertain]) -> Values:
    """The error that an elementwise op inherits from its operands.

    Each operand in turn is moved to both ends of its range, and to 0 if that lies inside.
    """
    function: Callable[..., object] = (
        op.kind.numpy if isinstance(op.kind, Pointwise) else _cast_to(op.output.dtype)
    )
    values = [each.wide for each in operands]
    middle, error = np.asarray(function(*values)), _NONE
    for place, (value, own) in enumerate(zip(values, (e.error for e in operands), strict=True)):
        if not own.any():
            continue
        if value.dtype.kind in "iu" and op.name not in _ARITHMETIC:  # it may take no floats
            is_kept = op.name == "cast" or _rounding(op) is Rounding.NONE
            error = error + (own if is_kept else np.where(own, np.inf, 0))
            continue
        if value.dtype.kind == "b":
            ends: list[Values] = [value ^ (own > 0)]
        else:
            ways = (1, -1, 1j, -1j) if value.dtype.kind == "c" else (1, -1)
            ends = [*(value + way * own for way in ways), np.where(np.abs(value) < own, 0, value)]
        results = (np.asarray(function(*values[:place], e, *values[place + 1 :])) for e in ends)
        error = error + functools.reduce(np.maximum, (_distance(e * 1.0, middle) for e in results))
    if op.name == "mul":  # the second-order term, which dominates where both factors are near 0
        error = error + operands[0].error * operands[1].error
    if op.name in ("sin", "cos", "tan"):  # the operand's range may span a whole wave, or a pole
        steepness = np.abs(middle) if op.name == "tan" else 0
        error = np.where(operands[0].error * (1 + steepness) > 1, np.inf, error)
    return error


def _cast_to(dtype: DataType) -> Callable[[Values], Values]:
    """The function that casts to `dtype`, without the rounding of a cast to a float."""
    if dtype is DataType.Bool:
        return lambda x: np.asarray(x != 0)
    if dtype.is_inexact:
        return lambda x: x if dtype.is_complex else np.real(x)
    return lambda x: np.trunc(np.real(x) * 1.0)


def _of_a_sort(op: Operation, keys: _Uncertain) -> Values:
    """The error of an argsort: any position is allowed where a key's range overlaps another's."""
    (dim,), is_descending = op.dims, op.numbers[0] > 0
    order = reference.argsort(keys.value, dim, is_descending)
    ordered, errors = (np.take_along_axis(e, order, dim) for e in (keys.wide * 1.0, keys.errors))
    ordered, errors = (
        np.moveaxis(e, dim, 0) for e in (-ordered if is_descending else ordered, errors)
    )
    highest = np.maximum.accumulate(ordered + errors)[:-1]
    lowest = np.minimum.accumulate((ordered - errors)[::-1])[::-1][1:]
    may_swap, is_open = highest > lowest, np.zeros(ordered.shape, bool)
    is_open[:-1] |= may_swap
    is_open[1:] |= may_swap
    return np.moveaxis(is_open[: as_tensor(op.output).shape[dim]] * float(len(ordered)), 0, dim)


def _distance(a: Values, b: Values) -> Values:
    """|a - b|, but 0 between two NaNs or equal infinities, and infinite from NaN to a number."""
    if np.isfinite(distance := np.asarray(np.abs(a - b))).all():
        return distance
    is_same = (a == b) | ((a != a) & (b != b))
    return np.where(is_same, 0, np.nan_to_num(distance, nan=np.inf, posinf=np.inf))
