"""Lets a fused function call its array library's own functions and methods.

| module | job |
| --- | --- |
| `numpy_calls.py` | takes NumPy's and CuPy's calls, through their dispatch protocols |
| `numpy_ufuncs.py`, `numpy_math.py`, `numpy_shapes.py` | say what each of those does, in `ops` |
| `torch_calls.py` | takes PyTorch's calls |
| `aten.py` | follows each to its ATen ops, and lowers those by the backend's table |
| `modules.py` | takes the calls for which a library has no protocol, such as `np.zeros(n)` |
| `unsupported.py` | the error for any other, which names the nearest that works |
"""

from __future__ import annotations

from compiler.frontend.spellings.numpy_calls import NumPyCalls
from compiler.frontend.spellings.torch_calls import TorchCalls
from compiler.runtime.arrays import Library, PyTorch

__all__ = ["spellings_of"]


def spellings_of(library: Library) -> NumPyCalls | TorchCalls:
    return TorchCalls(library) if isinstance(library, PyTorch) else NumPyCalls(library)
