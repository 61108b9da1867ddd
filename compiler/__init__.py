"""fusetune's compiler: fuses tensor programs into GPU kernels. `__all__` is all that is public."""

from typing import TYPE_CHECKING

from compiler import pytorch_utils
from compiler.errors import FusionError
from compiler.frontend.fuse import fuse
from compiler.frontend.missing import no_attribute
from compiler.frontend.nvfuser.declarations import compute_tensor_descriptor
from compiler.frontend.nvfuser.definition import FusionDefinition
from compiler.frontend.nvfuser.handles import CacheOp, LoadStoreOpType, TensorView, Val
from compiler.frontend.nvfuser.lru import LRUCache, LruFusionCache
from compiler.frontend.nvfuser.sched import SchedulerType
from compiler.frontend.traced import ops
from compiler.ir.domain import IterDomain, ParallelType
from compiler.ir.dtypes import DataType
from compiler.ir.graph import MemoryType
from compiler.runtime.counters import counters

__version__ = "0.1.0"

__all__ = [
    "CacheOp",
    "DataType",
    "FusionDefinition",
    "FusionError",
    "IterDomain",
    "LRUCache",
    "LoadStoreOpType",
    "LruFusionCache",
    "MemoryType",
    "ParallelType",
    "SchedulerType",
    "TensorView",
    "Val",
    "__version__",
    "compute_tensor_descriptor",
    "counters",
    "fuse",
    "ops",
    "pytorch_utils",
    "version",
]


def version() -> str:
    return __version__


if not TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any name

    def __getattr__(name):
        no_attribute("nvfuser_direct", name, f"module 'compiler' has no attribute {name!r}")
