"""Marks the calls of each attention as a group, which the importer makes one region of."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence

from torch import fx

from compiler.frontend.torch_backend.attention.cones import MATMULS, tensor_operands, value
from compiler.frontend.torch_backend.attention.neighbours import Sides, copies_before
from compiler.frontend.torch_backend.attention.sizes import hint

GROUP = "fusetune_group"  # the key of a group's name, among a node's notes


def copied(node: fx.Node, before: fx.Node) -> fx.Node:
    with node.graph.inserting_before(before):
        return node.graph.node_copy(node)


def with_what_precedes(members: Sequence[fx.Node], area: int) -> list[fx.Node]:
    """An attention's calls, and copies of its own of the calls before them that it takes in."""
    own, taken = {*members}, dict[fx.Node, None]()
    sides, pending = Sides(members, area), list[_Latest]()
    for node in members:
        for operand in (each for each in tensor_operands(node) if each not in own):
            if node.target in MATMULS:
                taken |= dict.fromkeys(copies_before(operand))
            else:
                heapq.heappush(pending, _Latest(operand))
    while pending:
        node = heapq.heappop(pending).node
        if node not in taken and node not in own and sides.is_taken(node):
            taken[node] = None
            for operand in tensor_operands(node):
                heapq.heappush(pending, _Latest(operand))
    copies = {node: copied(node, node.next) for node in taken}
    for node in (*members, *copies.values()):
        for operand in (each for each in node.all_input_nodes if each in copies):
            node.replace_input_with(operand, copies[operand])
    return [*copies.values(), *members]


class _Latest:
    """Orders nodes in a heap from the last in their graph."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node

    def __lt__(self, other: _Latest) -> bool:
        return bool(self.node > other.node)


def area_of(product: fx.Node) -> int:
    rows, columns = value(product).shape[-2:]
    return hint(rows) * hint(columns)


def mark(members: Iterable[fx.Node], name: str) -> None:
    for node in members:
        node.meta[GROUP] = name


def bring_together(graph: fx.Graph) -> None:
    """Makes each group's calls adjacent, or dissolves it if another call must lie among them."""
    groups: dict[str, list[fx.Node]] = {}
    for node in graph.nodes:
        if node.op == "call_function" and GROUP in node.meta:
            groups.setdefault(node.meta[GROUP], []).append(node)
    for name, members in groups.items():
        # The partitioner may have repeated only some views of a group.
        has_matmul = any(each.target in MATMULS for each in members)
        inside, after = _sorted_out(sorted(members), name) if has_matmul else ([], [])
        last = max(members)
        for node in reversed([*inside, *after]):
            if node is not last and (node < last or node in after):
                (last.append if node in after else _first_after(node, inside).prepend)(node)
        for node in members if not inside else ():
            del node.meta[GROUP]
        mark(inside, name)


def _first_after(node: fx.Node, inside: Sequence[fx.Node]) -> fx.Node:
    return inside[inside.index(node) + 1]


def _sorted_out(members: Sequence[fx.Node], name: str) -> tuple[list[fx.Node], list[fx.Node]]:
    """A group's calls with those that take their sizes, and the calls among them that follow."""
    inside, after, node = dict.fromkeys(members[:1]), dict[fx.Node, None](), members[0]
    while node is not members[-1]:
        node = node.next
        operands, is_member = node.all_input_nodes, node.meta.get(GROUP) == name
        is_late = any(each in after for each in operands)
        writes = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        if writes or (is_late and is_member):
            return [], []
        takes_sizes = value(node) is None and any(each in inside for each in operands)
        if is_member or (takes_sizes and not is_late):
            inside[node] = None
        elif is_late or any(each in inside for each in operands):
            after[node] = None
    return [*inside], [*after]
