"""Finds the gradients of gathers by a permutation, which need no sums since no place is hit twice.

A layer of experts sorts its tokens and then unsorts them. Only the joint graph shows that, since
the backward pass gets the positions as an input like any other.
"""

from __future__ import annotations

import operator

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compiler.frontend.torch_backend.attention.cones import is_backward

aten = torch.ops.aten

_ZEROS = (aten.new_zeros.default, aten.zeros.default, aten.zeros_like.default)


def store_without_adding(joint: fx.Graph) -> None:
    """Makes a plain store of each sum into zeros at positions that are all different."""
    for node in joint.find_nodes(op="call_function", target=aten.index_put.default):
        target, positions, values, *adds = node.args
        is_sum = is_backward(node) and adds == [True] and target.target in _ZEROS
        if is_sum and len(positions) == 1 and _is_permutation(positions[0]):
            node.args = target, positions, values


def _is_permutation(node: fx.Node) -> bool:
    """Whether a vector is the order that a sort has found, or the inverse of a permutation."""
    if node.meta["val"].ndim != 1:
        return False
    if node.target is operator.getitem:
        return node.args[1] == 1 and node.args[0].target in (aten.sort.default, aten.sort.stable)
    if node.target is not aten.index_put.default or True in node.args[3:]:
        return False
    _, (places, *_), numbers = node.args[:3]
    is_counting = numbers.target is aten.arange.default and numbers.meta["val"].dtype is torch.int64
    lengths = (each.meta["val"].numel() for each in (places, numbers))
    is_whole = all(statically_known_true(each == node.meta["val"].numel()) for each in lengths)
    return is_counting and is_whole and _is_permutation(places)
