"""Finds the arguments that a program reads after it has changed another one in place.

A trace changes a copy, and writes that back at its end. So if two arguments share memory in a later
call, a read of one would miss a write to the other, which eager PyTorch sees.
"""

from __future__ import annotations

import torch

from compiler.frontend.torch_backend.snapshot import Reference, Snapshot

aten = torch.ops.aten

_READS_NO_VALUE = (aten.sym_size.int, aten.sym_stride.int, aten.sym_storage_offset.default)


def is_read_after(graph: Snapshot, read: int, written: int) -> bool:
    """Whether the argument at position `read` may be read after the first write to `written`.

    That write is the last call to read the old values, since all later ones read its result.
    """
    return _last_reader(graph, read) > _last_reader(graph, written)


def _last_reader(graph: Snapshot, argument: int) -> int:
    """The last call to read a tensor or a view of it, apart from the one that writes it back."""
    views, lists, last = {argument}, set[int](), -1
    for number, call in graph.numbered_calls():
        for operand in views.intersection(call.operands):
            is_copy = call.target is aten.copy_.default
            is_written_back = is_copy and call.args[1] != Reference(operand)
            if operand in lists or getattr(call.target, "is_view", False):
                views.add(number)
                lists |= {number} if isinstance(call.result, tuple) else set()
            elif not is_written_back and call.target not in _READS_NO_VALUE:
                last = number
    return last
