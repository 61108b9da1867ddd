"""The peers that fusetune is timed against: the same workload in PyTorch, Inductor and others."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

from autotune.bench.originals import as_peer
from autotune.display import say
from autotune.locks import Turn
from autotune.workloads.workload import Workload
from compiler import counters
from compiler.errors import FusionError, InputError
from compiler.frontend.fuse.pickling import PickledOriginal
from compiler.runtime.arrays import Array, CuPy, Library, PyTorch


class Peer(enum.StrEnum):
    eager = "eager"
    inductor = "inductor"
    max_autotune = "max_autotune"
    reduce_overhead = "reduce_overhead"
    no_replay = "no_replay"
    liger = "liger"
    cublaslt = "cublaslt"
    cupy_fuse = "cupy_fuse"


# These differ from Inductor and from fusetune only in whether they use CUDA graphs.
MODELS_ONLY = (Peer.reduce_overhead, Peer.no_replay)
# The timer captures its own graphs, so Inductor must not.
_INDUCTOR_MODES = {Peer.inductor: "default", Peer.max_autotune: "max-autotune-no-cudagraphs"}


def peers_of(
    workload: Workload,
    library: Library,
    wanted: Collection[Peer],
    arguments: Sequence[Array],
    turn: Turn,
) -> dict[str, Callable[..., Array]]:
    """Each wanted peer's function for a workload, by name, already called once.

    A peer that cannot run is left out, with a message.
    """
    if cause := _why_no_peers(workload, library):
        say(f"{workload.name}: no peers, because {cause}")
        return {}
    peers = {}
    for peer in wanted:
        if peer is Peer.liger and workload.liger and not _has_liger(library):
            say(f"{workload.name}: leaving out liger, which needs a GPU and liger-kernel")
            continue
        try:
            if function := _function_for(peer, workload, library):
                with inductor_in_turns(turn) if peer in _INDUCTOR_MODES else turn():
                    _try_out(function, arguments, library, peer is Peer.eager and not workload.peer)
                peers[str(peer)] = function
        except Exception as error:  # whatever is wrong with one peer, the others can be timed
            cause = str(error).partition("\n")[0] or type(error).__name__
            say(f"{workload.name}: leaving out {peer}, which failed: {cause}")
            if workload.original and isinstance(error, FusionError):
                say(
                    "a function that uses `ops` needs `fuse(function, reference=...)` for its peers"
                )
                return {}
    return peers


def _why_no_peers(workload: Workload, library: Library) -> str | None:
    if isinstance(workload.original, PickledOriginal):
        is_there = type(library) is type(workload.library)
        return None if is_there else "its script ran on another array library"
    if workload.peer is None:
        return workload.original or "it has no PyTorch version"
    return None if isinstance(library, PyTorch) else "PyTorch is missing here"


def _has_liger(library: Library) -> bool:
    return library.gpu is not None and find_spec("liger_kernel") is not None


def _function_for(peer: Peer, workload: Workload, library: Library) -> Callable[..., Array] | None:
    """A peer as a function of a workload's arguments, or None if it is not one of its peers."""
    if peer in (Peer.liger, Peer.cublaslt):
        own = workload.liger if peer is Peer.liger else workload.cublaslt
        return None if library.gpu is None else own
    original = workload.original.load() if isinstance(workload.original, PickledOriginal) else None
    function = original.function if original else workload.peer
    assert function is not None
    if peer in _INDUCTOR_MODES and isinstance(library, PyTorch):
        function = _by_inductor(function, _INDUCTOR_MODES[peer], library)
    elif peer is Peer.cupy_fuse and isinstance(library, CuPy):
        function = library.module.fuse(kernel_name="peer")(function)  # `<lambda>` is no C++ name
    elif peer is not Peer.eager:
        return None
    return as_peer(original, function, library) if original else function


def _try_out(
    function: Callable[..., Array], arguments: Sequence[Array], library: Library, is_users: bool
) -> None:
    """Calls a peer once. A user's own function is also checked to be one that can be timed."""
    before = counters().launches
    function(*arguments)
    if is_users and counters().launches != before:
        raise InputError("it runs fusetune's own kernels")
    if is_users and isinstance(library, PyTorch) and library.gpu is not None:
        library.module.cuda.set_sync_debug_mode("error")  # a CUDA graph cannot wait for the GPU
        try:
            function(*arguments)
        finally:
            library.module.cuda.set_sync_debug_mode("default")


def _by_inductor(
    function: Callable[..., Array], mode: str, library: PyTorch
) -> Callable[..., Array]:
    """Compiles a copy of the function with Inductor.

    It takes a copy because Dynamo allows each code object only a few compilations.
    """
    own = function
    if isinstance(function, types.FunctionType):
        code, closure = function.__code__.replace(), function.__closure__
        own = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
        own.__kwdefaults__ = function.__kwdefaults__
    compiled: Callable[..., Array] = library.module.compile(
        own, mode=mode, dynamic=False, fullgraph=True
    )
    return compiled


@contextmanager
def inductor_in_turns(turn: Turn) -> Iterator[None]:
    """Makes Inductor take the GPU's lock whenever it times one of its own candidates.

    The rest of its compilation runs while other processes use the GPU.
    """
    from torch._inductor.runtime.benchmarking import benchmarker

    time_candidate = benchmarker.benchmark_gpu

    def in_turn(*args: object, **kwargs: object) -> object:
        with turn():
            return time_candidate(*args, **kwargs)

    benchmarker.benchmark_gpu = in_turn
    try:
        yield
    finally:
        del benchmarker.benchmark_gpu
