"""The `cuda` device: loads kernels into a GPU's primary context, which PyTorch and CuPy share.

Kernels are launched through the CUDA driver, and not through CuPy. That makes a warm call cheaper,
and a PyTorch user needs no CuPy.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from cuda.bindings import driver

from compiler.errors import DeviceError
from compiler.heuristics.problem import Target
from compiler.ir.dtypes import Number
from compiler.ir.sizes import clamp, round_up
from compiler.launch.program import Launchable
from compiler.lazy import cached_property
from compiler.matmul_cutlass.gemm import Gemm
from compiler.matmul_cutlass.instantiate import ENTRY
from compiler.matmul_cutlass.splice import parameter_layout
from compiler.matmul_cutlass.tiles import THREADS
from compiler.runtime.build.cache import Recipe
from compiler.runtime.build.recipes import mainloop_recipe, recipe_for
from compiler.runtime.build.versions import check_gpu, check_nvrtc, cuda_of_pytorch
from compiler.runtime.device import SLOT_BYTES, Launcher, Resizer, slot_formats
from compiler.runtime.driver import check, checked, libcuda, why_no_gpu
from compiler.runtime.tensor_maps import MAP_BYTES, TensorMap

# The driver's CUlaunchConfig: grid, block, shared bytes, stream, and a list of attributes.
_CONFIG = struct.Struct("<7I4xQ16x")
_STREAM_OFFSET = 32
_PORTABLE_CLUSTER = 8
_EMPTY_KERNEL = (
    b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"
)
_DEPENDENT_LAUNCH = driver.CUlaunchAttribute()
_DEPENDENT_LAUNCH.id = (
    driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
)
_DEPENDENT_LAUNCH.value.programmaticStreamSerializationAllowed = 1

# A launch on one of these streams adds a node to a graph instead. Each stream's function takes the
# kernel, its CUlaunchConfig, its parameters, and whether it is a dependent launch.
RECORDING: dict[int, Callable[..., None]] = {}


@functools.cache
def cuda_device(index: int) -> CudaDevice:
    if reason := why_no_gpu():
        raise DeviceError(f"no GPU was found: {reason}")
    return CudaDevice(index)


class CudaDevice:
    """One GPU, as a `Device`."""

    def __init__(self, index: int) -> None:
        self._handle = checked(driver.cuDeviceGet(index))
        self._functions: dict[bytes, driver.CUfunction] = {}
        major, minor, multiprocessors, cache_bytes, shared_bytes, has_clusters = (
            checked(driver.cuDeviceGetAttribute(attribute, self._handle))
            for attribute in (
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH,
            )
        )
        name = checked(driver.cuDeviceGetName(256, self._handle)).split(b"\0")[0].decode()
        self._arch = "sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}"
        check_gpu(self._arch)
        self.target = Target(
            name,
            self._arch,
            multiprocessors,
            cache_bytes,
            shared_bytes,
            has_clusters=bool(has_clusters),
            has_mma=major >= 8,
            largest_cluster=self._largest_cluster(shared_bytes) if has_clusters else 1,
            library_scales_blocks=major == 9 and cuda_of_pytorch() >= (12, 9),
        )

    def _largest_cluster(self, shared_bytes: int) -> int:
        """The most blocks in a cluster, if each fills a multiprocessor.

        It is 8 at most, and less on a MIG slice or a small GPU.
        """
        names, config = driver.CUfunction_attribute, driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = _PORTABLE_CLUSTER, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = 1024, 1, 1
        config.sharedMemBytes = shared_bytes
        # The context is released again, so that a command which only plans takes no GPU memory from
        # its workers.
        with ExitStack() as stack:
            context = checked(driver.cuDevicePrimaryCtxRetain(self._handle))
            stack.callback(driver.cuDevicePrimaryCtxRelease, self._handle)
            check(driver.cuCtxPushCurrent(context)[0])
            stack.callback(driver.cuCtxPopCurrent)
            module = checked(driver.cuModuleLoadData(_EMPTY_KERNEL))
            stack.callback(driver.cuModuleUnload, module)
            function = checked(driver.cuModuleGetFunction(module, b"empty"))
            most = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(driver.cuFuncSetAttribute(function, most, shared_bytes)[0])
            size = checked(driver.cuOccupancyMaxPotentialClusterSize(function, config))
        return clamp(int(size), 1, _PORTABLE_CLUSTER)

    @property
    def uuid(self) -> str:
        return bytes(checked(driver.cuDeviceGetUuid(self._handle)).bytes).hex()

    @cached_property
    def _context(self) -> driver.CUcontext:
        return checked(driver.cuDevicePrimaryCtxRetain(self._handle))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this GPU's primary context the calling thread's current one, within the block."""
        check(driver.cuCtxPushCurrent(self._context)[0])
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def call(self, function: Callable[..., int], arguments: Sequence[object]) -> int:
        """Calls a C function that works on the thread's current GPU, and returns its status."""
        # Asking costs less than `current` does, and the thread is nearly always on this GPU.
        libcuda().cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p()))
        if context.value == int(self._context):
            return function(*arguments)
        with self.current():
            return function(*arguments)

    def recipe(self, kernel: Launchable) -> Recipe:
        check_nvrtc(self._arch)
        return recipe_for(kernel, self._arch)

    def load(self, kernel: Launchable) -> tuple[Launcher, Resizer]:
        binary = self.recipe(kernel).content()
        with self.current():
            if isinstance(kernel, Gemm):
                return self._load_gemm(kernel, binary)
            function = self.function(binary, kernel.name, bool(kernel.shared_bytes))
            formats, count = slot_formats(kernel), len(kernel.integers)
            return self.launcher(function, kernel.block, kernel.is_dependent_launch, formats, count)

    def function(self, binary: bytes, name: str, uses_shared_memory: bool) -> driver.CUfunction:
        """Loads a built kernel, for good. This GPU's context must be `current`."""
        if binary not in self._functions:
            module = checked(driver.cuModuleLoadData(binary))
            self._functions[binary] = checked(driver.cuModuleGetFunction(module, name.encode()))
            if uses_shared_memory:
                self._allow_all_shared_memory(self._functions[binary])
        return self._functions[binary]

    def launcher(
        self,
        loaded: driver.CUfunction,
        block: Sequence[int],
        is_dependent_launch: bool,
        formats: str,
        integers: int,
        leading: Sequence[int] = (),
    ) -> tuple[Launcher, Resizer]:
        """The functions that launch and resize a loaded kernel, which takes so many `integers`.

        `leading` has the addresses of any parameters that come before the fusion's.
        """
        # One buffer holds the launch's configuration and then its arguments, so that a call
        # rewrites all that changes, from the stream to the last output, in one step.
        changing, function = struct.Struct(f"<Q16s{formats}"), ctypes.c_void_p(int(loaded))
        attributes = (
            struct.pack("<QI", _DEPENDENT_LAUNCH.getPtr(), 1) if is_dependent_launch else b""
        )
        sized = struct.Struct(f"<7I{changing.size + 4}x{integers}q")
        buffer = ctypes.create_string_buffer(sized.size + 1)
        start = ctypes.addressof(buffer)
        slots = [*leading, *range(start + _CONFIG.size, start + len(buffer) - 1, SLOT_BYTES)]
        parameters = (ctypes.c_void_p * len(slots))(*slots)
        pack_into, start_kernel = changing.pack_into, libcuda().cuLaunchKernelEx
        lock = threading.Lock()

        def launch(stream: int, *arguments: Number) -> None:
            with lock:
                pack_into(buffer, _STREAM_OFFSET, stream, attributes, *arguments)
                if stream in RECORDING:
                    RECORDING[stream](function, buffer, parameters, is_dependent_launch)
                elif start_kernel(buffer, function, parameters, None):
                    with self.current():  # this thread may be on another GPU, or on none yet
                        check(start_kernel(buffer, function, parameters, None))

        def resize(numbers: Sequence[int]) -> None:
            sized.pack_into(buffer, 0, *numbers[:3], *block, *numbers[3:])

        return launch, resize

    def _allow_all_shared_memory(self, function: driver.CUfunction) -> None:
        """Raises a function's limit of dynamic shared memory to all that the device allows.

        Launches for other sizes share the function, and may need more than this one.
        """
        names = driver.CUfunction_attribute
        own = driver.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        most = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(driver.cuFuncSetAttribute(function, most, self.target.shared_bytes - checked(own))[0])

    def _load_gemm(self, gemm: Gemm, binary: bytes) -> tuple[Launcher, Resizer]:
        """Loads a CUTLASS kernel, whose launcher points its tensor maps at each call's operands."""
        size, slots = parameter_layout(mainloop_recipe(gemm.mainloop).content().decode())
        divided = gemm.divider()
        schedule = struct.Struct(f"<{len(divided(gemm.numbers)[-1])}I")
        memory = ctypes.create_string_buffer(MAP_BYTES + size + schedule.size)
        start = round_up(ctypes.addressof(memory), MAP_BYTES)
        maps = [
            TensorMap(start, gemm.matmul.dtype, each, slots[each.side], self.current)
            for each in gemm.operands
        ]
        start_kernel, resize_kernel = self.launcher(
            self.function(binary, ENTRY, uses_shared_memory=True),
            (THREADS, 1, 1),
            is_dependent_launch=True,
            formats=slot_formats(gemm),
            integers=len(gemm.epilogue.integers),
            leading=(start, start + size),
        )
        lock = threading.Lock()
        settings = start - ctypes.addressof(memory) + size - 4 * len(gemm.settings)
        pointers, offsets = (ctypes.c_uint64 * 16).from_buffer(memory, settings - 128), list[int]()
        arrays = [(place, each[0]) for place, each in enumerate(gemm.arrays) if each]

        def launch(stream: int, *arguments: int, _alive: object = memory) -> None:
            with lock:
                for each in maps:
                    if each.address.value != (wanted := arguments[each.argument] + each.offset):
                        each.point_at(wanted)
                for place, argument in arrays:
                    pointers[place] = arguments[argument] + offsets[place]
                start_kernel(stream, *arguments)

        def resize(numbers: Sequence[int]) -> None:
            own, *layouts, offsets[:], order = divided(numbers)
            resize_kernel(own)
            for each, layout in zip(maps, layouts, strict=True):
                each.resize(layout)
            schedule.pack_into(memory, settings, *order)

        return launch, resize
