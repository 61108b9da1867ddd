"""Helpers for the ops' shape rules: their argument, broadcasting, and shapes in error messages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.errors import ShapeError
from compiler.ir.domain import Axes, AxisKind, IterDomain
from compiler.ir.graph import Amount, Scalar, Tensor
from compiler.ir.sizes import equal, is_symbolic

MAX_ELEMENTS = 2**62


@dataclass(frozen=True)
class Request:
    """The argument of an op's `axes` rule: the operation that is about to be made."""

    name: str
    tensors: Sequence[Tensor]
    dims: tuple[int, ...]
    amounts: list[Amount]  # a rule rewrites those that it can settle, such as a size of -1
    result: int = 0  # the number of the result whose axes are wanted

    @property
    def shapes(self) -> str:
        return " and ".join(format_shape(tensor.axes) for tensor in self.tensors)


def format_shape(axes: Sequence[IterDomain]) -> str:
    sizes = ["?" if axis.size is None else str(axis.size) for axis in axes]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


def format_amounts(amounts: Sequence[Amount]) -> str:
    return format_shape([IterDomain(None if isinstance(n, Scalar) else n) for n in amounts])


def new_axis(size: Amount | None, start: int = 0) -> IterDomain:
    """An axis of this size: symbolic if the size is unknown, and a broadcast if it is 1.

    A formula is guarded to be 2 or more, or else fixed. So no axis is 0 or 1 in only some calls.
    """
    if size is None or isinstance(size, Scalar):
        return IterDomain(None, AxisKind.SYMBOLIC)
    if size >= 2:
        return IterDomain(size, start=start)
    return IterDomain(
        int(size), AxisKind.BROADCAST if size > 0 else AxisKind.ITERATION, start=start
    )


def same_axes(request: Request) -> Axes:
    """The shape rule of an op whose result has the shape of its first operand."""
    return tuple(IterDomain(axis.size, axis.kind) for axis in request.tensors[0].axes)


def resized(request: Request, size: Amount | None) -> Axes:
    """The axes of an op's first operand, with another size for the one that it acts along."""
    (dim,), axes = request.dims, request.tensors[0].axes
    return tuple(new_axis(size) if n == dim else axis.copy() for n, axis in enumerate(axes))


def check_sizes(request: Request, lowest: int) -> None:
    """Raises `ShapeError` if a size in the amounts is below `lowest`, or they are too large."""
    sizes = [size for size in request.amounts if not isinstance(size, Scalar)]
    if any(size < lowest for size in sizes):
        raise ShapeError(f"{request.name} got a negative size in {format_amounts(request.amounts)}")
    if math.prod(size for size in sizes if size > 0) > MAX_ELEMENTS:
        raise ShapeError(
            f"{request.name} to {format_amounts(request.amounts)} is over 2^62 elements"
        )


def differ(first: IterDomain, second: IterDomain) -> bool:
    """Whether two sizes are known to be unequal."""
    return not (first.size is None or second.size is None or equal(first.size, second.size))


def broadcast_operands(request: Request) -> Axes:
    return broadcast_together(request, [tensor.axes for tensor in request.tensors])


def broadcast_together(request: Request, domains: Sequence[Axes]) -> Axes:
    """The axes that NumPy's broadcasting gives, except that only a broadcast axis stretches."""
    rank = max(len(axes) for axes in domains)
    result = []
    for place in range(-rank, 0):
        present = [axes[place] for axes in domains if len(axes) >= -place]
        candidates = [axis for axis in present if not axis.is_broadcast()] or present
        chosen = min(candidates, key=_vagueness) if len(candidates) > 1 else candidates[0]
        for other in candidates:
            if other is not chosen and differ(chosen, other):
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
    """A sort key that puts first the axis which says most about a broadcast result's axis.

    A symbolic axis comes last, since it may yet turn out to be a broadcast.
    """
    return axis.kind is AxisKind.SYMBOLIC, axis.size is None, is_symbolic(axis.size or 0)
