"""Runs fusions under PyTorch's autograd and its tracers. Importing this imports PyTorch.

| module | job |
| --- | --- |
| `calls.py` | turns a user's call into that of a pure function, with its copies and views |
| `pure_function.py` | runs a pure fusion, and derives its passes and its batched forms |
| `node.py` | the node that autograd records for it |
| `operator.py` | the op that stands for it in a tracer's graph, and its rules |
| `sizes.py` | goes between our formulas and PyTorch's symbolic ints |
"""

from compiler.runtime.autograd import operator
from compiler.runtime.autograd.calls import DifferentiableCall, call_under_a_tracer

__all__ = ["DifferentiableCall", "call_under_a_tracer", "operator"]
