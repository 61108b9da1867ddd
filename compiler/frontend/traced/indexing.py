"""Reads `x[index]` and assigns to it, with PyTorch's rules, and with NumPy's negative steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler.errors import ProgramError, ShapeError
from compiler.frontend.traced import writes
from compiler.frontend.traced.operators import lookups, ops
from compiler.frontend.traced.shapes import along, count, expanded, sizes
from compiler.frontend.traced.stand_in import Traced, current_trace
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Amount, as_tensor
from compiler.ir.shapes import differ
from compiler.ir.sizes import is_size
from compiler.runtime.arrays import library_of


def part_of(x: Traced, index: object) -> Traced:
    view, indices = _view(x, index)
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    if any(each.dtype is DataType.Bool for each in given.values()):
        raise ProgramError(
            "a mask would select a number of elements that is not known until it runs: use where, "
            "as in `where(mask, x, 0).sum()`, or assign one value through it"
        )
    if len(given) > 1:
        return indexed(view._sized(), indices)
    return next((ops._take(view, each, dim) for dim, each in given.items()), view)


def assign(x: Traced, index: object, value: Any, accumulates: bool = False) -> None:
    """`x[index] = value`, or if it `accumulates`, an addition for each time a place is named."""
    view, indices = _view(x, index)
    new = as_stand_in(value) if _is_array(value) or isinstance(value, Traced) else None
    if new is None or not new._is_tensor:
        new = ops.full([], value, x.dtype)
    if given := [each for each in indices if each is not None]:
        is_masked = any(each.dtype is DataType.Bool for each in given)
        if is_masked and (len(given) > 1 or any(size != 1 for size in new.shape)):
            raise ProgramError("a mask takes one value, and no other index array: use where")
        sized = [None if e is None else e._sized() for e in indices]
        new = put(view._sized(), sized, new._sized(), accumulates)
    elif accumulates:
        new = view + new
    elif writes.is_same_view(view, new):  # as at the end of `x[a:b] += y`
        return
    else:
        new = _fitted(new, view)
        new = ops.set(new) if view._view is None else new  # or the two would share memory
    writes.write(view, new)


def as_stand_in(array: Any) -> Traced:
    """A stand-in as it is, and else one for a constant, which is a list or a real array."""
    if isinstance(array, Traced):
        return array
    if isinstance(array, list | tuple):
        return ops._result(current_trace().constant(np.array(array)))
    return Traced(ops._operand(array))


def _is_array(value: object) -> bool:
    if isinstance(value, Traced):
        return value._is_tensor
    return isinstance(value, list | tuple) or library_of(type(value)) is not None


def _fitted(value: Traced, like: Traced) -> Traced:
    """A value that is assigned, broadcast to its target's shape."""
    extra = range(value.ndim - like.ndim)
    value = ops.squeeze(value, [*extra])
    axes = [as_tensor(each._held.value).axes for each in (value, like)]
    is_same = value.ndim == like.ndim and not any(
        a.size == 1 != b.size or differ(a, b) for a, b in zip(*axes, strict=True)
    )
    return value if is_same else ops.expand(value, like.shape)


def _view(x: Traced, index: object) -> tuple[Traced, list[Traced | None]]:
    """Applies an index's ints, slices and Nones. Also gives its array for each axis, if any."""
    parts: list[Any] = [
        as_stand_in(e) if _is_array(e) else e
        for e in (index if isinstance(index, tuple) else [index])
    ]
    if any(isinstance(part, bool) for part in parts):
        raise ProgramError("True and False cannot index here: use None for a new axis, or where")
    for place, part in reversed(list(enumerate(parts))):  # a mask stands for as many axes as it has
        if _is_array(part) and part.dtype is DataType.Bool:
            parts[place + 1 : place + 1] = [slice(None)] * (part.ndim - 1)
    missing = x.ndim - sum(part is not None and part is not ... for part in parts)
    gaps = [place for place, part in enumerate(parts) if part is ...]
    if missing < 0 or len(gaps) > 1:
        raise ShapeError(f"too many indices for a {x}")
    gap = gaps[0] if gaps else len(parts)
    parts[gap : gap + 1] = [slice(None)] * missing

    on_axes = [part for part in parts if part is not None]
    x = _sliced(x, [part if isinstance(part, slice) else slice(None) for part in on_axes])
    for dim, part in reversed(list(enumerate(on_axes))):
        if not _keeps_axis(part):
            x = ops._move("select", x, [dim], [ops._amount(part)])
    kept = list(filter(_keeps_axis, parts))
    return ops.broadcast(x, [e is None for e in kept]), [e if _is_array(e) else None for e in kept]


