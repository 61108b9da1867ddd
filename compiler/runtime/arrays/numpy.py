"""NumPy's arrays, which run on the host."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from compiler.errors import InputError
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Operation, as_tensor
from compiler.ir.ops.convolutions import channels_last, convolve, has_channels_last, slides_of
from compiler.ir.ops.record import PortableExtern
from compiler.ir.reference import Values
from compiler.runtime.arrays.library import Array, Library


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

    def viewer(self) -> Callable[[Array, tuple[int, ...], tuple[int, ...], int], Array]:
        return self._view

    def _view(
        self, base: Array, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> Array:
        size, as_strided = base.itemsize, np.lib.stride_tricks.as_strided
        raw = base.view(f"V{size}")  # `as_strided` cannot describe every dtype of ml_dtypes
        first = as_strided(raw, (2,), (offset * size,))[1:]
        return as_strided(first, shape, [each * size for each in strides]).view(base.dtype)

    def copy(self, array: Array) -> Array:
        spec = self.describe(array)
        first, length = spec.room
        memory = self.allocator(ArraySpec(spec.dtype, (length,), (1,)))()
        copy = self._view(memory, spec.shape, spec.strides, first)
        with self._on_its_device():
            copy[...] = array
        return copy

    def extern(self, op: Operation) -> Callable[..., Sequence[Array]]:
        assert isinstance(op.kind, PortableExtern)
        compute, module = op.kind.in_numpy, self.module

        def run(shape: tuple[int, ...], *operands: Array) -> Sequence[Array]:
            with self._on_its_device():
                results = compute(module, op, shape, *operands)
                return [*map(module.ascontiguousarray, results if op.outputs[1:] else [results])]

        return run

    def convolver(self, op: Operation) -> Callable[[Array, Array], Array]:
        result, slides = as_tensor(op.output), slides_of(op.amounts)
        order = channels_last(result.rank) if has_channels_last(result) else range(result.rank)
        dtype, back = result.dtype, np.argsort(order).tolist()

        def run(*operands: Array) -> Array:
            with self._on_its_device(), np.errstate(all="ignore"):
                images, filters = (each.astype(dtype.widened.numpy) for each in operands)
                total = convolve(self.module, images, filters, slides).transpose(*order)
                return total.astype(dtype.numpy, order="C").transpose(*back)

        return run

    def _on_its_device(self) -> AbstractContextManager[object]:
        return nullcontext()

    def permute(self, array: Array, dims: Sequence[int]) -> Array:
        return array.transpose(dims)

    def expand(self, array: Array, shape: Sequence[int]) -> Array:
        return self.module.broadcast_to(array, shape)

    def draw_seed(self, shape: tuple[int, ...] = ()) -> Array:
        return np.random.randint(2**63, size=shape, dtype=np.int64)

    def claim_for_writing(self, array: Array) -> None:
        if not array.flags.writeable:
            raise InputError("an array that is updated in place is read-only: pass a copy")

    @staticmethod
    def report_zero_divisor() -> None:
        np.floor_divide(1, 0)  # which warns, raises or does nothing, as `np.errstate` says

    def download(self, array: Array) -> Values:
        return np.array(array)

    def upload(self, values: Values) -> Array:
        return self.module.asarray(values)

    def cast(self, array: Array, dtype: DataType) -> Array:
        return array.astype(dtype.numpy, copy=False)

    def strided(self, flat: Array, spec: ArraySpec, offset: int) -> Array:
        strides = [stride * spec.dtype.itemsize for stride in spec.strides]
        return self.module.lib.stride_tricks.as_strided(flat[offset:], spec.shape, strides)

    def filled(self, number: Number, dtype: DataType) -> Array:
        array = self.allocator(ArraySpec(dtype, (), ()))()
        array.fill(number)
        return array

    def synchronize(self) -> None:
        pass

    def matmul(self, a: Array, b: Array, bias: Array | None, out: Array) -> None:
        if a.dtype.kind not in "iu" and a.itemsize == 2:  # NumPy has no fast 16-bit matmul
            a, b = a.astype(np.float32), b.astype(np.float32)
        with np.errstate(all="ignore"):
            out[...] = a @ b if bias is None else a @ b + bias.astype(a.dtype)
