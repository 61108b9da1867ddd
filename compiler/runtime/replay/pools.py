"""The memory that a stream's graphs use, which PyTorch's or CuPy's own allocator sets aside."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

from compiler.runtime.arrays import Library, PyTorch


def pool_for(library: Library, side: int) -> PyTorchPool | CuPyPool:
    """A new pool, for graphs that are recorded on the stream `side`."""
    return (PyTorchPool if isinstance(library, PyTorch) else CuPyPool)(library, side)


class CuPyPool:
    def __init__(self, library: Library, side: int) -> None:
        self._cuda, self._gpu = library.module.cuda, library.gpu
        # A pool that runs short of memory gives up its idle blocks, which earlier graphs still use.
        self._blocks: list[Any] = []
        self._pool = self._cuda.MemoryPool(functools.partial(_kept_block, self._cuda, self._blocks))
        self._side = self._cuda.Stream.from_external(
            SimpleNamespace(__cuda_stream__=lambda: (0, side))
        )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes the side stream current, and has this thread allocate from the pool."""
        with (
            self._cuda.Device(self._gpu),
            self._side,
            self._cuda.using_allocator(self._pool.malloc),
        ):
            yield

    def held_bytes(self) -> int:
        return sum(block.size for block in self._blocks)


def _kept_block(cuda: ModuleType, blocks: list[Any], size: int) -> object:
    """New memory for one of CuPy's pools, which is not freed while it is in `blocks`."""
    blocks.append(cuda.Memory(size))
    return cuda.MemoryPointer(blocks[-1], 0)


class PyTorchPool:
    def __init__(self, library: Library, side: int) -> None:
        self._torch, self._gpu = library.module, library.gpu
        self._side = self._torch.cuda.ExternalStream(side, self._gpu)
        self._id = self._torch.cuda.graph_pool_handle()
        with self._routed_to(self._id):
            pass  # which makes the pool, with this object as its one user
        self._release = weakref.finalize(
            self, self._torch._C._cuda_releasePool, self._gpu, self._id
        )
        self._release.atexit = False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes the side stream current, and has its allocations come from the pool."""
        try:
            with self._routed_to(self._id):
                yield
        finally:
            self._torch._C._cuda_releasePool(self._gpu, self._id)

    def held_bytes(self) -> int:
        segments = self._torch.cuda.memory_snapshot(self._id, include_traces=False)
        if any(each["allocated_size"] for each in segments):
            self._release.detach()  # a library keeps a workspace here, which later graphs may use
        return sum(each["total_size"] for each in segments)

    def prepare_cublas(self, capture: Callable[[Callable[[], Any]], Any]) -> None:
        """Has PyTorch allocate this thread's cuBLAS workspaces for the side stream, if it has none.

        It keeps those for good, so they get a pool that is never released. `capture` must keep a
        call's kernels from running.
        """
        torch = self._torch
        with self._routed_to(_lasting_pool(torch)):
            torch.cuda.current_blas_handle()
            matrix = torch.empty(16, 16, dtype=torch.float16, device=self._side.device)
            capture(lambda: torch.addmm(matrix[0], matrix, matrix, out=torch.empty_like(matrix)))

    @contextmanager
    def _routed_to(self, pool: tuple[int, int]) -> Iterator[None]:
        """Sends the side stream's allocations to a pool, which gains a user each time."""
        core = self._torch._C
        with self._torch.cuda.device(self._gpu), self._torch.cuda.stream(self._side):
            core._cuda_beginAllocateCurrentStreamToPool(self._gpu, pool)
            try:
                yield
            finally:
                core._cuda_endAllocateToPool(self._gpu, pool)


@functools.cache
def _lasting_pool(torch: ModuleType) -> tuple[int, int]:
    pool: tuple[int, int] = torch.cuda.graph_pool_handle()
    return pool
