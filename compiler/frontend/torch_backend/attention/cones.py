"""Finds the calls between an attention's matmuls, in a graph of ATen ops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import fx

from compiler.frontend.torch_backend.attention.sizes import is_same
from compiler.frontend.torch_backend.symbols import is_plain
from compiler.frontend.torch_backend.table import family_in_table
from compiler.ir.ops.imported import Family
from compiler.nested import Nested

aten = torch.ops.aten

MATMULS = (aten.bmm.default, aten.mm.default)
SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default, torch.ops.fusetune.softmax.default)
_ELEMENTWISE = (Family.VIEW, Family.POINTWISE)
_WITHIN = (*_ELEMENTWISE, Family.REDUCTION, Family.NORMALIZATION)


def value(node: Nested) -> Nested:
    """A node's fake tensor, or that of its first result if it has several, or None."""
    own = node.meta.get("val") if isinstance(node, fx.Node) else None
    own = own[0] if isinstance(own, tuple | list) and own else own
    return own if is_plain(own) else None


def is_backward(node: fx.Node) -> bool:
    return bool(node.meta.get("partitioner_tag") == "is_backward")


def tensor_operands(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.all_input_nodes if value(each) is not None]


def tensor_users(node: fx.Node) -> list[fx.Node]:
    """The nodes that use more of a node than its sizes."""
    return [
        each
        for each in node.users
        if each.op == "output" or not isinstance(each.meta.get("val"), torch.SymInt | int)
    ]


def has_size(node: fx.Node, count: Nested) -> bool:
    return value(node) is not None and is_same(value(node).numel(), count)


def is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or family_in_table(node.target) is Family.VIEW


def is_elementwise(node: fx.Node) -> bool:
    is_dropout = node.target in (operator.getitem, aten.native_dropout.default)
    return is_dropout or family_in_table(node.target) in _ELEMENTWISE


def product_behind(node: fx.Node) -> fx.Node | None:
    """The first matmul that has a result for each of a node's elements, which that comes from."""
    count, pending, seen = value(node).numel(), [node], set()
    while pending:
        if (each := pending.pop()).target in MATMULS:
            return each
        if each not in seen and (each is node or is_elementwise(each)):
            seen.add(each)
            pending += reversed([own for own in tensor_operands(each) if has_size(own, count)])
    return None


def cone(
    starts: Iterable[fx.Node], count: Nested, is_wanted: Callable[[fx.Node], bool]
) -> list[fx.Node]:
    """The calls that follow some with `count` elements, up to the matmuls that read such a tensor.

    That includes the work on a row's statistics, wherever it goes into such a tensor again.
    """
    found = dict.fromkeys(pending := [*starts])
    for node in pending:
        for user in (each for each in tensor_users(node) if each not in found and is_wanted(each)):
            is_full = has_size(node, count)
            if user.target in MATMULS and is_full:
                found[user] = None
            elif value(user) is not None and (
                is_elementwise(user) or (is_full and family_in_table(user.target) in _WITHIN)
            ):
                found[user] = None
                pending.append(user)
    needed = {
        each
        for each in found
        if has_size(each, count)
        or any(has_size(o, count) and o in found for o in tensor_operands(each))
    }
    for node in sorted(found, reverse=True):
        needed.update(node.all_input_nodes if node in needed else ())
    return sorted(each for each in found if each in needed)


def seeds(graph: fx.Graph) -> Iterator[fx.Node]:
    """The nodes that may be an attention's softmax, or the `exp` of one that is spelled out."""
    for node in [*graph.nodes]:
        is_seed = node.target in SOFTMAXES or node.target is aten.exp.default
        if is_seed and not is_backward(node) and value(node) is not None:
            yield node
