"""Declares the writes of the ATen ops that update running statistics, though no schema says so.

A trace takes such an op to be pure. It would be dropped if its results are unused, and a read of
the statistics could move across it. AOTAutograd itself mends this only for whole BatchNorms.
"""

from __future__ import annotations

import re

import torch
from torch import fx

_NAMES = (
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
    "batch_norm_update_stats",
)


def _declaring(name: str) -> torch._ops.OpOverload:
    """A custom op that calls one of ATen's, and whose schema has the writes."""
    op = getattr(torch.ops.aten, name).default
    signature = str(op._schema).removeprefix(f"aten::{name}")
    schema = re.sub(r"Tensor\? running_(\w+)", r"Tensor(\1!)? running_\1", signature)
    written = ("running_mean", "running_var")
    own = torch.library.custom_op(f"fusetune::{name}", op, mutates_args=written, schema=schema)
    own.register_fake(op)
    return getattr(torch.ops.fusetune, name).default


# They are registered on import, since a trace from the disk names them.
_DECLARING = {name: _declaring(name) for name in _NAMES}


def declare_writes(graph: fx.Graph) -> None:
    """Replaces each such call in one of Dynamo's graphs, however it is spelled."""
    for name, own in _DECLARING.items():
        packet = getattr(torch.ops.aten, name)
        for target in (getattr(torch, name), packet, packet.default):
            for node in graph.find_nodes(op="call_function", target=target):
                with graph.inserting_before(node):
                    declared = graph.call_function(own, node.args, node.kwargs)
                node.replace_all_uses_with(declared, propagate_meta=True)
                graph.erase_node(node)
