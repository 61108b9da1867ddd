"""Lets a call on CuPy's arrays be captured in a CUDA graph.

A graph holds only addresses, and CuPy's pool knows nothing of graphs. So all that a captured call
allocates is kept from the pool until the graph is destroyed.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable

from cuda.bindings import driver

from compiler.errors import InputError
from compiler.ir.graph import Operation
from compiler.ir.ops.record import Convolution, PortableExtern
from compiler.launch.program import Program, Routine
from compiler.runtime.arrays import Array, CuPy, Library
from compiler.runtime.driver import check, libcuda

_SEMAPHORE_BYTES = 64
_libc = ctypes.CDLL(None)
_libc.calloc.restype = ctypes.c_void_p

# Each graph's memory, by the semaphore that it posts when it is destroyed.
_held: dict[int, list[object]] = {}
_lock = threading.Lock()
_next_release = 0.0


def capturable(run: Callable[..., Array], program: Program, library: CuPy) -> Callable[..., Array]:
    """Wraps `run`, so that what it allocates during a capture lives as long as the graph."""
    current_stream, cuda, refusal = library.stream_reader(), library.module.cuda, _refusal(program)

    def run_or_capture(*arguments: object) -> Array:
        if _held and time.monotonic() > _next_release:
            _release_unused()
        if not (stream := current_stream()) or not (graph := graph_capturing(stream)):
            return run(*arguments)
        if refusal:
            raise InputError(f"this call cannot be captured in a CUDA graph: {refusal}")
        allocate, memory = cuda.get_allocator(), _kept_for(graph)

        def allocate_and_keep(size: int) -> object:
            memory.append(allocate(size))
            return memory[-1]

        with cuda.using_allocator(allocate_and_keep):
            return run(*arguments)

    return run_or_capture


def is_capturing(library: Library) -> bool:
    """Whether an array library's current stream is being captured into a CUDA graph."""
    stream = library.stream_reader()()
    return bool(stream and graph_capturing(stream))


def _refusal(program: Program) -> str | None:
    """Why CuPy cannot capture some call in the program."""
    for step in program.externs:
        kind = step.callee.kind if isinstance(step.callee, Operation) else None
        if step.callee is Routine.DRAW_SEED:
            return "CuPy cannot capture the draw of its random seed. PyTorch's tensors can"
        if isinstance(kind, PortableExtern) and kind.waits_for_gpu:
            return f"CuPy's {kind.name} waits for the GPU. PyTorch's tensors can be captured"
        if isinstance(kind, Convolution):
            return "cuBLAS computes its convolution, and CuPy cannot capture that. PyTorch can"
        if step.is_matmul or step.callee is Routine.ATTEND:
            return (
                "cuBLAS computes its matmul, and CuPy cannot capture that. Use PyTorch's tensors, "
                'or for 16-bit floats the parameter kernel="mma"'
            )
    return None


def graph_capturing(stream: int) -> int | None:
    """The handle of the graph that a stream is being captured into, if any."""
    status, graph = ctypes.c_int(), ctypes.c_void_p()
    found = ctypes.byref(status), None, ctypes.byref(graph), None, None
    check(libcuda().cuStreamGetCaptureInfo_v2(ctypes.c_void_p(stream), *found))
    return graph.value if status.value else None


def _kept_for(graph: int) -> list[object]:
    """A list that lives as long as the graph, and any executable graph that is made of it.

    The driver calls a user object's destructor on its own thread, which must not run Python. So the
    destructor is `sem_post`, and `_release_unused` polls the semaphore.
    """
    semaphore, owner = ctypes.c_void_p(_libc.calloc(1, _SEMAPHORE_BYTES)), ctypes.c_void_p()
    _libc.sem_init(semaphore, 0, 0)
    unsynchronized = int(driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    moved = int(driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
    create, retain = libcuda().cuUserObjectCreate, libcuda().cuGraphRetainUserObject
    check(create(ctypes.byref(owner), semaphore, _libc.sem_post, 1, unsynchronized))
    check(retain(ctypes.c_void_p(graph), owner, 1, moved))
    assert semaphore.value is not None
    return _held.setdefault(semaphore.value, [])


def _release_unused() -> None:
    """Frees the memory of the graphs that have been destroyed.

    This runs at most ten times a second, since a process may have many graphs to poll.
    """
    global _next_release
    with _lock:
        _next_release = time.monotonic() + 0.1
        for semaphore in map(ctypes.c_void_p, list(_held)):
            if _libc.sem_trywait(semaphore) == 0:
                del _held[semaphore.value or 0]
                _libc.free(semaphore)
