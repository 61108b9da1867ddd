"""Cuts a graph where a size depends on data, so that each piece is given all the sizes it needs.

In `x[x > 0].exp()`, the index binds a new symbol, an unbacked one in PyTorch's words. The first
piece ends with that call. The second takes its result and the symbol's value, and runs the `exp`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import fx

from compiler.frontend.torch_backend.parts import PART, Boxed, extracted, gpu_tensor
from compiler.frontend.torch_backend.symbols import is_plain, sizing_symbols, symbols_in
from compiler.frontend.torch_backend.table import family_in_table
from compiler.ir.ops.imported import Family
from compiler.nested import Nested, map_leaves

aten = torch.ops.aten

# Takes a graph, and the count of its outputs that must have eager's strides, unless all must.
Compile = Callable[[fx.GraphModule, int | None], Boxed]


@dataclass(frozen=True)
class _Piece:
    run: Boxed
    inputs: Sequence[str]  # the names of their nodes
    outputs: Sequence[str]
    spent: Sequence[str]  # the values that nothing needs after it


@dataclass(frozen=True)
class _Named:
    """A node among a graph's outputs, which may also be constants."""

    name: str


@dataclass(frozen=True)
class _Source:
    """Where a symbol's value is: in a node that is a number, or in a tensor's size, say."""

    node: fx.Node
    value: int | torch.SymInt
    reader: Nested = None  # the op that reads it from the tensor
    axis: tuple[int, ...] = ()  # if that takes one


class _Pieces:
    """A callable for a graph, which runs its pieces in turn."""

    def __init__(self, graph: fx.Graph, pieces: Sequence[_Piece]) -> None:
        self._inputs, self._pieces = _names(graph.find_nodes(op="placeholder")), pieces
        outputs = fx.node.map_arg(graph.output_node().args[0], lambda node: _Named(node.name))
        self._outputs = list(outputs)

    def __call__(self, arguments: list[object]) -> list[object]:
        values = dict(zip(self._inputs, arguments, strict=True))
        arguments.clear()
        for piece in self._pieces:
            operands = [values[name] for name in piece.inputs]
            for name in piece.spent:  # so that the piece frees each after its last use
                del values[name]
            values.update(zip(piece.outputs, piece.run(operands), strict=True))
        outputs: list[object] = map_leaves(self._outputs, _Named, lambda each: values[each.name])
        return outputs


def compile_in_pieces(module: fx.GraphModule, visible: int | None, compile_piece: Compile) -> Boxed:
    """Compiles a graph whole, or in pieces if an op that we generate has a size that data decides.

    `visible` counts the outputs that reach the user, unless all do.
    """
    if not any(_cuts(module.graph)):
        return compile_piece(module, visible)
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    _hoist_updates(graph)
    groups, gpu = _grouped(graph), gpu_tensor(module)
    inputs = _inputs_of_each(graph, groups)
    results = graph.output_node().args[0]
    returned, shown = _nodes_in(results), _nodes_in(results[:visible])

    pieces = []
    for number, calls in enumerate(groups):
        taken = {node for later in inputs[number + 1 :] for node in later}
        made = [*calls, *(each for each in returned if each.op == "get_attr" and not number)]
        # Only what is just saved for the backward pass may have our own layout, or share memory.
        eager = [each for each in made if each in taken or each in shown]
        saved = [each for each in made if each in returned and each not in eager]
        part = extracted(module, inputs[number], calls, eager + saved, gpu)
        whole = filter(None, [f"piece {number + 1} of {len(groups)}", module.meta.get(PART)])
        part.meta[PART] = " of ".join(whole)
        spent = [each for each in inputs[number] if each not in taken and each not in returned]
        names = map(_names, (inputs[number], eager + saved, spent))
        pieces.append(_Piece(compile_piece(part, len(eager)), *names))
    return _Pieces(graph, pieces)


def _cuts(graph: fx.Graph) -> Iterator[fx.Node]:
    """The calls to cut after: before each op that needs a new symbol, the last call to bind one."""
    seen: set[sympy.Symbol] = set()
    unknown: set[sympy.Symbol] = set()  # at the start of the current piece
    binder = None
    for node in graph.nodes:
        new = symbols_in(node.meta.get("val"), with_numbers=True) - seen
        seen |= new
        if new and node.op == "call_function":
            binder = node
            unknown |= new
        elif (
            unknown
            and _is_generated(node)
            and unknown & sizing_symbols([node, *node.all_input_nodes])
        ):
            yield binder
            unknown.clear()


