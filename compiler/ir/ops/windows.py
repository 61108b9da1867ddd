"""The ops that pools, resampling and depthwise convolutions are made of, with their gradients.

| op | dims | amounts | position i of the axis holds |
| --- | --- | --- | --- |
| unfold | the axis | its size, taps, step, spacing, offset | its taps, along a new last axis |
| stretch | the axis | a factor | element `i // factor` |
| dilate | the axis | a factor | the same where the factor divides i |
| window_sum, window_max, window_argmax | the last axes | | |

Tap t is element `i * step + t * spacing + offset`. `unfold` and `dilate` take a fill for the other
positions, and `window_sum` an initial value. All amounts but the size are part of a kernel's
source, so that unrolled loops can share their loads.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from compiler.ir import reference
from compiler.ir.access import Access, Read, aligned_from_the_right, all_but_dims
from compiler.ir.domain import Axes
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Scalar, as_tensor
from compiler.ir.index import Predicate
from compiler.ir.ops.record import Movement, Window, register
from compiler.ir.reference import Values
from compiler.ir.shapes import Request, check_sizes, new_axis, resized
from compiler.ir.sizes import dynamic
from compiler.ir.symbols import bounds_of

if TYPE_CHECKING:
    from compiler.ir.terms import Masked, Term

MOST_TAPS = 64  # a larger window is an ordinary reduction


def _unfold_axes(request: Request) -> Axes:
    count, taps = request.amounts[:2]
    check_sizes(Request(request.name, (), (), [count]), 0)
    return (*resized(request, count), new_axis(taps))


def _unfold_index(read: Read) -> Access:
    if read.place == 1:  # the fill
        return Access(())
    (dim,), (count, *others), index = read.operation.dims, read.operation.numbers, read.mapped
    taps, step, spacing, offset = map(int, others)
    index[dim] = read.result_index[dim] * step + read.result_index[-1] * spacing + offset
    size, reach, predicates = read.operand.axes[dim].known_size, (taps - 1) * spacing, []
    if offset + min(reach, 0) < 0:
        predicates.append(Predicate.not_negative(index[dim]))
    if bounds_of((count - 1) * step + offset + max(reach, 0) - size)[1] >= 0:
        predicates.append(Predicate.below(index[dim], size))
    return Access(tuple(index), tuple(predicates))


def _taken(x: Values, dim: int, places: Values, fill: Values) -> Values:
    """The elements at these places along an axis, and `fill` for any place outside it."""
    size = x.shape[dim]
    widths = [(0, int(axis == dim)) for axis in range(x.ndim)]
    inside = np.where((places >= 0) & (places < size), places, size)
    return reference.pad(x, widths, fill).take(inside, dim)


def _unfolded(op: Operation, x: Values, fill: Values) -> Values:
    (dim,), (count, taps, step, spacing, offset) = op.dims, map(int, op.numbers)
    places = np.arange(count)[:, None] * step + np.arange(taps) * spacing + offset
    return np.moveaxis(_taken(x, dim, places, fill), dim + 1, -1)


def _unfold_gradient(op: Operation, g: Term, y: Term, x: Term, fill: Term) -> Term:
    """Each element sums, over the taps, the gradient of the one window that has it as that tap."""
    (dim,), (count, _, step, spacing, offset), last = op.dims, op.numbers, x.rank
    reach = g.positions(dim, x.shape[dim]) - g.positions(last) * int(spacing) - offset
    windows = reach.div(int(step))
    is_tapped = (reach >= 0) & (windows < dynamic(count)) & (windows * int(step)).eq(reach)
    terms = is_tapped.where(g.take(is_tapped.where(windows, 0), dim), 0)
    return terms.apply("window_sum", 0, dims=[last])


register(
    Movement(
        name="unfold",
        axes=_unfold_axes,
        reference=_unfolded,
        axis_map=all_but_dims,
        index=_unfold_index,
        gradient=_unfold_gradient,
    )
)


def _stretch_axes(request: Request) -> Axes:
    (factor,), size = request.amounts, request.tensors[0].axes[request.dims[0]].size
    assert not isinstance(factor, Scalar)
    return resized(request, None if size is None else size * int(factor))


def _stretch_index(read: Read) -> Access:
    if read.place == 1:  # the fill
        return Access(())
    (dim,), factor, index = read.operation.dims, int(read.operation.numbers[0]), read.mapped
    index[dim] = read.result_index[dim].floor_divide(factor)
    is_exact = Predicate(read.result_index[dim] + index[dim] * -factor, 1)
    return Access(tuple(index), (is_exact,) if read.operation.name == "dilate" else ())


def _dilated(op: Operation, x: Values, fill: Values) -> Values:
    (dim,), shape = op.dims, as_tensor(op.output).shape
    places, rests = np.divmod(np.arange(shape[dim]), int(op.numbers[0]))
    return _taken(x, dim, np.where(rests, -1, places), fill)


def _stretched(op: Operation, x: Values) -> Values:
    return x.repeat(int(op.numbers[0]), op.dims[0])


def _stretch_gradient(op: Operation, g: Term, y: Term, x: Term, *_: Term) -> Term:
    (dim,), (factor,) = op.dims, op.numbers
    taps = factor if op.name == "stretch" else 1
    terms = g.wide().apply("unfold", 0, dims=op.dims, amounts=[x.shape[dim], taps, factor, 1, 0])
    return terms.apply("window_sum", 0, dims=[x.rank])


for _name, _reference in (("stretch", _stretched), ("dilate", _dilated)):
    register(
        Movement(
            name=_name,
            axes=_stretch_axes,
            reference=_reference,
            axis_map=all_but_dims,
            index=_stretch_index,
            gradient=_stretch_gradient,
        )
    )


def _window_axes(request: Request) -> Axes:
    return tuple(axis.copy() for axis in request.tensors[0].axes[: request.dims[0]])


def _window_axis_map(op: Operation, place: int) -> list[int | None]:
    return aligned_from_the_right(op, place) if place else all_but_dims(op, place)


def _window_index(read: Read) -> Access:
    """The index of a term, which has the taps last, or of the initial value."""
    return Access(tuple(read.mapped if read.place else read.result_index))


def _summed(op: Operation, terms: Values, initial: Values) -> Values:
    widest = reference.widest(initial, op.output.dtype)
    return np.asarray(terms.sum(op.dims, widest.dtype) + widest)


def _winning_tap(op: Operation, terms: Values) -> Values:
    """The first tap that has the maximum, or else the last NaN, as in PyTorch's max pools."""
    flat = terms.reshape(*terms.shape[: op.dims[0]], -1)
    is_nan = flat != flat
    last_nan = flat.shape[-1] - 1 - is_nan[..., ::-1].argmax(-1)
    return np.asarray(np.where(is_nan.any(-1), last_nan, flat.argmax(-1)))


def _max_gradient(op: Operation, g: Term, y: Term, terms: Term) -> Masked:
    """The winning tap gets it all. Its number takes one byte to save, if the window is small."""
    numbers = terms.positions(op.dims[0])
    for dim in op.dims[1:]:
        numbers = numbers * terms.shape[dim] + terms.positions(dim)
    is_small = math.prod(terms.shape[dim] for dim in op.dims) <= MOST_TAPS
    dtype = DataType.Int8 if is_small else DataType.Int32
    winners = terms.apply("window_argmax", dims=op.dims, dtype=dtype)
    return g.unsqueeze(op.dims).only_where(winners.unsqueeze(op.dims).eq(numbers))


for _name, _combine, _folded, _gradient in (
    ("window_sum", "add", _summed, lambda op, g, *_: (g.unsqueeze(op.dims), g)),
    ("window_max", "maximum", lambda op, terms: terms.max(op.dims), _max_gradient),
    ("window_argmax", "maximum", _winning_tap, None),
):
    register(
        Window(
            name=_name,
            axes=_window_axes,
            reference=_folded,
            axis_map=_window_axis_map,
            index=_window_index,
            gradient=_gradient,
            combine=_combine,
            gives_tap=_folded is _winning_tap,
        )
    )
