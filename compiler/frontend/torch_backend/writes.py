"""Finds the arguments that a program reads after it has changed another one in place.

A trace changes a copy, and writes that back at its end. So if two arguments share memory in a later
call, a read of one would miss a write to the other, which eager PyTorch sees.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import fx

aten = torch.ops.aten

_READS_NO_VALUE = (aten.sym_size.int, aten.sym_stride.int, aten.sym_storage_offset.default)


def is_read_after(graph: fx.Graph, read: int, written: int) -> bool:
    """Whether the argument at position `read` may be read after the first write to `written`.

    That write is the last call to read the old values, since all later ones read its result.
    """
    arguments = graph.find_nodes(op="placeholder")
    places = {node: place for place, node in enumerate(graph.nodes)}
    last_read, write = (
        max(map(places.__getitem__, _readers(arguments[each])), default=-1)
        for each in (read, written)
    )
    return last_read > write


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """The calls that read a tensor or a view of it, apart from the one that writes it back."""
    for user in (each for each in node.users if each.op == "call_function"):
        is_unpacking = isinstance(node.meta.get("val"), tuple | list)
        is_written_back = user.target is aten.copy_.default and user.args[1] is not node
        if is_unpacking or getattr(user.target, "is_view", False):
            yield from _readers(user)
        elif not is_written_back and user.target not in _READS_NO_VALUE:
            yield user
