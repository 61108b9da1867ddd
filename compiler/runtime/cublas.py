"""Runs a matmul whose sizes vary through cuBLASLt, with one algorithm for each range of sizes.

An array library has cuBLAS search for an algorithm at each new shape, which takes the CPU many
times as long as the launch. Here the search is made once for a range, at its largest sizes. So no
call needs more waves than were planned for, and the choice does not depend on earlier calls.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from typing import Any, TypeAlias

from cuda import pathfinder

from compiler.errors import DeviceError
from compiler.ir.dtypes import DataType
from compiler.ir.sizes import is_symbolic, round_up
from compiler.ir.symbols import symbols_of
from compiler.launch.cublas import ALIGNMENT, CublasMatmul, Extents, Form
from compiler.runtime.arrays import Library
from compiler.runtime.build.threads import resizing
from compiler.runtime.cuda import CudaDevice, cuda_device
from compiler.runtime.device import Launcher

_Descriptor: TypeAlias = "ctypes.Array[c_int64]"
_DESCRIPTOR_BYTES = 512  # twice what the largest kind needs
_MOST_WORKSPACE = 32 * 2**20  # bytes, as NVIDIA advises for Hopper
_MOST_ALGORITHMS = 4096  # that are remembered
_LINE = 8  # 16-bit elements in `ALIGNMENT` bytes
# The ranges to each doubling of a size. K has fewer, since it does not change the number of tiles.
_RANGES, _RANGES_OF_K = 8, 2
# Most ranges get a kernel of their own, whose first launch takes 3 ms to load it. So where only the
# rows vary, a range spans up to so many multiplications, which take an H100 under 3 µs.
_NEGLIGIBLE, _WIDEST = 2**30, 4096

# From cublasLt.h and the headers that it includes.
_TYPES = {DataType.Float: 0, DataType.Half: 2, DataType.BFloat16: 14}
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32 = 68, 77
_DESC_TRANSA, _DESC_TRANSB, _DESC_EPILOGUE, _DESC_BIAS_POINTER = 3, 4, 7, 8
_EPILOGUE_BIAS = 4
_LAYOUT_BATCH_COUNT, _LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
_PREF_MAX_WORKSPACE_BYTES, _PREF_REDUCTION_SCHEME_MASK, _PREF_MIN_ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCTION_SCHEME_COMPUTE_TYPE = 2
_ONE, _ZERO = byref(ctypes.c_float(1)), byref(ctypes.c_float(0))


class _HeuristicResult(ctypes.Structure):
    _fields_ = (("algorithm", c_int64 * 8), ("workspace_bytes", c_size_t), ("rest", c_int * 6))


def load_matmul(matmul: CublasMatmul, library: Library) -> Launcher:
    """A function that takes a matmul's extents, a stream and the addresses of its arguments."""
    call = _Call(matmul, library)
    return resizing(call.launch, call.resize)


def range_end(matmul: CublasMatmul, extents: Extents) -> Extents:
    """The extents that an algorithm is chosen for: the largest sizes of the range of `extents`.

    The operands are packed, so that calls whose strides differ share an algorithm.
    """
    form, own, (batch, m, n, k, _, _, a_batch, b_batch) = matmul.form, matmul.extents, extents
    by_columns = form.is_a_by_columns
    if is_symbolic(own.batch):
        batch = round_up(batch, _width(batch, _RANGES))
    if is_symbolic(own.n):
        n = _end(n, _width(n, _RANGES), is_contiguous=True)
    if is_symbolic(own.k):
        k = _end(k, _width(k, _RANGES_OF_K), form.is_b_by_columns or not by_columns)
    if is_symbolic(own.m):
        rows = 0 if symbols_of(own.batch, own.n, own.k) else _NEGLIGIBLE // (batch * n * k)
        least = min(1 << rows.bit_length() >> 1, _WIDEST)
        m = _end(m, max(_width(m, _RANGES), least), by_columns)
    a, a_lines = (m + -m % _LINE, k) if by_columns else (k + -k % _LINE, m)
    b, b_lines = (k + -k % _LINE, n) if form.is_b_by_columns else (n + -n % _LINE, k)
    return Extents(batch, m, n, k, a, b, a_batch and a * a_lines, b_batch and b * b_lines)


