"""Records CUDA graphs through the driver.

Our kernels are added as nodes, and only library calls are captured from a stream. That is because a
capture makes any other thread's wait for the whole GPU fail.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_int, c_size_t, c_ulonglong, c_void_p

from cuda.bindings import driver

from compiler.launch.program import Extern, Launch, Step
from compiler.runtime.arrays import Array, Library, PyTorch
from compiler.runtime.capture import graph_capturing
from compiler.runtime.cuda import RECORDING, CudaDevice, cuda_device
from compiler.runtime.driver import check, checked, driver_version, libcuda
from compiler.runtime.replay.copies import load_copier
from compiler.runtime.replay.pools import PyTorchPool, pool_for
from compiler.runtime.replay.recorder import ON_THE_CPU, Copier, RefusalError
from compiler.runtime.replay.waits import gate_waits, without_waits

_OLDEST_DRIVER = (12, 3)  # the first to have edges for dependent launch
_PER_THREAD_STREAM = 2  # one handle for a different stream in each thread
_RELAXED = int(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
# CUDA_KERNEL_NODE_PARAMS: a function, the first 28 bytes of a CUlaunchConfig, and the parameters.
_KERNEL_NODE = struct.Struct("<Q28s4xQ24x")
_DEPENDENT_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # CUgraphEdgeData: programmatic port and type
_Type = driver.CUgraphNodeType


class CudaRecorder:
    """A `Recorder` for one stream of a GPU."""

    def __init__(self, library: Library, stream: int) -> None:
        assert library.gpu is not None
        if stream == _PER_THREAD_STREAM:
            raise RefusalError("it runs on the per-thread default stream")
        self._device, self._stream = cuda_device(library.gpu), stream
        self._side = _side_stream(self._device, stream)
        self._pool = pool_for(library, self._side)

    @staticmethod
    def why_unavailable(library: Library) -> str | None:
        if library.gpu is None:
            return ON_THE_CPU
        if tuple(map(int, driver_version().split("."))) < _OLDEST_DRIVER:
            return "replay needs a driver for CUDA {}.{} or later".format(*_OLDEST_DRIVER)
        return library.why_no_pools()

    @staticmethod
    def watch_reader(library: Library) -> Callable[[], bool]:
        if isinstance(library, PyTorch):
            gate_waits(library.module)  # a whole call before the first capture
        current_stream, is_observed = library.stream_reader(), library.observer_reader()
        return lambda: bool(is_observed() or ((own := current_stream()) and graph_capturing(own)))

    @contextmanager
    def recording(self, steps: Sequence[Step]) -> Iterator[_CudaTape | None]:
        calls = [step for step in steps if isinstance(step, Extern) and not step.is_view]
        with self._device.current(), _relaxed(), ExitStack() as stack:
            if calls and not stack.enter_context(without_waits()):
                yield None
                return
            if any(step.is_matmul or "mm" in getattr(step.callee, "name", "") for step in calls):
                assert isinstance(self._pool, PyTorchPool), "no other library's calls are captured"
                self._pool.prepare_cublas(_CudaTape(self._device, self._side, self._stream).capture)
            tape = _CudaTape(self._device, self._side, self._stream)
            RECORDING[self._side] = tape.add_kernel
            stack.callback(RECORDING.pop, self._side)
            with self._pool.in_use():
                yield tape

    def held_bytes(self) -> int:
        return self._pool.held_bytes()

    def copier(self, counts: Sequence[int]) -> Copier:
        return load_copier(self._device, self._stream, counts)


class _CudaTape:
    """A graph that grows as one chain. It is recorded on the stream `side`, to run on `stream`."""

    def __init__(self, device: CudaDevice, side: int, stream: int) -> None:
        self._device, self._side, self._stream = device, c_void_p(side), c_void_p(stream)
        self._graph, self._cuda = c_void_p(), libcuda()
        check(self._cuda.cuGraphCreate(byref(self._graph), 0))
        self._destroy = weakref.finalize(self, _destroy, self._cuda.cuGraphDestroy, self._graph)
        self._destroy.atexit = False
        self._last: list[int] = []  # the nodes that the next one follows
        self._is_last_ours = False

    def add(self, step: Launch | Extern, call: Callable[[], Array]) -> Array:
        if isinstance(step, Launch):
            return call()  # whose launcher calls `add_kernel`
        before = self._last
        try:
            result = self.capture(call)
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise RefusalError(f"capturing it failed: {cause}", step) from None
        if not all(map(_stays_on_gpu, self._added_since(before))):
            raise RefusalError("it uses the CPU's memory", step)
        return result

    def add_kernel(
        self,
        function: c_void_p,
        config: ctypes.Array[ctypes.c_char],
        parameters: Array,
        early: bool,
    ) -> None:
        cuda, node, last = self._cuda, c_void_p(), self._frontier()
        fields = _KERNEL_NODE.pack(function.value, config.raw, ctypes.addressof(parameters))
        if early and len(last) == 1 and (self._is_last_ours or _is_kernel(self._last[0])):
            check(cuda.cuGraphAddKernelNode_v2(byref(node), self._graph, None, c_size_t(0), fields))
            edge = last, byref(node), _DEPENDENT_EDGE, c_size_t(1)
            check(cuda.cuGraphAddDependencies_v2(self._graph, *edge))
        else:
            after = last, c_size_t(len(last))
            check(cuda.cuGraphAddKernelNode_v2(byref(node), self._graph, *after, fields))
        self._last, self._is_last_ours = [node.value or 0], True

    def capture(self, call: Callable[[], Array]) -> Array:
        """Adds to the graph what `call` launches on the side stream, and returns its result."""
        cuda, last = self._cuda, self._frontier()
        after = last, None, c_size_t(len(last))
        check(cuda.cuStreamBeginCaptureToGraph(self._side, self._graph, *after, _RELAXED))
        try:
            result, nodes, count = call(), ctypes.POINTER(c_void_p)(), c_size_t()
            found = byref(c_int()), None, None, byref(nodes), byref(count)
            check(cuda.cuStreamGetCaptureInfo_v2(self._side, *found))
            ends = nodes[: count.value]
        finally:
            if status := cuda.cuStreamEndCapture(self._side, byref(c_void_p())):
                self._destroy.detach()  # the driver has disposed of a graph whose capture failed
        check(status)
        self._is_last_ours &= ends == self._last
        self._last = ends
        return result

    def finish(self) -> Callable[[], None]:
        cuda, executable = self._cuda, c_void_p()
        check(cuda.cuGraphInstantiateWithFlags(byref(executable), self._graph, c_ulonglong(0)))
        self._destroy()
        start, stream, current = cuda.cuGraphLaunch, self._stream, self._device.current

        def launch() -> None:
            if start(executable, stream):
                with current():  # this thread may be on another GPU, or on none yet
                    check(start(executable, stream))

        weakref.finalize(launch, _destroy, cuda.cuGraphExecDestroy, executable).atexit = False
        return launch

    def _frontier(self) -> ctypes.Array[c_void_p]:
        return (c_void_p * len(self._last))(*self._last)

    def _added_since(self, before: Sequence[int]) -> set[int]:
        """The nodes that lie between those in `before` and the graph's end."""
        added, waiting, count = set[int](), list(self._last), c_size_t()
        while waiting:
            if (node := waiting.pop()) not in added and node not in before:
                added.add(node)
                ask = functools.partial(self._cuda.cuGraphNodeGetDependencies_v2, c_void_p(node))
                check(ask(None, None, byref(count)))
                if count.value:
                    earlier, edges = (c_void_p * count.value)(), (c_ulonglong * count.value)()
                    check(ask(earlier, edges, byref(count)))
                    waiting += earlier
        return added


