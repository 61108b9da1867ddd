"""`@fuse`: compiles a plain function over arrays and numbers."""

from compiler.frontend.fuse.function import Fused, fuse
from compiler.frontend.fuse.tracing import trace

__all__ = ["Fused", "fuse", "trace"]
