"""Finds the work around an attention that its kernels do at no cost.

That is the copies of its operands and of its results, and whatever makes a mask or a bias from
less than it would take to store.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch import fx

from compiler.frontend.torch_backend.attention.cones import (
    is_backward,
    tensor_operands,
    tensor_users,
    value,
)
from compiler.frontend.torch_backend.attention.sizes import hint
from compiler.frontend.torch_backend.table import family_in_table, overloads
from compiler.ir.ops.imported import Family

aten = torch.ops.aten

PERMUTES = {op for name in ("permute", "transpose.int", "t.default") for op in overloads(name)}
_RESHAPING = ("view.default", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "expand")
RESHAPES = {op for name in _RESHAPING for op in overloads(name)}
CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
_SCALINGS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
_MOST_OPS, _MOST_OPS_OF_A_MASK = 6, 32  # that each layer repeats. Few tiles compute a mask.


def _is_scaling(node: fx.Node) -> bool:
    return (
        node.target in _SCALINGS
        and tensor_operands(node) == [node.args[0]]
        and value(node.args[1]) is None
    )


def _keeps_size(node: fx.Node) -> bool:
    return hint(value(node).numel()) == hint(value(node.args[0]).numel())


def is_layout(node: fx.Node) -> bool:
    return node.target in (*PERMUTES, *RESHAPES, aten.clone.default) and value(node) is not None


def undoing(permute: fx.Node) -> list[int]:
    """The order that undoes a permute, which is where each of its operand's axes has gone."""
    order = [*range(value(permute).ndim)]
    if permute.target is aten.permute.default:
        return sorted(order, key=lambda axis: permute.args[1][axis] % len(order))
    a, b = permute.args[1:] or (0, -1)
    order[a], order[b] = order[b], order[a]
    return order


def copies_before(operand: fx.Node) -> Iterator[fx.Node]:
    """The calls that only move, widen or scale a matmul's operand, from the last."""
    while (
        is_layout(operand) or _is_scaling(operand) or (operand.target in CASTS and widens(operand))
    ):
        yield operand
        operand = operand.args[0]


def widens(cast: fx.Node) -> bool:
    old, new = value(cast.args[0]), value(cast)
    return (
        old is not None
        and old.device == new.device
        and old.is_floating_point()
        and old.itemsize < new.itemsize
    )


def _users_in_pass(node: fx.Node) -> list[fx.Node]:
    return [each for each in tensor_users(node) if is_backward(each) == is_backward(node)]


def copies_after(result: fx.Node, only_moves: bool) -> list[fx.Node]:
    """The calls that give a result its final layout and type, and a gradient its sum over heads."""
    chain, node = list[fx.Node](), result
    while len(users := _users_in_pass(node)) == 1:
        (node,), given = users, node
        if (
            value(node) is None
            or node.args[0] is not given
            or value(node).device != value(given).device
        ):
            break
        is_summed = (
            node.target is aten.sum.dim_IntList
            and is_backward(node)
            and not any(each.target is node.target for each in (result, *chain))
        )
        is_arithmetic = _is_scaling(node) or node.target in CASTS or is_summed
        if not ((is_layout(node) and _keeps_size(node)) or (is_arithmetic and not only_moves)):
            break
        chain.append(node)
    while chain and (
        family_in_table(chain[-1].target) is Family.VIEW
        or (chain[-1].target in CASTS and widens(chain[-1]))
    ):
        chain.pop()
    return chain


class Sides:
    """Decides which of the calls before a mask or a bias are made again inside each attention."""

    def __init__(self, members: Collection[fx.Node], area: int) -> None:
        """`area` is the number of scores of one head."""
        self._members, self._area = {*members}, area
        self._costs: dict[fx.Node, tuple[int, int] | None] = {}

    def is_taken(self, node: fx.Node) -> bool:
        """Ask this of a call only after those that use it."""
        family = family_in_table(node.target)
        is_own = all(each in self._members or is_backward(each) for each in tensor_users(node))
        is_plain = family in (Family.VIEW, Family.POINTWISE, Family.MOVEMENT) and _is_single(node)
        is_large = is_plain and hint(value(node).numel()) >= self._area
        is_free = is_own and is_large and self._is_made_from_less(node)
        if is_taken := is_free or self._cost(node) is not None:
            self._members.add(node)
        return is_taken

    def _is_made_from_less(self, node: fx.Node, depth: int = 64) -> bool:
        """Whether no tensor of a node's size need be read for it."""
        size = hint(value(node).numel())
        large = [each for each in tensor_operands(node) if hint(value(each).numel()) >= size]
        is_plain = family_in_table(node.target) in (
            Family.VIEW,
            Family.POINTWISE,
            Family.MOVEMENT,
            Family.SOURCE,
        )
        return (
            is_plain
            and depth > 0
            and all(self._is_made_from_less(each, depth - 1) for each in large[:1])
        )

    def _cost(self, node: fx.Node, depth: int = 64) -> tuple[int, int] | None:
        """The elements that are read for a call and the ops on them, unless it is better stored."""
        if node not in self._costs:
            self._costs[node], family = None, family_in_table(node.target)
            if family is Family.SOURCE and _is_single(node):
                self._costs[node] = 0, 0
            elif family in (Family.VIEW, Family.POINTWISE) and _is_single(node) and depth:
                operands = tensor_operands(node)
                costs = [
                    self._cost(each, depth - 1) or (hint(value(each).numel()), 0)
                    for each in operands
                ]
                read, count = (
                    sum(each) for each in zip(*costs, (0, family is not Family.VIEW), strict=True)
                )
                most = _MOST_OPS if value(node).is_floating_point() else _MOST_OPS_OF_A_MASK
                count = (
                    min(count, 1) if value(node).dtype is torch.bool and count <= most else count
                )
                is_cheap = read < hint(value(node).numel()) and count <= most
                self._costs[node] = (read, count) if is_cheap or family is Family.VIEW else None
        return self._costs[node]


def _is_single(node: fx.Node) -> bool:
    """Whether a call has one result, on the device of its operands."""
    own = node.meta.get("val")
    return (
        own is value(node)
        and own is not None
        and all(value(each).device == own.device for each in tensor_operands(node))
    )
