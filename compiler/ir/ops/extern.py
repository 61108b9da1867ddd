"""The extern ops: those with no generated kernel, which the caller's array library computes.

Each acts along the one axis in its dims.

| op | gives | amounts |
| --- | --- | --- |
| cumsum, cumprod, cummax, cummin | an inclusive scan, in its operand's type | |
| argsort | the positions in a stable order | 1 if descending, then how many, if not all |
| scatter_max | zeros, raised to each value at its index | the target's sizes, then the source's |

`scatter_max` takes an index that is in range, and values of the same shape. The frontends use it
only to find the last write to each place, and a gather then moves the data. So a scatter gives the
same result on every run and for every dtype, and the library sees only indices that were checked.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from compiler.errors import ShapeError
from compiler.ir import reference
from compiler.ir.domain import Axes, IterDomain
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, as_tensor
from compiler.ir.ops.pointwise import POINTWISE
from compiler.ir.ops.record import PortableExtern, register
from compiler.ir.reference import Values
from compiler.ir.shapes import Request, format_amounts, format_shape, new_axis
from compiler.ir.sizes import is_size

MOST_SCATTERED = 2**31 - 1  # the longest that a scatter's index may be along its axis
SCANS: dict[str, str] = {}  # for each scan, the pointwise op that folds in an element
Array = Any  # of PyTorch, NumPy or CuPy
Shape = tuple[int, ...]


def _same_axes(request: Request) -> Axes:
    return tuple(IterDomain(axis.size, axis.kind) for axis in request.tensors[0].axes)


def _resized(request: Request, axis: IterDomain) -> Axes:
    (dim,), axes = request.dims, _same_axes(request)
    return (*axes[:dim], axis, *axes[dim + 1 :])


def _scanned(op: Operation, x: Values) -> Values:
    x = reference.widest(x, op.output.dtype)
    return np.asarray(_scan_ufunc(op).accumulate(x, op.dims[0], x.dtype))


def _scan_ufunc(op: Operation) -> np.ufunc:
    combine = POINTWISE[SCANS[op.name]].numpy
    assert isinstance(combine, np.ufunc)
    return combine


def _running_total_in_pytorch(torch: ModuleType, op: Operation, _: Shape, x: Array) -> Array:
    return getattr(torch, op.name)(x, op.dims[0], dtype=x.dtype)


def _running_total_in_numpy(xp: ModuleType, op: Operation, _: Shape, x: Array) -> Array:
    # NumPy adds one term after another, so its errors would pile up in float32.
    is_serial = xp.__name__ == "numpy" and op.output.dtype.is_inexact
    wide = xp.promote_types(x.dtype, DataType.Double.numpy) if is_serial else x.dtype
    with np.errstate(all="ignore"):
        return getattr(xp, op.name)(x, op.dims[0], wide).astype(x.dtype, copy=False)


def _running_extreme_in_pytorch(torch: ModuleType, op: Operation, _: Shape, x: Array) -> Array:
    return getattr(torch, op.name)(x, op.dims[0]).values


def _running_extreme_in_numpy(xp: ModuleType, op: Operation, _: Shape, x: Array) -> Array:
    """A running maximum or minimum, in steps that each double their reach.

    CuPy's `maximum` and `minimum` have no `accumulate`.
    """
    (dim,), result, combine = op.dims, x.copy(), getattr(xp, _scan_ufunc(op).__name__)
    before = (slice(None),) * dim
    for reach in (2**step for step in range((x.shape[dim] - 1).bit_length())):
        later = (*before, slice(reach, None))
        result[later] = combine(result[*before, :-reach], result[later])
    return result


def _define_scan(
    name: str, combine: str, in_pytorch: Callable[..., Array], in_numpy: Callable[..., Array]
) -> None:
    SCANS[name] = combine
    register(
        PortableExtern(
            name=name,
            axes=_same_axes,
            reference=_scanned,
            in_pytorch=in_pytorch,
            in_numpy=in_numpy,
            scan=combine,
        )
    )


_define_scan("cumsum", "add", _running_total_in_pytorch, _running_total_in_numpy)
_define_scan("cumprod", "mul", _running_total_in_pytorch, _running_total_in_numpy)
_define_scan("cummax", "maximum", _running_extreme_in_pytorch, _running_extreme_in_numpy)
_define_scan("cummin", "minimum", _running_extreme_in_pytorch, _running_extreme_in_numpy)


def _argsort_axes(request: Request) -> Axes:
    if len(request.amounts) == 1:
        return _same_axes(request)
    (dim,), count = request.dims, request.amounts[1]
    size = request.tensors[0].axes[dim].extent()
    if is_size(count) and not 0 <= count <= (count if size is None else size):
        raise ShapeError(f"topk cannot take {count} along axis {dim} of {request.shapes}")
    return _resized(request, new_axis(count))


def _sorted_positions(op: Operation, x: Values) -> Values:
    (dim,), shape = op.dims, as_tensor(op.output).shape
    return reference.argsort(x, dim, op.numbers[0] > 0).take(range(shape[dim]), dim)


def _argsort_in_pytorch(torch: ModuleType, op: Operation, shape: Shape, x: Array) -> Array:
    (dim,) = op.dims
    order = x.argsort(dim=dim, descending=bool(op.numbers[0]), stable=True)
    return order.narrow(dim, 0, shape[dim])


def _argsort_in_numpy(xp: ModuleType, op: Operation, shape: Shape, x: Array) -> Array:
    (dim,) = op.dims
    x = x.astype(op.inputs[0].dtype.widened.numpy, copy=False)
    if op.numbers[0]:  # ties stay in order if they are reversed twice
        order = x.shape[dim] - 1 - xp.flip(xp.argsort(xp.flip(x, dim), dim, "stable"), dim)
    else:
        order = xp.argsort(x, dim, "stable")
    return order[*(slice(None),) * dim, : shape[dim]]


register(
    PortableExtern(
        name="argsort",
        axes=_argsort_axes,
        reference=_sorted_positions,
        in_pytorch=_argsort_in_pytorch,
        in_numpy=_argsort_in_numpy,
        waits_for_gpu=True,
    )
)


def _scatter_max_axes(request: Request) -> Axes:
    (dim,), axes = request.dims, request.tensors[0].axes
    target, source = request.amounts[: len(axes)], request.amounts[len(axes) :]
    for role, sizes in (("target", target), ("source", source)):
        for place, (axis, size) in enumerate(zip(axes, sizes, strict=False)):
            if (role, place) != ("target", dim) and is_size(size) and (axis.extent() or 0) > size:
                raise ShapeError(
                    f"scatter's index of size {format_shape(axes)} is larger than its {role} of "
                    f"size {format_amounts(sizes)} on axis {place}"
                )
    if (axes[dim].extent() or 0) > MOST_SCATTERED:
        raise ShapeError(f"scatter's index is longer than {MOST_SCATTERED:,} along axis {dim}")
    return _resized(request, new_axis(target[dim]))


def _scatter_max_in_pytorch(
    torch: ModuleType, op: Operation, shape: Shape, index: Array, values: Array
) -> Array:
    zeros = values.new_zeros(shape)
    return zeros.scatter_reduce_(op.dims[0], index, values, "amax")


def _scatter_max_in_numpy(
    xp: ModuleType, op: Operation, shape: Shape, index: Array, values: Array
) -> Array:
    (dim,), places = op.dims, xp.ix_(*map(xp.arange, index.shape))
    result = xp.zeros(shape, values.dtype)
    if index.size:
        xp.maximum.at(result, (*places[:dim], index, *places[dim + 1 :]), values)
    return result


register(
    PortableExtern(
        name="scatter_max",
        axes=_scatter_max_axes,
        reference=lambda op, at, x: reference.scatter_max(at, x, op.dims[0], op.output.shape),
        in_pytorch=_scatter_max_in_pytorch,
        in_numpy=_scatter_max_in_numpy,
    )
)
