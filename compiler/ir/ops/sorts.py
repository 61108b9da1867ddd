"""The sorts. Each is stable, takes NaN for the largest value, and acts along the axis in its dims.

| op | operands | amounts | gives |
| --- | --- | --- | --- |
| argsort | keys | 1 if descending, then how many, if not all | their positions, in order |
| select_top | keys, labels | 1 if descending, how many, the labels' bound | the labels, in order |

The frontends make an `argsort`, which the array library computes. passes/selections.py replaces it
by `select_top` wherever the work fits on the chip. There the lower label wins a tie.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from compiler.errors import ShapeError
from compiler.ir import reference
from compiler.ir.access import all_but_dims
from compiler.ir.domain import Axes
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, as_tensor
from compiler.ir.ops.record import PortableExtern, Selection, Table, register
from compiler.ir.ops.reductions import reduced_axes
from compiler.ir.reference import Values
from compiler.ir.shapes import Request, resized, same_axes
from compiler.ir.sizes import capacity, is_size

Array = Any  # of PyTorch, NumPy or CuPy
Shape = tuple[int, ...]
MOST_RANKED_BYTES = 2**16  # for a row's entries, in a block's registers and then its shared memory


def entry_bytes(keys: DataType, bound: int) -> int:
    """The size of a key that is packed with a label below `bound`."""
    if keys.itemsize <= 2 and capacity(bound) <= 2**16 and bound <= 2**16:
        return 4
    return 8 if keys.itemsize <= 4 else 16


def _sorted_axes(request: Request) -> Axes:
    if len(request.amounts) == 1:
        return same_axes(request)
    (dim,), count = request.dims, request.amounts[1]
    size = request.tensors[0].axes[dim].extent()
    if is_size(count) and not 0 <= count <= (count if size is None else size):
        raise ShapeError(f"topk cannot take {count} along axis {dim} of {request.shapes}")
    return resized(request, count)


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
        axes=_sorted_axes,
        reference=_sorted_positions,
        in_pytorch=_argsort_in_pytorch,
        in_numpy=_argsort_in_numpy,
        waits_for_gpu=True,
    )
)


def _sorted_labels(op: Operation, keys: Values, labels: Values) -> Values:
    (dim,), labels = op.dims, np.broadcast_to(labels, keys.shape)
    by_label = labels.argsort(dim, kind="stable")
    keys, labels = (np.take_along_axis(each, by_label, dim) for each in (keys, labels))
    return np.take_along_axis(labels, _sorted_positions(op, keys), dim)


register(
    Selection(name="select_top", axes=_sorted_axes, reference=_sorted_labels, axis_map=all_but_dims)
)
RANK = register(  # with the operands and amounts of `select_top`
    Table(name="rank", axes=reduced_axes, combine="maximum", identity=lambda _: 0)
)
