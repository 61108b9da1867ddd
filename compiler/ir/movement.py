"""Checks the operands of the ops that move or make data, and works out their results' axes.

Each rule runs when the op is defined, on the sizes that are known then, and again at
concretization, on all of them.

| op | dims | amounts |
| --- | --- | --- |
| broadcast, squeeze | the axes added, or removed | |
| contiguous | | |
| permute | the operand's axes in their new order | |
| stride_order | the axes in memory, outermost first | |
| expand, reshape, full, iota, philox | | the shape |
| slice | | a start, an end and a step for each axis |
| select | the axis | the position |
| pad | | a width before and one after, for each axis |
| cat, gather, take_along_axis | the axis | |
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from compiler.errors import OutOfRangeError, ShapeError
from compiler.ir.domain import Axes, AxisKind, IterDomain
from compiler.ir.graph import Amount, Operation, Scalar
from compiler.ir.shapes import Request, broadcast_together, differ, format_shape
from compiler.ir.sizes import Opaque, ceil_div, with_value

TO_THE_END = 2**63 - 1  # a slice's end that is past any size
MAX_ELEMENTS = 2**62


def new_axis(size: Amount | None, start: int = 0) -> IterDomain:
    if not isinstance(size, int):
        return IterDomain(None, AxisKind.SYMBOLIC)
    if int(size) == 1:
        return IterDomain(1, AxisKind.BROADCAST, start=start)
    return IterDomain(size if int(size) else 0, start=start)


def format_amounts(amounts: Sequence[Amount]) -> str:
    return format_shape([IterDomain(n if isinstance(n, int) else None) for n in amounts])


def _check_sizes(request: Request, lowest: int) -> None:
    sizes = [int(size) for size in request.amounts if isinstance(size, int)]
    if any(size < lowest for size in sizes):
        raise ShapeError(f"{request.name} got a negative size in {format_amounts(request.amounts)}")
    if math.prod(size for size in sizes if size > 0) > MAX_ELEMENTS:
        raise ShapeError(
            f"{request.name} to {format_amounts(request.amounts)} is over 2^62 elements"
        )


def _made(request: Request) -> Axes:
    _check_sizes(request, 0)
    return tuple(map(new_axis, request.amounts))


def _permute(request: Request) -> Axes:
    axes = request.tensors[0].axes
    if len(request.dims) != len(axes):
        raise ShapeError(
            f"{request.name} got {len(request.dims)} axes for a tensor of size {request.shapes}"
        )
    order = request.dims if request.name == "permute" else range(len(axes))
    return tuple(axes[place].copy() for place in order)


def _broadcast(request: Request) -> Axes:
    axes = [axis.copy() for axis in request.tensors[0].axes]
    for place in sorted(request.dims):
        axes.insert(place, IterDomain.new_broadcast())
    return tuple(axes)


def _squeeze(request: Request) -> Axes:
    axes = request.tensors[0].axes
    for place in request.dims:
        if axes[place].extent() not in (None, 1):
            raise ShapeError(f"squeeze needs axis {place} of {request.shapes} to have size 1")
    return tuple(axis.copy() for place, axis in enumerate(axes) if place not in request.dims)


def _expand(request: Request) -> Axes:
    _check_sizes(request, -1)
    axes = []
    for place, (axis, size) in enumerate(
        zip(request.tensors[0].axes, request.amounts, strict=True)
    ):
        wanted = new_axis(size)
        if wanted.extent() == -1 or (axis.size is not None and axis.extent() == wanted.extent()):
            axes.append(axis.copy())
        elif axis.size in (None, 1):
            wanted.is_expanded = axis.size == 1 or axis.kind is AxisKind.SYMBOLIC
            axes.append(wanted)
        elif wanted.size is None:
            axes.append(axis.copy())
        else:
            raise ShapeError(
                f"cannot expand {request.shapes} to {format_amounts(request.amounts)}: axis "
                f"{place} has size {axis.size}, and only a size of 1 stretches"
            )
    return tuple(axes)


def _reshape(request: Request) -> Axes:
    _check_sizes(request, -1)
    shape, old = request.amounts, [axis.size for axis in request.tensors[0].axes]
    error = f"cannot reshape {request.shapes} to {format_amounts(shape)}"
    unknown = [place for place, size in enumerate(shape) if new_axis(size).extent() == -1]
    if len(unknown) > 1:
        raise ShapeError(f"{error}: only one size may be -1")
    if None in old or any(isinstance(size, Scalar) for size in shape):
        return tuple(new_axis(None if place in unknown else n) for place, n in enumerate(shape))
    count = math.prod(size for size in old if size is not None)
    given = math.prod(size for size in shape if isinstance(size, int) and size >= 0)
    if unknown and int(given) == 0:
        raise ShapeError(f"{error}: beside a size of 0, a size of -1 could be any")
    if int(count) % int(given) if unknown else int(count) != int(given):
        raise ShapeError(f"{error}: it has {count} elements")
    for place in unknown:
        shape[place] = count // given
    return tuple(map(new_axis, shape))


def _slice(request: Request) -> Axes:
    axes = []
    for place, axis in enumerate(request.tensors[0].axes):
        start, end, step = request.amounts[3 * place : 3 * place + 3]
        if isinstance(step, int) and step < 1:
            raise ShapeError(f"a slice's step must be 1 or more, not {step}")
        if (start, end, step) == (0, TO_THE_END, 1):
            axes.append(axis.copy())
        elif axis.size is None or not (
            isinstance(start, int) and isinstance(end, int) and isinstance(step, int)
        ):
            axes.append(new_axis(None))
        else:
            first, last, _ = slice(int(start), int(end)).indices(int(axis.size))
            start = with_value(start, first)
            to_the_end = last == int(axis.size) and not isinstance(end, Opaque)
            end = axis.size if to_the_end else with_value(end, last)
            request.amounts[3 * place : 3 * place + 2] = start, TO_THE_END if to_the_end else end
            axes.append(new_axis(ceil_div(end - start, step) if last > first else 0, start))
    return tuple(axes)


def _select(request: Request) -> Axes:
    axes, (dim,), (index,) = request.tensors[0].axes, request.dims, request.amounts
    size = axes[dim].extent()
    if isinstance(index, int) and size is not None:
        if not -size <= index < size:
            raise ShapeError(f"index {index} is out of range for axis {dim} of {request.shapes}")
        request.amounts[0] = with_value(index, int(index) % size)
    return tuple(axis.copy() for place, axis in enumerate(axes) if place != dim)


def _pad(request: Request) -> Axes:
    axes = []
    for place, axis in enumerate(request.tensors[0].axes):
        before, after = request.amounts[2 * place : 2 * place + 2]
        if (before, after) == (0, 0):
            axes.append(axis.copy())
        elif axis.size is None or isinstance(before, Scalar) or isinstance(after, Scalar):
            axes.append(new_axis(None))
        elif not 0 <= (size := before + axis.size + after) <= MAX_ELEMENTS:
            raise ShapeError(
                f"pad by ({before}, {after}) leaves axis {place} of {request.shapes} "
                f"with a size of {size}"
            )
        else:
            axes.append(new_axis(size, -before))
    return tuple(axes)


def _cat(request: Request) -> Axes:
    (dim,), rank = request.dims, request.tensors[0].rank
    axes = []
    for place in range(rank):
        parts = [tensor.axes[place] for tensor in request.tensors]
        sizes = [part.size for part in parts if part.size is not None]
        chosen = next((part for part in parts if part.size is not None), parts[0])
        if place == dim:
            axes.append(new_axis(sum(sizes) if len(sizes) == len(parts) else None))
        elif any(differ(chosen, part) for part in parts):
            raise ShapeError(
                f"cat along axis {dim} needs equal sizes on axis {place}, but got {request.shapes}"
            )
        else:
            axes.append(IterDomain(chosen.size, chosen.kind))
    return tuple(axes)


def _gather(request: Request) -> Axes:
    (source, index), (dim,) = request.tensors, request.dims
    for place, (own, wanted) in enumerate(zip(source.axes, index.axes, strict=True)):
        if place != dim and differ(own, wanted) and wanted.known_size > own.known_size:
            raise ShapeError(
                f"gather's index is larger than its source on axis {place}: the source and the "
                f"index have sizes {request.shapes}"
            )
    return _checked_lookup(request, tuple(axis.copy() for axis in index.axes))


def _take_along_axis(request: Request) -> Axes:
    (source, index), (dim,) = request.tensors, request.dims
    others = (*source.axes[:dim], IterDomain.new_broadcast(), *source.axes[dim + 1 :])
    return _checked_lookup(request, broadcast_together(request, [others, index.axes]))


def _checked_lookup(request: Request, axes: Axes) -> Axes:
    (dim,) = request.dims
    if request.tensors[0].axes[dim].size == 0 and all(axis.size for axis in axes):
        raise ShapeError(f"cannot look up elements along axis {dim}, which is empty")
    return axes


def out_of_range(lookups: Iterable[Operation]) -> OutOfRangeError:
    """The error for an index that one of these ops has met."""
    axes = dict.fromkeys(
        f"of size {op.tensor_inputs[0].shape[op.dims[0]]} (indexed at {op.location})"
        for op in lookups
    )
    return OutOfRangeError(f"an index is out of range for an axis {' or '.join(axes)}")


MOVEMENTS: dict[str, Callable[[Request], Axes]] = {
    "broadcast": _broadcast,
    "squeeze": _squeeze,
    "expand": _expand,
    "contiguous": _broadcast,  # of no axes
    "permute": _permute,
    "stride_order": _permute,
    "reshape": _reshape,
    "slice": _slice,
    "select": _select,
    "pad": _pad,
    "cat": _cat,
    "gather": _gather,
    "take_along_axis": _take_along_axis,
    "full": _made,
    "iota": _made,
    "philox": _made,
}
VIEWS = ("broadcast", "squeeze", "expand", "permute", "slice", "select")
MAYBE_VIEWS = (*VIEWS, "reshape", "contiguous")  # the last two copy unless the strides allow a view
LOOKUPS = ("gather", "take_along_axis")
SOURCES = ("full", "iota", "philox")
