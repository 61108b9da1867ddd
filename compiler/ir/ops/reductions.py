"""The reduction ops.

The frontends compose `var`, `argmax`, `softmax` and their like from these, so the IR stays small.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from compiler.errors import ShapeError
from compiler.ir import reference
from compiler.ir.domain import Axes, AxisKind, IterDomain
from compiler.ir.dtypes import DataType, Number
from compiler.ir.folds import Fold
from compiler.ir.graph import Operation
from compiler.ir.ops.record import OnlineField, Reduction, register
from compiler.ir.reference import Values
from compiler.ir.shapes import Request

if TYPE_CHECKING:
    from compiler.ir.terms import Masked, Term

REDUCTIONS: dict[str, Reduction] = {}  # by the pointwise op that each folds with


def reduced_axes(request: Request) -> Axes:
    """The operand's axes, with `dims` marked as reduced. An amount of 1 forbids an empty one."""
    axes = request.tensors[0].axes
    for place in request.dims:
        if request.amounts and axes[place].size == 0:
            raise ShapeError(f"axis {place} of {request.shapes} is empty, so it has no extreme")
    kinds = (AxisKind.REDUCTION if place in request.dims else None for place in range(len(axes)))
    return tuple(map(IterDomain.copy, axes, kinds))


def lowest(dtype: DataType) -> Number:
    if dtype is DataType.Bool:
        return False
    return -math.inf if dtype.is_floating else int(np.iinfo(dtype.value).min)


def highest(dtype: DataType) -> Number:
    if dtype is DataType.Bool:
        return True
    return math.inf if dtype.is_floating else int(np.iinfo(dtype.value).max)


def _define(
    name: str, combine: str, identity: Callable[[DataType], Number], numpy: Callable[..., ArrayLike]
) -> None:
    def reduced(op: Operation, x: Values) -> ArrayLike:
        dtype = op.output.dtype
        return numpy(reference.widest(x, dtype), op.dims, initial=identity(dtype))

    def gradient(op: Operation, g: Term, y: Term, x: Term) -> Sequence[Term | Masked]:
        fold = Fold(
            lambda by, terms: terms[0].wide().apply(REDUCTIONS[by].name, dims=op.dims),
            lambda results: [results.unsqueeze(op.dims)],
        )
        return fold.gradients(combine, g, y, x)

    REDUCTIONS[combine] = register(
        Reduction(
            name=name,
            axes=reduced_axes,
            reference=reduced,
            gradient=gradient,
            combine=combine,
            identity=identity,
        )
    )


_define("sum", "add", lambda _: 0, np.sum)
_define("prod", "mul", lambda _: 1, np.prod)
_define("max", "maximum", lowest, np.max)
_define("min", "minimum", highest, np.min)

# The running states with which passes/online.py makes one pass over a row do the work of two.
STATES = {
    "Exponentials": ("peak", "exponentials"),
    "Moments": ("count", "centre", "drift", "squares"),
}
for _state, _fields in STATES.items():
    for _field in _fields:
        register(
            OnlineField(
                name=_field, axes=reduced_axes, reference=None, state=_state, fields=_fields
            )
        )
