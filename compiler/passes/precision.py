"""Marks the ops that may be approximate, because their results are later rounded to 16 bits.

Together, the approximate ops before a cast may add a quarter of the error that its own rounding can
make. That allowance goes back only through ops that do not magnify a relative error, so a sum with
terms of either sign, a comparison or a float32 output keeps all before it exact. This is decided
before segmentation, so two kernels that both compute a tensor get the same bits.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable

from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value
from compiler.ir.ops.record import Pointwise, RelativeError
from compiler.ir.sizes import typical
from compiler.ir.tf32 import Tf32

_ALLOWANCES = {DataType.BFloat16: 2**-11, DataType.Half: 2**-14}


def mark_approximations(fusion: Fusion) -> Fusion:
    """Sets `is_approximate` in place on the ops that may be approximate, and returns the fusion."""
    allowed: dict[Value, float] = dict.fromkeys(fusion.outputs, 0.0)
    for op in reversed(fusion.operations()):
        result, kind = op.outputs[0], op.kind if isinstance(op.kind, Pointwise) else None
        own = allowed.get(result, 0.0) if result.dtype is DataType.Float else 0.0
        if kind and kind.approximation and kind.approximation.error <= own and _gains(op):
            op.is_approximate, own = True, own - kind.approximation.error
        op.is_approximate |= _ends_a_sigmoid(op)
        if op.name == "cast":
            passed = _ALLOWANCES.get(result.dtype, 0.0)
        elif kind and kind.relative_error is RelativeError.ADDED:
            passed = own / max(len(op.tensor_inputs), 1)
        else:
            keeps = op.is_movement or (kind and kind.relative_error is RelativeError.KEPT)
            passed = own if keeps or _sums_exponentials(op) else 0.0
        for operand in op.inputs:
            allowed[operand] = min(allowed.get(operand, passed), passed)
    return fusion


def mark_tf32(fusion: Fusion, allowed: Tf32) -> Fusion:
    """Marks float32 matmuls as approximate where the user allows that, and returns the graph."""
    for matmul in float32_matmuls(fusion):
        matmul.is_approximate = Tf32.governing(matmul) in allowed
    return fusion


def float32_matmuls(fusion: Fusion) -> list[Operation]:
    matmuls = (op for op in fusion.operations() if op.is_matmul)
    return [op for op in matmuls if op.inputs[0].dtype is DataType.Float and not op.is_grouped]


def tf32_settings(matmuls: Iterable[Operation]) -> Tf32:
    """The settings that any of these matmuls and convolutions follows."""
    return functools.reduce(operator.or_, map(Tf32.governing, matmuls), Tf32.NOWHERE)


def _gains(operation: Operation) -> bool:
    """Whether an op's approximate form is faster.

    For a division, it is only where the divisor is a tensor that is broadcast over the result.
    """
    result, divisor = operation.output, operation.inputs[-1]
    if not isinstance(result, Tensor) or not isinstance(divisor, Tensor):
        return False
    is_shared = divisor.distinct_bytes < typical(result.size) * divisor.dtype.itemsize
    return len(operation.inputs) == 1 or is_shared


def _ends_a_sigmoid(operation: Operation) -> bool:
    """Whether an op divides by 1 + exp(x) in float32, as Thunder spells `sigmoid` and `silu`.

    An approximate division there is as accurate as those two ops are themselves.
    """
    if operation.name not in ("reciprocal", "div", "truediv"):
        return False
    divisor = operation.inputs[-1]
    total = divisor.definition if isinstance(divisor, Tensor) else None
    if not (total and total.name == "add" and divisor.dtype is DataType.Float):
        return False
    power, one = sorted(total.inputs, key=_is_one)
    is_power = power.definition is not None and power.definition.name == "exp"
    return is_power and _is_one(one)


def _is_one(value: Value) -> bool:
    return isinstance(value, Scalar) and value.constant == 1


def _sums_exponentials(operation: Operation) -> bool:
    """Whether an op sums exponentials, which cannot cancel and so magnify no relative error."""
    if operation.name != "sum":
        return False
    term = operation.inputs[0].definition
    return term is not None and term.name == "exp"
