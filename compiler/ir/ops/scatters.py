"""The indexed stores, and the ops that passes/scatters/ makes most of them into.

| op | operands | gives |
| --- | --- | --- |
| scatter | values, a target, positions | the target, with the last value for each position |
| scatter_add and its like | the same | the target, joined with all the values for each position |
| write_at | the same | the same as `scatter`, in the target's memory |
| tabulate_sum and its like | values, positions | the fold for each position below the amount |
| group | positions | their stable order, the sorted positions, and the bounds of their runs |
| ragged_sum and its like | terms, starts, ends | the fold of the terms from each start to its end |

A scatter has a tensor of positions for each of its dims, which broadcasts to the values. Those run
along the first of the dims, have size 1 on the rest, and are no larger than the target on any
other. The positions of `write_at` are distinct. It and a tabulation skip any that equal the size.

The amounts of `group` are the size of the indexed axis, and 1 if the bounds are the end of each
entry's own run. With 0 they are the start of each position's run, and then the number of entries.
Its positions, and a ragged reduction's starts and ends, are vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from compiler.errors import ShapeError
from compiler.ir import reference
from compiler.ir.access import Access, Read, all_but_dims
from compiler.ir.domain import Axes, AxisKind, IterDomain
from compiler.ir.dtypes import DataType
from compiler.ir.folds import Fold
from compiler.ir.graph import Operation, Scalar, as_tensor
from compiler.ir.ops.indexing import from_the_start, is_in_range, out_of_range
from compiler.ir.ops.pointwise import POINTWISE
from compiler.ir.ops.record import (
    Grouping,
    RaggedReduction,
    Reduction,
    Scatter,
    Table,
    Tabulation,
    register,
)
from compiler.ir.ops.reductions import REDUCTIONS, reduced_axes
from compiler.ir.reference import Values
from compiler.ir.shapes import Request, differ, format_shape, new_axis, resized
from compiler.ir.sizes import dynamic

if TYPE_CHECKING:
    from compiler.ir.terms import Masked, Term

MOST_SCATTERED = 2**31 - 2**16  # the longest that a scatter's index or its target's axis may be
MOST_TABLE_BYTES = 2**15  # for the row of a tabulation, which a warp has to itself
SCATTERS: dict[str | None, str] = {}  # the ops' names, by the pointwise op that each joins with


def _scatter_axes(request: Request) -> Axes:
    (values, target, *positions), dims = request.tensors, request.dims
    for place, (own, theirs) in enumerate(zip(values.axes, target.axes, strict=True)):
        for index in (each for each in positions if each.axes[place].size != 1):
            if differ(own, index.axes[place]):
                shape = format_shape(index.axes)
                raise ShapeError(
                    f"scatter's index of size {shape} is larger than its source on axis {place}"
                )
        if place not in dims and differ(own, theirs) and own.known_size > theirs.known_size:
            raise ShapeError(
                f"scatter's index of size {format_shape(values.axes)} is larger than its target of "
                f"size {format_shape(target.axes)} on axis {place}"
            )
    for dim in dims:
        if any((each.axes[dim].extent() or 0) > MOST_SCATTERED for each in (values, target)):
            raise ShapeError(f"a scatter is longer than {MOST_SCATTERED:,} along axis {dim}")
        if target.axes[dim].size == 0 and all(axis.size for axis in values.axes):
            raise ShapeError(f"cannot scatter along axis {dim}, which is empty")
    return tuple(IterDomain(axis.size, axis.kind) for axis in target.axes)


def _scattered(op: Operation, values: Values, target: Values, *positions: Values) -> Values:
    assert isinstance(op.kind, Scatter)
    places, is_stored = list[Values](np.indices(values.shape)), np.ones(values.shape, bool)
    for dim, own in zip(op.dims, positions, strict=True):
        size = target.shape[dim]
        own = np.where(own < 0, own + size * op.counts_from_end, own)
        places[dim] = np.broadcast_to(own, values.shape)
        is_stored &= (places[dim] >= 0) & (places[dim] < size)
    if not (op.kind.is_update or is_stored.all()):
        raise out_of_range([op])
    index, values = tuple(each[is_stored] for each in places), values[is_stored]
    if op.kind.combine is None:
        result = target.copy()
        result[index] = values  # NumPy's last write to a place stays
        return result
    result, values = (reference.widest(each, op.output.dtype).copy() for each in (target, values))
    _ufunc(op.kind.combine).at(result, index, values)
    return result


def _ufunc(name: str) -> np.ufunc:
    function = POINTWISE[name].numpy
    assert isinstance(function, np.ufunc)
    return function


def _scatter_gradient(
    op: Operation, g: Term, y: Term, values: Term, target: Term, *positions: Term
) -> Sequence[Term | Masked]:
    assert isinstance(op.kind, Scatter)

    def scattered(combine: str | None, terms: Sequence[Term]) -> Term:
        return terms[0].apply(SCATTERS[combine], terms[1], *positions, dims=op.dims)

    def for_values(results: Term) -> Term:
        """What the results hold at the position of each value."""
        for axis in (axis for axis in range(values.rank) if axis not in op.dims):
            results = results.narrow(axis, 0, values.shape[axis])
        for dim, own in zip(op.dims, positions, strict=True):
            results = results.take(from_the_start(own, target.shape[dim]), dim)
        return results

    if op.kind.combine:
        fold = Fold(scattered, lambda results: [for_values(results), results])
        return fold.gradients(op.kind.combine, g, y, values, target)
    # Of several values for one place only the last is stored, so the others get no gradient.
    entries = values.positions(op.dims[0]).expand(values.shape)
    lasts = scattered(None, [entries, entries.full(-1, target.shape)])
    return [for_values(g).only_where(for_values(lasts).eq(entries)), g.only_where(lasts < 0)]


def _define_scatter(name: str, combine: str | None, is_update: bool = False) -> None:
    SCATTERS.setdefault(combine, name)
    register(
        Scatter(
            name=name,
            axes=_scatter_axes,
            reference=_scattered,
            axis_map=all_but_dims,
            gradient=_scatter_gradient,
            combine=combine,
            is_update=is_update,
        )
    )


_define_scatter("scatter", None)
_define_scatter("scatter_add", "add")
_define_scatter("scatter_mul", "mul")
_define_scatter("scatter_max", "maximum")
_define_scatter("scatter_min", "minimum")
_define_scatter("write_at", None, is_update=True)


def _group_axes(request: Request) -> Axes:
    (entries,), (size, is_sparse) = request.tensors[0].axes, request.amounts
    assert not isinstance(size, Scalar)
    return (new_axis(entries.size if request.result < 2 or is_sparse else size + 1),)


def _grouped(op: Operation, positions: Values) -> tuple[Values, ...]:
    size, is_sparse = map(int, op.numbers)
    if not is_in_range(op, positions):
        raise out_of_range([op])
    order = (positions % size).argsort(kind="stable")
    keys = positions[order] % size
    bounds = keys.searchsorted(keys, "right") if is_sparse else keys.searchsorted(range(size + 1))
    return order, keys, bounds


register(Grouping(name="group", axes=_group_axes, reference=_grouped))
for _launch in ("count_digits", "move_by_digit", "find_bounds"):  # which its scheduler makes
    register(Grouping(name=_launch))


def _ragged_axes(request: Request) -> Axes:
    """The terms' axes, with one for the ranges in place of `dim`, and last the reduced one."""
    (terms, starts, _), (dim,) = request.tensors, request.dims
    axes = [axis.copy() for axis in terms.axes]
    size, axes[dim] = axes[dim].size, starts.axes[0].copy()
    longest = None if size is None else dynamic(size + 1)  # never 1, so it always has a loop
    return (*axes, IterDomain(longest, AxisKind.REDUCTION))


