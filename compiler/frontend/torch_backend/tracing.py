"""Turns Dynamo's graph into graphs of ATen ops, forward and backward, through AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode
from torch.utils.checkpoint import CheckpointPolicy

from compiler.frontend.torch_backend import interpolation, pooling, recomputing
from compiler.frontend.torch_backend.attention import flex, sdpa
from compiler.frontend.torch_backend.attention.gradients import group_attention
from compiler.frontend.torch_backend.attention.groups import bring_together
from compiler.frontend.torch_backend.bodies import with_compiled_bodies
from compiler.frontend.torch_backend.capturable import drop_idle_seeds
from compiler.frontend.torch_backend.decompositions import decompositions
from compiler.frontend.torch_backend.hidden_writes import declare_writes
from compiler.frontend.torch_backend.loss.pattern import chunk_losses
from compiler.frontend.torch_backend.parts import Boxed
from compiler.frontend.torch_backend.patterns import replace_patterns
from compiler.frontend.torch_backend.pieces import compile_in_pieces
from compiler.frontend.torch_backend.table import family_in_table
from compiler.ir.ops.imported import Family
from compiler.nested import Nested

aten = torch.ops.aten

_EXTREMES = (aten.amax.default, aten.amin.default, aten.max.default, aten.min.default)


class Compiler(Protocol):
    def __call__(self, module: fx.GraphModule, role: str, visible: int | None) -> Boxed:
        """Compiles one graph. `visible` counts the outputs that reach the user, unless all do."""


class _Output(OutputCode):  # type: ignore[misc]
    """A compiled graph, in the form that AOTAutograd can put in its record of a trace."""

    def __init__(self, run: Boxed) -> None:
        self._run = run
        # Tells AOTAutograd to pass one list. Its wrappers copy only an instance's attributes.
        self._boxed_call = True

    def __call__(self, arguments: list[object]) -> Sequence[object]:
        return self._run(arguments)

    def post_compile(self, *_: object) -> None:
        """Called on a graph from a record, which is ready as it is."""


def trace(
    module: fx.GraphModule, inputs: Sequence[object], compiler: Compiler
) -> Callable[..., object]:
    """Has AOTAutograd trace Dynamo's graph, and pass each graph that it makes to `compiler`."""
    _skip_idle_dropouts(module.graph)
    for each in module.modules():  # a checkpointed region or a body is a module within it
        if isinstance(each, fx.GraphModule):
            declare_writes(each.graph)
            replace_patterns(each.graph)
            chunk_losses(each.graph)
            flex.spell_out_flex(each.graph)
            each.recompile()
    # As PyTorch advises, `backward` is called outside autocast, unless the user has said otherwise.
    assumed = config.backward_pass_autocast
    autocast = "off" if assumed == "same_as_forward" else assumed
    with (
        # A gradient is most often laid out as its output is. PyTorch 2.11 would copy it by default.
        config.patch(backward_pass_autocast=autocast, guess_tangent_strides_as_outputs=True),
        sdpa.spelled_out(module),
        interpolation.as_one_op(),
    ):
        compiled: Callable[..., object] = aot_autograd(**settings(compiler))(module, inputs)
    return compiled


def settings(compiler: Compiler) -> dict[str, object]:
    """The keyword arguments of `aot_autograd`, for one of Dynamo's graphs."""
    visible = None

    def partition(joint: fx.GraphModule, inputs: object, **options: Nested) -> object:
        nonlocal visible
        visible = options["num_fwd_outputs"]
        _skip_aliases(joint.graph)
        group_attention(joint.graph)
        _save_extremes(joint.graph)
        pooling.save_taps(joint.graph)
        drop_idle_seeds(joint.graph)
        return recomputing.partition(joint, inputs, **options)

    def output(graph: fx.GraphModule, role: str) -> _Output:
        if role == "forward":
            _decline_donations()
        return _Output(_compile(compiler, graph, role, visible if role == "forward" else None))

    return {
        "inference_compiler": lambda graph, _: output(graph, "inference"),
        "fw_compiler": lambda graph, _: output(graph, "forward"),
        "bw_compiler": lambda graph, _: output(graph, "backward"),
        "partition_fn": partition,
        "decompositions": decompositions(),
        "keep_inference_input_mutations": True,
    }


def _compile(compiler: Compiler, module: fx.GraphModule, role: str, visible: int | None) -> Boxed:
    """Compiles one of AOTAutograd's graphs: first its bodies, and then it or each of its pieces."""
    if role == "inference":
        group_attention(module.graph)
    bring_together(module.graph)
    module = with_compiled_bodies(module, lambda body: _compile(compiler, body, role, None))
    return compile_in_pieces(module, visible, lambda piece, shown: compiler(piece, role, shown))


def _decline_donations() -> None:
    """Tells AOTAutograd that we write over no saved tensor, so `retain_graph=True` is allowed."""
    context = TracingContext.try_get()
    if context and context.fw_metadata and context.fw_metadata.bw_donated_idxs:
        context.fw_metadata.bw_donated_idxs.clear()


def _skip_idle_dropouts(graph: fx.Graph) -> None:
    """Removes the dropouts that drop nothing. Eager returns the operand, but a trace copies it."""
    for node in graph.find_nodes(op="call_function", target=torch.nn.functional.dropout):
        given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
        is_idle = given.get("training") is False or given.get("p") == 0
        if is_idle and not any(user.op == "output" for user in node.users):
            node.replace_all_uses_with(given["input"])
            graph.erase_node(node)


def _skip_aliases(graph: fx.Graph) -> None:
    """Removes the `detach` that autograd puts on what it saves.

    The partitioner would not compute such a tensor again in the backward pass.
    """
    for node in graph.find_nodes(op="call_function", target=aten.detach.default):
        node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")
        if not node.users:
            graph.erase_node(node)


def _save_extremes(graph: fx.Graph) -> None:
    """Makes the partitioner save both sides of the comparison in a max's or a min's gradient.

    That gradient goes where `x == max`. If x were computed again, with other rounding, that might
    be nowhere.
    """

    def viewed(node: Nested) -> Nested:
        while isinstance(node, fx.Node) and family_in_table(node.target) is Family.VIEW:
            node = node.args[0]
        return node

    for node in graph.find_nodes(op="call_function", target=aten.eq.Tensor):
        for extreme in map(viewed, node.all_input_nodes):
            if extreme.target in _EXTREMES:
                sources = (viewed(each) for each in (*node.all_input_nodes, extreme.args[0]))
                for each in sources:
                    each.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
