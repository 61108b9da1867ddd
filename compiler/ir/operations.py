"""Adds operations to a graph."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.errors import user_location
from compiler.ir.dtypes import DataType, Number
from compiler.ir.evaluate import evaluate_scalar
from compiler.ir.graph import Amount, Operation, Scalar, Tensor, Value
from compiler.ir.ops import catalog
from compiler.ir.ops.record import OpDef, Source
from compiler.ir.shapes import Request
from compiler.ir.sizes import plain


def apply(
    name: str,
    inputs: Sequence[Value],
    dtype: DataType,
    dims: Sequence[int] = (),
    amounts: Sequence[Amount] = (),
) -> Value:
    """Adds the op with this name, and returns its result. Arithmetic on constants is folded."""
    return apply_op(catalog.OPS[name], inputs, [dtype], dims, amounts, user_location())[0]


def apply_op(
    kind: OpDef,
    inputs: Sequence[Value],
    dtypes: Sequence[DataType],
    dims: Sequence[int] = (),
    amounts: Sequence[Amount] = (),
    location: str | None = None,
) -> tuple[Value, ...]:
    """Adds an op, and returns one result for each of `dtypes`. `location` is the user's line."""
    is_source = isinstance(kind, Source)
    if is_source or any(isinstance(value, Tensor) for value in inputs):
        inputs = list(map(_for_a_kernel, inputs))
    tensors, dims, amounts = [v for v in inputs if isinstance(v, Tensor)], tuple(dims), [*amounts]
    results = tuple(
        Tensor(dtype, kind.axes(Request(kind.name, tensors, dims, amounts, number)))
        if kind.axes and (tensors or is_source)
        else Scalar(dtype)
        for number, dtype in enumerate(dtypes)
    )
    operation = Operation(kind, tuple(inputs), results, dims, tuple(amounts), location=location)
    for result in results:
        result.definition = operation
    is_constant = (isinstance(value, Scalar) and value.constant is not None for value in inputs)
    if isinstance(results[0], Scalar) and inputs and all(is_constant):
        return (Scalar(dtypes[0], evaluate_scalar(results[0])),)
    return results


def _for_a_kernel(value: Value) -> Value:
    """An operand as a kernel can take it: a complex run-time scalar is rebuilt from its parts."""
    if isinstance(value, Tensor) or value.constant is not None or not value.dtype.is_complex:
        return value
    parts = (apply(name, [value], value.dtype.real) for name in ("cast", "imag"))
    return apply("complex", [apply("full", [each], each.dtype) for each in parts], value.dtype)


def apply_to_tensors(
    name: str,
    inputs: Sequence[Value],
    dtype: DataType,
    dims: Sequence[int] = (),
    amounts: Sequence[Amount] = (),
) -> Tensor:
    """Does what `apply` does, for an op whose result is a tensor."""
    result = apply(name, inputs, dtype, dims, amounts)
    assert isinstance(result, Tensor)
    return result


def compute(name: str, *operands: Value) -> Value:
    """Adds a pointwise op whose result has the type of its last operand."""
    return apply(name, operands, operands[-1].dtype)


def cast(value: Value, dtype: DataType) -> Value:
    """The value converted to `dtype`, or the value itself if it has that type."""
    if value.dtype is dtype:
        return value
    if (
        isinstance(value, Scalar)
        and value.constant == 0
        and dtype.is_floating
        and not dtype.is_float8
    ):
        return Scalar(dtype, float(value.constant.real))  # so that a pad need not import ml_dtypes
    return apply("cast", [value], dtype)


def cast_tensor(tensor: Tensor, dtype: DataType) -> Tensor:
    return tensor if tensor.dtype is dtype else apply_to_tensors("cast", [tensor], dtype)


def constant(number: Number) -> Scalar:
    return Scalar(DataType.of_number(number), number)


def size_of(tensor: Tensor, place: int) -> Scalar:
    """The size of a tensor's axis, as a run-time scalar.

    It is not a constant even if the size is known, so that other sizes share the kernel.
    """
    size = apply("size", [tensor], DataType.Int, [place])
    assert isinstance(size, Scalar)
    return size


def size_scalar(size: int) -> Value:
    """A size as a run-time scalar, so that other values share the kernel."""
    return apply("size", [], DataType.Int, (), [plain(size)])


def iota_along(size: Amount, axis: int, rank: int) -> Tensor:
    """A tensor of `rank` axes that counts from 0 along `axis`, and has size 1 on the others."""
    shape = [size if place == axis else 1 for place in range(rank)]
    return apply_to_tensors("iota", [], DataType.Int, (), shape)


def update(value: Tensor, target: Tensor) -> Tensor:
    """An output that writes `value` over the input `target`, after every read of its old values."""
    return apply_to_tensors("update", [cast(value, target.dtype), target], target.dtype)


def viewed(tensor: Tensor) -> Tensor:
    """The tensor whose memory this one is a view of, which may be itself."""
    while tensor.is_view:
        assert tensor.definition is not None
        tensor = tensor.definition.tensor_inputs[0]
    return tensor
