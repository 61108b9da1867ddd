"""The array libraries that callers use. Arrays are read in place, and results are their kind.

PyTorch and CuPy are imported only once the caller has passed one of their arrays.
"""

from __future__ import annotations

import functools
import importlib
import math
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, TypeAlias

import numpy as np

from compiler.errors import ArgumentTypeError, DTypeError, InputError, PlacementError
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

    @abstractmethod
    def download(self, array: Array) -> Values:
        """A NumPy copy."""

    @abstractmethod
    def product(self, a: Array, b: Array, bias: Array | None, out: Array) -> None:
        """Writes `a @ b + bias` to a row-major `out`. With a bias, `b` is 2-d.

        `out` may be float32 for 16-bit operands, which then have the same batch axes and no bias.
        """

    def filled(self, number: Number, dtype: DataType) -> Array:
        """A 0-d array, made with no copy to a GPU."""
        array = self.allocator(ArraySpec(dtype, (), ()))()
        (array.fill_ if isinstance(self, PyTorch) else array.fill)(number)
        return array

    def layout_check(self, arrays: Sequence[Array]) -> Callable[..., bool] | None:
        """Any quicker way to see that others have these arrays' signatures, but for alignment."""
        return None

    def allows_tf32(self) -> bool:
        """Whether the user lets this library round a float32 product's operands to 11 bits."""
        return False

    def describe(self, array: Array) -> ArraySpec:
        dtype, strides = as_dtype(array.dtype), self.strides(array)
        address = self.address_reader()(array)
        alignment = math.gcd(address, MAX_ALIGNMENT)
        if 0 not in array.shape and (address == 0 or alignment % dtype.itemsize):
            raise InputError("this array has no memory, or is not aligned to its elements: copy it")
        return ArraySpec(dtype, tuple(array.shape), strides, alignment)