def _end(size: int, width: int, is_contiguous: bool) -> int:
    """The end of a size's range. Along memory, it keeps the size's alignment: 1,001 gives 1,023."""
    end = size + -size % max(width, _LINE)
    return end - math.gcd(size, _LINE) % _LINE if is_contiguous else end


def _width(size: int, ranges: int) -> int:
    """The width of a size's range, if each doubling has so many."""
    return (1 << (size - 1).bit_length()) // (2 * ranges) or 1


class _Call:
    """The arguments of one `cublasLtMatmul`, which each launch and each resize rewrite in part.

    cuBLAS is column-major, so it is asked for the transposed result, and its A is our B.
    """

    def __init__(self, matmul: CublasMatmul, library: Library) -> None:
        assert library.gpu is not None
        self._matmul, self._device = matmul, cuda_device(library.gpu)
        self._allocate = library.sized_allocator(DataType.UInt8)
        self._address, self._cublas = library.address_reader(), _cublas()
        self._operation, self._layouts = _operation(matmul.form), _Layouts(matmul.form)
        self._a, self._b, self._bias, self._result = (c_void_p() for _ in range(4))
        self._workspace, self._room, self._stream = c_void_p(), c_size_t(), c_void_p()
        self._algorithm, self._checked = (c_int64 * 8)(), _HeuristicResult()
        first, (b, a, result, _) = (_handle(self._device), self._operation), self._layouts.all
        self._to_check = *first, *self._layouts.all, self._algorithm, byref(self._checked)
        self._to_set_bias = self._operation, _DESC_BIAS_POINTER, byref(self._bias), c_size_t(8)
        self._to_multiply = (
            *(*first, _ONE, self._b, b, self._a, a, _ZERO, *(self._result, result) * 2),
            *(self._algorithm, self._workspace, self._room, self._stream),
        )

    def resize(self, numbers: Sequence[int]) -> None:
        extents = Extents(*numbers)
        self._layouts.resize(extents)
        if not self._adopt(range_end(self._matmul, extents)) and not self._adopt(extents):
            raise DeviceError(
                f"cuBLASLt has no algorithm for a {self._matmul.form.dtype.value} matmul of "
                f'{extents}: set kernel="mma", or keep its sizes fixed'
            )
        self._room.value = self._checked.workspace_bytes

    def _adopt(self, chosen_for: Extents) -> bool:
        """Takes the algorithm for some extents, and returns whether it can run the call's own."""
        if not (found := _search(self._device, self._matmul.form, chosen_for)):
            return False
        ctypes.memmove(self._algorithm, found, len(found))
        return not self._device.call(self._cublas.cublasLtMatmulAlgoCheck, self._to_check)

    def launch(self, stream: int, a: int, b: int, *others: int) -> None:
        self._stream.value, self._a.value, self._b.value = stream, a, b
        self._result.value = others[-1]
        if len(others) > 1:
            self._bias.value = others[0]
            _check(self._cublas.cublasLtMatmulDescSetAttribute(*self._to_set_bias))
        if room := self._room.value:
            # Like any other array of the call, it is free for later work on this stream.
            workspace = self._allocate((room,), (1,))
            self._workspace.value = self._address(workspace)
        _check(self._device.call(self._cublas.cublasLtMatmul, self._to_multiply))


class _Layouts:
    """The descriptors of what cuBLAS calls A, B, C and D."""

    def __init__(self, form: Form) -> None:
        self._form, self._initialize = form, _cublas().cublasLtMatrixLayoutInit_internal
        self._types = _TYPES[form.dtype], _TYPES[form.dtype], _TYPES[form.result_dtype]
        b, a, result = (_blank() for _ in range(3))
        self.all = b, a, result, result

    def resize(self, extents: Extents) -> None:
        form, (batch, m, n, k, a_stride, b_stride, a_batch, b_batch) = self._form, extents
        b = (k, n, b_stride) if form.is_b_by_columns else (n, k, b_stride)
        a = (m, k, a_stride) if form.is_a_by_columns else (k, m, a_stride)
        for layout, kind, sizes in zip(self.all, self._types, (b, a, (n, m, n)), strict=False):
            _check(self._initialize(layout, _DESCRIPTOR_BYTES, kind, *sizes))
        if batch > 1:
            for layout, stride in zip(self.all, (b_batch, a_batch, m * n), strict=False):
                _set("MatrixLayout", layout, _LAYOUT_BATCH_COUNT, c_int(batch))
                _set("MatrixLayout", layout, _LAYOUT_STRIDED_BATCH_OFFSET, c_int64(stride))


