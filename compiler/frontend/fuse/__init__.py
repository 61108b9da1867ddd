"""`@fuse`: compiles a plain function over arrays and numbers."""

from compiler.frontend.fuse.function import Fused, fuse
from compiler.frontend.fuse.tracing import stand_in_for, trace

__all__ = ["Fused", "fuse", "stand_in_for", "trace"]