def _ragged_axis_map(op: Operation, place: int) -> list[int | None]:
    return [op.dims[0]] if place else all_but_dims(op, place)


def _ragged_index(read: Read) -> Access:
    index = read.mapped
    if read.place == 0:
        index[read.operation.dims[0]] = read.result_index[-1]
    return Access(tuple(index))


def _ragged_reference(whole: Reduction) -> Callable[..., Values]:
    def reduced(op: Operation, terms: Values, starts: Values, ends: Values) -> Values:
        (dim,), dtype = op.dims, op.output.dtype
        terms, lengths = np.moveaxis(reference.widest(terms, dtype), dim, 0), ends - starts
        shape = (len(starts), *terms.shape[1:])
        result, filled = np.full(shape, whole.identity(dtype), terms.dtype), lengths > 0
        if filled.any():  # the ranges are laid end to end, which is how `reduceat` takes them
            firsts = lengths[filled].cumsum() - lengths[filled]
            places = (starts[filled] - firsts).repeat(lengths[filled])
            ordered = terms[places + np.arange(len(places))]
            result[filled] = _ufunc(whole.combine).reduceat(ordered, firsts, dtype=terms.dtype)
        return np.moveaxis(result, 0, dim).reshape(as_tensor(op.output).shape)

    return reduced


