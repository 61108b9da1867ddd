"""The C++ for one op on one element."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Operation, Scalar, Value, as_tensor
from compiler.ir.ops.pointwise import POINTWISE
from compiler.ir.ops.record import Pointwise


def expression(operation: Operation, operands: Sequence[str]) -> str:
    """The C++ expression for an op on one element, given the C++ for its operands."""
    source = operation.inputs[-1].dtype
    if operation.name == "cast":
        return convert(operands[0], source, operation.output.dtype)
    if not isinstance(operation.kind, Pointwise) or operation.name in ("set", "segment_set"):
        return operands[0]  # it only moves data, which the operand's index has already done
    if operation.approximation:
        return _filled(operation.approximation.cuda, operands)
    divides = operation.name in ("div", "truediv") and source is DataType.Float
    if divides and _is_shared(divisor := operation.inputs[1], operation.output):
        is_one = isinstance(divisor, Scalar) and divisor.constant == 1  # as softplus's beta is
        return operands[0] if is_one else f"ft::divide_by_shared({', '.join(operands)})"
    return pointwise(operation.kind, source, operands)


def _is_shared(operand: Value, result: Value) -> bool:
    """Whether an operand is a number, or is broadcast over several of the result's elements."""
    while (op := operand.definition) and op.name == "expand":
        operand = op.inputs[0]
    return isinstance(operand, Scalar) or operand.size != as_tensor(result).size


def pointwise(row: Pointwise, dtype: DataType, operands: Sequence[str]) -> str:
    """The C++ expression for a pointwise op on operands of type `dtype`."""
    if dtype.is_complex:
        assert row.cuda_complex is not None
        return _filled(row.cuda_complex, operands)
    return _filled(row.cuda if dtype.is_floating else row.cuda_integer or row.cuda, operands)


def combined(name: str, dtype: DataType, a: str, b: str) -> str:
    """The C++ that joins two partial results by a pointwise op, alike whichever comes first."""
    return pointwise(POINTWISE[name], dtype, [a, b])


def combiner(name: str, dtype: DataType) -> str:
    """The C++ lambda that does what `combined` does."""
    kind = dtype.cuda
    return f"[]({kind} a, {kind} b) -> {kind} {{ return {combined(name, dtype, 'a', 'b')}; }}"


def _filled(template: str, operands: Sequence[str]) -> str:
    return template.format(**dict(zip("abc", operands, strict=False)))


def convert(value: str, source: DataType, target: DataType) -> str:
    """The C++ that converts a value from the type `source` to `target`."""
    if source is target:
        return value
    if target.is_complex:
        return (
            f"{target.cuda}({value if source.is_complex else convert(value, source, target.real)})"
        )
    if source.is_complex:
        is_test = target is DataType.Bool
        return f"({value} != 0)" if is_test else convert(f"{value}.re", source.real, target)
    if source is DataType.Bool and target is DataType.Float:
        return f"({value} ? 1.0f : 0.0f)"  # a conversion instruction is four times slower
    if source.is_narrow or target.is_narrow:
        value = value if source is DataType.Float else f"float({value})"
        if target is DataType.Float:
            return value
    if source.is_floating and target in (DataType.Int8, DataType.UInt8, DataType.Int16):
        value = f"(long long){value}"  # so that -1.0 wraps to 255, as in PyTorch
    return f"({target.cuda}){value}" if " " in target.cuda else f"{target.cuda}({value})"


def literal(value: Number, dtype: DataType) -> str:
    """The C++ for a constant of this type."""
    if dtype.is_complex:
        return f"{dtype.cuda}({literal(value.real, dtype.real)}, {literal(value.imag, dtype.real)})"
    assert not isinstance(value, complex)
    if dtype is DataType.Bool:
        return "true" if value else "false"
    if dtype.is_narrow:
        return f"{dtype.cuda}({literal(value, DataType.Float)})"
    if not dtype.is_floating:
        # -2^63 has no literal: the minus sign applies to a number that is too large.
        digits = str(value) if abs(value) < 2**63 else f"{int(value) % 2**64}ull"
        return (
            digits if dtype is DataType.Int32 and abs(value) < 2**31 else f"({dtype.cuda}){digits}"
        )
    if math.isfinite(value):
        return f"{np.float32(value)!s}f" if dtype is DataType.Float else repr(float(value))
    bits = int(np.float32(value).view(np.uint32))
    return convert(f"__uint_as_float({bits:#x}u)", DataType.Float, dtype)
