"""The `cuda` device: loads kernels into a GPU's primary context, which PyTorch and CuPy share."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from cuda.bindings import driver

from compiler.codegen.kernel import Kernel
from compiler.errors import DeviceError
from compiler.heuristics.problem import Target
from compiler.ir.dtypes import Number
from compiler.matmul_cutlass.gemm import Gemm
from compiler.runtime.cache import Recipe
from compiler.runtime.device import SLOT_BYTES, Launch, integer_slots, slot_formats
from compiler.runtime.toolchains import cubin_recipe, cutlass_recipe

T = TypeVar("T")

# The driver's CUlaunchConfig: grid, block, shared bytes, stream, and a list of attributes.
_CONFIG = struct.Struct("<7I4xQ16x")
_STREAM_OFFSET = 32
_EARLY_START = driver.CUlaunchAttribute()
_EARLY_START.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_EARLY_START.value.programmaticStreamSerializationAllowed = 1


def check(status: driver.CUresult | int) -> None:
    if status:
        raise DeviceError(f"the CUDA driver reports {driver.CUresult(status).name}")


def checked(result: tuple[driver.CUresult, T]) -> T:
    check(result[0])
    return result[1]


@functools.cache
def why_no_gpu() -> str | None:
    try:
        check(driver.cuInit(0)[0])
    except DeviceError as error:
        return str(error)
    except (RuntimeError, OSError):
        return "no NVIDIA driver is installed"
    return None


@functools.cache
def cuda_device(index: int) -> CudaDevice:
    if reason := why_no_gpu():
        raise DeviceError(f"no GPU was found: {reason}")
    return CudaDevice(index)


def driver_version() -> str:
    """The newest CUDA that the driver supports."""
    version = checked(driver.cuDriverGetVersion())
    return f"{version // 1000}.{version % 1000 // 10}"


@functools.cache
def _libcuda() -> ctypes.CDLL:
    # Global, because the CUTLASS libraries leave the driver's symbols undefined.
    return ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)


class CudaDevice:
    def __init__(self, index: int) -> None:
        self._handle = checked(driver.cuDeviceGet(index))
        self._functions: dict[Path, driver.CUfunction] = {}
        major, minor, multiprocessors, cache_bytes, shared_bytes = (
            checked(driver.cuDeviceGetAttribute(attribute, self._handle))
            for attribute in (
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )
        )
        name = checked(driver.cuDeviceGetName(256, self._handle)).split(b"\0")[0].decode()
        self._arch = "sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}"
        self.target = Target(
            name, self._arch, multiprocessors, cache_bytes, shared_bytes, has_clusters=major >= 9
        )

    @functools.cached_property
    def _context(self) -> driver.CUcontext:
        return checked(driver.cuDevicePrimaryCtxRetain(self._handle))

    @contextmanager
    def current(self) -> Iterator[None]:
        check(driver.cuCtxPushCurrent(self._context)[0])
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def recipe(self, implementation: Kernel | Gemm) -> Recipe:
        if isinstance(implementation, Gemm):
            return cutlass_recipe(implementation)
        return cubin_recipe(implementation, self._arch)

    def load(self, implementation: Kernel | Gemm) -> Launch:
        path = self.recipe(implementation).fetch()
        with self.current():
            if isinstance(implementation, Gemm):
                return self._load_gemm(implementation, path)
            return self._load_kernel(implementation, path)

    def _load_kernel(self, kernel: Kernel, path: Path) -> Launch:
        if path not in self._functions:
            module = checked(driver.cuModuleLoadData(path.read_bytes()))
            self._functions[path] = checked(
                driver.cuModuleGetFunction(module, kernel.name.encode())
            )
            if kernel.shared_bytes:
                self._allow_all_shared_memory(self._functions[path])
        function = ctypes.c_void_p(int(self._functions[path]))

        # One buffer holds the launch's configuration and then its arguments, so that a call
        # rewrites all that changes, from the stream to the last output, in one step.
        changing = struct.Struct(f"<Q16s{slot_formats(kernel)}")
        attributes = struct.pack("<QI", _EARLY_START.getPtr(), 1) if kernel.starts_early else b""
        buffer = ctypes.create_string_buffer(
            _CONFIG.pack(*kernel.grid, *kernel.block, kernel.shared_bytes, 0)[:_STREAM_OFFSET]
            + bytes(changing.size)
            + integer_slots(kernel.integers)
        )
        start = ctypes.addressof(buffer)
        slots = range(start + _CONFIG.size, start + len(buffer) - 1, SLOT_BYTES)
        parameters = (ctypes.c_void_p * len(slots))(*slots)
        pack_into, start_kernel = changing.pack_into, _libcuda().cuLaunchKernelEx
        lock = threading.Lock()

        def launch(stream: int, *arguments: Number) -> None:
            with lock:
                pack_into(buffer, _STREAM_OFFSET, stream, attributes, *arguments)
                if start_kernel(buffer, function, parameters, None):
                    with self.current():  # this thread may be on another GPU, or on none yet
                        check(start_kernel(buffer, function, parameters, None))

        return launch

    def _allow_all_shared_memory(self, function: driver.CUfunction) -> None:
        """Launches for other sizes share the function, so it is allowed the most at once."""
        names = driver.CUfunction_attribute
        own = driver.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        most = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(driver.cuFuncSetAttribute(function, most, self.target.shared_bytes - checked(own))[0])

    def _load_gemm(self, gemm: Gemm, path: Path) -> Launch:
        _libcuda()
        library = ctypes.CDLL(str(path))
        library.prepare.restype = library.launch.restype = ctypes.c_char_p
        library.launch.argtypes = [ctypes.c_char_p, ctypes.c_void_p]
        if problem := library.prepare():
            raise DeviceError(f"CUTLASS could not prepare its kernel: {problem.decode()}")
        a, b, *bias = (gemm.fusion.inputs.index(operand) for operand in gemm.operands)
        a_offset, b_offset, *bias_offset = gemm.offsets
        integers = integer_slots(gemm.integers(self.target.multiprocessors))
        pack, start_kernel = struct.Struct("<4Q").pack, library.launch
        context, push, pop = self._context, driver.cuCtxPushCurrent, driver.cuCtxPopCurrent

        def launch(stream: int, *addresses: int) -> None:
            vector = addresses[bias[0]] + bias_offset[0] if bias else 0
            call = pack(addresses[a] + a_offset, addresses[b] + b_offset, vector, addresses[-1])
            push(context)  # the CUDA runtime inside the library launches on the current one
            problem = start_kernel(call + integers, stream)
            pop()
            if problem:
                raise DeviceError(f"CUTLASS could not launch its kernel: {problem.decode()}")

        return launch
