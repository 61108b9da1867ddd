"""The peers that fusetune is timed against: the same workload in PyTorch, Inductor and others."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

from autotune.display import say
from autotune.locks import Turn
from autotune.workloads.workload import Workload
from compiler.runtime.arrays import Array, Library, PyTorch


class Peer(enum.StrEnum):
    eager = "eager"
    inductor = "inductor"
    max_autotune = "max_autotune"
    reduce_overhead = "reduce_overhead"
    no_replay = "no_replay"
    liger = "liger"
    cublaslt = "cublaslt"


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
    if workload.peer is None or not isinstance(library, PyTorch):
        cause = "it has no PyTorch version" if workload.peer is None else "PyTorch is missing here"
        say(f"{workload.name}: no peers, because {cause}")
        return {}
    special, peers = {Peer.liger: workload.liger, Peer.cublaslt: workload.cublaslt}, {}
    for peer in wanted:
        function = special.get(peer, workload.peer)
        if peer in MODELS_ONLY:
            continue
        if function is None or (peer is Peer.cublaslt and library.gpu is None):
            continue
        if peer is Peer.liger and (library.gpu is None or not find_spec("liger_kernel")):
            say(f"{workload.name}: leaving out liger, which needs a GPU and liger-kernel")
            continue
        try:
            if peer in _INDUCTOR_MODES:
                function = _by_inductor(function, _INDUCTOR_MODES[peer], library)
            with inductor_in_turns(turn) if peer in _INDUCTOR_MODES else turn():
                function(*arguments)
        except Exception as error:  # whatever is wrong with one peer, the others can be timed
            cause = str(error).partition("\n")[0] or type(error).__name__
            say(f"{workload.name}: leaving out {peer}, which failed: {cause}")
        else:
            peers[str(peer)] = function
    return peers


def _by_inductor(
    function: Callable[..., Array], mode: str, library: PyTorch
) -> Callable[..., Array]:
    """Compiles a copy of the function with Inductor.

    It takes a copy because Dynamo allows each code object only a few compilations.
    """
    code, defaults = function.__code__.replace(), function.__defaults__
    own = types.FunctionType(code, function.__globals__, argdefs=defaults)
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
