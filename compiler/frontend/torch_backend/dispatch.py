"""Changes what the Python dispatcher runs for an op, while a graph is traced.

Only tracing enables that dispatcher. It sees an op after autocast and before autograd, wherever the
op is called from, and so can decide what is differentiated.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from compiler.nested import Nested

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BEFORE_AUTOGRAD = (COMPOSITE, torch._C.DispatchKey.Autograd)


@contextmanager
def traced_by(op: Nested, function: Callable[..., Nested] | None) -> Iterator[None]:
    """Has an ATen overload traced by a function, or with None as itself, within this block."""
    before = op.py_kernels
    try:
        op.py_kernels = {key: own for key, own in before.items() if key not in _BEFORE_AUTOGRAD}
        op.py_kernels |= {COMPOSITE: function} if function else {}
        op._dispatch_cache.clear()
        yield
    finally:
        op.py_kernels = before
        op._dispatch_cache.clear()
