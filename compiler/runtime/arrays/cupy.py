"""CuPy's arrays, which have most of NumPy's interface."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager

import numpy as np

from compiler.errors import DTypeError
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.ir.reference import Values
from compiler.ir.tf32 import Tf32
from compiler.runtime.arrays.library import Array, Library
from compiler.runtime.arrays.numpy import NumPy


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

    def _view(
        self, base: Array, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> Array:
        size = base.itemsize
        steps = tuple(each * size for each in strides)
        return self.module.ndarray(shape, base.dtype, base.data + offset * size, steps)

    def _on_its_device(self) -> AbstractContextManager[object]:
        device: AbstractContextManager[object] = self.module.cuda.Device(self.gpu)
        return device

    def matmul_in_pieces(self, a: Array, b: Array, bias: Array | None, out: Array) -> None:
        with self._on_its_device():
            super().matmul_in_pieces(a, b, bias, out)

    def draw_seed(self, shape: tuple[int, ...] = ()) -> Array:
        with self._on_its_device():
            # The seed is a random float's bits. `randint` would wait for the GPU, to see whether it
            # must draw again.
            return self.module.random.random_sample((*shape, 1)).view(np.int64).reshape(shape)

    def claim_for_writing(self, array: Array) -> None:
        pass

    def _asks_for_tf32(self) -> Tf32:
        return Tf32.NOWHERE if os.environ.get("CUPY_TF32", "0") in ("", "0") else Tf32.EVERYWHERE

    def download(self, array: Array) -> Values:
        return np.asarray(array.get())

    def synchronize(self) -> None:
        self.module.cuda.Device(self.gpu).synchronize()

    def matmul(self, a: Array, b: Array, bias: Array | None, out: Array) -> None:
        with self._on_its_device():
            if bias is out:
                out += a @ b
                return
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