@functools.cache
def _side_stream(device: CudaDevice, stream: int) -> int:
    """The stream that records another's graphs. It stays, as cuBLAS's workspace for it does."""
    with device.current():
        return int(checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))


def _type_of(node: int) -> int:
    check(libcuda().cuGraphNodeGetType(c_void_p(node), byref(kind := c_int())))
    return kind.value


def _is_kernel(node: int) -> bool:
    return bool(_type_of(node) == _Type.CU_GRAPH_NODE_TYPE_KERNEL)


def _stays_on_gpu(node: int) -> bool:
    """Whether a node needs nothing of the CPU, whose memory changes between replays."""
    if (kind := _type_of(node)) == _Type.CU_GRAPH_NODE_TYPE_MEMCPY:
        copy = checked(driver.cuGraphMemcpyNodeGetParams(node))
        return {copy.srcMemoryType, copy.dstMemoryType} == {
            driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        }
    return kind in (
        _Type.CU_GRAPH_NODE_TYPE_KERNEL,
        _Type.CU_GRAPH_NODE_TYPE_MEMSET,
        _Type.CU_GRAPH_NODE_TYPE_EMPTY,
    )


def _destroy(destroy: Callable[[c_void_p], int], handle: c_void_p) -> None:
    with _relaxed():  # since the garbage collector may come during a user's capture
        destroy(handle)


@contextmanager
def _relaxed() -> Iterator[None]:
    """Keeps this thread's calls of the driver from spoiling a capture that a user has begun."""
    mode, exchange = c_int(_RELAXED), libcuda().cuThreadExchangeStreamCaptureMode
    exchange(byref(mode))
    try:
        yield
    finally:
        exchange(byref(mode))
