"""The movements that read an operand only where a predicate holds: pad, cat and the gathers.

| op | dims | amounts |
| --- | --- | --- |
| pad | | a width before and one after, for each axis |
| cat, gather, take_along_axis | the axis | |
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from compiler.errors import OutOfRangeError, ShapeError
from compiler.ir import reference
from compiler.ir.access import Access, Read, aligned_from_the_right
from compiler.ir.domain import Axes, IterDomain
from compiler.ir.graph import Operation, Scalar, as_tensor
from compiler.ir.index import Predicate
from compiler.ir.ops.record import Gather, Movement, register
from compiler.ir.reference import Values
from compiler.ir.shapes import MAX_ELEMENTS, Request, broadcast_together, differ, new_axis
from compiler.ir.sizes import is_symbolic


def _pad_axes(request: Request) -> Axes:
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


def _pad_index(read: Read) -> Access:
    if read.place == 1:  # the fill
        return Access(tuple(read.mapped))
    index, predicates = read.mapped, []
    for n, axis in enumerate(read.operand.axes):
        before, after = read.operation.numbers[2 * n : 2 * n + 2]
        index[n] += -before
        if _may_be_positive(before):
            predicates.append(Predicate.not_negative(index[n]))
        if _may_be_positive(after):
            predicates.append(Predicate.below(index[n], axis.known_size))
    return Access(tuple(index), tuple(predicates))


def _may_be_positive(width: int) -> bool:
    return is_symbolic(width) or width > 0


def _padded(op: Operation, x: Values, fill: Values) -> Values:
    widths = list(map(int, op.numbers))
    return reference.pad(x, list(zip(widths[::2], widths[1::2], strict=True)), fill)


register(Movement(name="pad", axes=_pad_axes, reference=_padded, index=_pad_index))


def _cat_axes(request: Request) -> Axes:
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


def _all_but_dims(op: Operation, place: int) -> list[int | None]:
    """The axis map in which each axis feeds the result's same axis, except for those in `dims`."""
    return [None if n in op.dims else n for n in range(as_tensor(op.inputs[place]).rank)]


def _cat_index(read: Read) -> Access:
    (dim,), parts, index = read.operation.dims, read.operation.tensor_inputs, read.mapped
    start = sum(each.axes[dim].known_size for each in parts[: read.place])
    index[dim], predicates = read.result_index[dim] + -start, []
    if read.place > 0:
        predicates.append(Predicate.not_negative(index[dim]))
    if read.place < len(parts) - 1:
        predicates.append(Predicate.below(index[dim], read.operand.axes[dim].known_size))
    return Access(tuple(index), tuple(predicates))


register(
    Movement(
        name="cat",
        axes=_cat_axes,
        reference=lambda op, *parts: np.concatenate(parts, op.dims[0]),
        axis_map=_all_but_dims,
        index=_cat_index,
    )
)


def _gather_axes(request: Request) -> Axes:
    (source, index), (dim,) = request.tensors, request.dims
    for place, (own, wanted) in enumerate(zip(source.axes, index.axes, strict=True)):
        if place != dim and differ(own, wanted) and wanted.known_size > own.known_size:
            raise ShapeError(
                f"gather's index is larger than its source on axis {place}: the source and the "
                f"index have sizes {request.shapes}"
            )
    return _checked_lookup(request, tuple(axis.copy() for axis in index.axes))


def _take_along_axis_axes(request: Request) -> Axes:
    (source, index), (dim,) = request.tensors, request.dims
    others = (*source.axes[:dim], IterDomain.new_broadcast(), *source.axes[dim + 1 :])
    return _checked_lookup(request, broadcast_together(request, [others, index.axes]))


def _checked_lookup(request: Request, axes: Axes) -> Axes:
    (dim,) = request.dims
    if request.tensors[0].axes[dim].size == 0 and all(axis.size for axis in axes):
        raise ShapeError(f"cannot look up elements along axis {dim}, which is empty")
    return axes


def _gather_axis_map(op: Operation, place: int) -> list[int | None]:
    return _all_but_dims(op, 0) if place == 0 else aligned_from_the_right(op, place)


def _gather_index(read: Read) -> Access:
    index, (dim,) = read.mapped, read.operation.dims
    if read.place == 1:  # the positions
        return Access(tuple(index))
    index[dim] = read.looked_up
    return Access(tuple(index), (Predicate(read.looked_up, read.operand.axes[dim].known_size),))


def _gathered(op: Operation, x: Values, positions: Values) -> Values:
    if not is_in_range(op, positions):
        raise out_of_range([op])
    (dim,) = op.dims
    if op.name == "gather":
        x = x[tuple(slice(None if axis == dim else n) for axis, n in enumerate(positions.shape))]
    return np.take_along_axis(x, positions, dim)


for _name, _axes in {"gather": _gather_axes, "take_along_axis": _take_along_axis_axes}.items():
    register(
        Gather(
            name=_name,
            axes=_axes,
            reference=_gathered,
            axis_map=_gather_axis_map,
            index=_gather_index,
        )
    )


def is_in_range(lookup: Operation, index: Values) -> bool:
    """Whether all the values of a gather's index lie within the axis that they index."""
    size = lookup.tensor_inputs[0].shape[lookup.dims[0]]
    lowest = -size if lookup.counts_from_end else 0
    return not as_tensor(lookup.output).size or bool(lowest <= index.min() <= index.max() < size)


def out_of_range(
    lookups: Iterable[Operation], values: Mapping[int, int] | None = None
) -> OutOfRangeError:
    """The error to raise when one of these gathers has met an index that is out of range.

    `values` has this call's value for each size that is a formula.
    """
    sizes = {op: op.tensor_inputs[0].shape[op.dims[0]] for op in lookups}
    axes = dict.fromkeys(
        f"of size {(values or {}).get(size, size)} (indexed at {op.location})"
        for op, size in sizes.items()
    )
    return OutOfRangeError(f"an index is out of range for an axis {' or '.join(axes)}")
