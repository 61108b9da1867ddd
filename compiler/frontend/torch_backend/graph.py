"""One of AOTAutograd's graphs as a function, which is compiled for each set of sizes it meets."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence

from torch import fx

from compiler.frontend.torch_backend import layouts, reading, regions, rewrites, summaries, symbols
from compiler.frontend.torch_backend.building import Builder
from compiler.frontend.torch_backend.steps import Run, assemble
from compiler.frontend.torch_backend.written import Written
from compiler.runtime.arrays import Array, PyTorch
from compiler.runtime.executor import remember, with_hooks, without_full_collections
from compiler.runtime.guards import CallGuard, graph_guard, never

# After so many, the few ops that depend on a changing size stay PyTorch's, and one plan serves all.
_FEW_SIZES = 3
_MOST_SIZES = 1024  # beyond this, the oldest plan is dropped


class CompiledGraph:
    def __init__(self, module: fx.GraphModule, role: str, visible: int | None, strict: bool):
        self._module, self._role, self._visible, self._strict = module, role, visible, strict
        # Tells AOTAutograd to pass one list. Its wrappers copy only an instance's attributes.
        self._boxed_call = True
        self._fixed = symbols.fixed_places(module)
        self._written = Written.of(module)
        self._builder: Builder | None = None
        self._known: dict[Hashable, tuple[CallGuard, Run]] = {}
        self._latest: tuple[CallGuard, Run] = (never, list)
        self._lock = threading.Lock()
        self._record = summaries.Record(role, module)

    def __call__(self, arguments: list[object]) -> list[object]:
        if self._written:
            self._written.separate(arguments)
        guard, run = self._latest
        if not guard(arguments):
            run = self._find(arguments)
        return run(arguments)

    def _find(self, arguments: Sequence[Array]) -> Run:
        with self._lock:
            signature = self._signature(arguments)
            if signature not in self._known:
                if len(self._known) == _FEW_SIZES and self._role == "inference":
                    minor = symbols.minor_symbols(self._module)
                    self._fixed = symbols.fixed_places(self._module, minor)
                    signature = self._signature(arguments)
                # Dynamo checks neither addresses nor what a forward pass saved.
                guard = graph_guard(arguments, sorted(self._fixed), PyTorch(None))
                with without_full_collections():
                    found = guard, with_hooks(self._compile(arguments))
                remember(self._known, signature, found, _MOST_SIZES)
            _, run = self._latest = self._known[signature]
        return run

    def _signature(self, arguments: Sequence[Array]) -> Hashable:
        fixed = (arguments[place] for place in sorted(self._fixed))
        return (*(each if isinstance(each, int) else PyTorch.signature(each) for each in fixed),)

    def _compile(self, arguments: Sequence[object]) -> Run:
        program = reading.read(self._module, arguments, self._fixed, self._visible)
        rewrites.rewrite(program)
        layouts.arrange(program)
        steps = regions.cut(program)
        self._builder = self._builder or Builder(program.device, self._strict)
        built = self._builder.build([each for each in steps if isinstance(each, regions.Region)])
        self._record.update(steps, built)
        return assemble(program, steps, built)
