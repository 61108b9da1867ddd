"""Tests whether the calls around a softmax are such that gradients.py may rewrite them."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import fx

from compiler.frontend.torch_backend.attention.cones import (
    MATMULS,
    has_size,
    is_backward,
    is_elementwise,
    tensor_operands,
    tensor_users,
    value,
)
from compiler.frontend.torch_backend.attention.neighbours import (
    CASTS,
    PERMUTES,
    is_layout,
    undoing,
)
from compiler.frontend.torch_backend.attention.sizes import is_same
from compiler.nested import Nested

aten = torch.ops.aten

# For each of a softmax's gradients, the backward calls from a matmul up to it.
Ways: TypeAlias = dict[fx.Node, list[fx.Node]]


def linear_path(softmax: fx.Node, mix: fx.Node) -> list[fx.Node] | None:
    """The calls from a softmax to its matmul, if they only move, scale or drop its results."""
    path, node, count = list[fx.Node](), softmax, value(softmax).numel()
    while True:
        users = [each for each in tensor_users(node) if not is_backward(each)]
        if isinstance(node.meta["val"], tuple | list):
            users = [each for each in users if each.args[1] == 0]
        if users == [mix]:
            return path if mix.args[0] is not mix.args[1] else None
        if len(users) != 1 or not has_size(users[0], count) or not _is_linear(users[0], node):
            return None
        path.append(node := users[0])


def _is_linear(node: fx.Node, operand: fx.Node) -> bool:
    if [*node.args, *node.kwargs.values()].count(operand) != 1:
        return False
    if node.target is aten.masked_fill.Scalar:
        return bool(node.args[0] is operand and node.args[2] == 0)
    scalings = (aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar, aten.native_dropout.default)
    is_first = node.args[0] is operand and (
        is_layout(node) or node.target in (*CASTS, *scalings, operator.getitem)
    )
    return is_first or node.target is aten.mul.Tensor


def sums_along_softmax(softmax: fx.Node, path: Sequence[fx.Node], place: int) -> bool:
    """Whether the matmul that takes a path's end at `place` sums along the softmax's own axis.

    The axis is followed by its size, and by its stride in row-major order.
    """

    def axes(node: fx.Node) -> list[tuple[Nested, Nested]]:
        shape = value(node).shape
        return [(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]

    def found_in(node: fx.Node) -> list[int]:
        return [n for n, each in enumerate(axes(node)) if all(map(is_same, each, own))]

    own = axes(softmax)[softmax.args[1]]
    for node in (each for each in path if each.target in PERMUTES):
        if not (before := found_in(node.args[0])):
            return False
        own = axes(node)[undoing(node)[before[0]]]
    last = (softmax, *path)[-1]
    return value(last).ndim - 1 - place in found_in(last)


def is_only_use(softmax: fx.Node, mix: fx.Node, members: Sequence[fx.Node]) -> bool:
    """Whether a forward cone's scores go nowhere but, elementwise, into one softmax and on.

    Any other reduction of them would meet scores that are computed again, and rounded otherwise.
    A call that draws random numbers cannot be computed again at all.
    """
    product, *others = (each for each in members if each is not mix)
    full = (each for each in (product, *others) if has_size(each, value(product).numel()))
    users = (user for node in full for user in tensor_users(node) if not is_backward(user))
    is_plain = all(each is softmax or is_elementwise(each) for each in others)
    draws = any(each.target is aten.native_dropout.default for each in others)
    return is_plain and not draws and all(each in members for each in users)


def usual_gradients(
    members: Sequence[fx.Node], softmax: fx.Node, path: Sequence[fx.Node], values: fx.Node
) -> Ways | None:
    """A softmax's gradients, if each comes back from its matmul by `values` just as `path` went.

    A hook or an `autograd.Function` may have changed that, and then the result says nothing of it.
    """
    users = sorted({user for node in members for user in node.users})
    gradients = (each for each in users if each.target is aten._softmax_backward_data.default)
    ways = {each: _way_from_matmul(each.args[0]) for each in gradients}
    for way in ways.values():
        if not way or not any(is_view_of(each, values) for each in way[0].args):
            return None
        if _factors(way[1:], way[0])[::-1] != _factors(path, softmax):
            return None
    return ways


def _factors(path: Sequence[fx.Node], start: fx.Node) -> list[Nested]:
    """What each call on a path does to its values, which is the same for its own gradient."""
    found: list[Nested] = []
    for before, node in zip((start, *path), path, strict=False):
        if node.target in (aten.native_dropout.default, aten.native_dropout_backward.default):
            found.append("dropout")
        elif not (is_layout(node) or node.target in (*CASTS, operator.getitem)):
            others = [undetached(each) for each in node.args if each is not before]
            found.append((getattr(node.target, "overloadpacket", None), others))
    return found


def undetached(argument: Nested) -> Nested:
    while getattr(argument, "target", None) in (aten.detach.default, aten.alias.default):
        argument = argument.args[0]
    return argument


def is_view_of(node: fx.Node, source: fx.Node) -> bool:
    return node is source or (is_layout(node) and is_view_of(node.args[0], source))


def _way_from_matmul(gradient: fx.Node) -> list[fx.Node]:
    """The backward calls from the matmul that a gradient comes from up to it, or none."""
    if gradient.target in MATMULS:
        return [gradient]
    count = value(gradient).numel()
    operands = (t for t in tensor_operands(gradient) if is_backward(t) and has_size(t, count))
    return next(([*way, gradient] for way in map(_way_from_matmul, operands) if way), [])
