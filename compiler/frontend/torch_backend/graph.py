"""One of AOTAutograd's graphs as a function, which is compiled for each set of sizes it meets."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import fx

from compiler.frontend.torch_backend import layouts, reading, regions, rewrites, summaries
from compiler.frontend.torch_backend.building import Builder
from compiler.frontend.torch_backend.steps import Run, assemble
from compiler.ir.graph import MAX_ALIGNMENT
from compiler.runtime.executor import remember, without_full_collections
from compiler.runtime.libraries import Array, PyTorch
from compiler.runtime.repeat import Recognizer, never
from compiler.runtime.straight_line import define


class CompiledGraph:
    def __init__(self, module: fx.GraphModule, role: str, visible: int | None, strict: bool):
        self._module, self._role, self._visible, self._strict = module, role, visible, strict
        # Tells AOTAutograd to pass one list. Its wrappers copy only an instance's attributes.
        self._boxed_call = True
        self._sizing = reading.sizing_places(module)
        self._builder: Builder | None = None
        self._known: dict[Hashable, tuple[Recognizer, Run]] = {}
        self._latest: tuple[Recognizer, Run] = (never, list)
        self._lock = threading.Lock()
        self._record = summaries.Record(role)

    def __call__(self, arguments: list[object]) -> list[object]:
        is_repeat, run = self._latest
        if not is_repeat(arguments):
            run = self._find(arguments)
        return run(arguments)

    def _find(self, arguments: Sequence[Array]) -> Run:
        sizes = (arguments[place] for place in self._sizing)
        signature: Hashable = (*map(_signature, arguments), *sizes)
        with self._lock:
            if signature not in self._known:
                with without_full_collections():
                    run = self._compile(arguments)
                remember(self._known, signature, (_recognizer(arguments, self._sizing), run))
            _, run = self._latest = self._known[signature]
        return run

    def _compile(self, arguments: Sequence[object]) -> Run:
        program = reading.read(self._module, arguments, self._sizing, self._visible)
        rewrites.rewrite(program)
        layouts.arrange(program)
        steps = regions.cut(program)
        self._builder = self._builder or Builder(program.device, self._strict)
        built = self._builder.build([each for each in steps if isinstance(each, regions.Region)])
        self._record.update(steps, built)
        return assemble(program, steps, built)


def _signature(argument: Array) -> Hashable:
    return PyTorch.signature(argument) if reading.is_plain(argument) else str(type(argument))


def _recognizer(arguments: Sequence[Array], sizing: set[int]) -> Recognizer:
    """Dynamo has checked much of this, but neither addresses nor what a forward pass saved."""
    tensors = {f"a{n}": each for n, each in enumerate(arguments) if reading.is_plain(each)}
    same: Callable[..., bool] | None = PyTorch(None).layout_check(list(tensors.values()))
    if same is None or not arguments:
        return never
    rests = {name: each.data_ptr() % MAX_ALIGNMENT for name, each in tensors.items()}
    aligned = [f"address({name})" for name, rest in rests.items() if not rest]
    tests = [f"same({', '.join(tensors)})", *(f"a{n} == {arguments[n]}" for n in sorted(sizing))]
    # In runs, since Python's compiler recurses through a long expression.
    runs = (" | ".join(aligned[start : start + 32]) for start in range(0, len(aligned), 32))
    tests += [f"not ({each}) % {MAX_ALIGNMENT}" for each in runs]
    tests += [f"address({name}) % {MAX_ALIGNMENT} == {n}" for name, n in rests.items() if n]
    lines = [
        f"{', '.join(f'a{place}' for place in range(len(arguments)))}, = arguments",
        f"return {' and '.join(tests)}",
    ]
    return define("arguments", lines, {"same": same, "address": torch.Tensor.data_ptr})
