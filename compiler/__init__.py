"""fusetune's compiler: fuses tensor programs into GPU kernels. `__all__` is all that is public."""

from compiler.errors import FusionError
from compiler.frontend.declarations import compute_tensor_descriptor
from compiler.frontend.definition import FusionDefinition
from compiler.frontend.fuse import fuse
from compiler.frontend.handles import CacheOp, LoadStoreOpType, TensorView, Val
from compiler.frontend.sched import SchedulerType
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
    "LoadStoreOpType",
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
]
