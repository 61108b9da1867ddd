"""Adapters for NumPy, CuPy and PyTorch, whose arrays kernels read and write with no copy.

PyTorch and CuPy are imported only once the caller has passed one of their arrays.
"""

from __future__ import annotations

from compiler.runtime.arrays.cupy import CuPy
from compiler.runtime.arrays.library import Allocator, Array, Library, as_dtype
from compiler.runtime.arrays.numpy import NumPy
from compiler.runtime.arrays.pytorch import PyTorch

__all__ = ["Allocator", "Array", "CuPy", "Library", "NumPy", "PyTorch", "as_dtype", "library_of"]

_BY_MODULE: dict[str, type[Library]] = {each.name: each for each in (NumPy, CuPy, PyTorch)}


def library_of(kind: type) -> type[Library] | None:
    """The library whose array type `kind` is, or derives from."""
    for base in kind.__mro__:
        if base.__name__ in ("ndarray", "Tensor"):
            return _BY_MODULE.get(base.__module__.partition(".")[0])
    return None
