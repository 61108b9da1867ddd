"""Every registered op, by its name. Importing a family's module registers its ops."""

from compiler.ir.ops import (  # noqa: F401
    convolutions,
    custom_gradients,
    grouped,
    indexing,
    matmuls,
    pointwise,
    reductions,
    scaled,
    scans,
    scatters,
    sorts,
    sources,
    structural,
    views,
    windows,
)
from compiler.ir.ops.record import OPS

__all__ = ["OPS"]
