"""`autotune bench`: times a workload beside its peers and the hardware's limit, in one run."""

from __future__ import annotations

import enum
import statistics
import types
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from autotune.display import say
from autotune.errors import RunError
from autotune.measure import timing
from autotune.measure.check import Checker
from autotune.measure.data import Inputs, default_library, follow_tf32
from autotune.measure.limit import limit_of
from autotune.measure.rotation import rotation
from autotune.placement import Placement
from autotune.workloads.workload import Workload, least_bytes
from compiler import fuse
from compiler.heuristics.choose import Choice
from compiler.heuristics.scheduler import built_parts
from compiler.ir.products import PRODUCTS
from compiler.runtime.executor import Definition, Executor
from compiler.runtime.libraries import Array, Library, PyTorch


class Peer(enum.StrEnum):
    eager = "eager"
    inductor = "inductor"
    max_autotune = "max_autotune"
    liger = "liger"
    cublaslt = "cublaslt"


# The timer captures its own graphs, so Inductor must not.
_INDUCTOR_MODES = {Peer.inductor: "default", Peer.max_autotune: "max-autotune-no-cudagraphs"}


@dataclass(frozen=True)
class Comparison:
    """Medians in microseconds. The `host` ones are CPU time for a warm call that runs on a GPU."""

    workload: str
    megabytes: float
    schedulers: str
    implementation: str  # of its products
    params_from: str
    limit: str
    limit_us: float
    over_limit: float
    fusetune_us: float
    eager_us: float | None
    inductor_us: float | None
    max_autotune_us: float | None
    liger_us: float | None
    cublaslt_us: float | None
    fusetune_host_us: float | None
    eager_host_us: float | None
    inductor_host_us: float | None
    library: str


def bench(
    workload: Workload, placement: Placement, peers: Collection[Peer], seed: int, rounds: int
) -> Comparison:
    target, fusion = placement.device.target, workload.concretized()
    library = placement.library or default_library(target.arch is not None, prefer_torch=True)
    timing.release_memory(library)
    follow_tf32(fusion, library)
    sets = rotation(
        checked_inputs(workload, library, seed).on(library), library, least_bytes(fusion)
    )
    ours = runnable(workload)
    contenders = {"fusetune": ours} | _peers(workload, library, peers, sets[0])
    limit = limit_of(fusion, library)
    limit_timers = limit.timers()
    timers: dict[str | int, timing.Timer] = dict(enumerate(limit_timers))
    for name, contender in contenders.items():
        timers[name] = timing.device_timer(library, contender, sets)
    samples = timing.interleave(timers, rounds, seed)
    times = {name: statistics.median(each) for name, each in samples.items()}
    limit_us = limit.combine([times[number] for number in range(len(limit_timers))])
    host = {
        name: timing.host_microseconds(library, contender, sets[0])
        for name, contender in contenders.items()
        if library.gpu is not None and name in ("fusetune", Peer.eager, Peer.inductor)
    }
    choices = [c for _, c in workload.planned(placement.device).steps]
    multipliers = dict.fromkeys(_multiplier(each, limit.name) for each in choices)
    return Comparison(
        workload=workload.name,
        megabytes=least_bytes(fusion) / 1e6,
        schedulers="+".join(choice.scheduler for choice in choices),
        implementation="; ".join(filter(None, multipliers)),
        params_from="+".join(dict.fromkeys(choice.origin for choice in choices)),
        limit=limit.name,
        limit_us=limit_us,
        over_limit=times["fusetune"] / limit_us,
        fusetune_us=times["fusetune"],
        eager_us=times.get(Peer.eager),
        inductor_us=times.get(Peer.inductor),
        max_autotune_us=times.get(Peer.max_autotune),
        liger_us=times.get(Peer.liger),
        cublaslt_us=times.get(Peer.cublaslt),
        fusetune_host_us=host.get("fusetune"),
        eager_host_us=host.get(Peer.eager),
        inductor_host_us=host.get(Peer.inductor),
        library=f"{library.name} {library.module.__version__}",
    )


def _multiplier(choice: Choice, library: str) -> str | None:
    """What computes a segment's product, if it has one."""
    fusion, parts = choice.implementation.fusion, built_parts(choice.implementation)
    for place, part in enumerate(parts):
        if part.multiplier:
            return part.multiplier + ", after a copy" * (place > 0)
    if choice.params.get("kernel") == "reduction":
        return "a reduction"
    if not any(op.name in PRODUCTS for op in fusion.operations()):
        return None
    return f"{library} and a kernel" if parts else library


def checked_inputs(workload: Workload, library: Library, seed: int) -> Inputs:
    """Inputs on which the workload has been seen to give the evaluator's results."""
    executor, fusion = _executor(workload), workload.concretized()
    inputs = Inputs(fusion, workload.arguments, seed, library)
    if fusion.seed is None:
        outputs, expected = executor.run(inputs.on(library)), inputs.expected()
    else:
        outputs, expected = executor.run_beside_evaluator(inputs.on(library))
    if reason := Checker(fusion, expected, library).why_wrong(outputs):
        raise RunError(f"{workload.name} is not timed, because {reason}")
    return inputs


def runnable(workload: Workload) -> Callable[..., Array]:
    """The workload as its user would call it."""
    if workload.function is not None:
        return fuse(workload.function).with_params(workload.params)
    executor = _executor(workload)
    return lambda *arguments: executor.run(arguments)


def _executor(workload: Workload) -> Executor:
    return Executor(lambda _: Definition(workload.fusion, list), workload.params)


def _peers(
    workload: Workload, library: Library, wanted: Collection[Peer], arguments: Sequence[Array]
) -> dict[str, Callable[..., Array]]:
    if workload.peer is None or not isinstance(library, PyTorch):
        cause = "it has no PyTorch version" if workload.peer is None else "PyTorch is missing here"
        say(f"{workload.name}: no peers, because {cause}")
        return {}
    torch, peers = library.module, {}
    for peer in wanted:
        function = {Peer.liger: workload.liger, Peer.cublaslt: workload.cublaslt}.get(
            peer, workload.peer
        )
        if function is None or (peer is Peer.cublaslt and library.gpu is None):
            continue
        if peer is Peer.liger and (library.gpu is None or not find_spec("liger_kernel")):
            say(f"{workload.name}: leaving out liger, which needs a GPU and liger-kernel")
            continue
        try:
            if peer in _INDUCTOR_MODES:
                # Dynamo counts compilations by code object, and runs eagerly after a few.
                code, defaults = function.__code__.replace(), function.__defaults__
                own = types.FunctionType(code, function.__globals__, argdefs=defaults)
                function = torch.compile(
                    own, mode=_INDUCTOR_MODES[peer], dynamic=False, fullgraph=True
                )
            function(*arguments)
        except Exception as error:  # whatever is wrong with one peer, the others can be timed
            say(f"{workload.name}: leaving out {peer}, which failed: {str(error).splitlines()[0]}")
        else:
            peers[str(peer)] = function
    return peers
