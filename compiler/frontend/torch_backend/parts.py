"""Makes a graph of its own from some nodes of another: a higher-order op's body, or a piece."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import fx

from compiler.nested import Nested

Boxed = Callable[[list[object]], Sequence[object]]  # a compiled graph, which empties that list

PART = "fusetune_part"  # the key, in a module's `meta`, of the words for what it is a part of


def gpu_tensor(module: fx.GraphModule) -> torch.Tensor | None:
    """The first of a graph's fake tensors that is on a GPU, which the graph then runs on."""
    traced = (node.meta.get("val") for node in module.graph.nodes)
    return next((each for each in traced if isinstance(each, torch.Tensor) and each.is_cuda), None)


def extracted(
    module: fx.GraphModule,
    inputs: Sequence[fx.Node],
    calls: Sequence[fx.Node],
    outputs: Sequence[Nested],
    gpu: torch.Tensor | None,
) -> fx.GraphModule:
    """A graph that takes the values of `inputs`, runs `calls`, and returns a list of `outputs`.

    It runs on the device of `gpu` even if all its tensors are on the CPU, as a loop's counter may
    be. Those are then left to PyTorch, as they would be in the whole graph.
    """
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()

    def copied(node: fx.Node) -> fx.Node:
        if node not in copies:  # a constant
            copies[node] = graph.node_copy(node)
        return copies[node]

    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = node.meta.get("val")
    if gpu is not None:
        unused = graph.call_function(torch.ops.aten.zeros.default, ([1],), {"device": gpu.device})
        with gpu.fake_mode:
            unused.meta["val"] = unused.target(*unused.args, **unused.kwargs)
    for node in calls:
        copies[node] = graph.node_copy(node, copied)
    graph.output(list(fx.node.map_arg(outputs, copied)))
    return fx.GraphModule(module, graph)
