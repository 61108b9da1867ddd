"""The ops that have no generated kernel, and that the caller's array library computes.

Each acts along the one axis in its dims.

| op | gives | amounts |
| --- | --- | --- |
| cumsum, cumprod, cummax, cummin | an inclusive scan, in its operand's type | |
| argsort | the positions in a stable order | 1 if descending, then how many, if not all |
| scatter_max | zeros, raised to each value at its index | the target's sizes, then the source's |

The last takes an index that is in range, and values of the same shape.
"""

from __future__ import annotations

from collections.abc import Callable

from compiler.errors import ShapeError
from compiler.ir.domain import Axes, IterDomain
from compiler.ir.matmuls import MATMULS
from compiler.ir.movement import format_amounts, new_axis
from compiler.ir.shapes import Request, format_shape

SCANS = {"cumsum": "add", "cumprod": "mul", "cummax": "maximum", "cummin": "minimum"}
MOST_SCATTERED = 2**31 - 1  # along the axis


def _same(request: Request) -> Axes:
    return tuple(IterDomain(axis.size, axis.kind) for axis in request.tensors[0].axes)


def _resized(request: Request, axis: IterDomain) -> Axes:
    (dim,), axes = request.dims, _same(request)
    return (*axes[:dim], axis, *axes[dim + 1 :])


def _argsort(request: Request) -> Axes:
    if len(request.amounts) == 1:
        return _same(request)
    (dim,), count = request.dims, request.amounts[1]
    size = request.tensors[0].axes[dim].extent()
    if isinstance(count, int) and not 0 <= count <= (count if size is None else size):
        raise ShapeError(f"topk cannot take {count} along axis {dim} of {request.shapes}")
    return _resized(request, new_axis(count))


def _scatter_max(request: Request) -> Axes:
    (dim,), axes = request.dims, request.tensors[0].axes
    target, source = request.amounts[: len(axes)], request.amounts[len(axes) :]
    for role, sizes in (("target", target), ("source", source)):
        for place, (axis, size) in enumerate(zip(axes, sizes, strict=False)):
            if (
                (role, place) != ("target", dim)
                and isinstance(size, int)
                and (axis.extent() or 0) > size
            ):
                raise ShapeError(
                    f"scatter's index of size {format_shape(axes)} is larger than its {role} of "
                    f"size {format_amounts(sizes)} on axis {place}"
                )
    if (axes[dim].extent() or 0) > MOST_SCATTERED:
        raise ShapeError(f"scatter's index is longer than {MOST_SCATTERED:,} along axis {dim}")
    return _resized(request, new_axis(target[dim]))


DELEGATED: dict[str, Callable[[Request], Axes]] = {
    **dict.fromkeys(SCANS, _same),
    "argsort": _argsort,
    "scatter_max": _scatter_max,
}
IN_MEMORY = frozenset((*MATMULS, *DELEGATED))  # ops whose operands and results are stored
