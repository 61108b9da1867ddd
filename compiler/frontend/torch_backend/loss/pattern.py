"""Finds each cross-entropy in Dynamo's graph whose logits come from a linear, and go nowhere else.

Between the two may lie casts, a scale, a soft cap, reshapes, and a slice of the tokens.
"""

from __future__ import annotations

import inspect
import operator
from dataclasses import dataclass

import torch
from torch import fx
from torch.nn import functional

from compiler.frontend.torch_backend.loss.chunks import Loss, chunk_count, linear_cross_entropy
from compiler.nested import Nested

_CASTS = {"float", "to", "type", "type_as", "bfloat16"}
_RESHAPES = {"view", "reshape", "flatten", "contiguous", "squeeze", "unsqueeze"}
_TRANSPOSES = {"transpose", "permute"}
_LINEARS = {
    "linear": ("input", "weight", "bias"),
    "matmul": ("input", "other"),
    "mm": ("input", "mat2"),
}
_NAMESPACES = (operator, torch, functional)
# The gradients are taken before a float16 loss has been scaled, so they would underflow.
_DTYPES = (torch.bfloat16, torch.float32)


@dataclass
class _Chain:
    """The calls from a linear to a loss, from the last, and what those do to the logits."""

    calls: list[fx.Node]
    inner: float = 1.0
    outer: float | None = None
    tokens: tuple[Nested, ...] = ()  # an index of the axes before the classes


def chunk_losses(graph: fx.Graph) -> None:
    """Replaces each such loss whose logits are more than one chunk."""
    for node in graph.find_nodes(op="call_function", target=functional.cross_entropy):
        bound = inspect.signature(functional.cross_entropy).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        if _is_plain(given := bound.arguments) and (chain := _chain_to(given["input"])):
            _replace(node, given, chain)


def _example(node: Nested) -> Nested:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _name(node: fx.Node) -> str | None:
    """The name of a tensor's method, or of one of Python's or PyTorch's own functions."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    return name if any(getattr(each, name, None) is node.target for each in _NAMESPACES) else None


def _is_plain(given: dict[str, Nested]) -> bool:
    """Whether a loss is one number from classes' indices, with settings that are constants."""
    target, weights = _example(given["target"]), _example(given["weight"])
    numbers = type(given["ignore_index"]), type(given["label_smoothing"])
    return (
        given["reduction"] in ("mean", "sum")
        and given["size_average"] is given["reduce"] is None
        and getattr(target, "dtype", None) is torch.int64
        and not (weights is not None and weights.requires_grad)
        and {*numbers} <= {int, float}
    )


def _chain_to(logits: fx.Node) -> _Chain | None:
    chain, node = _Chain([]), logits
    if _example(logits).ndim > 2:  # the classes must have been moved from the last axis
        if not _puts_classes_second(logits) or len(logits.users) > 1:
            return None
        chain.calls, node = [logits], logits.args[0]
    while len(node.users) == 1 and _example(node).requires_grad == _example(logits).requires_grad:
        chain.calls.append(node)
        if _name(node) in _LINEARS:
            return chain
        if not (node := _before(node, chain)):
            break
    return None


def _puts_classes_second(node: fx.Node) -> bool:
    if _name(node) not in _TRANSPOSES or node.kwargs or _example(node).ndim != 3:
        return False
    dims = node.args[1] if isinstance(node.args[1], list | tuple) else node.args[1:]
    return all(type(each) is int for each in dims) and [each % 3 for each in dims] in (
        [1, 2],
        [2, 1],
        [0, 2, 1],
    )


