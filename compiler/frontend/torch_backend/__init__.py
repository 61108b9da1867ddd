"""`torch.compile(model, backend="fusetune")`. Importing this registers it, as an install does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
import torch._dynamo
from torch._dynamo.aot_compile_types import SerializableCallable

from compiler.frontend.torch_backend import artifacts  # noqa: F401
from compiler.frontend.torch_backend.graph import CompiledGraph
from compiler.frontend.torch_backend.options import read_options
from compiler.frontend.torch_backend.summaries import Record, forget, summary
from compiler.frontend.torch_backend.trace_cache import traced_once
from compiler.frontend.torch_backend.tracing import trace
from compiler.frontend.torch_backend.unused_outputs import without_zero_gradients
from compiler.runtime.build.eviction import size_limit

__all__ = ["backend", "summary"]

_NAME = "fusetune"


def backend(
    module: torch.fx.GraphModule,
    inputs: Sequence[object],
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., object]:
    """Compiles one of Dynamo's graphs.

    PyTorch runs any fusion that fails to build. With `options={"strict": True}`, that is an error.
    `{"cudagraphs": False}` turns replay off. Inductor's modes and options are accepted too.
    """
    size_limit()  # or a bad setting would look like a failed build, and PyTorch would take over
    own, graphs = read_options(mode, options), list[Record]()

    def compile_graph(
        module: torch.fx.GraphModule, role: str, visible: int | None
    ) -> CompiledGraph:
        compiled = CompiledGraph(module, role, visible, own)
        graphs.append(compiled.record)
        return compiled

    compiled, reason = traced_once(
        module, inputs, own, lambda: trace(module, inputs, compile_graph)
    )
    for each in graphs:
        each.why_traced_anew = reason
    is_to_be_saved = isinstance(compiled, SerializableCallable)  # by `aot_compile`, as it is
    return compiled if is_to_be_saved else without_zero_gradients(module.graph, compiled)


vars(backend)["reset"] = forget  # which `torch.compiler.reset()` calls

# Dynamo registers an entry point itself once it has imported this, and refuses a name twice.
if _NAME not in torch.compiler.list_backends():
    torch._dynamo.register_backend(backend, _NAME)
