"""One of AOTAutograd's graphs as plain data, which the importer reads and the disk cache keeps.

An FX graph describes its values by fake tensors, which belong to the trace that made them. A
snapshot has only their dtypes and layouts, with a SymPy expression for each size that varies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import fx

from compiler.frontend.torch_backend.attention.groups import GROUP
from compiler.frontend.torch_backend.decompositions import decomposed_names
from compiler.frontend.torch_backend.parts import gpu_tensor
from compiler.frontend.torch_backend.symbols import (
    NUMBERS,
    TracedNumber,
    TracedTensor,
    is_plain,
)
from compiler.nested import Nested

_CASTS = (torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default)


@dataclass(frozen=True)
class Reference:
    """A value of the graph, by its number: the inputs come first, then constants, then calls."""

    number: int


@dataclass(frozen=True)
class TracedCall:
    target: Nested
    args: tuple[Nested, ...]
    kwargs: dict[str, Nested]
    result: Nested  # a `TracedTensor`, a `TracedNumber`, a tuple of results, or None for all else
    group: str | None = None  # adjacent calls with the same name here become one region

    @property
    def operands(self) -> list[int]:
        """The numbers of the values that it takes."""
        found: list[int] = []
        with_values((self.args, self.kwargs), found.append)
        return found


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A graph, without the values of its constants."""

    device: torch.device  # that it runs on
    inputs: tuple[Nested, ...]  # each as a call's `result`
    constant_count: int
    calls: tuple[TracedCall, ...]
    outputs: tuple[Nested, ...]

    def numbered_calls(self) -> Iterator[tuple[int, TracedCall]]:
        return enumerate(self.calls, len(self.inputs) + self.constant_count)


def with_values(arguments: Nested, value_of: Callable[[int], object]) -> Nested:
    """A copy of some arguments, in which each `Reference` is replaced by `value_of` its number."""
    return fx.node.map_aggregate(
        arguments, lambda each: value_of(each.number) if type(each) is Reference else each
    )


def snapshot_of(module: fx.GraphModule) -> Snapshot:
    graph = module.graph
    inputs, constants = (graph.find_nodes(op=kind) for kind in ("placeholder", "get_attr"))
    calls = [node for node in graph.nodes if node.op == "call_function"]
    references = {node: Reference(n) for n, node in enumerate((*inputs, *constants, *calls))}
    shared: dict[object, object] = {}

    def described(traced: Nested) -> Nested:
        if isinstance(traced, tuple | list):
            return tuple(map(described, traced))
        if type(traced) in NUMBERS:
            own: object = TracedNumber.of(traced)
        else:
            own = TracedTensor.of(traced) if is_plain(traced) else None
        return shared.setdefault(own, own)  # equal layers then pickle and hash as one

    def recorded(node: fx.Node) -> TracedCall:
        target, result = node.target, described(node.meta.get("val"))
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), references.__getitem__)
        if _ends_a_decomposition(node):
            target, args, kwargs = torch.ops.fusetune.narrowed.default, (args[0], result.dtype), {}
        return TracedCall(target, args, dict(kwargs), result, node.meta.get(GROUP))

    return Snapshot(
        torch.device("cpu") if (gpu := gpu_tensor(module)) is None else gpu.device,
        tuple(described(node.meta.get("val")) for node in inputs),
        len(constants),
        tuple(map(recorded, calls)),
        tuple(fx.node.map_arg(graph.output_node().args[0], references.__getitem__)),
    )


def _ends_a_decomposition(node: fx.Node) -> bool:
    """Whether a node is the cast back to 16 bits of an op that was decomposed in float32."""
    # By name, since the trace holds a copy of the op.
    if node.target not in _CASTS or str(node.meta.get("original_aten")) not in decomposed_names():
        return False
    source, result = node.args[0].meta["val"], node.meta["val"]
    is_narrowed = source.dtype is torch.float32 and result.dtype in (torch.half, torch.bfloat16)
    return is_narrowed and is_plain(result) and node.kwargs.keys() <= {"dtype"}
