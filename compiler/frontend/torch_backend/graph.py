"""One of AOTAutograd's graphs as a function, which its first call compiles or loads."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from compiler.frontend.torch_backend import importer, summaries, trace_cache, writes
from compiler.frontend.torch_backend.failures import hand_to_pytorch, original_of
from compiler.frontend.torch_backend.importer import Example
from compiler.frontend.torch_backend.options import Options
from compiler.frontend.torch_backend.spelling import TORCH_VERSION
from compiler.frontend.torch_backend.symbols import Geometry
from compiler.frontend.torch_backend.traced_graph import TracedGraph
from compiler.ir.dtypes import DataType
from compiler.ir.guards import Guards
from compiler.ir.tf32 import Tf32
from compiler.passes.model.channels import is_convolution, is_library_convolution
from compiler.runtime.arrays import Array, PyTorch
from compiler.runtime.disk import entries, keys, plans
from compiler.runtime.guards import graph_guard
from compiler.runtime.model_linker import ModelLinker
from compiler.runtime.model_planner import ModelPlanner
from compiler.runtime.overlap import OverlapCheck
from compiler.runtime.patterns import Pattern
from compiler.runtime.plan_cache import Linked, PlanCache, Signature, with_hooks, without_sizes

# A graph is partitioned only once, and as if each symbol were at least this. A poor partition costs
# most at large sizes.
_LARGE = 512


@dataclass(frozen=True)
class _Interface:
    """What a graph's model expects of its calls. Linking needs only this, and not the model."""

    signature: str  # of the call that it was imported for
    examples: tuple[Example, ...]  # that call's arguments, from which it can be imported again
    arrays: dict[int, Geometry]
    numbers: dict[int, int]
    conditions: tuple[int, ...]
    updated: frozenset[int]
    follows_tf32: bool  # whether it has float32 convolutions

    def pattern(self, library: PyTorch) -> Pattern:
        return Pattern(library, self.arrays, self.numbers, self.conditions)


class CompiledGraph:
    """A callable for one graph, whose plan serves all the values of Dynamo's symbols.

    `role` is "inference", "forward" or "backward". `visible` counts the outputs that reach the
    user, unless all do.
    """

    def __init__(self, module: fx.GraphModule, role: str, visible: int | None, options: Options):
        self.__setstate__((TracedGraph.of(module, role, visible), options))

    def __getstate__(self) -> tuple[TracedGraph, Options]:
        return self._graph, self._options

    def __setstate__(self, state: tuple[TracedGraph, Options]) -> None:
        self._graph, self._options = state
        device = self._graph.device
        self._library = PyTorch(device.index if device.type == "cuda" else None)
        self._plans = PlanCache(self._signature, self._compile)
        self._lock = threading.Lock()
        self.record = summaries.Record(self._graph)

    def __call__(self, arguments: list[object]) -> list[object]:
        guard, run = self._plans.latest
        if not guard(arguments):
            with self._lock:
                run = self._plans.find(arguments)
        outputs: list[object] = run(arguments)
        return outputs

    def _signature(self, arguments: Sequence[Array]) -> Signature:
        sizing = (arguments[place] for place in self._graph.places)
        own = (t if t is None or isinstance(t, int) else PyTorch.signature(t) for t in sizing)
        return (*own, str(self._library.allows_tf32()))

    def _compile(self, arguments: Sequence[object]) -> Linked:
        graph, library, signature = self._graph, self._library, self._signature(arguments)
        import_for = functools.partial(self._import, allows_tf32=library.allows_tf32())
        key, planner = self._key(arguments, signature), None
        if not (interface := self._kept_interface(key, arguments, repr(signature))):
            interface, planner = import_for(repr(signature), tuple(map(Example.of, arguments)))
            if key:
                index = entries.Index[_Interface](key)
                index.add(interface, replaces=lambda old: old.signature == repr(signature))

        def imported_again() -> ModelPlanner:
            again, planner = import_for(interface.signature, interface.examples)
            assert again == interface, "importing a graph gives the same model each time"
            return planner

        pattern = interface.pattern(library)
        overlaps = OverlapCheck(
            {place: each.spec for place, each in interface.arrays.items()},
            interface.updated,
            library,
            lambda *places: writes.is_read_after(graph.snapshot.value, *places),
        )
        linker = ModelLinker(
            pattern,
            lambda: planner or imported_again(),
            graph.constants,
            overlaps,
            key and keys.key_of(key, interface.signature),
            self._options.cudagraphs,
        )
        run, self.record.linker = linker.runner(), linker
        # We need a guard of our own, since Dynamo checks neither addresses nor what a forward pass
        # saved.
        fits = pattern.test(list(pattern.arrays)) if pattern.symbols else None
        guard = graph_guard(arguments, graph.places, pattern, interface.follows_tf32)
        return Linked(with_hooks(run), guard, fits=fits)

    def _key(self, arguments: Sequence[object], signature: Signature) -> str | None:
        """The key of the graph's models for calls that are like this one but for their sizes."""
        if self._graph.digest is None or not trace_cache.is_allowed():
            return None
        return keys.key_of(
            self._graph.digest,
            TORCH_VERSION,
            without_sizes(signature),
            [type(each).__name__ for each in arguments],
            [*map(Example.of, self._graph.constants)],
        )

    def _kept_interface(
        self, key: str | None, arguments: Sequence[object], signature: str
    ) -> _Interface | None:
        """The interface of a model that an earlier process imported, if one serves this call."""
        kept = entries.Index[_Interface](key).labels() if key and plans.may_load() else []
        for each in kept:
            if each.signature == signature:
                return each
        if self._library.is_deterministic():  # a model for other sizes may be partitioned otherwise
            return None
        for each in kept:
            if (own := each.pattern(self._library)).symbols and own.test([*own.arrays])(arguments):
                return each
        return None

    def _import(
        self, signature: str, examples: tuple[Example, ...], allows_tf32: Tf32
    ) -> tuple[_Interface, ModelPlanner]:
        """Imports the graph as a model for one call, and partitions that."""
        graph, snapshot = self._graph, self._graph.snapshot.value
        bindings = importer.bindings_for(snapshot, examples, graph.places)
        constants = [*map(Example.of, graph.constants)]
        on_failure = functools.partial(
            hand_to_pytorch, device=graph.device, sizes=bindings.sizes, strict=self._options.strict
        )
        with Guards(bindings.sizes).recording() as guards:
            guards.typical = {name: max(value, _LARGE) for name, value in bindings.sizes.items()}
            imported = importer.import_graph(
                snapshot, constants, examples, graph.places, bindings, graph.visible
            )
            as_pytorchs = functools.partial(original_of, graph.device)
            planner = ModelPlanner(
                imported.model, self._library, allows_tf32, guards, on_failure, as_pytorchs
            )
        expected = imported.arrays, imported.numbers, tuple(sorted(guards.conditions, key=repr))
        model = planner.partition.model
        convolutions = (op for op in model.body if is_convolution(op) or is_library_convolution(op))
        follows_tf32 = any(op.inputs[0].dtype is DataType.Float for op in convolutions)
        return _Interface(signature, examples, *expected, model.updated, follows_tf32), planner
