"""All that is kept of one of AOTAutograd's graphs once it has been traced."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import torch
from torch import fx

from compiler.frontend.torch_backend import pickled_ops  # noqa: F401
from compiler.frontend.torch_backend.bodies import CompiledBody
from compiler.frontend.torch_backend.parts import PART
from compiler.frontend.torch_backend.snapshot import Snapshot, snapshot_of
from compiler.frontend.torch_backend.spelling import Speller
from compiler.frontend.torch_backend.symbols import is_plain, sizing_symbols
from compiler.runtime.disk import keys
from compiler.runtime.disk.pickling import Lazy, UncacheableError, reduced


@dataclass(frozen=True)
class TracedGraph:
    """A graph's snapshot, and beside it the little that a warm start needs in its place."""

    role: str  # "inference", "forward" or "backward"
    part: str | None  # in words, if it is a piece or a body of another graph
    visible: int | None  # so many of its outputs reach the user, unless all do
    device: torch.device
    places: list[int]  # of the arguments that a plan depends on
    constants: tuple[object, ...]  # its tensors and bodies, in the snapshot's order
    snapshot: Lazy[Snapshot]
    digest: str | None  # a hash of all that its plans depend on, if one can be made
    why_no_digest: str | None

    @staticmethod
    def of(module: fx.GraphModule, role: str, visible: int | None) -> TracedGraph:
        snapshot, places = snapshot_of(module), _sizing_places(module)
        attributes = (node.target for node in module.graph.find_nodes(op="get_attr"))
        try:
            digest, reason = keys.key_of(Speller()(snapshot), places, visible), None
        except UncacheableError as error:
            digest, reason = None, str(error)
        return TracedGraph(
            role,
            module.meta.get(PART),
            visible,
            snapshot.device,
            places,
            tuple(operator.attrgetter(name)(module) for name in attributes),
            Lazy(snapshot),
            digest,
            reason,
        )


@reduced.register
def _check_constants(graph: TracedGraph) -> object:
    """Refuses to pickle any constant but a tensor or a body, since its copy may not stand for it.

    The schema of a region that writes to an operand, for one, comes back without its tree.
    """
    for each in graph.constants:
        if not isinstance(each, torch.Tensor | CompiledBody | fx.GraphModule):
            raise UncacheableError(f"it holds a {type(each).__name__}")
    return NotImplemented


def _sizing_places(module: fx.GraphModule) -> list[int]:
    """The places of the tensors among a graph's arguments, and of the ints that decide sizes."""
    sizing = sizing_symbols(module.graph.nodes)
    traced = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    return [
        place
        for place, each in enumerate(traced)
        if is_plain(each) or (type(each) is torch.SymInt and each.node.expr.free_symbols <= sizing)
    ]