def _ragged_gradient(
    op: Operation, g: Term, y: Term, terms: Term, starts: Term, ends: Term
) -> list[Masked]:
    """The gradient for ranges that are in order and do not overlap, as those of bags are."""
    assert isinstance(op.kind, RaggedReduction)
    (dim,), others = op.dims, [axis for axis in range(terms.rank) if axis not in op.dims]
    ones, count = starts.to(DataType.Int32).full(1), terms.shape[dim]
    opened = ones.apply("scatter_add", ones.full(0, [count + 1]), starts, dims=[0])
    owners = opened.narrow(0, 0, count).apply("cumsum", dims=[0]) - 1
    is_owned, owners = owners >= 0, owners.maximum(0)
    is_owned = (is_owned & (owners.positions(0) < ends.take(owners, 0))).unsqueeze(others)
    fold = Fold(
        lambda by, own: own[0].apply(f"ragged_{REDUCTIONS[by].name}", starts, ends, dims=op.dims),
        lambda results: [results.take(owners.unsqueeze(others), dim)],
    )
    return [
        each.applied().only_where(is_owned) for each in fold.gradients(op.kind.combine, g, y, terms)
    ]


def _tabulated(op: Operation, values: Values, positions: Values) -> Values:
    assert isinstance(op.kind, Tabulation)
    (dim,), shape, dtype = op.dims, list(as_tensor(op.output).shape), op.output.dtype
    shape[dim] += 1
    places, values = list[Values](np.indices(values.shape)), reference.widest(values, dtype)
    places[dim] = np.broadcast_to(positions, values.shape)
    table = np.full(shape, op.kind.reduction.identity(dtype), values.dtype)
    _ufunc(op.kind.reduction.combine).at(table, tuple(places), values)
    return table.take(range(shape[dim] - 1), dim)


for _whole in REDUCTIONS.values():
    register(
        Tabulation(
            name=f"tabulate_{_whole.name}",
            axes=lambda request: resized(request, request.amounts[0]),
            reference=_tabulated,
            axis_map=all_but_dims,
            reduction=_whole,
        )
    )
    register(  # with the operands and the amount of that op
        Table(
            name=f"tally_{_whole.name}",
            axes=reduced_axes,
            combine=_whole.combine,
            identity=_whole.identity,
        )
    )
    register(
        RaggedReduction(
            name=f"ragged_{_whole.name}",
            axes=_ragged_axes,
            reference=_ragged_reference(_whole),
            axis_map=_ragged_axis_map,
            index=_ragged_index,
            gradient=_ragged_gradient,
            combine=_whole.combine,
            identity=_whole.identity,
        )
    )
