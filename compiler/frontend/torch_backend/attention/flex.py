"""Replaces `flex_attention` in Dynamo's graph by plain ops.

Its two functions are written for one score. Here they run on all at once, with each coordinate as
a tensor of four axes that broadcasts against the others.
"""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import fx
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

from compiler.frontend.torch_backend.attention.sizes import hint
from compiler.frontend.torch_backend.attention.spelling import mixed, scores_of
from compiler.nested import Nested

aten = torch.ops.aten

_RANK = 4
# The pointwise ops that ATen does not tag as such.
_UNTAGGED = {
    *("to", "type_as", "bool", "int", "long", "half", "bfloat16", "float", "double", "detach"),
    *("absolute", "multiply", "divide", "subtract"),
    *("new_ones", "new_zeros", "new_full", "ones_like", "zeros_like", "full_like", "floor_divide"),
}
_PARTIAL, _FULL = 1, 2  # the states of a listed block: whether `mask_mod` applies in it
_NO_BLOCKS = 2**30  # the size of the one block that a call with no mask has


def spell_out_flex(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if getattr(node.target, "_name", None) != "flex_attention":
            continue
        score_mod, mask_mod = (
            getattr(graph.owning_module, each.target) for each in (node.args[3], node.args[4][-1])
        )
        if name := _not_pointwise(score_mod, _RANK + 1) or _not_pointwise(mask_mod, _RANK):
            warnings.warn(
                "fusetune leaves a flex_attention to PyTorch, which stores all its scores, "
                f"because its functions use {name}, which is not pointwise",
                stacklevel=1,
            )
        else:
            node.target = _spelled(node.meta["example_value"][0].stride())


def _varying(function: fx.GraphModule, count: int) -> list[fx.Node]:
    """The calls that depend on a function's first `count` arguments, and so on the score."""
    found = dict.fromkeys(function.graph.find_nodes(op="placeholder")[:count])
    for node in function.graph.nodes:
        if node.op != "output" and any(each in found for each in node.all_input_nodes):
            found[node] = None
    return [*found][count:]


def _not_pointwise(function: fx.GraphModule, count: int) -> str | None:
    """The first op on a function's first `count` arguments that would differ on all at once."""
    for node in _varying(function, count):
        name = getattr(node.target, "__name__", str(node.target))
        if _is_lookup(node.target):
            is_finished = _is_element(node) or all(
                _is_lookup(u.target) and u.args[0] is node for u in node.users
            )
            is_fine = is_finished and all(map(_is_element, _as_indices(node.args[1])))
        else:
            is_fine = _is_element(node) and _is_pointwise(
                name.partition(".")[0], len(node.all_input_nodes)
            )
        if not is_fine:
            return name
    return None


def _is_element(argument: Nested) -> bool:
    own = argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument
    return isinstance(own, int | torch.SymInt) or getattr(own, "ndim", None) == 0


def _as_indices(index: Nested) -> tuple[Nested, ...]:
    return tuple(index) if isinstance(index, list | tuple) else (index,)


def _is_lookup(target: Nested) -> bool:
    is_mod_index = getattr(getattr(target, "__self__", None), "__name__", None) == "ModIndex"
    return is_mod_index or target in (operator.getitem, aten.index, aten.index.Tensor)


def _is_pointwise(name: str, tensors: int) -> bool:
    if name in ("max", "min"):
        return tensors == 2
    if name in _UNTAGGED or hasattr(operator, name):
        return True
    packet = getattr(aten, name, None)
    overloads = (getattr(packet, each) for each in packet.overloads()) if packet else ()
    return any(torch.Tag.pointwise in each.tags for each in overloads)


@dataclass(frozen=True)
class _Lookup:
    """A tensor with indices for only its first axes, as in `table[h][i]` before the second."""

    tensor: torch.Tensor
    indices: tuple[Nested, ...]


class _OnAllScores(fx.Interpreter):  # type: ignore[misc]
    def __init__(
        self, module: fx.GraphModule, count: int, coordinates: Sequence[torch.Tensor]
    ) -> None:
        super().__init__(module)
        self._varying, self._coordinates = {*_varying(module, count)}, coordinates

    def run_node(self, node: fx.Node) -> Nested:
        """Work on captured tensors alone, such as `slopes / slopes.sum()`, runs as it is."""
        if node not in self._varying:
            with TransformGetItemToIndex():  # or else an index with no axes is read as a number
                return super().run_node(node)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._operand)
        if _is_lookup(node.target):
            return self._looked_up(args[0], _as_indices(args[1]))
        return getattr(self, node.op)(node.target, args, kwargs)

    def _operand(self, node: fx.Node) -> Nested:
        """Gives an element four axes, so that types are promoted as they were among elements."""
        own = self.env[node]
        is_element = isinstance(own, torch.Tensor) and not own.ndim
        is_here = is_element and own.device == self._coordinates[0].device
        return own.view([1] * _RANK) if is_here else own

    def _looked_up(self, source: Nested, indices: tuple[Nested, ...]) -> Nested:
        if isinstance(source, _Lookup):
            source, indices = source.tensor, (*source.indices, *indices)
        if len(indices) < source.ndim:
            return _Lookup(source, indices)
        source = source[tuple(slice(None) if isinstance(i, torch.Tensor) else i for i in indices)]
        indices = tuple(each for each in indices if isinstance(each, torch.Tensor))
        axes = [
            next((n for n, c in enumerate(self._coordinates) if c is each), -1) for each in indices
        ]
        if -1 in axes or len({*axes}) < len(axes):
            return source[indices]
        # An index by plain coordinates is a view, which a kernel loads in vectors.
        for dim, axis in enumerate(axes):
            source = source.narrow(dim, 0, self._coordinates[axis].shape[axis])
        source = source.permute(sorted(range(len(axes)), key=axes.__getitem__))
        return source[tuple(slice(None) if axis in axes else None for axis in range(_RANK))]


