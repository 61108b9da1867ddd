"""Spares the backward pass a tensor of zeros for each output that the loss does not use.

A language model returns its logits beside its loss. Autograd would fill a gradient of their size
with zeros, only for a kernel to read it. It is told to pass None instead, and the importer makes a
constant of that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from compiler.frontend.torch_backend.attention.sizes import hint
from compiler.frontend.torch_backend.symbols import is_plain
from compiler.nested import Nested

# Each set of unused outputs gets a backward plan of its own, which smaller ones are not worth.
LEAST_BYTES = 2**24


def without_zero_gradients(
    graph: fx.Graph, compiled: Callable[..., Nested]
) -> Callable[..., Nested]:
    """What AOTAutograd made of Dynamo's graph, with None as the gradient of an unused output."""
    if not (places := _optional_outputs(graph)):
        return compiled

    @functools.wraps(compiled)
    def run(*inputs: object) -> Nested:
        outputs = compiled(*inputs)
        for place in places:
            if isinstance(node := outputs[place].grad_fn, BackwardCFunction):  # and not a view's
                node.set_materialize_grads(False)
                type(node)._compiled_autograd_key = _key_with_zeros
                break
        return outputs

    return run


def _key_with_zeros(node: BackwardCFunction) -> Nested:
    """Brings the zeros back for compiled autograd, which asks for this key before it traces."""
    node.set_materialize_grads(True)
    return BackwardCFunction._compiled_autograd_key(node)


def _optional_outputs(graph: fx.Graph) -> list[int]:
    """The places of the new outputs that take gradients, if a large one of those may go unused."""
    inputs = _tensors(graph.find_nodes(op="placeholder"))
    outputs = _tensors(graph.output_node().args[0])
    # None cannot stand for a subclass's parts, or tell the backward pass a size that data decided.
    for each in (*inputs.values(), *outputs.values()):
        if type(each) is not FakeTensor or not is_plain(each) or has_free_unbacked_symbols(each):
            return []
    given = {each.untyped_storage() for each in inputs.values()}
    new = {n: t for n, t in outputs.items() if t.requires_grad and t.untyped_storage() not in given}
    is_worth_it = len(new) > 1 and max(map(_bytes, new.values())) >= LEAST_BYTES
    return list(new) if is_worth_it else []


def _tensors(nodes: Sequence[Nested]) -> dict[int, torch.Tensor]:
    """The fake tensors of those nodes that have one, by their places."""
    examples = (getattr(each, "meta", {}).get("example_value") for each in nodes)
    return {place: each for place, each in enumerate(examples) if isinstance(each, torch.Tensor)}


def _bytes(fake: torch.Tensor) -> int:
    """The size of a tensor in the call that is being traced."""
    return int(fake.itemsize * hint(fake.numel()))
