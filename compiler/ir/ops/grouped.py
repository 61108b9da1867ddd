"""The matmul whose rows, or whose K, are divided into groups by offsets that lie on the device.

| A | B | result | group g |
| --- | --- | --- | --- |
| m, k | groups, k, n | m, n | its rows of A, by `B[g]` |
| m, k | k, n | groups, m, n | its columns of A, by its rows of B |

A third operand has each group's end, and a group starts where the one before it ends. Rows after
the last group are 0, and so is the result of an empty group. The second form is the first one's
gradient for B.
"""

from __future__ import annotations

import itertools
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from compiler.errors import DTypeError, OutOfRangeError, ShapeError
from compiler.ir import reference
from compiler.ir.domain import Axes
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor
from compiler.ir.ops.record import GroupedMatmul, PortableExtern, register
from compiler.ir.reference import Values
from compiler.ir.shapes import Request, differ, format_shape

if TYPE_CHECKING:
    from compiler.ir.terms import Term

BY_LIBRARY = "matmul_of_each_group"  # the same, where no kernel of ours can compute it


def bad_offsets() -> OutOfRangeError:
    return OutOfRangeError(
        "a grouped matmul's offsets decrease, or lie outside the axis that they divide: each is "
        "the end of its group, as a cumsum of the groups' sizes is"
    )


def checked_ends(ends: Values, starts: Values, limit: Values) -> Values:
    if ((ends < starts) | (ends > limit)).any():
        raise bad_offsets()
    return ends


def grouped_axes(matmul: Operation) -> dict[int, int]:
    """The axis that the offsets divide, by the place of each operand that has it."""
    return {0: 1, 1: 0} if matmul.tensor_inputs[1].rank == 2 else {0: 0}


def gathered_from(op: Operation, place: int) -> list[Tensor]:
    """The table and the positions of an operand that a grouped matmul gathers, or else nothing.

    passes/gathered.py gives it this form. Like a `join`, it is never stored.
    """
    lookup = op.tensor_inputs[place].definition if op.is_grouped else None
    if not (lookup and lookup.name == "lookup" and lookup.dims == (grouped_axes(op).get(place),)):
        return []
    positions = lookup.tensor_inputs[1]
    is_vector = positions.shape[1 - lookup.dims[0]] == 1 and positions.dtype is DataType.Int32
    return lookup.tensor_inputs if is_vector else []


def _axes(request: Request) -> Axes:
    a, b, offsets = request.tensors
    if a.dtype is not b.dtype and not (a.dtype.is_signed_float8 and b.dtype.is_signed_float8):
        raise DTypeError(
            f"grouped_mm needs one dtype throughout, but got {a.dtype.value} and {b.dtype.value}: "
            "cast one of them"
        )
    if differ(a.axes[-1], b.axes[-2]):
        raise ShapeError(
            f"grouped_mm cannot multiply sizes {format_shape(a.axes)} and {format_shape(b.axes)}"
        )
    if b.rank == 2:
        return offsets.axes[0].copy(), a.axes[0].copy(), b.axes[1].copy()
    if differ(b.axes[0], offsets.axes[0]):
        raise ShapeError(
            f"grouped_mm needs one offset for each of its {b.axes[0].size} matrices, which is the "
            f"end of that group, but got {offsets.axes[0].size}"
        )
    return a.axes[0].copy(), b.axes[2].copy()


def _one_by_one(result: Any, a: Any, b: Any, offsets: Any) -> Any:
    """Fills a result of zeros with each group's matmul, in any array library."""
    for number, bounds in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        own = slice(*bounds)
        if b.ndim == 2:
            result[number] = a[:, own] @ b[own]
        else:
            result[own] = a[own] @ b[number]
    return result


def _multiplied(op: Operation, a: Values, b: Values, offsets: Values) -> Values:
    a, b = (reference.widest(each, op.output.dtype) for each in (a, b))
    shape = (*offsets.shape[: b.ndim == 2], len(a), b.shape[-1])
    return np.asarray(_one_by_one(np.zeros(shape, a.dtype), a, b, offsets))


def _in_pytorch(torch: ModuleType, _: Operation, shape: tuple[int, ...], *operands: Any) -> Any:
    with torch.autocast(operands[0].device.type, enabled=False):
        return _one_by_one(operands[0].new_zeros(shape), *operands)


def gradient_type(matmul: Operation) -> DataType:
    """The type that a matmul's gradients multiply in. An 8-bit float has too little range."""
    dtype = matmul.inputs[0].dtype
    return DataType.BFloat16 if dtype.is_float8 else dtype


def _gradients(op: Operation, g: Term, y: Term, a: Term, b: Term, ends: Term) -> list[Term]:
    g, a, b = (each.to(gradient_type(op)) for each in (g, a, b))
    of_b = a.transpose().apply(op.name, g, ends)
    if b.rank == 2:
        return [b.apply(op.name, g.transpose(), ends).transpose(), of_b]
    return [g.apply(op.name, b.transpose(), ends), of_b]


register(
    GroupedMatmul(name="grouped_matmul", axes=_axes, reference=_multiplied, gradient=_gradients)
)
register(
    PortableExtern(
        name=BY_LIBRARY,
        axes=_axes,
        reference=_multiplied,
        in_pytorch=_in_pytorch,
        in_numpy=lambda xp, _, shape, a, *rest: _one_by_one(xp.zeros(shape, a.dtype), a, *rest),
        waits_for_gpu=True,
        waits_in_pytorch=True,
    )
)
