"""What the runtime needs of an array library."""

from __future__ import annotations

import functools
import importlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, TypeAlias

import numpy as np

from compiler.errors import ArgumentTypeError, DTypeError, InputError
from compiler.ir.dtypes import DTYPES, DataType, Number
from compiler.ir.graph import MAX_ALIGNMENT
from compiler.ir.reference import Values
from compiler.passes.concretize import ArraySpec

Array: TypeAlias = Any  # of NumPy, CuPy or PyTorch, which share no type and need not be installed
Allocator: TypeAlias = Callable[[ArraySpec], Callable[[], Array]]

_import = functools.cache(importlib.import_module)


def as_dtype(dtype: object) -> DataType:
    if dtype is None or isinstance(dtype, Number):
        raise ArgumentTypeError(f"expected a dtype, not {dtype}")
    if isinstance(dtype, type):
        dtype = np.dtype(dtype)  # `float` is float64
    if known := DataType.named(dtype):
        return known
    supported = ", ".join(each.value for each in DTYPES)
    raise DTypeError(f"the dtype {dtype} is not supported: use one of {supported}")


@dataclass(frozen=True)
class Library(ABC):
    """One library's arrays, on the CPU or on one GPU."""

    name: ClassVar[str]
    gpu: int | None

    def __str__(self) -> str:
        return f"{self.name} on {'the CPU' if self.gpu is None else f'cuda:{self.gpu}'}"

    @property
    def module(self) -> ModuleType:
        return _import(self.name)

    @classmethod
    @abstractmethod
    def holding(cls, array: Array) -> Library: ...

    @staticmethod
    @abstractmethod
    def signature(array: Array) -> Hashable:
        """Tells apart any two arrays that need different plans. It runs on warm calls."""

    @abstractmethod
    def address_reader(self) -> Callable[[Array], int]: ...

    @abstractmethod
    def stream_reader(self) -> Callable[[], int]:
        """Gives the caller's current stream."""

    @abstractmethod
    def allocator(self, spec: ArraySpec) -> Callable[[], Array]:
        """Makes uninitialized arrays of a dense layout."""

    @abstractmethod
    def strides(self, array: Array) -> tuple[int, ...]: ...

    @abstractmethod
    def permute(self, array: Array, dims: Sequence[int]) -> Array: ...

    @abstractmethod
    def expand(self, array: Array, shape: Sequence[int]) -> Array: ...

    @abstractmethod
    def draw_seed(self) -> Array:
        """A random 0-d int64 array, from the generator that this library's users seed."""

    @abstractmethod
    def claim_for_writing(self, array: Array) -> None:
        """Called before an array is updated in place."""

    @staticmethod
    @abstractmethod
    def report_zero_divisor() -> None:
        """Raises or warns, as this library does when an integer is divided by zero."""

    @abstractmethod
    def download(self, array: Array) -> Values:
        """A NumPy copy."""

    @abstractmethod
    def upload(self, values: Values) -> Array:
        """A contiguous array. On the CPU it may share memory with `values`."""

    @abstractmethod
    def cast(self, array: Array, dtype: DataType) -> Array: ...

    @abstractmethod
    def strided(self, flat: Array, spec: ArraySpec, offset: int) -> Array:
        """A view of a 1-d array, whose first element is at `offset`."""

    @abstractmethod
    def filled(self, number: Number, dtype: DataType) -> Array:
        """A 0-d array, made with no copy to a GPU."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all the work on its GPU, if it has one."""

    @abstractmethod
    def matmul(self, a: Array, b: Array, bias: Array | None, out: Array) -> None:
        """Writes `a @ b + bias` to a row-major `out`. With a bias, `b` is 2-d.

        `out` may be float32 for 16-bit operands, which then have the same batch axes and no bias.
        """

    @property
    def array_class(self) -> type:
        kind: type = self.module.ndarray
        return kind

    def mode_reader(self) -> Callable[[Sequence[object]], Hashable]:
        """Gives what the thread has switched on that changes a call, or raises if none can run."""
        return lambda arguments: None

    def mode_tests(self, arguments: Sequence[object]) -> tuple[list[str], dict[str, object]]:
        """Python that tells, beside `layout_check`, that the mode is as now; and what it names."""
        return [], {}

    def tracks_gradients(self) -> bool:
        return False

    def autocast_dtype(self) -> DataType | None:
        """What autocast makes of a matmul's operands, if it is on."""
        return None

    def layout_check(self, arrays: Sequence[Array]) -> Callable[..., bool] | None:
        """Any quicker way to see that others have these arrays' signatures, but for alignment."""
        return None

    def allows_tf32(self) -> bool:
        """Whether the user lets this library round a float32 matmul's operands to 11 bits."""
        return self._asks_for_tf32() and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"

    def _asks_for_tf32(self) -> bool:
        return False

    def describe(self, array: Array) -> ArraySpec:
        dtype, strides = as_dtype(array.dtype), self.strides(array)
        alignment = math.gcd(self.address_reader()(array), MAX_ALIGNMENT)
        if 0 not in array.shape and alignment % dtype.itemsize:
            raise InputError("this array is not aligned to its elements: copy it")
        return ArraySpec(dtype, tuple(array.shape), strides, alignment)