@functools.lru_cache(maxsize=_MOST_ALGORITHMS)
def _search(device: CudaDevice, form: Form, extents: Extents) -> bytes | None:
    """The algorithm that cuBLASLt expects to be fastest, or None if it has none."""
    preference, layouts = _descriptor("MatmulPreference"), _Layouts(form)
    for attribute, value in (
        (_PREF_MAX_WORKSPACE_BYTES, c_size_t(_MOST_WORKSPACE)),
        # Any splits of K are added in float32 and in a fixed order, and are rounded once.
        (_PREF_REDUCTION_SCHEME_MASK, c_int(_REDUCTION_SCHEME_COMPUTE_TYPE)),
        *((each, c_int(ALIGNMENT)) for each in _PREF_MIN_ALIGNMENTS),
    ):
        _set("MatmulPreference", preference, attribute, value)
    layouts.resize(extents)
    best, count = _HeuristicResult(), c_int()
    problem = _handle(device), _operation(form), *layouts.all, preference
    search = _cublas().cublasLtMatmulAlgoGetHeuristic
    status = device.call(search, (*problem, 1, byref(best), byref(count)))
    return bytes(best.algorithm) if count.value and not status else None


def _operation(form: Form) -> _Descriptor:
    compute = _COMPUTE_32F if form.dtype.is_float16 else _COMPUTE_32F_FAST_TF32
    operation = _descriptor("MatmulDesc", compute, _TYPES[DataType.Float])
    _set("MatmulDesc", operation, _DESC_TRANSA, c_int(form.is_b_by_columns))
    _set("MatmulDesc", operation, _DESC_TRANSB, c_int(form.is_a_by_columns))
    if form.has_bias:
        _set("MatmulDesc", operation, _DESC_EPILOGUE, c_int(_EPILOGUE_BIAS))
        # Until a launch gives the bias's address, this one says how it is aligned.
        _set("MatmulDesc", operation, _DESC_BIAS_POINTER, c_void_p(ALIGNMENT))
    return operation


def _blank() -> _Descriptor:
    return (c_int64 * (_DESCRIPTOR_BYTES // 8))()


def _descriptor(kind: str, *arguments: int) -> _Descriptor:
    """A descriptor in Python's own memory, as the header's inline `cublasLt<kind>Init` makes it."""
    initialize, made = getattr(_cublas(), f"cublasLt{kind}Init_internal"), _blank()
    _check(initialize(made, c_size_t(_DESCRIPTOR_BYTES), *arguments))
    return made


def _set(kind: str, descriptor: _Descriptor, attribute: int, value: Any) -> None:
    assign = getattr(_cublas(), f"cublasLt{kind}SetAttribute")
    _check(assign(descriptor, attribute, byref(value), c_size_t(ctypes.sizeof(value))))


@functools.cache
def _handle(device: CudaDevice) -> c_void_p:
    handle = c_void_p()
    _check(device.call(_cublas().cublasLtCreate, (byref(handle),)))
    return handle


@functools.cache
def _cublas() -> ctypes.CDLL:
    """cuBLASLt, which is the array library's own if that has loaded one."""
    try:
        cublas = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (pathfinder.DynamicLibNotFoundError, OSError) as error:
        raise DeviceError(
            f"a matmul whose sizes vary needs cuBLASLt, so install nvidia-cublas: {error}"
        ) from None
    cublas.cublasLtMatrixLayoutInit_internal.argtypes = c_void_p, c_size_t, c_int, *[c_int64] * 3
    cublas.cublasLtGetStatusName.restype = ctypes.c_char_p
    return cublas


def _check(status: int) -> None:
    if status:
        raise DeviceError(f"cuBLASLt reports {_cublas().cublasLtGetStatusName(status).decode()}")
