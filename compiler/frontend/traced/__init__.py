"""What a `fuse` function computes with: stand-ins for arrays, and `ops` with PyTorch's rules.

| module | job |
| --- | --- |
| `stand_in.py` | the stand-in, with Python's operators |
| `operators.py` | `ops` |
| `indexing.py` | `x[...]`, to read and to assign |
| `writes.py` | a write in place, which may go through views |
| `shapes.py` | helpers for formulas on stand-ins whose sizes are known |
| `context.py` | what one trace knows beside its graph |
"""

from compiler.frontend.traced import indexing, writes
from compiler.frontend.traced.context import TRACE, Trace
from compiler.frontend.traced.operators import TorchOperators, ops
from compiler.frontend.traced.stand_in import Traced

__all__ = ["TRACE", "TorchOperators", "Trace", "Traced", "indexing", "ops", "writes"]
