"""The ops that give a tensor another gradient than that of the ops which compute it.

Each is equal to its first operand, and concretization drops it. Its gradient goes to the others.

| op | operands after the first |
| --- | --- |
| detach | none, so the tensor counts as a constant |
| straight_through | a tensor that gets the gradient as it is, as after a write under `no_grad` |
| softmax | the scores, each row's peak, and what its exponentials were divided by |
| logsumexp, mean | the terms |
| squared_deviations | the terms, and their mean |
| clamp | the operand, and then a bound. Its amount is 1 for an upper one. |
| taken_at | a tensor, and the positions at which the result lies in it |
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from compiler.ir.graph import GradientMark, Operation, Tensor, Value
from compiler.ir.ops.indexing import gathered_gradient
from compiler.ir.ops.record import CustomGradient, register
from compiler.ir.shapes import broadcast_together
from compiler.ir.sizes import dynamic

if TYPE_CHECKING:
    from compiler.ir.terms import Masked, Term


def mark_gradient(
    result: Value,
    name: str,
    operands: Sequence[Value],
    dims: Sequence[int] = (),
    amounts: Sequence[int] = (),
) -> None:
    """Says that one of these ops is to follow a new tensor, if its gradient is ever taken.

    Until then the graph has only the ops that its user can see and schedule.
    """
    if isinstance(result, Tensor):
        result.gradient_mark = GradientMark(name, tuple(operands), tuple(dims), tuple(amounts))


def _define(name: str, rule: Callable[..., Sequence[Any]]) -> None:
    register(
        CustomGradient(
            name=name,
            axes=lambda request: broadcast_together(request, [request.tensors[0].axes]),
            reference=lambda _, x, *others: x,
            gradient=lambda op, g, y, _, *operands: [None, *rule(op, g, y, *operands)],
        )
    )


def _of_mean(op: Operation, g: Term, y: Term, x: Term) -> list[Term]:
    return [(g / dynamic(math.prod(x.shape[dim] for dim in op.dims))).unsqueeze(op.dims)]


def _of_squared_deviations(op: Operation, g: Term, y: Term, x: Term, mean: Term) -> list[Term]:
    return [(g * 2).unsqueeze(op.dims) * (x - mean.unsqueeze(op.dims))]


def _of_clamp(op: Operation, g: Term, y: Term, x: Term, bound: Term) -> list[Masked]:
    """Unlike with `maximum`, the operand gets all of the gradient where it equals its bound."""
    is_kept = x <= bound if op.numbers[0] else x >= bound
    return [g.only_where(is_kept), g.only_where(~is_kept)]


def _of_taken(op: Operation, g: Term, y: Term, x: Term, positions: Term) -> list[Term | Masked]:
    g, positions = (e if e.rank == x.rank else e.unsqueeze(op.dims) for e in (g, positions))
    return [gathered_gradient(g, x, positions, op.dims[0])]


_define("detach", lambda *_: [])
_define("straight_through", lambda op, g, *_: [g])
_define("softmax", lambda op, g, y, *_: [y * (g - (g * y).reduce("sum", op.dims))])
_define("logsumexp", lambda op, g, y, x: [g * (x - y).exp()])  # which keeps its axes
_define("mean", _of_mean)
_define("squared_deviations", _of_squared_deviations)
_define("clamp", _of_clamp)
_define("taken_at", _of_taken)
