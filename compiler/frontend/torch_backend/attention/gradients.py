"""Finds each attention in a graph, and rewrites its backward pass so that no scores are saved.

Autograd has differentiated each op by itself, whatever the program does to its scores. Two changes
make a FlashAttention of that. The probabilities are computed again from the queries, the keys and
two statistics for each row. And the softmax's gradient needs each row's sum of the probabilities
times their gradient, which is equal to its sum of the result times the result's gradient.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from compiler.frontend.torch_backend.attention import conditions, cones, groups
from compiler.frontend.torch_backend.attention.cones import (
    MATMULS,
    SOFTMAXES,
    cone,
    has_size,
    is_backward,
    product_behind,
    tensor_users,
    value,
)
from compiler.frontend.torch_backend.attention.neighbours import (
    CASTS,
    PERMUTES,
    copies_after,
    is_layout,
    undoing,
    widens,
)
from compiler.frontend.torch_backend.attention.sizes import is_same
from compiler.frontend.torch_backend.attention.spelling import has_kernel
from compiler.frontend.torch_backend.saving import call_like
from compiler.nested import Nested

aten, own_ops = torch.ops.aten, torch.ops.fusetune

_CAST = torch.ops.prims.convert_element_type.default
_PEAKS = (aten.amax.default, aten.max.dim)


def group_attention(graph: fx.Graph) -> None:
    """Marks each attention in an inference graph or a joint one as a group, or as two."""
    found = [each for each in cones.seeds(graph) if product_behind(each)]
    for softmax in (each for each in found if each.target is aten._softmax.default):
        _skip_shift(softmax)
    if found:
        graph.eliminate_dead_code()
    for seed in (each for each in found if not each._erased and groups.GROUP not in each.meta):
        product = product_behind(seed)
        assert product is not None
        members = _forward_cone(product)
        mixes = [each for each in members if each.target in MATMULS and each is not product]
        has_softmax = seed.target in SOFTMAXES or any(each.target in _PEAKS for each in members)
        is_free = not any(groups.GROUP in each.meta for each in members)
        if mixes and has_softmax and is_free and seed in members:
            _group(seed, product, mixes[0], members)
    if found:
        graph.eliminate_dead_code()


def _skip_shift(softmax: fx.Node) -> None:
    """Turns `softmax(x - x.amax(-1, True).detach())` into `softmax(x)`, which is equal."""
    user, shifted = softmax, softmax.args[0]
    if shifted.target in CASTS and widens(shifted) and len(shifted.users) == 1:
        user, shifted = shifted, shifted.args[0]
    if shifted.target is not aten.sub.Tensor or shifted.kwargs or value(shifted.args[1]) is None:
        return
    scores, peak = shifted.args[0], conditions.undetached(shifted.args[1])
    if peak.target is operator.getitem and peak.args[1] == 0:
        peak = peak.args[0]
    is_peak = peak.target in _PEAKS and conditions.undetached(peak.args[0]) is scores
    if is_peak and value(peak).ndim == value(scores).ndim > 0:
        shape = [*value(scores).shape]
        shape[softmax.args[1]] = 1
        if all(map(is_same, value(peak).shape, shape)):
            user.replace_input_with(shifted, scores)


def _forward_cone(product: fx.Node) -> list[fx.Node]:
    return cone([product], value(product).numel(), lambda node: not is_backward(node))


def _group(seed: fx.Node, product: fx.Node, mix: fx.Node, members: list[fx.Node]) -> None:
    """Marks one attention. `members` is its forward cone, until the graph is changed."""
    path = conditions.linear_path(seed, mix) if seed.target in SOFTMAXES else None
    place = int(mix.args[0] not in members)
    if path is not None and not conditions.sums_along_softmax(seed, path, place):
        path = None
    widths = value(product.args[0]).shape[-1], value(mix).shape[-1 - place]
    is_fused = has_kernel(value(mix), value(product).shape, widths)
    is_trained = any(is_backward(user) for node in members for user in tensor_users(node))
    values = mix.args[1 - place]
    ways = None if path is None else conditions.usual_gradients(members, seed, path, values)
    if is_fused and path is not None:
        for dropout in (each for each in members if each.target is aten.native_dropout.default):
            _draw_by_keys(dropout)
    if is_fused:
        _round_sums(product)
    tail = copies_after(mix, only_moves=is_trained)
    backward: list[fx.Node] = []
    is_plain = is_trained and is_fused and conditions.is_only_use(seed, mix, _forward_cone(product))
    if is_plain and ways is not None:
        _save((mix, *tail)[-1], may_be_written=seed.target is not own_ops.softmax.default)
        backward = [_computed_again(_with_statistics(seed), product, mix)]
        for gradient, way in ways.items():
            backward += _use_the_result(gradient, way, mix, place, tail)
    forward = groups.with_what_precedes([*_forward_cone(product), *tail], groups.area_of(product))
    groups.mark(forward, product.name)
    if backward:
        _group_backward(backward, product)


def _round_sums(product: fx.Node) -> None:
    """Rounds float16 scores once a mask is added, as eager does.

    A finite mask is at least -65,504, so only rounding makes a wholly masked row's scores equal.
    """
    for node in (each for each in _forward_cone(product) if each.target is aten.add.Tensor):
        if value(node).dtype is torch.half and has_size(node, value(product).numel()):
            users = [*node.users]
            with node.graph.inserting_after(node):
                rounded = call_like(node, _CAST, node, torch.half)
            for user in users:
                user.replace_input_with(node, rounded)


def _sizes(call: Callable[..., fx.Node], node: fx.Node) -> list[Nested]:
    """A node's sizes, from the earliest calls that have them.

    Whatever took them from the node itself would have to run in the middle of its group.
    """

    def size_at(dim: int, size: torch.SymInt) -> fx.Node:
        for each in itertools.takewhile(lambda each: each is not node, node.graph.nodes):
            own = each.meta.get("val")
            if isinstance(own, torch.SymInt) and own.node.expr == size.node.expr:
                return each
        return call(aten.sym_size.int, node, dim)

    sizes = enumerate(value(node).shape)
    return [size if isinstance(size, int) else size_at(dim, size) for dim, size in sizes]


def _draw_by_keys(dropout: fx.Node) -> None:
    """Replaces a dropout by one that is computed from a key for each row and each column."""
    (weights, p, is_on), call = dropout.args, functools.partial(call_like, dropout)
    if is_on is False or not isinstance(p, float) or value(weights).ndim < 2:
        return
    with dropout.graph.inserting_before(dropout):
        keys = call(own_ops.dropout_keys.default, _sizes(call, weights), value(weights).device)
        kept = call(own_ops.is_kept.default, *(call(operator.getitem, keys, n) for n in (0, 1)), p)
        dropped = call(
            aten.native_dropout_backward.default, weights, kept, 1 / (1 - p) if p < 1 else 0.0
        )
    for user in [*dropout.users]:
        user.replace_all_uses_with((dropped, kept)[user.args[1]])
        user.graph.erase_node(user)
    dropout.graph.erase_node(dropout)


def _with_statistics(softmax: fx.Node) -> fx.Node:
    """Our own op in place of a softmax, which gives its statistics too."""
    if softmax.target is own_ops.softmax.default:
        return softmax
    (scores, dim, *_), call = softmax.args, functools.partial(call_like, softmax)
    with softmax.graph.inserting_before(softmax):
        if value(scores).dtype is not value(softmax).dtype:
            scores = call(_CAST, scores, value(softmax).dtype)
        own = call(
            own_ops.softmax.default, scores, dim, softmax.target is aten._safe_softmax.default
        )
        softmax.replace_all_uses_with(call(operator.getitem, own, 0))
    softmax.graph.erase_node(softmax)
    return own


def _save(result: fx.Node, may_be_written: bool) -> None:
    """Saves attention's result. A caller who gets it, and may write over it, gets a copy.

    Eager allows that write after a matmul, which does not save its result. It does not after one of
    its kernels for attention, and only those are traced to our own softmax.
    """
    if may_be_written and (users := [each for each in result.users if _returns(each)]):
        with result.graph.inserting_after(result):
            copy = call_like(result, aten.clone.default, result)
        for user in users:
            user.replace_input_with(result, copy)
    result.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _returns(user: fx.Node) -> bool:
    """Whether a node returns its operand's memory from the graph, itself or through views."""
    return bool(user.op == "output" or (cones.is_view(user) and any(map(_returns, user.users))))


