"""The movements that are never views: pad, cat, flip and the gathers.

`lookup` is `take_along_axis` at positions that the compiler itself computes, and so does not check.
`join` is a `cat` that is never stored: a matmul takes it, and reads its pieces in place.

| op | dims | amounts |
| --- | --- | --- |
| pad | | a width before and one after, for each axis |
| cat, join, gather, take_along_axis, lookup | the axis | |
| flip | the axes | |
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from compiler.errors import OutOfRangeError, ShapeError
from compiler.ir import reference
from compiler.ir.access import Access, Read, aligned_from_the_right, all_but_dims
from compiler.ir.domain import Axes, IterDomain
from compiler.ir.graph import Operation, Scalar, as_tensor
from compiler.ir.index import Predicate
from compiler.ir.ops.record import Gather, Grouping, Movement, register
from compiler.ir.reference import Values
from compiler.ir.shapes import (
    MAX_ELEMENTS,
    Request,
    broadcast_together,
    differ,
    new_axis,
    same_axes,
)
from compiler.ir.sizes import dynamic, is_symbolic

if TYPE_CHECKING:
    from compiler.ir.terms import Masked, Term

CATS = ("cat", "join")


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


def _pad_gradient(op: Operation, g: Term, *_: Term) -> Term:
    return g.apply("pad", 0, amounts=[-width for width in op.numbers])


register(
    Movement(
        name="pad", axes=_pad_axes, reference=_padded, index=_pad_index, gradient=_pad_gradient
    )
)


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


def _cat_index(read: Read) -> Access:
    (dim,), parts, index = read.operation.dims, read.operation.tensor_inputs, read.mapped
    start = sum(each.axes[dim].known_size for each in parts[: read.place])
    index[dim], predicates = read.result_index[dim] + -start, []
    if read.place > 0:
        predicates.append(Predicate.not_negative(index[dim]))
    if read.place < len(parts) - 1:
        predicates.append(Predicate.below(index[dim], read.operand.axes[dim].known_size))
    return Access(tuple(index), tuple(predicates))


def _cat_gradient(op: Operation, g: Term, y: Term, *parts: Term) -> list[Term]:
    lengths = [each.shape[op.dims[0]] for each in parts]
    starts = itertools.accumulate(lengths, initial=0)
    return [g.narrow(op.dims[0], *pair) for pair in zip(starts, lengths, strict=False)]


for _name in CATS:
    register(
        Movement(
            name=_name,
            axes=_cat_axes,
            reference=lambda op, *parts: np.concatenate(parts, op.dims[0]),
            axis_map=all_but_dims,
            index=_cat_index,
            gradient=_cat_gradient,
        )
    )


def _flip_index(read: Read) -> Access:
    index = read.mapped
    for dim in read.operation.dims:
        index[dim] = read.result_index[dim] * -1 + (read.operand.axes[dim].known_size - 1)
    return Access(tuple(index))


register(
    Movement(
        name="flip",
        axes=same_axes,
        reference=lambda op, x: np.flip(x, op.dims),
        axis_map=all_but_dims,
        index=_flip_index,
        gradient=lambda op, g, *_: g.apply("flip", dims=op.dims),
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
    return all_but_dims(op, 0) if place == 0 else aligned_from_the_right(op, place)


def _gather_index(read: Read) -> Access:
    index, (dim,) = read.mapped, read.operation.dims
    if read.place == 1:  # the positions
        return Access(tuple(index))
    index[dim] = read.looked_up
    if read.operation.name == "lookup":
        return Access(tuple(index))
    return Access(tuple(index), (Predicate(read.looked_up, read.operand.axes[dim].known_size),))


def _gathered(op: Operation, x: Values, positions: Values) -> Values:
    if not is_in_range(op, positions):
        raise out_of_range([op])
    (dim,) = op.dims
    if op.name == "gather":
        x = x[tuple(slice(None if axis == dim else n) for axis, n in enumerate(positions.shape))]
    return np.take_along_axis(x, positions, dim)


def from_the_start(positions: Term, size: int) -> Term:
    """Positions on an axis of `size`, none of which counts from its end any more."""
    return (positions < 0).where(positions + dynamic(size), positions)


def gathered_gradient(g: Term, x: Term, positions: Term, dim: int) -> Term | Masked:
    """The gradient of taking `x` at some positions. A lone one for each row needs no scatter."""
    is_spread = any(own == 1 != size for own, size in zip(x.shape, g.shape, strict=True))
    if g.shape[dim] == 1 and not is_spread:
        is_taken = x.positions(dim).eq(
            from_the_start(positions, x.shape[dim]).to(x.positions(dim).dtype)
        )
        return g.only_where(is_taken, one_along=dim)
    # A lookup by an index of several axes has all but one of them as broadcasts of `x`.
    first = dim
    while first and x.shape[first - 1] == 1 and positions.shape[first - 1] == g.shape[first - 1]:
        first -= 1
    if first < dim and positions.shape[dim] == g.shape[dim]:
        g, positions = (
            each.reshape(
                [
                    *each.shape[:first],
                    *[1] * (dim - first),
                    math.prod(each.shape[first : dim + 1]),
                    *each.shape[dim + 1 :],
                ]
            )
            for each in (g, positions)
        )
    zeros = g.to(x.dtype).full(0, [*g.shape[:dim], x.shape[dim], *g.shape[dim + 1 :]])
    return g.wide().apply("scatter_add", zeros, positions, dims=[dim], dtype=x.dtype)


def _gather_gradient(op: Operation, g: Term, y: Term, x: Term, positions: Term) -> Term | Masked:
    (dim,) = op.dims
    found = gathered_gradient(g, x, positions, dim)
    shorter = [n for n in range(x.rank) if n != dim and x.shape[n] not in (1, g.shape[n])]
    for axis in shorter if op.name == "gather" else ():
        found = found.applied().widen(axis, 0, x.shape[axis])
    return found


for _name in ("gather", "take_along_axis", "lookup"):
    register(
        Gather(
            name=_name,
            axes=_gather_axes if _name == "gather" else _take_along_axis_axes,
            reference=_gathered,
            axis_map=_gather_axis_map,
            index=_gather_index,
            gradient=_gather_gradient,
            is_checked=_name != "lookup",
        )
    )


def checks_indices(op: Operation) -> bool:
    """Whether an op takes positions from the user, and so may meet one that is out of range."""
    if isinstance(op.kind, Gather):
        return op.kind.is_checked
    return (op.is_scatter and not op.kind.is_update) or isinstance(op.kind, Grouping)


def indexed_size(op: Operation) -> int:
    """The size of the axis that a gather, a scatter or a grouping has positions on."""
    if op.is_gather or op.is_scatter:
        return op.tensor_inputs[op.is_scatter].shape[op.dims[0]]
    return op.numbers[0]


def is_in_range(lookup: Operation, index: Values) -> bool:
    """Whether all the values of a gather's or a scatter's index lie within their axis."""
    size = indexed_size(lookup)
    lowest = -size if lookup.counts_from_end else 0
    return not (index.size and as_tensor(lookup.outputs[0]).size) or bool(
        lowest <= index.min() <= index.max() < size
    )


def out_of_range(
    lookups: Iterable[Operation], values: Mapping[int, int] | None = None
) -> OutOfRangeError:
    """The error to raise when one of these ops has met an index that is out of range.

    `values` has this call's value for each size that is a formula.
    """
    sizes = {op: indexed_size(op) for op in lookups}
    axes = dict.fromkeys(
        f"of size {(values or {}).get(size, size)} (indexed at {op.location})"
        for op, size in sizes.items()
    )
    return OutOfRangeError(f"an index is out of range for an axis {' or '.join(axes)}")
