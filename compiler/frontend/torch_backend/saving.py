"""Lets the backward pass compute a normalization's result again, so that it need not be saved.

The partitioner never repeats a LayerNorm or a BatchNorm, though with their statistics saved they
are only pointwise work. Their result would then be stored just for an activation's gradient.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import torch
from torch import fx
from torch._guards import detect_fake_mode

from compiler.nested import Nested

aten = torch.ops.aten

_LAYER_NORM = aten.native_layer_norm.default
_BATCH_NORMS = (
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit.no_stats,
)
# The gradients of these need nothing of their operand.
_FORGETFUL = (aten.relu.default, aten.add.Tensor, aten.clone.default, aten._to_copy.default)


def expose_normalizations(joint: fx.Graph) -> None:
    """Spells out the last step of each normalization whose result pointwise work may want saved."""
    for norm in [each for each in joint.nodes if each.target in (_LAYER_NORM, *_BATCH_NORMS)]:
        results = {each.args[1]: each for each in norm.users if each.target is operator.getitem}
        is_wanted = {0, 1, 2} <= results.keys() and any(map(_remembers, results[0].users))
        if is_wanted and results[1].meta["val"].itemsize >= 4:  # on the CPU it may have 16 bits
            _spell_out(norm, results[0], results[1], results[2])


def call_like(
    model: fx.Node, op: Callable[..., Nested], *args: Nested, **kwargs: Nested
) -> fx.Node:
    """Adds a call to a joint graph, with its own fake result and else the notes of `model`."""
    node, values = model.graph.call_function(op, args, kwargs), fx.node.map_arg(args, _fake_result)
    with detect_fake_mode((values, model.meta.get("val"))):
        node.meta = model.meta | {"val": op(*values, **kwargs)}
    node.meta.pop("tensor_meta", None)
    return node


def _fake_result(node: fx.Node) -> Nested:
    return node.meta["val"]


def _remembers(reader: fx.Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(reader.target, "tags", ())
    return is_pointwise and reader.target not in _FORGETFUL


def _spell_out(norm: fx.Node, result: fx.Node, mean: fx.Node, rstd: fx.Node) -> None:
    graph, like, is_layer = norm.graph, result.meta["val"], norm.target is _LAYER_NORM
    x, (weight, bias) = norm.args[0], norm.args[2:4] if is_layer else norm.args[1:3]
    for each in (mean, rstd):
        norm.append(each)

    call = functools.partial(call_like, result)

    def spread(node: Nested) -> Nested:
        return node if is_layer else call(aten.view.default, node, [-1, *[1] * (like.ndim - 2)])

    with graph.inserting_before(result):
        new = call(aten.mul.Tensor, call(aten.sub.Tensor, x, spread(mean)), spread(rstd))
        for op, operand in ((aten.mul.Tensor, weight), (aten.add.Tensor, bias)):
            new = new if operand is None else call(op, new, spread(operand))
        new = call(torch.ops.prims.convert_element_type.default, new, like.dtype)
    if new.meta["val"].stride() == like.stride():
        result.replace_all_uses_with(new)
