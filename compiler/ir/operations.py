"""Adds operations to a graph: checks their operands, and works out their results' axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from compiler.errors import DTypeError, ShapeError
from compiler.ir.domain import AxisKind, IterDomain
from compiler.ir.dtypes import DataType, Number
from compiler.ir.evaluate import evaluate_scalar
from compiler.ir.graph import Operation, Scalar, Tensor, Value

VIEWS = ("broadcast", "permute")
PRODUCTS = ("matmul", "linear")

Axes = tuple[IterDomain, ...]


def apply(name: str, inputs: Sequence[Value], dtype: DataType, dims: Sequence[int] = ()) -> Value:
    """The result of one operation. Arithmetic on constants is done at once."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    result: Value = Scalar(dtype)
    if tensors:
        infer = _RESULT_AXES.get(name, _pointwise_axes)
        result = Tensor(dtype, infer(name, tensors, tuple(dims)))
    result.definition = Operation(name, tuple(inputs), result, tuple(dims))
    if all(isinstance(value, Scalar) and value.constant is not None for value in inputs):
        return Scalar(dtype, evaluate_scalar(result))
    return result


def apply_to_tensors(
    name: str, inputs: Sequence[Tensor], dtype: DataType, dims: Sequence[int] = ()
) -> Tensor:
    result = apply(name, inputs, dtype, dims)
    assert isinstance(result, Tensor)
    return result


def cast(value: Value, dtype: DataType) -> Value:
    return value if value.dtype is dtype else apply("cast", [value], dtype)


def constant(number: Number) -> Scalar:
    return Scalar(DataType.of_number(number), number)


def viewed(tensor: Tensor) -> Tensor:
    """The tensor whose memory this one is a view of, which may be itself."""
    while tensor.definition is not None and tensor.definition.name in VIEWS:
        (tensor,) = tensor.definition.tensor_inputs
    return tensor


def feeding_axes(operation: Operation, operand: Tensor) -> list[IterDomain]:
    """For each axis of an operand, the axis of the result that indexes it. Not for products."""
    assert isinstance(operation.output, Tensor)
    roots = operation.output.loop.roots
    if operation.name == "permute":
        return [roots[operation.dims.index(place)] for place in range(operand.rank)]
    if operation.name == "broadcast":
        return [axis for place, axis in enumerate(roots) if place not in operation.dims]
    return list(roots[len(roots) - operand.rank :])


def format_shape(axes: Sequence[IterDomain]) -> str:
    sizes = ["?" if axis.size is None else str(axis.size) for axis in axes]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


def _shapes(tensors: Sequence[Tensor]) -> str:
    return " and ".join(format_shape(tensor.axes) for tensor in tensors)


def _differ(first: IterDomain, second: IterDomain) -> bool:
    return None not in (first.size, second.size) and first.size != second.size


def _broadcast_together(name: str, tensors: Sequence[Tensor], domains: Sequence[Axes]) -> Axes:
    """NumPy's broadcasting, except that only an axis known to be a broadcast stretches."""
    rank = max(len(axes) for axes in domains)
    result = []
    for place in range(-rank, 0):
        present = [axes[place] for axes in domains if len(axes) >= -place]
        candidates = [axis for axis in present if not axis.is_broadcast()] or present
        chosen = next((axis for axis in candidates if axis.size is not None), candidates[0])
        for other in candidates:
            if _differ(chosen, other):
                advice = ""
                if 1 in (chosen.size, other.size):
                    advice = "; an axis stretches only if define_tensor declares its size as 1"
                raise ShapeError(
                    f"{name} cannot combine sizes {_shapes(tensors)}: axis {rank + place} is "
                    f"{chosen.size} on one side and {other.size} on the other{advice}"
                )
        result.append(chosen.copy())
    return tuple(result)


def _pointwise_axes(name: str, tensors: Sequence[Tensor], dims: tuple[int, ...]) -> Axes:
    return _broadcast_together(name, tensors, [tensor.axes for tensor in tensors])


def _permuted_axes(name: str, tensors: Sequence[Tensor], dims: tuple[int, ...]) -> Axes:
    axes = tensors[0].axes
    if len(dims) != len(axes):
        raise ShapeError(f"permute got {len(dims)} axes for a tensor of size {_shapes(tensors)}")
    return tuple(axes[place].copy() for place in dims)


def _broadcast_axes(name: str, tensors: Sequence[Tensor], dims: tuple[int, ...]) -> Axes:
    axes = [axis.copy() for axis in tensors[0].axes]
    for place in sorted(dims):
        axes.insert(place, IterDomain(1, AxisKind.BROADCAST))
    return tuple(axes)


def _reduced_axes(name: str, tensors: Sequence[Tensor], dims: tuple[int, ...]) -> Axes:
    axes = enumerate(tensors[0].axes)
    return tuple(axis.copy(AxisKind.REDUCTION if place in dims else None) for place, axis in axes)


def _check_product(name: str, tensors: Sequence[Tensor], b_inner: int) -> None:
    a, b = tensors[:2]
    if any(tensor.dtype is not a.dtype for tensor in tensors):
        dtypes = " and ".join(tensor.dtype.value for tensor in tensors)
        raise DTypeError(f"{name} needs one dtype throughout, but got {dtypes}: cast one of them")
    if a.dtype is DataType.Bool:
        raise DTypeError(f"{name} does not take bool tensors: cast them to a number type")
    if a.rank == 0 or b.rank == 0:
        raise ShapeError(f"{name} does not take a 0-d operand, but got sizes {_shapes([a, b])}")
    if _differ(a.axes[-1], b.axes[b_inner]):
        raise ShapeError(
            f"{name} cannot multiply sizes {_shapes([a, b])}: the inner size K is "
            f"{a.axes[-1].size} on one side and {b.axes[b_inner].size} on the other"
        )


def _matmul_axes(name: str, tensors: Sequence[Tensor], dims: tuple[int, ...]) -> Axes:
    a, b = tensors
    _check_product(name, tensors, -2 if b.rank > 1 else -1)
    batch = _broadcast_together(name, tensors, [a.axes[:-2], b.axes[:-2]])
    rows, columns = a.axes[-2:-1], b.axes[1:][-1:]  # a 1-d operand has none
    return batch + tuple(axis.copy() for axis in rows + columns)


def _linear_axes(name: str, tensors: Sequence[Tensor], dims: tuple[int, ...]) -> Axes:
    x, weight, *biases = tensors
    _check_product(name, tensors, -1)
    if weight.rank > 2:
        raise ShapeError(f"linear needs a weight of size (out, in), not {_shapes([weight])}")
    for bias in biases:
        if (bias.rank, weight.rank) != (1, 2) or _differ(bias.axes[0], weight.axes[0]):
            raise ShapeError(
                f"linear needs a bias of size (out,) for a weight of size (out, in), but got "
                f"{_shapes([bias, weight])}"
            )
    return tuple(axis.copy() for axis in x.axes[:-1] + weight.axes[:-1])


_RESULT_AXES: dict[str, Callable[[str, Sequence[Tensor], tuple[int, ...]], Axes]] = {
    "permute": _permuted_axes,
    "broadcast": _broadcast_axes,
    "sum": _reduced_axes,
    "matmul": _matmul_axes,
    "linear": _linear_axes,
}
