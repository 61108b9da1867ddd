"""Keeps other threads from waiting for the whole GPU while we capture a library call.

CUDA refuses such a wait while any stream is being captured, whichever thread does that. The user
did not ask for our capture, so PyTorch's waits are made to pass through a gate that we can close.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType

_WAITS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")  # in torch._C
_gate = threading.RLock()
_waiting: list[None] = []  # an item for each thread that is waiting for a GPU


@contextmanager
def without_waits() -> Iterator[bool]:
    """Closes the gate within the block. It gives False if a thread is waiting already."""
    with _gate:
        yield not _waiting


@functools.cache
def gate_waits(torch: ModuleType) -> None:
    """Makes `torch.cuda.synchronize()` wait until no capture of ours is under way."""

    def gated(wait: Callable[..., None], *arguments: object) -> None:
        with _gate:
            _waiting.append(None)
        try:
            wait(*arguments)
        finally:
            _waiting.pop()

    for name in _WAITS:
        setattr(torch._C, name, functools.partial(gated, getattr(torch._C, name)))
