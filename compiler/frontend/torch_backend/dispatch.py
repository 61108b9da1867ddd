"""Changes what the Python dispatcher runs for an op, while a graph is traced.

Only tracing enables that dispatcher. It sees an op after autocast and before autograd, wherever the
op is called from, and so can decide what is differentiated.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from compiler.nested import Nested

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BEFORE_AUTOGRAD = (COMPOSITE, torch._C.DispatchKey.Autograd)


def traced_by(op: Nested, function: Callable[..., Nested] | None) -> AbstractContextManager[None]:
    """Has an ATen overload traced by a function, or with None as itself, within a block."""
    kept = {key: own for key, own in op.py_kernels.items() if key not in _BEFORE_AUTOGRAD}
    return _with_kernels(op, kept | ({COMPOSITE: function} if function else {}))


def shaped_by(op: Nested, function: Callable[..., Nested]) -> AbstractContextManager[None]:
    """Has a function make an ATen overload's fake results, within a block."""
    return _with_kernels(op, op.py_kernels | {torch._C.DispatchKey.Meta: function})


@contextmanager
def _with_kernels(op: Nested, kernels: Nested) -> Iterator[None]:
    before, op.py_kernels = op.py_kernels, kernels
    try:
        op._dispatch_cache.clear()
        yield
    finally:
        op.py_kernels = before
        op._dispatch_cache.clear()
