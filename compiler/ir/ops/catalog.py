"""Every registered op, by its name. Importing a family's module registers its ops."""

from compiler.ir.ops import (  # noqa: F401
    extern,
    indexing,
    matmuls,
    pointwise,
    reductions,
    sources,
    structural,
    views,
)
from compiler.ir.ops.record import OPS

__all__ = ["OPS"]
