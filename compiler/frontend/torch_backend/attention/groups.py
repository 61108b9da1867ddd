"""Marks the calls of each attention as a group, which the importer makes one region of."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import fx

from compiler.frontend.torch_backend.attention.cones import MATMULS, tensor_operands, value
from compiler.frontend.torch_backend.attention.neighbours import Sides, copies_before
from compiler.frontend.torch_backend.attention.sizes import hint

GROUP = "fusetune_group"  # the key of a group's name, among a node's notes


def _copied(node: fx.Node) -> fx.Node:
    with node.graph.inserting_before(node.next):
        return node.graph.node_copy(node)


def with_what_precedes(members: Sequence[fx.Node], area: int) -> list[fx.Node]:
    """An attention's calls, and copies of its own of the calls before them that it takes in."""
    own, taken = {*members}, dict[fx.Node, None]()
    sides, pending = Sides(members, area), set[fx.Node]()
    for node in members:
        for operand in (each for each in tensor_operands(node) if each not in own):
            if node.target in MATMULS:
                taken |= dict.fromkeys(copies_before(operand))
            else:
                pending.add(operand)
    while pending:
        pending.remove(node := max(pending))  # the last in the graph
        if node not in taken and node not in own and sides.is_taken(node):
            taken[node] = None
            pending.update(tensor_operands(node))
    copies = {node: _copied(node) for node in taken}
    for node in (*members, *copies.values()):
        for operand in (each for each in node.all_input_nodes if each in copies):
            node.replace_input_with(operand, copies[operand])
    return [*copies.values(), *members]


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
            if node in after:
                last.append(node)
            elif node < last:
                inside[inside.index(node) + 1].prepend(node)
        for node in members if not inside else ():
            del node.meta[GROUP]
        mark(inside, name)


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
