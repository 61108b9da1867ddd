"""`torch.compile(model, backend="fusetune")`. Importing this registers it, as an install does."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence

import torch
import torch._dynamo

from compiler.errors import InputError
from compiler.frontend.torch_backend.graph import CompiledGraph
from compiler.frontend.torch_backend.summaries import forget, summary
from compiler.frontend.torch_backend.tracing import trace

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
    """
    others = dict(options or {})
    strict = others.pop("strict", False)
    if others or not isinstance(strict, bool):
        raise InputError(f'fusetune has one option, {{"strict": True}}, and got {options}')
    if mode is not None:
        warnings.warn(f"fusetune has no modes, and ignores {mode!r}", stacklevel=1)
    return trace(module, inputs, functools.partial(CompiledGraph, strict=strict))


vars(backend)["reset"] = forget  # which `torch.compiler.reset()` calls

# Dynamo registers an entry point itself once it has imported this, and refuses a name twice.
if _NAME not in torch.compiler.list_backends():
    torch._dynamo.register_backend(backend, _NAME)
