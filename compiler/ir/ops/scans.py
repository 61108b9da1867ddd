"""The scans, which are inclusive. Each acts along the one axis in its dims.

With an amount of 1, a scan runs from the end of that axis to its start. Narrow floats accumulate
in float32.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from compiler.ir import reference
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Operation
from compiler.ir.ops.indexing import gathered_gradient
from compiler.ir.ops.record import Scan, register
from compiler.ir.ops.reductions import highest, lowest
from compiler.ir.reference import Values
from compiler.ir.shapes import same_axes

if TYPE_CHECKING:
    from compiler.ir.terms import Masked, Term

REVERSED = (1,)  # the amounts of a scan that starts at the end


def is_reversed(scan: Operation) -> bool:
    return bool(scan.amounts)


def accumulated(scan: Operation, terms: Values) -> Values:
    """A scan's result for these terms, in their own type."""
    assert isinstance(scan.kind, Scan)
    turned = scan.dims if is_reversed(scan) else ()
    totals = scan.kind.accumulate(np.flip(terms, turned), scan.dims[0], terms.dtype)
    return np.flip(totals, turned)


def _scanned(name: str, like: Operation, terms: Term, is_turned: bool = False) -> Term:
    """A scan along the axis of another, in its direction or in the opposite one."""
    amounts = REVERSED if is_reversed(like) != is_turned else ()
    return terms.wide().apply(name, dims=like.dims, amounts=amounts)


def _of_sum(op: Operation, g: Term, *_: Term) -> Term:
    return _scanned("cumsum", op, g, is_turned=True)


def _of_product(op: Operation, g: Term, y: Term, x: Term) -> Masked:
    """The first zero gets the products without itself, and the terms after it get nothing."""
    is_zero = x.eq(0)
    zeros = _scanned("cumsum", op, is_zero.to(DataType.Int32))
    others = _scanned("cumprod", op, (is_zero & zeros.eq(1)).where(1, x))
    found = is_zero.where(_of_sum(op, g * others), _of_sum(op, g * y) / x)
    return found.only_where(zeros <= is_zero)


def _of_extreme(op: Operation, g: Term, y: Term, x: Term) -> Term | Masked:
    """Each gradient goes to the latest term that has its result's value."""
    (dim,), is_hit = op.dims, x.to(y.dtype).eq(y) | x.isnan()
    name, earliest = ("cummin", x.shape[dim] - 1) if is_reversed(op) else ("cummax", 0)
    latest = _scanned(name, op, is_hit.where(x.positions(dim), earliest))
    return gathered_gradient(g, x, latest, dim)


def _of_logsumexp(op: Operation, g: Term, y: Term, x: Term) -> Term:
    """The sums of `g * exp(x - y)` are taken as logarithms, for each sign of `g` by itself."""
    above, below = (
        (_scanned("logcumsumexp", op, (part > 0).where(part.log() - y, -math.inf), True) + x).exp()
        for part in (g, -g)
    )
    return above - below


def _define(
    name: str,
    combine: str,
    identity: Callable[[DataType], Number],
    ufunc: np.ufunc,
    gradient: Callable[..., Term | Masked],
) -> None:
    register(
        Scan(
            name=name,
            axes=same_axes,
            reference=lambda op, x: accumulated(op, reference.widest(x, op.output.dtype)),
            gradient=gradient,
            combine=combine,
            identity=identity,
            accumulate=ufunc.accumulate,
        )
    )


_define("cumsum", "add", lambda _: 0, np.add, _of_sum)
_define("cumprod", "mul", lambda _: 1, np.multiply, _of_product)
_define("cummax", "maximum", lowest, np.maximum, _of_extreme)
_define("cummin", "minimum", highest, np.minimum, _of_extreme)
_define("logcumsumexp", "logaddexp", lambda _: -math.inf, np.logaddexp, _of_logsumexp)
