"""Makes the backward pass see what the forward pass saw: its random numbers, and its inputs.

With checkpointing, or a memory budget, the partitioner computes parts of the forward pass again. A
dropout there gets a seed, which is all that need be saved. Any other random result is saved whole.
An input that the forward pass writes to is saved as a copy of its old values.
"""

from __future__ import annotations

import operator

import torch
from torch import fx
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch.utils.checkpoint import CheckpointPolicy

from compiler.errors import FusionError
from compiler.frontend.torch_backend.activations import recompute_activations, recompute_gathers
from compiler.frontend.torch_backend.attention.cones import is_view
from compiler.frontend.torch_backend.permutations import store_without_adding
from compiler.frontend.torch_backend.saving import call_like, expose_normalizations
from compiler.nested import Nested

aten = torch.ops.aten

_LEAST_BUDGET = 1e-9  # at 0, the partitioner saves nothing but inputs, whatever it is told


def partition(
    joint: fx.GraphModule, inputs: object, **options: Nested
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's own cut into a forward and a backward graph, with each draw in only one."""
    budget = config.activation_memory_budget
    for node in filter(_draws, list(joint.graph.nodes)):
        if node.target is aten.native_dropout.default and (budget < 1 or must_recompute(node)):
            node = _give_a_seed(node)
        for each in (node, *(user for user in node.users if user.target is operator.getitem)):
            if each is node or must_recompute(each):
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    expose_normalizations(joint.graph)
    recompute_activations(joint.graph)
    recompute_gathers(joint.graph)
    store_without_adding(joint.graph)
    # Its own search for repeats imports most of Inductor, and `rewrites` finds them too.
    with config.patch(cse=False, activation_memory_budget=budget or _LEAST_BUDGET):
        forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
    drawn = {node.name for node in forward.graph.nodes if _draws(node)}
    if any(_draws(node) and node.name in drawn for node in backward.graph.nodes):
        raise FusionError(
            "the backward pass would draw other random numbers than the forward pass: give this "
            "region an activation memory budget above 0"
        )
    _save_before_writes(forward, options["num_fwd_outputs"])
    return forward, backward


def _save_before_writes(forward: fx.GraphModule, visible: int) -> None:
    """Saves a copy in place of each input that the forward pass writes to, and of views of those.

    The partitioner takes an input to be free to save, where eager may save only what came of it.
    """
    graph, output = forward.graph, forward.graph.output_node()
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written, copies = {each.args[0] for each in writes}, dict[fx.Node, fx.Node]()

    def before_writes(node: Nested) -> Nested:
        if node in copies:
            return copies[node]
        if node in written:
            copies[node] = call_like(node, aten.clone.default, node)
        elif is_view(node) and before_writes(node.args[0]) is not node.args[0]:
            copies[node] = graph.node_copy(node, lambda each: copies.get(each, each))
        return copies.get(node, node)

    if writes:
        returned, saved = output.args[0][:visible], output.args[0][visible:]
        with graph.inserting_before(writes[0]):
            output.args = ((*returned, *map(before_writes, saved)),)
        forward.recompile()


def _draws(node: fx.Node) -> bool:
    """Whether a node draws random numbers.

    Attention and dropout are tagged as random even where their arguments turn that off.
    """
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    schema = node.target._schema.arguments
    given = {each.name: each.default_value for each in schema}
    given |= dict(zip(given, node.args, strict=False)) | node.kwargs
    return given.get("dropout_p") != 0 and given.get("train") is not False


def _give_a_seed(dropout: fx.Node) -> fx.Node:
    """Turns a dropout into a `seeded_dropout`, and returns the node that draws its seed."""
    (x, p, *_), like = dropout.args, dropout.meta["val"][0]
    bounds, place = (2**63 - 1, ()), {"device": like.device}
    with dropout.graph.inserting_before(dropout):
        seed = dropout.graph.call_function(aten.randint.default, bounds, place)
    with like.fake_mode:
        seed.meta = dropout.meta | {"val": aten.randint.default(*bounds, **place)}
    seed.meta.pop("tensor_meta", None)
    dropout.target, dropout.args = torch.ops.fusetune.seeded_dropout.default, (x, p, seed)
    return seed