def _before(node: fx.Node, chain: _Chain) -> fx.Node | None:
    """The operand of a call that a chain can hold, which this adds to it, or else None."""
    name, result = _name(node), _example(node)
    if not (name and node.args):
        return None
    source, *others = node.args[::-1] if name == "mul" and _is_number(node.args[0]) else node.args
    given = _example(source)
    if (
        not isinstance(given, torch.Tensor)
        or result.dtype not in _DTYPES
        or given.dtype not in _DTYPES
    ):
        return None
    if (
        name in ("mul", "div", "truediv")
        and not node.kwargs
        and _is_number(others[0])
        and others[0]
    ):
        chain.inner *= others[0] if name == "mul" else 1 / others[0]
    elif name == "tanh" and chain.outer is None:
        chain.inner, chain.outer = 1.0, chain.inner
    elif name == "getitem" and not chain.tokens and (tokens := _of_tokens(others[0], given.ndim)):
        chain.tokens = tokens
    elif name in _RESHAPES:
        is_same = name == "contiguous" or not chain.tokens  # a slice needs the linear's own axes
        return (
            source
            if is_same and result.dtype is given.dtype and _keeps_classes(given, result)
            else None
        )
    elif name not in _CASTS or result.device != given.device:
        return None
    return source


def _is_number(value: Nested) -> bool:
    return type(value) in (int, float)


def _keeps_classes(given: torch.Tensor, result: torch.Tensor) -> bool:
    return min(given.ndim, result.ndim) > 1 and bool(given.shape[-1] == result.shape[-1])


def _of_tokens(index: Nested, rank: int) -> tuple[Nested, ...] | None:
    """An index of the logits as one of the linear's input, if it is constant slices of tokens."""
    index = index if isinstance(index, tuple) else (index,)
    slices = [each for each in index if each is not Ellipsis]
    if not all(isinstance(each, slice) for each in slices):
        return None
    bounds = (bound for each in slices for bound in (each.start, each.stop, each.step))
    gap = next((place for place, each in enumerate(index) if each is Ellipsis), len(slices))
    whole = (*slices[:gap], *[slice(None)] * (rank - len(slices)), *slices[gap:])
    is_constant = all(type(each) is int or each is None for each in bounds)
    return whole if is_constant and whole[-1] == slice(None) else None


def _replace(node: fx.Node, given: dict[str, Nested], chain: _Chain) -> None:
    graph, linear = node.graph, chain.calls[-1]
    names = _LINEARS[str(_name(linear))]
    operands = dict(zip(names, linear.args, strict=False)) | linear.kwargs
    (x, weight, bias), logits = [*map(operands.get, names), None][:3], _example(linear)
    rows = _example(given["target"]).numel()
    if _example(weight).ndim != 2 or logits.ndim < 2 or logits.dtype not in _DTYPES:
        return
    if not isinstance(logits.shape[-1], int):
        return
    if bias is not None and _example(bias).shape != logits.shape[-1:]:
        return
    if not (isinstance(rows, int) or rows.node.has_hint()) or type(logits).__name__ != "FakeTensor":
        return
    if (count := chunk_count(rows, logits.shape[-1], logits.itemsize)) <= 1:
        return
    settings = given["ignore_index"], given["label_smoothing"], given["reduction"] == "mean"
    loss, is_linear = Loss(*settings, chain.inner, chain.outer), "bias" in names
    dtype, result_dtype = logits.dtype, _example(node).dtype

    def factors(x: torch.Tensor, weight: torch.Tensor, bias: Nested) -> Nested:
        """Casts as autocast would, and copies in case of a write before the loss."""
        x, weight = x[chain.tokens].flatten(0, -2), weight if is_linear else weight.T
        return [t if t is None else t.to(dtype, copy=True) for t in (x, weight, bias)]

    def chunked_loss(own: Nested, target: torch.Tensor, weights: Nested) -> torch.Tensor:
        x, weight, bias = own
        return linear_cross_entropy(x, weight, bias, target, weights, loss, count).to(result_dtype)

    with graph.inserting_before(linear):
        own = graph.call_function(factors, (x, weight, bias))
    with graph.inserting_before(node):
        new = graph.call_function(chunked_loss, (own, given["target"], given["weight"]))
    node.replace_all_uses_with(new, propagate_meta=True)
    for each in (node, *chain.calls):
        graph.erase_node(each)
