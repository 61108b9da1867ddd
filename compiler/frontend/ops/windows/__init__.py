"""Pools, resampling and convolutions, and their gradients, on the ops of ir/ops/windows.py.

Along each axis, a band says which positions go into each result, and which results each position
went into. So a gradient is a window too: it gathers, and needs no scatter.
"""

from compiler.frontend.ops.windows.operators import WindowOps

__all__ = ["WindowOps"]