class NumPy(Library):
    name = "numpy"

    @classmethod
    def holding(cls, array: Array) -> Library:
        if hasattr(array, "mask"):
            raise InputError("a masked array's mask would be ignored: pass its filled() values")
        return cls(None)

    @staticmethod
    def signature(array: Array) -> Hashable:
        return array.__class__, array.shape, array.strides, array.dtype, array.ctypes.data % 16

    def address_reader(self) -> Callable[[Array], int]:
        return operator.attrgetter("ctypes.data")

    def stream_reader(self) -> Callable[[], int]:
        return lambda: 0

    def allocator(self, spec: ArraySpec) -> Callable[[], Array]:
        order = sorted(range(len(spec.shape)), key=lambda n: (-spec.strides[n], spec.shape[n] == 1))
        shape = tuple(spec.shape[axis] for axis in order)
        empty = functools.partial(self.module.empty, shape, spec.dtype.numpy)
        if order == sorted(order):
            return empty
        back = tuple(order.index(axis) for axis in range(len(order)))
        return lambda: empty().transpose(back)

    def strides(self, array: Array) -> tuple[int, ...]:
        if any(stride % array.itemsize for stride in array.strides):
            raise InputError("this array's strides are not whole elements: copy it")
        return tuple(stride // array.itemsize for stride in array.strides)

    def permute(self, array: Array, dims: Sequence[int]) -> Array:
        return array.transpose(dims)

    def expand(self, array: Array, shape: Sequence[int]) -> Array:
        return self.module.broadcast_to(array, shape)

    def draw_seed(self) -> Array:
        return np.array(np.random.randint(2**63, dtype=np.int64))

    def claim_for_writing(self, array: Array) -> None:
        if not array.flags.writeable:
            raise InputError("an array that is updated in place is read-only: pass a copy")

    def download(self, array: Array) -> Values:
        return np.array(array)

    def product(self, a: Array, b: Array, bias: Array | None, out: Array) -> None:
        if a.dtype.kind not in "iu" and a.itemsize == 2:  # NumPy has no fast 16-bit product
            a, b = a.astype(np.float32), b.astype(np.float32)
        with np.errstate(all="ignore"):
            out[...] = a @ b if bias is None else a @ b + bias.astype(a.dtype)


class CuPy(NumPy):
    name = "cupy"

    @classmethod
    def holding(cls, array: Array) -> Library:
        return cls(array.device.id)

    @staticmethod
    def signature(array: Array) -> Hashable:
        memory = array.data
        return memory.device_id, array.shape, array.strides, array.dtype, memory.ptr % 16

    def address_reader(self) -> Callable[[Array], int]:
        return operator.attrgetter("data.ptr")

    def stream_reader(self) -> Callable[[], int]:
        current_stream, gpu = self.module.cuda.get_current_stream, self.gpu
        return lambda: int(current_stream(gpu).ptr)

    def allocator(self, spec: ArraySpec) -> Callable[[], Array]:
        if spec.dtype.is_float8:
            raise DTypeError(f"CuPy cannot hold {spec.dtype.value}: pass PyTorch's tensors")
        allocate, cuda, gpu = super().allocator(spec), self.module.cuda, self.gpu

        def allocate_on_gpu() -> Array:
            with cuda.Device(gpu):
                return allocate()

        return allocate if cuda.runtime.getDeviceCount() == 1 else allocate_on_gpu

    def draw_seed(self) -> Array:
        with self.module.cuda.Device(self.gpu):
            return self.module.random.randint(0, 2**31 - 1, 2, np.int32).view(np.int64).reshape(())

    def claim_for_writing(self, array: Array) -> None:
        pass

    def allows_tf32(self) -> bool:
        return os.environ.get("CUPY_TF32", "0") not in ("", "0")

    def download(self, array: Array) -> Values:
        return np.asarray(array.get())

    def product(self, a: Array, b: Array, bias: Array | None, out: Array) -> None:
        with self.module.cuda.Device(self.gpu):
            if a.ndim > 2 and b.ndim == 2:
                rows = math.prod(out.shape[:-1])
                a, out = a.reshape(rows, len(b)), out.reshape(rows, b.shape[1])
            is_batched = max(a.ndim, b.ndim) > 2
            # CuPy can neither widen a result nor batch bfloat16.
            if out.dtype != a.dtype or (is_batched and out.dtype == DataType.BFloat16.numpy):
                out[...] = a.astype(np.float32) @ b.astype(np.float32)
            else:
                self.module.matmul(a, b, out=out)
            if bias is not None:
                out += bias


class PyTorch(Library):
    name = "torch"

    @classmethod
    def holding(cls, array: Array) -> Library:
        if array.device.type not in ("cpu", "cuda"):
            raise PlacementError(f"tensors on {array.device} are not supported: use cpu or cuda")
        if str(array.layout) != "torch.strided" or array.is_nested:
            raise InputError("sparse and nested tensors are not supported: make this one dense")
        if array.is_neg():
            raise InputError("this tensor's negation is still pending: pass its resolve_neg()")
        if array.is_conj():
            raise InputError("this tensor's conjugation is still pending: pass its resolve_conj()")
        return cls(array.device.index if array.is_cuda else None)

    @staticmethod
    def signature(array: Array) -> Hashable:
        alignment, is_pending = array.data_ptr() % 16, array.is_neg() or array.is_conj()
        return array.shape, array.stride(), array.dtype, array.device, alignment, is_pending

    def layout_check(self, arrays: Sequence[Array]) -> Callable[..., bool] | None:
        try:  # what torch.compile guards its graphs with, which a later PyTorch may drop
            guards = self.module._C._dynamo.guards.TensorGuards(
                *arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None
            )
        except (AttributeError, TypeError):
            return None
        check: Callable[..., bool] = guards.check
        return check

    @property
    def device(self) -> object:
        return self.module.device("cpu" if self.gpu is None else f"cuda:{self.gpu}")

    def address_reader(self) -> Callable[[Array], int]:
        read: Callable[[Array], int] = self.module.Tensor.data_ptr
        return read

    def stream_reader(self) -> Callable[[], int]:
        if self.gpu is None:
            return lambda: 0
        # What Triton and Inductor use. The public call builds an object, at ten times the cost.
        return functools.partial(self.module._C._cuda_getCurrentRawStream, self.gpu)

    def allocator(self, spec: ArraySpec) -> Callable[[], Array]:
        torch = self.module
        dtype = getattr(torch, spec.dtype.value)
        shape, strides, gpu = tuple(map(int, spec.shape)), tuple(map(int, spec.strides)), self.gpu
        anywhere = functools.partial(
            torch.empty_strided, shape, strides, dtype=dtype, device=self.device
        )
        if gpu is None:
            return anywhere
        # What Inductor uses, at half the cost. It allocates on whichever GPU is current.
        here = functools.partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, dtype)
        if torch.cuda.device_count() == 1:
            return here
        current = torch._C._cuda_getDevice
        return lambda: here() if current() == gpu else anywhere()

    def viewer(self) -> Callable[..., Array]:
        """Takes a tensor, sizes, strides and an offset from its start. Inductor uses it too."""
        view: Callable[..., Array] = self.module._C._dynamo.guards._reinterpret_tensor
        return view

    def allows_tf32(self) -> bool:
        settings = self.module.backends.cuda.matmul
        # Reading the older setting is an error once the newer one, of PyTorch 2.9, has been used.
        precision = getattr(settings, "fp32_precision", None)
        return self.gpu is not None and (precision == "tf32" if precision else settings.allow_tf32)

    def strides(self, array: Array) -> tuple[int, ...]:
        return tuple(array.stride())

    def permute(self, array: Array, dims: Sequence[int]) -> Array:
        return array.permute(dims)

    def expand(self, array: Array, shape: Sequence[int]) -> Array:
        return array.expand(shape)

    def draw_seed(self) -> Array:
        # Drawn on the device, so that each replay of a CUDA graph gets a new one.
        return self.module.randint(2**63 - 1, (), dtype=self.module.int64, device=self.device)

    def claim_for_writing(self, array: Array) -> None:
        if not array.is_inference():
            self.module.autograd.graph.increment_version(array)  # autograd may have saved it

    def download(self, array: Array) -> Values:
        dtype = as_dtype(array.dtype)
        widened = array.detach().cpu().to(getattr(self.module, dtype.widened.value))
        return np.asarray(widened.numpy().astype(dtype.numpy))

    def product(self, a: Array, b: Array, bias: Array | None, out: Array) -> None:
        torch = self.module
        # No fusion records gradients. With `out=`, autocast leaves the dtype alone.
        if torch.is_grad_enabled():
            a, b = a.detach() if a.requires_grad else a, b.detach() if b.requires_grad else b
            bias = None if bias is None else bias.detach()
        if bias is not None and a.ndim == 2:
            torch.addmm(bias, a, b, out=out)
        elif bias is not None:
            rows = math.prod(out.shape[:-1])
            torch.addmm(bias, a.reshape(rows, len(b)), b, out=out.view(rows, len(bias)))
        elif out.dtype != a.dtype and self.gpu is None:
            torch.matmul(a.float(), b.float(), out=out)
        elif out.dtype != a.dtype:
            count = math.prod(out.shape[:-2])
            a, b, out = (each.reshape(count, *each.shape[-2:]) for each in (a, b, out))
            torch.bmm(a, b, out.dtype, out=out)
        elif a.ndim == b.ndim == 2:
            torch.mm(a, b, out=out)
        elif a.ndim == 1 and b.ndim == 2:  # for this, `matmul` would resize `out`
            torch.mv(b.T, a, out=out)
        else:
            torch.matmul(a, b, out=out)


LIBRARIES: dict[str, type[Library]] = {each.name: each for each in (NumPy, CuPy, PyTorch)}


def library_of(kind: type) -> type[Library] | None:
    """The library whose array type `kind` is, or derives from."""
    for base in kind.__mro__:
        if base.__name__ in ("ndarray", "Tensor"):
            return LIBRARIES.get(base.__module__.partition(".")[0])
    return None