def _computed_again(softmax: fx.Node, product: fx.Node, mix: fx.Node) -> fx.Node:
    """Has the backward pass compute the probabilities for itself, and returns its first matmul."""
    graph, members = softmax.graph, [each for each in _forward_cone(product) if each is not mix]
    readers = sorted({user for node in members for user in tensor_users(node) if is_backward(user)})
    first = readers[0]
    with graph.inserting_before(softmax.next):
        statistics = [call_like(softmax, operator.getitem, softmax, n) for n in (2, 3)]
    for node in statistics:
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)

    again: dict[fx.Node, fx.Node] = {}
    with graph.inserting_before(first):
        count = value(product).numel()
        for node in (each for each in members if has_size(each, count) and each is not softmax):
            if node.args[:2] == (softmax, 0):
                again[node] = call_like(
                    first, own_ops.probabilities.default, again[softmax.args[0]], *statistics
                )
            else:
                again[node] = graph.node_copy(node, lambda each: again.get(each, each))
                again[node].meta["partitioner_tag"] = "is_backward"
    for reader in readers:
        for operand in (each for each in reader.all_input_nodes if each in again):
            reader.replace_input_with(operand, again[operand])
    return again[product]


def _use_the_result(
    gradient: fx.Node, way: Sequence[fx.Node], mix: fx.Node, place: int, tail: Sequence[fx.Node]
) -> list[fx.Node]:
    """Replaces a softmax's gradient. Returns the matmul behind it, and the calls that it adds."""
    graph, (incoming, shares, *_), added = gradient.graph, gradient.args, list[fx.Node]()
    second, moves = way[0], [t for t in way if is_layout(t) and t.target is not aten.clone.default]

    def call(op: Nested, *args: Nested, **kwargs: Nested) -> fx.Node:
        added.append(call_like(gradient, op, *args, **kwargs))
        return added[-1]

    def dense(node: fx.Node) -> fx.Node:
        return call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def reshaped(node: fx.Node, like: fx.Node) -> fx.Node:
        return call(
            aten.view.default, dense(node), _sizes(functools.partial(call_like, gradient), like)
        )

    with graph.inserting_before(gradient):
        result = (mix, *tail)[-1]
        for node in (each for each in reversed(tail) if each.target is not aten.clone.default):
            if node.target in PERMUTES:
                result = call(aten.permute.default, result, undoing(node))
            else:
                result = reshaped(result, node.args[0])
        if conditions.is_view_of(second.args[place], mix.args[1 - place]):
            # For weights that lie column by column, autograd computes their gradient's transpose.
            result, place = call(aten.transpose.int, result, -1, -2), 1 - place
        terms = call(aten.mul.Tensor, call(_CAST, result, torch.float32), second.args[place])
        sums = call(aten.sum.dim_IntList, terms, [-1 - place], True)
        sums = call(aten.copy.default, call(_CAST, second, torch.float32), sums)
        for node in moves:
            if node.target in PERMUTES:
                sums = call(node.target, sums, *node.args[1:])
            else:
                sums = reshaped(sums, node)
        change = call(aten.mul.Tensor, shares, call(aten.sub.Tensor, incoming, sums))
        change = call(_CAST, change, value(gradient).dtype)
        gradient.replace_all_uses_with(dense(change))
    graph.erase_node(gradient)
    return [second, *added]


def _group_backward(starts: Sequence[fx.Node], product: fx.Node) -> None:
    count = value(product).numel()
    matmuls = [each for each in starts if each.target in MATMULS]
    reached = cone(matmuls, count, lambda node: is_backward(node) and groups.GROUP not in node.meta)
    ends = [
        each
        for each in reached
        if each not in matmuls and (each.target in MATMULS or not has_size(each, count))
    ]
    needed = {*ends, *starts}
    # This leaves out a sum of several layers' gradients of one bias.
    for node in reversed(reached):
        needed.update(node.all_input_nodes if node in needed else ())
    members = {*starts, *(each for each in reached if each in needed)}
    members.update(each for end in ends for each in copies_after(end, only_moves=False))
    own = groups.with_what_precedes(sorted(members), groups.area_of(product))
    groups.mark(own, f"{product.name}, backward")
    for node in own:
        node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}
