"""Replaces patterns in Dynamo's graph by single ops, before their gradients are taken.

Afterwards it is too late: autograd has differentiated each op of the pattern, and what lies between
them is saved for the backward pass.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx
from torch.fx.passes.utils.matcher_utils import InternalMatch, SubgraphMatcher

from compiler.nested import Nested


@dataclass(frozen=True)
class Rewrite:
    """A pattern of calls with one result, and what replaces it. Its functions take like operands.

    The replacement may have a backward pass of its own, as the `apply` of an `autograd.Function`
    or a custom op does.
    """

    pattern: Callable[..., torch.Tensor]  # spelled as users spell it
    rare_call: Callable[..., Nested]  # one of its calls: a graph without that is not searched
    condition: Callable[..., bool]  # on fake tensors
    replacement: Callable[..., torch.Tensor]


def _spelled_gelu(x: torch.Tensor) -> torch.Tensor:
    """The tanh GELU as GPT-2 and its heirs spell it out. Its gradient would be a dozen ops."""
    inner = math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))
    return 0.5 * x * (1.0 + torch.tanh(inner))


REWRITES = [
    Rewrite(
        _spelled_gelu,
        rare_call=torch.tanh,
        condition=lambda x: isinstance(x, torch.Tensor) and x.is_floating_point(),
        replacement=lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    ),
]


def replace_patterns(graph: fx.Graph) -> None:
    """Applies each of the `REWRITES` wherever it matches."""
    for rewrite in REWRITES:
        if graph.find_nodes(op="call_function", target=rewrite.rare_call):
            _apply(rewrite, graph)


def _apply(rewrite: Rewrite, graph: fx.Graph) -> None:
    matches = SubgraphMatcher(_traced(rewrite.pattern)).match(graph)
    places = {node: place for place, node in enumerate(graph.nodes)}
    # From the last, since one match's result may be a later one's operand.
    for match in sorted(matches, key=lambda each: -places[each.returning_nodes[0]]):
        examples = fx.node.map_arg(match.placeholder_nodes, _example)
        if (calls := _adjacent_calls(match)) and rewrite.condition(*examples):
            _replace(calls, match.placeholder_nodes, rewrite.replacement)


@functools.cache
def _traced(pattern: Callable[..., torch.Tensor]) -> fx.Graph:
    return fx.symbolic_trace(pattern).graph


def _example(node: fx.Node) -> Nested:
    return node.meta.get("example_value")


def _adjacent_calls(match: InternalMatch) -> list[fx.Node]:
    """A match's calls from the last, or none if anything lies between them, such as a write."""
    own = {node for like, node in match.nodes_map.items() if like.op != "placeholder"}
    calls, (node,) = [], match.returning_nodes
    while node in own:
        calls.append(node)
        node = node.prev
    return calls if len(calls) == len(own) else []


def _replace(
    calls: list[fx.Node], operands: list[Nested], replacement: Callable[..., torch.Tensor]
) -> None:
    """Puts a call of `replacement` in place of a match's calls."""
    graph, last = calls[0].graph, calls[0]

    def replaced(*args: Nested) -> torch.Tensor:
        return replacement(*args).to(dtype)  # autocast may treat it otherwise than the pattern

    dtype = _example(last).dtype
    with graph.inserting_before(last):
        node = graph.call_function(replaced, tuple(operands))
    last.replace_all_uses_with(node, propagate_meta=True)
    for each in calls:
        graph.erase_node(each)
