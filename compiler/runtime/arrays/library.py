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
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DTYPES, DataType, Number
from compiler.ir.graph import MAX_ALIGNMENT, Operation, span_of
from compiler.ir.reference import Values
from compiler.ir.strides import same_strides
from compiler.ir.tf32 import Tf32

Array: TypeAlias = Any  # of NumPy, CuPy or PyTorch, which share no type and need not be installed
Allocator: TypeAlias = Callable[[ArraySpec], Callable[[], Array]]

Shape: TypeAlias = tuple[int, ...]
_LINE = 8  # 16-bit elements in 16 bytes
_STEP = 64  # the elements by which K is padded, to fold a bias into a matmul
_import = functools.cache(importlib.import_module)


def as_dtype(dtype: object) -> DataType:
    """The `DataType` of a Python type or of any library's dtype. Raises an error if none."""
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
    def holding(cls, array: Array) -> Library:
        """The library on the device that holds an array. Raises if kernels cannot read it."""

    @staticmethod
    def is_wrapper(kind: type) -> bool:
        """Whether the arrays of a class have no memory of their own, and so no `signature`."""
        return False

    @staticmethod
    @abstractmethod
    def signature(array: Array) -> Hashable:
        """An array's part of the plan cache's key. It runs on warm calls, so it must be fast.

        It is a tuple, whose second and third items are the shape and the strides.
        """

    @abstractmethod
    def address_reader(self) -> Callable[[Array], int]:
        """A function that gives the address of an array's first element."""

    @abstractmethod
    def stream_reader(self) -> Callable[[], int]:
        """A function that gives the handle of the caller's current stream."""

    @abstractmethod
    def allocator(self, spec: ArraySpec) -> Callable[[], Array]:
        """A function that makes an uninitialized array with this dense layout."""

    def sized_allocator(self, dtype: DataType) -> Callable[[Shape, Shape], Array]:
        """A function that does what `allocator`'s does, for the shape and strides that it gets."""
        return lambda shape, strides: self.allocator(ArraySpec(dtype, shape, strides))()

    @abstractmethod
    def strides(self, array: Array) -> tuple[int, ...]:
        """An array's strides, in elements."""

    @abstractmethod
    def viewer(self) -> Callable[[Array, tuple[int, ...], tuple[int, ...], int], Array]:
        """A function that views an array's memory with any sizes, strides and offset."""

    @abstractmethod
    def copy(self, array: Array) -> Array:
        """A copy with the same strides and alignment, which the same kernels can therefore read."""

    @abstractmethod
    def extern(self, op: Operation) -> Callable[..., Sequence[Array]]:
        """A function from an extern op's shape and operands to its results, which are row-major."""

    @abstractmethod
    def convolver(self, op: Operation) -> Callable[[Array, Array], Array]:
        """A function from a convolution's images and filters to its result, in the op's layout."""

    @abstractmethod
    def permute(self, array: Array, dims: Sequence[int]) -> Array: ...

    @abstractmethod
    def expand(self, array: Array, shape: Sequence[int]) -> Array: ...

    def reshape(self, array: Array, shape: Sequence[int]) -> Array:
        return array.reshape(shape)

    @abstractmethod
    def draw_seed(self, shape: Shape = ()) -> Array:
        """A random int64 array, each of whose elements can seed a fusion's random ops.

        It comes from the library's own generator, so the user's seed reproduces it. It is drawn on
        the device, so each replay of a CUDA graph gets another.
        """

    @abstractmethod
    def claim_for_writing(self, array: Array) -> None:
        """Does the library's checks and bookkeeping before an array is updated in place."""

    @staticmethod
    @abstractmethod
    def report_zero_divisor() -> None:
        """Raises or warns, as this library does when an integer is divided by zero."""

    @abstractmethod
    def download(self, array: Array) -> Values:
        """A copy of an array as a NumPy array."""

    @abstractmethod
    def upload(self, values: Values) -> Array:
        """NumPy's values as an array of this library. On the CPU, the two may share memory."""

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
        """Waits for all the work on its GPU, if it has one."""

    @abstractmethod
    def matmul(self, a: Array, b: Array, bias: Array | None, out: Array) -> None:
        """Writes `a @ b + bias` to a row-major `out`. With a bias, `b` is 2-d.

        The bias is one row, or else `out` itself. `out` may be float32 for 16-bit operands, which
        then have the same batch axes and no bias.
        """

    def scaled_matmul(
        self, a: Array, b: Array, of_a: Array, of_b: Array, bias: Array, is_fast: bool, out: Array
    ) -> None:
        """Writes a matmul of 8-bit floats to `out`. On a GPU, only PyTorch has those."""
        operands = (each if each is None else each.detach() for each in (a, b, of_a, of_b, bias))
        self.module._scaled_mm(*operands, None, out.dtype, is_fast, out=out)

    def matmul_in_pieces(self, a: Array, b: Array, bias: Array | None, out: Array) -> None:
        """Does a `matmul` of 16-bit matrices whose N or K is unaligned, as several aligned ones."""
        (k, n), join = b.shape, self.module.concatenate
        if not (k % _LINE or n % _LINE):  # as a size that varies may be in this call
            self.matmul(a, b, bias, out)
            return
        if even := k % _LINE and k - k % _LINE:  # K's short tail first, so the bulk rounds once
            self.matmul(a[:, even:], b[even:], bias, out)
            self.matmul(a[:, :even], b[:even], out, out)
            return
        if bias is not None:  # fold it into K, or PyTorch would first copy it to every row
            dtype = as_dtype(a.dtype)
            one, zero = self.filled(1, dtype), self.filled(0, dtype)
            a = join([a, self.expand(one, (len(a), _STEP))], 1)
            b = join([b.T, bias[:, None], self.expand(zero, (n, _STEP - 1))], 1).T
        for edge in (slice(_LINE), slice(-_LINE, None)):
            self.matmul(a, b[:, edge], None, out[:, edge])
        # Rows of `out` that are `period` apart have the same misalignment, so from their first
        # aligned column on they form a matrix with an aligned stride.
        period = _LINE // math.gcd(n, _LINE)
        for row in range(period):
            first = -row * n % _LINE
            rows, columns = slice(row, None, period), slice(first, n - (n - first) % _LINE)
            self.matmul(a[rows], b[:, columns], None, out[rows, columns])

    def attend(
        self,
        query: Array,
        key: Array,
        value: Array,
        is_causal: bool,
        scale: float,
        backend: str,
        strides: Shape,
        output: ArraySpec,
    ) -> Array:
        """Attention's result with these strides, viewed as `output`. Operands have four axes."""
        result = self._attended(query, key, value, is_causal, scale, backend)
        if not same_strides(result.shape, self.strides(result), strides):
            found, result = result, self.allocator(output)()
            self.viewer()(result, tuple(found.shape), strides, 0)[...] = found
        return self.viewer()(result, output.shape, output.strides, 0)

    def _attended(
        self, query: Array, key: Array, value: Array, is_causal: bool, scale: float, backend: str
    ) -> Array:
        """Only PyTorch has kernels for it, so this stores the scores."""
        xp, (q, k, v) = self.module, (self.cast(t, DataType.Float) for t in (query, key, value))
        scores = q @ k.swapaxes(2, 3) * scale
        if is_causal:
            scores = xp.where(xp.tri(*scores.shape[2:], dtype=bool), scores, -math.inf)
        terms = xp.exp(scores - scores.max(3, keepdims=True))
        return self.cast(terms @ v / terms.sum(3, keepdims=True), as_dtype(query.dtype))

    def check_divisor(self, number: Number) -> None:
        """Reports a zero divisor if `number`, which an integer tensor is divided by, is zero."""
        if not number:
            self.report_zero_divisor()

    def byte_range(self, array: Array) -> tuple[int, int]:
        """Where an array's memory starts and ends, from the address of its first element."""
        low, high = span_of(array.shape, self.strides(array))
        return (low * array.itemsize, high * array.itemsize) if 0 not in array.shape else (0, 0)

    @property
    def array_class(self) -> type:
        kind: type = self.module.ndarray
        return kind

    def mode_reader(self) -> Callable[[Sequence[object]], Hashable]:
        """A function from a call's arguments to the thread's mode, such as autocast.

        The mode is part of the plan cache's key. The function raises in a mode that kernels
        cannot simply be launched in, as under a tracer.
        """
        return lambda arguments: None

    def mode_tests(self, arguments: Sequence[object]) -> tuple[list[str], dict[str, object]]:
        """A guard's Python expressions that test for the current mode, and the names they use.

        They need only cover what `layout_check` does not.
        """
        return [], {}

    def settings_reader(self) -> Callable[[], Hashable]:
        """A function that gives all that decides which kernels this library's own calls launch."""
        return tuple

    def observer_reader(self) -> Callable[[], bool]:
        """A function that says whether a mode of this thread wants to see the library's calls."""
        return bool

    def why_no_pools(self) -> str | None:
        """Why this library's allocator cannot set memory aside for CUDA graphs, or None."""
        return None

    def tracks_gradients(self) -> bool:
        return False

    def is_deterministic(self) -> bool:
        """Whether the user has asked this library for the same bits on every run."""
        return False

    def autocast_dtype(self) -> DataType | None:
        """The dtype that autocast gives a matmul's operands, or None if it is off."""
        return None

    def layout_check(
        self, arrays: Sequence[Array], vary: Sequence[bool]
    ) -> Callable[..., bool] | None:
        """A fast test that other arrays have these arrays' signatures, apart from alignment.

        It passes over the sizes and strides of those that `vary`. It is None if the library has
        nothing faster than `signature`.
        """
        return None

    def allows_tf32(self) -> Tf32:
        """Where the user lets this library round float32 operands to 11 bits."""
        asked = self._asks_for_tf32()
        return asked if asked and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0" else Tf32.NOWHERE

    def _asks_for_tf32(self) -> Tf32:
        return Tf32.NOWHERE

    def describe(self, array: Array) -> ArraySpec:
        dtype, strides = as_dtype(array.dtype), self.strides(array)
        alignment = math.gcd(self.address_reader()(array), MAX_ALIGNMENT)
        if 0 not in array.shape and alignment % dtype.itemsize:
            raise InputError("this array is not aligned to its elements: copy it")
        return ArraySpec(dtype, tuple(array.shape), strides, alignment)
