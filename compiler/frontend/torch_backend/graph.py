"""One of AOTAutograd's graphs as a function, which is compiled when it is first called."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence

from torch import fx

from compiler.frontend.torch_backend import importer, summaries, symbols, writes
from compiler.frontend.torch_backend.failures import hand_to_pytorch
from compiler.frontend.torch_backend.options import Options
from compiler.ir.guards import Guards
from compiler.runtime.arrays import Array, PyTorch
from compiler.runtime.guards import graph_guard
from compiler.runtime.model_linker import ModelLinker
from compiler.runtime.patterns import Pattern
from compiler.runtime.plan_cache import Linked, PlanCache, Signature, with_hooks

# A graph is partitioned only once, and as if each symbol were at least this. A poor partition costs
# most at large sizes.
_LARGE = 512


class CompiledGraph:
    """A callable for one graph, whose plan serves all the values of Dynamo's symbols.

    `role` is "inference", "forward" or "backward". `visible` counts the outputs that reach the
    user, unless all do.
    """

    def __init__(self, module: fx.GraphModule, role: str, visible: int | None, options: Options):
        self._module, self._visible, self._options = module, visible, options
        # Tells AOTAutograd to pass one list. Its wrappers copy only an instance's attributes.
        self._boxed_call = True
        self._places = symbols.sizing_places(module)
        self._plans = PlanCache(self._signature, self._compile)
        self._lock = threading.Lock()
        self._record = summaries.Record(role, module)

    def __call__(self, arguments: list[object]) -> list[object]:
        guard, run = self._plans.latest
        if not guard(arguments):
            with self._lock:
                run = self._plans.find(arguments)
        outputs: list[object] = run(arguments)
        return outputs

    def _signature(self, arguments: Sequence[Array]) -> Signature:
        sizing = (arguments[place] for place in self._places)
        return (*(each if isinstance(each, int) else PyTorch.signature(each) for each in sizing),)

    def _compile(self, arguments: Sequence[object]) -> Linked:
        module, places = self._module, self._places
        bindings = importer.bindings_for(module, arguments, places)
        with Guards(bindings.sizes).recording() as guards:
            guards.typical = {name: max(value, _LARGE) for name, value in bindings.sizes.items()}
            imported = importer.import_graph(module, arguments, places, bindings, self._visible)
            device = imported.device
            library = PyTorch(device.index if device.type == "cuda" else None)
            on_failure = functools.partial(
                hand_to_pytorch, device=device, sizes=bindings.sizes, strict=self._options.strict
            )
            linker = ModelLinker(
                imported.model, library, guards, on_failure, self._options.cudagraphs
            )
        pattern = Pattern(library, imported.arrays, imported.numbers, guards.conditions)
        specs = {place: each.spec for place, each in imported.arrays.items()}
        run = linker.runner(pattern, specs, functools.partial(writes.is_read_after, module.graph))
        self._record.linker = linker
        # We need a guard of our own, since Dynamo checks neither addresses nor what a forward pass
        # saved.
        fits = pattern.test(list(pattern.arrays)) if pattern.symbols else None
        return Linked(with_hooks(run), graph_guard(arguments, places, pattern), fits=fits)