def _is_generated(node: fx.Node) -> bool:
    if node.target is aten.index.Tensor:  # PyTorch applies masks
        indices = (each.meta["val"] for each in node.args[1] if each is not None)
        return all(each.dtype not in (torch.bool, torch.uint8) for each in indices)
    return family_in_table(node.target) not in (Family.EXTERN, Family.VIEW)


def _hoist_updates(graph: fx.Graph) -> None:
    """Moves the write to an input up to the call that changed it, where no other call reads it.

    The trace writes at its end. In one piece with that call, `cache[i] = x` is done in place.
    """
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, changed = write.args[:2]
        is_copy = isinstance(changed.target, torch._ops.OpOverload) and not changed.target.is_view
        readers = {each for each in target.users if each.target is not aten.sym_size.int}
        is_only_reader = readers == {changed, write} and changed.args[0] is target
        if is_copy and is_only_reader and family_in_table(changed.target) is not Family.VIEW:
            changed.append(write)


def _grouped(graph: fx.Graph) -> list[list[fx.Node]]:
    """The calls of each piece. A call's results are unpacked in its own piece."""
    cuts, numbers, current = set(_cuts(graph)), dict[fx.Node, int](), 0
    groups: list[list[fx.Node]] = [[] for _ in range(len(cuts) + 1)]
    for node in (each for each in graph.nodes if each.op == "call_function"):
        is_unpacking = node.target is operator.getitem
        numbers[node] = numbers.get(node.args[0], current) if is_unpacking else current
        groups[numbers[node]].append(node)
        current += node in cuts
    return groups


def _inputs_of_each(graph: fx.Graph, groups: list[list[fx.Node]]) -> list[list[fx.Node]]:
    """What each piece takes: its calls' operands, and the value of each symbol in their sizes.

    A symbol that only a tensor holds is read from it by a call, which joins an earlier group.
    """
    numbers = {node: number for number, calls in enumerate(groups) for node in calls}
    sources, reads = _sources(graph), dict[sympy.Symbol, fx.Node]()

    def read(source: _Source) -> fx.Node:
        with graph.inserting_before(graph.output_node()):
            call = graph.call_function(source.reader, (source.node, *source.axis))
        call.meta["val"] = source.value
        calls = groups[numbers.get(source.node, 0)]
        calls.insert(calls.index(source.node) + 1 if source.node in numbers else 0, call)
        numbers[call] = numbers.get(source.node, 0)
        return call

    inputs: list[list[fx.Node]] = []
    for number, calls in reversed(list(enumerate(groups))):  # since earlier groups gain calls
        operands = (each for call in calls for each in call.all_input_nodes)
        own = [each for each in operands if numbers.get(each) != number and each.op != "get_attr"]
        for symbol in sorted(sizing_symbols([*own, *calls]) & sources.keys(), key=str):
            source = sources[symbol]
            if numbers.get(source.node, -1) < number:
                if source.reader and number and symbol not in reads:
                    reads[symbol] = read(source)
                own.append(reads[symbol] if source.reader and number else source.node)
        inputs.append(list(dict.fromkeys(own)))
    return inputs[::-1]


def _sources(graph: fx.Graph) -> dict[sympy.Symbol, _Source]:
    """For each symbol, the first value that is exactly it. The graph's own numbers come first."""
    found = []
    for node in graph.nodes:
        if isinstance(traced := node.meta.get("val"), torch.SymInt):
            found.append(_Source(node, traced))
        elif is_plain(traced):
            found += (_Source(node, n, aten.sym_size.int, (a,)) for a, n in enumerate(traced.shape))
            strides = enumerate(traced.stride())
            found += (_Source(node, n, aten.sym_stride.int, (a,)) for a, n in strides)
            found.append(_Source(node, traced.storage_offset(), aten.sym_storage_offset.default))
    sources: dict[sympy.Symbol, _Source] = {}
    # What was saved in our own layout has other strides than in the trace, so sizes come next.
    ranks = {None: 0, aten.sym_size.int: 1}
    given = [each for each in found if each.node.op == "placeholder"]
    for source in (*sorted(given, key=lambda each: ranks.get(each.reader, 2)), *found):
        if isinstance(source.value, torch.SymInt) and source.value.node.expr.is_Symbol:
            sources.setdefault(source.value.node.expr, source)
    return sources


def _names(nodes: Sequence[fx.Node]) -> list[str]:
    return [node.name for node in nodes]


def _nodes_in(argument: Nested) -> dict[fx.Node, None]:
    """The nodes in an argument, as an ordered set."""
    found: dict[fx.Node, None] = {}
    fx.node.map_arg(argument, found.setdefault)
    return found
