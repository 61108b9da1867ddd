"""Checks the operands of pointwise ops, reductions and matmuls, and works out their axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.errors import DTypeError, ShapeError
from compiler.ir.domain import Axes, AxisKind, IterDomain
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Amount, Tensor
from compiler.ir.matmuls import MATMULS, operand_orders
from compiler.ir.reductions import REDUCING
from compiler.ir.sizes import Opaque


@dataclass(frozen=True)
class Request:
    """An operation that is about to be made."""

    name: str
    tensors: Sequence[Tensor]
    dims: tuple[int, ...]
    amounts: list[Amount]  # a rule rewrites those that it can settle, such as a size of -1

    @property
    def shapes(self) -> str:
        return " and ".join(format_shape(tensor.axes) for tensor in self.tensors)


def result_axes(request: Request) -> Axes:
    if request.name in REDUCING:
        return _reduced_axes(request)
    if request.name in _SPECIAL:
        return _SPECIAL[request.name](request)
    return broadcast_together(request, [tensor.axes for tensor in request.tensors])


def format_shape(axes: Sequence[IterDomain]) -> str:
    sizes = ["?" if axis.size is None else str(axis.size) for axis in axes]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


def differ(first: IterDomain, second: IterDomain) -> bool:
    """Whether two sizes are known to be unequal."""
    sizes = first.extent(), second.extent()
    return None not in sizes and sizes[0] != sizes[1]


def broadcast_together(request: Request, domains: Sequence[Axes]) -> Axes:
    """NumPy's broadcasting, except that only an axis known to be a broadcast stretches."""
    rank = max(len(axes) for axes in domains)
    result = []
    for place in range(-rank, 0):
        present = [axes[place] for axes in domains if len(axes) >= -place]
        candidates = [axis for axis in present if not axis.is_broadcast()] or present
        chosen = min(candidates, key=_vagueness)
        for other in candidates:
            if differ(chosen, other):
                advice = ""
                if 1 in (chosen.size, other.size):
                    advice = "; an axis stretches only if define_tensor declares its size as 1"
                raise ShapeError(
                    f"{request.name} cannot combine sizes {request.shapes}: axis {rank + place} is "
                    f"{chosen.size} on one side and {other.size} on the other{advice}"
                )
        result.append(chosen.copy())
        result[-1].is_expanded = all(axis.is_expanded for axis in candidates)
    return tuple(result)


def _vagueness(axis: IterDomain) -> tuple[bool, ...]:
    """A symbolic axis may yet turn out to be a broadcast, so an iteration axis speaks for it."""
    return axis.kind is AxisKind.SYMBOLIC, axis.size is None, isinstance(axis.size, Opaque)


def _reduced_axes(request: Request) -> Axes:
    """A reduction that has no answer for no elements says so with an amount of 1."""
    axes = request.tensors[0].axes
    for place in request.dims:
        if request.amounts and axes[place].size == 0:
            raise ShapeError(f"axis {place} of {request.shapes} is empty, so it has no extreme")
    kinds = (AxisKind.REDUCTION if place in request.dims else None for place in range(len(axes)))
    return tuple(map(IterDomain.copy, axes, kinds))


def _updated_axes(request: Request) -> Axes:
    value, target = request.tensors
    if value.rank != target.rank or any(map(differ, value.axes, target.axes)):
        raise ShapeError(
            f"cannot write a tensor of size {format_shape(value.axes)} over an input of size "
            f"{format_shape(target.axes)}"
        )
    return tuple(axis.copy() for axis in target.axes)


def _factor_axes(request: Request) -> tuple[Axes, Axes]:
    """The axes of a matmul's operands, as `torch.matmul` would take them."""
    name, (a, b, *_) = request.name, request.tensors
    shapes = f"{format_shape(a.axes)} and {format_shape(b.axes)}"
    if any(tensor.dtype is not a.dtype for tensor in request.tensors):
        dtypes = " and ".join(tensor.dtype.value for tensor in request.tensors)
        raise DTypeError(f"{name} needs one dtype throughout, but got {dtypes}: cast one of them")
    if a.dtype is DataType.Bool:
        raise DTypeError(f"{name} does not take bool tensors: cast them to a number type")
    if a.rank == 0 or b.rank == 0:
        raise ShapeError(f"{name} does not take a 0-d operand, but got sizes {shapes}")
    order_a, order_b = operand_orders(name, a.rank, b.rank)
    left, right = tuple(a.axes[n] for n in order_a), tuple(b.axes[n] for n in order_b)
    if differ(left[-1], right[-2:][0]):
        raise ShapeError(
            f"{name} cannot multiply sizes {shapes}: the inner size K is "
            f"{left[-1].size} on one side and {right[-2:][0].size} on the other"
        )
    return left, right


def _matmul_axes(request: Request) -> Axes:
    a, b = _factor_axes(request)
    batch = broadcast_together(request, [a[:-2], b[:-2]])
    rows, columns = a[-2:-1], b[1:][-1:]  # a 1-d operand has none
    return batch + tuple(axis.copy() for axis in rows + columns)


def _linear_axes(request: Request) -> Axes:
    x, weight, *biases = request.tensors
    _factor_axes(request)
    if weight.rank > 2:
        raise ShapeError(
            f"linear needs a weight of size (out, in), not {format_shape(weight.axes)}"
        )
    for bias in biases:
        if (bias.rank, weight.rank) != (1, 2) or differ(bias.axes[0], weight.axes[0]):
            raise ShapeError(
                f"linear needs a bias of size (out,) for a weight of size (out, in), but got "
                f"{format_shape(bias.axes)} and {format_shape(weight.axes)}"
            )
    return tuple(axis.copy() for axis in x.axes[:-1] + weight.axes[:-1])


_SPECIAL = {
    **dict.fromkeys(MATMULS, _matmul_axes),
    "linear": _linear_axes,
    "update": _updated_axes,
}
