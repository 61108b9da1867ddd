"""Compiles the bodies of `torch.cond`, `while_loop` and nested regions, each as a graph."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from compiler.frontend.torch_backend.parts import PART, Boxed, extracted, gpu_tensor
from compiler.frontend.torch_backend.snapshot import TracedCall
from compiler.frontend.torch_backend.symbols import is_plain
from compiler.nested import Nested

_INVOKE = torch.ops.higher_order.invoke_subgraph
_RUNNERS = ("cond", "while_loop", "while_loop_stack_output", "invoke_subgraph")


class CompiledBody:
    """Stands in for a body's module. Its results have the strides and aliases of the trace."""

    def __init__(self, run: Boxed, returns_one: bool) -> None:
        self._run, self._returns_one = run, returns_one

    def __call__(self, *operands: object) -> object:
        results = self._run(list(operands))
        return results[0] if self._returns_one else tuple(results)


def with_compiled_bodies(
    module: fx.GraphModule, compile_body: Callable[[fx.GraphModule], Boxed]
) -> fx.GraphModule:
    """The graph with a `CompiledBody` for each body. Equal bodies are compiled once."""
    bodies = {
        node: body
        for node in module.graph.find_nodes(op="get_attr")
        if isinstance(body := operator.attrgetter(node.target)(module), fx.GraphModule)
        and node.users
        and all(map(runner_of, node.users))
    }
    if not bodies:
        return module
    first: dict[Hashable, fx.GraphModule] = {}
    equals = {body: first.setdefault(_key(body), body) for body in dict.fromkeys(bodies.values())}
    bodies = {node: equals[body] for node, body in bodies.items()}
    runners = {body: runner_of(user) or "" for node, body in bodies.items() for user in node.users}
    uses = Counter(body for node, body in bodies.items() for _ in node.users)
    gpu, compiled = gpu_tensor(module), {}
    for body, runner in runners.items():
        results = body.graph.output_node().args[0]
        returns_one = not isinstance(results, tuple | list)  # as a loop's condition does
        part = _copy(body, [results] if returns_one else results, gpu)
        part.meta[PART] = f"a body of {uses[body]} {runner}"
        compiled[body] = CompiledBody(compile_body(part), returns_one)

    # AOTAutograd keeps its own module, which compiled autograd may trace again.
    own = _copy(module, module.graph.output_node().args[0], None)
    own.meta.update(module.meta)
    _hide_private_sizes(own.graph)
    for node, body in bodies.items():
        delattr(own, node.target)  # or `nn.Module` would insist on another module
        setattr(own, node.target, compiled[body])
    return own


def runner_of(node: fx.Node | TracedCall) -> str | None:
    """The name of a node's higher-order op, if it does nothing with a body but call it."""
    op = node.target
    if op is torch.ops.higher_order.auto_functionalized_v2:  # for a body that writes to an operand
        op = node.args[0]
    is_runner = isinstance(op, torch._ops.HigherOrderOperator) and op.name() in _RUNNERS
    return op.name() if is_runner else None


def _hide_private_sizes(graph: fx.Graph) -> None:
    """Drops the traced values of what a region saves, where data decides a size within it.

    Every call of the region has the same symbol for that size, though its values differ.
    """
    calls = set(graph.find_nodes(op="call_function", target=_INVOKE))

    def is_passed_on(node: fx.Node) -> bool:
        is_result = node.target is operator.getitem and node.args[0] in calls
        is_unread = all(user in calls or user.op == "output" for user in node.users)
        return is_unread and (is_result or node.op == "placeholder")

    def symbols(node: fx.Node) -> set[object]:
        traced = node.meta.get("val")
        has_symbols = isinstance(traced, torch.SymInt) or is_plain(traced)
        return set(free_unbacked_symbols(traced)) if has_symbols else set()

    passed = {node for node in graph.nodes if calls and is_passed_on(node) and symbols(node)}
    public = set().union(*(symbols(node) for node in graph.nodes if passed and node not in passed))
    for node in (each for each in passed if symbols(each) - public):
        del node.meta["val"]
        if node.target is operator.getitem:
            call, place = node.args
            traced = call.meta["val"]
            call.meta["val"] = (*traced[:place], None, *traced[place + 1 :])


def _key(body: fx.GraphModule) -> Hashable:
    """A key that is equal for bodies with the same code and constants, and like operands."""

    def described(traced: Nested) -> str:
        layout = (traced.stride(), traced.storage_offset()) if is_plain(traced) else id(traced)
        is_tensor = isinstance(traced, torch.Tensor)
        return repr((traced.dtype, traced.device, traced.shape, layout) if is_tensor else traced)

    operands = (node.meta.get("val") for node in body.graph.find_nodes(op="placeholder"))
    constants = (operator.attrgetter(n.target)(body) for n in body.graph.find_nodes(op="get_attr"))
    return body.code, *map(described, operands), *map(id, constants)


def _copy(
    module: fx.GraphModule, outputs: Sequence[Nested], gpu: torch.Tensor | None
) -> fx.GraphModule:
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    return extracted(module, module.graph.find_nodes(op="placeholder"), calls, outputs, gpu)
