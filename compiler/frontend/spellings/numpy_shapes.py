"""NumPy's functions that make, view, join and index arrays. Each takes NumPy's arguments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from compiler.errors import ProgramError, ShapeError
from compiler.frontend.ops.movement import spread
from compiler.frontend.ops.windows.bands import Strided
from compiler.frontend.spellings.numpy_ufuncs import Formula, array, common_type, converted, operand
from compiler.frontend.traced import Traced, ops, writes
from compiler.frontend.traced.shapes import along, held, sizes
from compiler.frontend.varying import varying
from compiler.ir.domain import position, positions
from compiler.ir.dtypes import Category, DataType
from compiler.ir.operand import Operand


def _each(given: Any) -> list[Any]:
    return spread([given])


def _on_axis(dim: int, part: object) -> tuple[object, ...]:
    return *[slice(None)] * dim, part


def full(shape: Any, fill_value: Any, dtype: object = None, order: str = "C") -> Traced:
    fill = operand(fill_value)
    if isinstance(fill, Traced) and fill._is_tensor:
        return ops.set(ops.expand(array(fill, dtype), _each(shape)))
    return ops.full(_each(shape), fill, dtype or common_type(fill))


def _filled(number: int) -> Formula:
    return lambda shape, dtype=None, order="C": full(shape, number, dtype or float)


def full_like(a: Any, fill_value: Any, dtype: object = None, *, shape: Any = None) -> Traced:
    return full(array(a).shape if shape is None else shape, fill_value, dtype or array(a).dtype)


def _filled_like(number: int) -> Formula:
    return lambda a, dtype=None, *, shape=None: full_like(a, number, dtype, shape=shape)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: object = None) -> Traced:
    start, stop = (0, start) if stop is None else (start, stop)
    kind = common_type(start, stop, step)
    is_whole = kind.category is Category.INTEGER
    length = -((start - stop) // step) if is_whole else math.ceil((stop - start) / step)
    found = ops.iota(
        length if length > 0 else 0, start, step, DataType.Int if is_whole else DataType.Double
    )
    return array(found, dtype or kind)


def copy(a: Any, dtype: object = None, *, copy: bool | None = True, order: str = "K") -> Traced:
    """`np.array`, which with `copy=None` is `np.asarray`."""
    if isinstance(a, Sequence):
        return array(stack([MAKING["asarray"](each) for each in a]), dtype)
    x = array(a, dtype)
    return ops.set(x) if copy else x


def reshape(a: Any, shape: Any, order: str = "C") -> Traced:
    if order == "F":
        return array(a).T.reshape(_each(shape)[::-1]).T
    return array(a).reshape(_each(shape))


def transpose(a: Any, axes: Sequence[int] | None = None) -> Traced:
    return array(a).T if axes is None else array(a).permute(axes)


def moveaxis(a: Any, source: Any, destination: Any) -> Traced:
    x = array(a)
    sources, places = (positions(_each(each), x.ndim) for each in (source, destination))
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return x.permute(order)


def swapaxes(a: Any, axis1: int, axis2: int) -> Traced:
    order = list(range(array(a).ndim))
    first, second = (position(each, len(order)) for each in (axis1, axis2))
    order[first], order[second] = second, first
    return array(a).permute(order)


def squeeze(a: Any, axis: Any = None) -> Traced:
    units = [dim for dim, size in enumerate(sizes(array(a))) if size == 1]
    return ops.squeeze(array(a), units if axis is None else _each(axis))


def expand_dims(a: Any, axis: Any) -> Traced:
    rank = array(a).ndim + len(_each(axis))
    return ops.broadcast(array(a), [dim in positions(_each(axis), rank) for dim in range(rank)])


def _with_rank(rank: int, a: Any) -> Traced:
    return expand_dims(a, range(rank - array(a).ndim))


def concatenate(arrays: Sequence[Any], axis: int | None = 0, *, dtype: object = None) -> Traced:
    parts = [array(each).reshape(-1) if axis is None else array(each) for each in arrays]
    return ops.cat([array(each, dtype or common_type(*parts)) for each in parts], axis or 0)


def stack(arrays: Sequence[Any], axis: int = 0, *, dtype: object = None) -> Traced:
    return concatenate([expand_dims(each, axis) for each in arrays], axis, dtype=dtype)


def split(ary: Any, indices_or_sections: Any, axis: int = 0, is_even: bool = True) -> list[Traced]:
    x, cuts = array(ary), indices_or_sections
    dim = position(axis, x.ndim)
    if not isinstance(cuts, Sequence):
        length, rest = divmod(varying(sizes(x)[dim]), count := int(cuts))
        if rest and is_even:
            raise ShapeError(
                f"split cannot divide a size of {x.shape[dim]} in {count}: use array_split"
            )
        cuts = [length * part + min(part, rest) for part in range(1, count)]
    return [x[_on_axis(dim, slice(*ends))] for ends in itertools.pairwise([0, *cuts, None])]


def flip(m: Any, axis: Any = None) -> Traced:
    dims = range(array(m).ndim) if axis is None else positions(_each(axis), array(m).ndim)
    return array(m)[tuple(slice(None, None, -1 if n in dims else 1) for n in range(array(m).ndim))]


def roll(a: Any, shift: Any, axis: Any = None) -> Traced:
    shifts, axes = _each(shift), [] if axis is None else _each(axis)
    return ops.roll(array(a), shifts * (len(axes) if len(shifts) == 1 < len(axes) else 1), axes)


def pad(array_: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Traced:
    x, given = array(array_), _each(pad_width)
    pairs = given if isinstance(given[0], Sequence) else [given]
    pairs = [[*pair] * (2 // len(pair)) for pair in pairs] * (x.ndim if len(pairs) == 1 else 1)
    widths = [width for pair in pairs[::-1] for width in pair]
    if len(widths) != 2 * x.ndim or any(width < 0 for width in widths):
        raise ShapeError(f"pad needs two widths of 0 or more for each of {x.ndim} axes")
    if mode == "constant":
        return ops.pad(x, widths, constant_values)
    if mode in ("edge", "reflect"):
        return (ops.replication_pad if mode == "edge" else ops.reflection_pad)(x, widths)
    if mode not in ("wrap", "symmetric"):
        raise ProgramError(
            f"pad's mode is constant, edge, reflect, symmetric or wrap, not {mode!r}"
        )
    for dim, (before, after) in enumerate(pairs):
        if max(before, after) > (size := x.shape[dim]):
            raise ShapeError(f"a {mode} pad may be no wider than its axis, whose size is {size}")
        source = x if mode == "wrap" else flip(x, dim)
        ends = (
            source[_on_axis(dim, slice(size - before, None))],
            source[_on_axis(dim, slice(after))],
        )
        x = ops.cat([ends[0], x, ends[1]], dim)
    return x


def tile(A: Any, reps: Any) -> Traced:  # noqa: N803
    x = _with_rank(len(_each(reps)), A)
    pairs = list(zip([1] * (x.ndim - len(_each(reps))) + _each(reps), x.shape, strict=True))
    copies = ops.expand(ops.broadcast(x, [True, False] * x.ndim), spread(pairs))
    return ops.set(copies.reshape([times * size for times, size in pairs]))


def repeat(a: Any, repeats: int, axis: int | None = None) -> Traced:
    x = array(a).reshape(-1) if axis is None else array(a)
    dim, shape = position(axis or 0, x.ndim), x.shape
    copies = ops.expand(
        expand_dims(x, dim + 1), [*shape[: dim + 1], int(repeats), *shape[dim + 1 :]]
    )
    return ops.set(copies.reshape([*shape[:dim], shape[dim] * int(repeats), *shape[dim + 1 :]]))


def take(a: Any, indices: Any, axis: int | None = None) -> Traced:
    x = array(a).reshape(-1) if axis is None else array(a)
    return x[_on_axis(position(axis or 0, x.ndim), array(indices, DataType.Int))]


def _triangle(is_upper: bool) -> Formula:
    def function(m: Any, k: int = 0) -> Traced:
        x = array(m)
        above = ops.iota(x.shape[-1]) - ops.iota(x.shape[-2])[:, None]
        return ops.where(above >= k if is_upper else above <= k, x, False)

    return function


def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Traced:
    found = source = array(x)
    dims = range(source.ndim) if axis is None else [position(n, source.ndim) for n in _each(axis)]
    for dim, taps in zip(dims, map(int, _each(window_shape)), strict=True):
        if not 0 < taps <= sizes(found)[dim]:
            raise ShapeError(f"a window of {taps} does not fit on an axis of {sizes(found)[dim]}")
        windows = Strided(sizes(found)[dim] - taps + 1, taps).gathered(held(found), dim, 0)
        found = Traced(Operand.of(windows, source.dtype))
    return writes.as_possible_view(found, source)


def meshgrid(*xi: Any, indexing: str = "xy") -> list[Traced]:
    vectors, order = [array(each).reshape(-1) for each in xi], list(range(len(xi)))
    order[:2] = order[1::-1] if indexing == "xy" else order[:2]
    shape = [vectors[place].shape[0] for place in order]
    return [
        ops.set(ops.expand(along(v, dim, len(xi)), shape))
        for v, dim in zip(vectors, order, strict=True)
    ]


def copyto(dst: Traced, src: Any, *, where: Any = True) -> None:
    dst[...] = (
        src if where is True else ops.where(operand(where), converted(operand(src), dst.dtype), dst)
    )


# These give a stand-in even if they get none, so that it can be assigned to.
ASSIGNABLE: dict[str, Formula] = {
    "full": full,
    "zeros": _filled(0),
    "empty": _filled(0),
    "ones": _filled(1),
}
MAKING: dict[str, Formula] = {
    **ASSIGNABLE,
    "zeros_like": _filled_like(0),
    "empty_like": _filled_like(0),
    "ones_like": _filled_like(1),
    **dict.fromkeys(("array", "copy", "astype"), copy),
    **dict.fromkeys(("asarray", "asanyarray"), lambda a, dtype=None: copy(a, dtype, copy=None)),
    "ascontiguousarray": lambda a, dtype=None: array(a, dtype).contiguous(),
    "shape": lambda a: array(a).shape,
    "ndim": lambda a: array(a).ndim,
    "size": lambda a, axis=None: (
        math.prod(array(a).shape) if axis is None else array(a).shape[axis]
    ),
    "result_type": lambda *given: (
        common_type(*(array(0, e) if DataType.named(e) else e for e in given)).numpy
    ),
    "ravel": lambda a: array(a).reshape(-1),
    "permute_dims": transpose,
    "matrix_transpose": lambda x: array(x).mT,
    "broadcast_to": lambda array_, shape: ops.expand(array(array_), _each(shape)),
    "atleast_1d": lambda a: _with_rank(1, a),
    "atleast_2d": lambda a: _with_rank(2, a),
    "concat": concatenate,
    "hstack": lambda tup: concatenate([_with_rank(1, e) for e in tup], int(array(tup[0]).ndim > 1)),
    "vstack": lambda tup: concatenate([_with_rank(2, each) for each in tup]),
    "column_stack": lambda tup: concatenate(
        [e if array(e).ndim > 1 else e[:, None] for e in tup], 1
    ),
    "append": lambda arr, values, axis=None: concatenate([arr, values], axis),
    "array_split": lambda ary, indices_or_sections, axis=0: split(
        ary, indices_or_sections, axis, False
    ),
    "flipud": lambda m: flip(m, 0),
    "fliplr": lambda m: flip(m, 1),
    "take_along_axis": lambda arr, indices, axis=-1: ops.take_along_axis(
        array(arr), array(indices), axis
    ),
    "triu": _triangle(is_upper=True),
    "tril": _triangle(is_upper=False),
    **{f.__name__: f for f in (full_like, arange, reshape, transpose, moveaxis, swapaxes, squeeze)},
    **{f.__name__: f for f in (expand_dims, concatenate, stack, split, flip, roll, pad, tile)},
    **{f.__name__: f for f in (repeat, take, sliding_window_view, meshgrid, copyto)},
}