def _keeps_axis(part: object) -> bool:
    return part is None or isinstance(part, slice) or _is_array(part)


def _sliced(x: Traced, slices: Sequence[slice]) -> Traced:
    """A slice of each axis. One with a negative step is a slice of the flipped axis."""
    bounds, flipped = list[Amount](), list[int]()
    for dim, own in enumerate(slices):
        start, stop, step = own.start, own.stop, 1 if own.step is None else own.step
        if is_size(amount := ops._amount(step)) and amount < 0:
            start, stop = (None if each is None else -1 - each for each in (start, stop))
            flipped, step = [*flipped, dim], -step
        given = zip((start, stop, step), writes.WHOLE, strict=True)
        bounds += (ops._amount(default if n is None else n) for n, default in given)
    if flipped:
        x = writes.as_view(ops._moved("flip", x, flipped), x, writes.Step("flip", tuple(flipped)))
    return x if bounds == [*writes.WHOLE] * len(slices) else ops._move("slice", x, amounts=bounds)


def indexed(x: Traced, indices: Sequence[Traced | None]) -> Traced:
    """`x[i, :, j]`, as one gather. If the indexed axes are not adjacent, the index's go first."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    position: Traced | None = None
    are_inside: Traced | bool = True
    for dim, index in given.items():
        index, length = index.to(DataType.Int), count(x, [dim])
        index = ops.where(index < 0, index + length, index)
        position = index if position is None else position * length + index
        if len(given) > 1:  # one that is out of range could add up to another element's position
            are_inside = are_inside & (index >= 0) & (index < length)
    assert position is not None
    first = min(given) if max(given) - min(given) < len(given) else 0
    if isinstance(are_inside, Traced):
        position = ops.where(are_inside, position, -1)
        others = [dim for dim in range(x.ndim) if dim not in given]
        x = x.permute([*others[:first], *given, *others[first:]])
        x = x.reshape([*sizes(x)[:first], -1, *sizes(x)[first + len(given) :]])
    return lookups._take(x, position, first)


def put(
    x: Traced, indices: Sequence[Traced | None], values: Traced, accumulate: bool = False
) -> Traced:
    """`x[i, :, j] = values`. The index is flattened, and lies along the first indexed axis."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    (first, *others), values = given, values.to(x.dtype)
    if (mask := given[first]).dtype.itemsize == 1:
        mask = mask.to(DataType.Bool).reshape([*sizes(mask), *[1] * (x.ndim - first - mask.ndim)])
        value = values.reshape([]) if values.ndim else values
        return ops.where(mask, x + value if accumulate else value, x)
    shape = _broadcast_shape(list(given.values()))
    kept = [size for dim, size in enumerate(sizes(x)) if dim not in given]
    place = first if max(given) - first < len(given) else 0  # of the index's axes in the values
    if values.ndim > (rank := len(kept) + len(shape)):
        values = values.reshape(sizes(values)[values.ndim - rank :])
    values = expanded(values, [*kept[:place], *shape, *kept[place:]])
    values = values.reshape([*kept[:place], math.prod(shape), *kept[place:]])
    order = [axis for axis in range(values.ndim) if axis != place]
    values = values.permute([*order[:first], place, *order[first:]])
    values = ops.broadcast(values, [dim in others for dim in range(x.ndim)])
    flat = (expanded(index, shape).reshape([math.prod(shape)]) for index in given.values())
    positions = [along(each, first, x.ndim) for each in flat]
    return ops._indexed_store(
        "index_put", x, [*given], positions, values, "add" if accumulate else None
    )


def _broadcast_shape(tensors: Sequence[Traced]) -> list[int]:
    total = tensors[0]
    for each in tensors[1:]:
        total = total + each
    return sizes(total)