def _spelled(strides: Sequence[Nested]) -> Callable[..., tuple[torch.Tensor, ...]]:
    def flex_attention(
        query: Nested,
        key: Nested,
        value: Nested,
        score_mod: Nested,
        blocks: Nested,
        scale: Nested,
        _: Nested,
        score_tensors: Nested = (),
        mask_tensors: Nested = (),
    ) -> tuple[torch.Tensor, ...]:
        device = query.device
        if torch.is_autocast_enabled(device.type):
            query, key, value = (
                each.to(torch.get_autocast_dtype(device.type)) for each in (query, key, value)
            )
        with torch.autocast(device.type, enabled=False):
            scores = scores_of(query, key, query.shape[:2], scale)
            coordinates = [
                torch.arange(size, dtype=torch.int32, device=device).view(
                    [-1 if n == axis else 1 for n in range(_RANK)]
                )
                for axis, size in enumerate(scores.shape)
            ]
            changed = _OnAllScores(score_mod, _RANK + 1, coordinates).run(
                scores, *coordinates, *score_tensors
            )
            scores = changed.to(scores.dtype).expand(scores.shape)
            is_seen = _OnAllScores(blocks[-1], _RANK, coordinates).run(*coordinates, *mask_tensors)
            if hint(blocks[-2]) != _NO_BLOCKS:
                states = _block_states(blocks, *scores.shape[2:])
                is_seen = (states == _FULL) | ((states == _PARTIAL) & is_seen)
            scores = torch.where(is_seen, scores, -math.inf)
            weights, logsumexp, peak, _ = torch.ops.fusetune.softmax(scores, -1, True)
            peak = torch.where(logsumexp == -math.inf, -math.inf, peak)
            return mixed(weights, value, strides), *(
                each[..., 0] / math.log(2) for each in (logsumexp, peak)
            )

    return flex_attention


def _block_states(blocks: Nested, queries: Nested, keys: Nested) -> torch.Tensor:
    """For each score, whether a `BlockMask` lists its block, and how."""
    (height, width), lists = map(int, blocks[-3:-1]), (blocks[2:4], blocks[4:6])
    count, places, values = (keys + width - 1) // width, [], []
    for state, (lengths, indices) in zip((_PARTIAL, _FULL), lists, strict=True):
        if lengths is not None:
            is_listed = torch.arange(indices.shape[-1], device=indices.device) < lengths[..., None]
            is_listed &= indices < count
            places.append(torch.where(is_listed, indices, 0))
            values.append(is_listed.int() * state)
    empty = places[0].new_zeros(*places[0].shape[:-1], count)
    states = empty.scatter_reduce(-1, torch.cat(places, -1).long(), torch.cat(values, -1), "amax")
    *batch, rows, _ = states.shape
    spread = states[..., None, :, None].expand(*batch, rows, height, count, width)
    return spread.reshape(*batch, rows * height, count * width)[..., :queries, :keys]
