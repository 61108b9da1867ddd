"""Compiles and checks one workload, and times it beside its peers and the hardware's limit."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Collection
from dataclasses import dataclass

from autotune.bench.peers import Peer, peers_of
from autotune.errors import RunError
from autotune.locks import gpu_turn
from autotune.measure import timing
from autotune.measure.data import Inputs, default_library, follow_tf32
from autotune.measure.limit import limit_of
from autotune.measure.rotation import rotation
from autotune.placement import Placement
from autotune.workloads.workload import Workload, least_bytes
from compiler import fuse
from compiler.heuristics.choose import Choice
from compiler.heuristics.schedulers.matmul.support import MATVEC
from compiler.heuristics.space import KERNEL_PARAMETER
from compiler.ir.dtypes import DataType
from compiler.pipeline import Plan
from compiler.runtime.arrays import Array
from compiler.runtime.cuda import cuda_device
from compiler.runtime.executor import Executor
from compiler.runtime.linker import Definition
from compiler.runtime.runner import link

_OURS, _COLD = "fusetune", "cold"


@dataclass(frozen=True)
class Comparison:
    """One workload's row of `bench.csv`. Times are medians, in microseconds.

    The `host` times are the CPU time of a warm call, and are measured only on a GPU.
    """

    workload: str
    megabytes: float
    schedulers: str
    implementation: str  # what computes its matmuls
    params_from: str
    limit: str
    limit_us: float
    over_limit: float
    fusetune_us: float
    cold_us: float | None  # our time before CUTLASS is built; None if the plan uses no CUTLASS
    eager_us: float | None
    inductor_us: float | None
    max_autotune_us: float | None
    liger_us: float | None
    cublaslt_us: float | None
    cupy_fuse_us: float | None
    fusetune_host_us: float | None
    eager_host_us: float | None
    inductor_host_us: float | None
    library: str


class Contenders:
    """One workload's implementations, ours and the peers', compiled and ready to be timed."""

    def __init__(
        self, workload: Workload, placement: Placement, peers: Collection[Peer], seed: int
    ) -> None:
        self._workload, self._fusion, self._seed = workload, workload.concretized(), seed
        on_gpu = placement.device.target.arch is not None
        library = self._library = placement.library or default_library(on_gpu, prefer_torch=True)
        self._turn = functools.partial(
            gpu_turn, None if library.gpu is None else cuda_device(library.gpu).uuid
        )
        self._plan = workload.planned(placement.device)
        follow_tf32(self._fusion, library)
        self._inputs = Inputs(self._fusion, workload.arguments, seed, library, self._turn)
        with self._turn():
            timing.release_memory(library)
            self._functions = {_OURS: self._checked(self._plan)}
            if not workload.params and bool(self._plan.program.mainloops):
                cold = workload.planned(placement.device, is_built=lambda _: False)
                self._functions[_COLD] = self._checked(cold, "without CUTLASS, ")
            self._sets = rotation(self._inputs.on(library), library, least_bytes(self._fusion))
            library.synchronize()
        self._functions |= peers_of(workload, library, peers, self._sets[0], self._turn)

    def _checked(self, plan: Plan, condition: str = "") -> Callable[..., Array]:
        """Links a plan into a function, after checking that its results are right."""
        library, inputs = self._library, self._inputs
        run = link(
            plan.program, library, draw_seed=lambda: library.filled(self._seed, DataType.Int)
        )
        if reason := inputs.checker(library).why_wrong(run(*inputs.on(library))):
            raise RunError(f"{self._workload.name} is not timed, because {condition}{reason}")
        return link(plan.program, library)

    def compare(self, rounds: int) -> Comparison:
        library, fusion = self._library, self._fusion
        with self._turn():
            limit = limit_of(fusion, library)
            limit_timers = limit.timers()
            timers: dict[str | int, timing.Timer] = dict(enumerate(limit_timers))
            for name, function in self._functions.items():
                timers[name] = timing.device_timer(library, function, self._sets)
            samples = timing.interleave(timers, rounds, self._seed)
            host = {} if library.gpu is None else self._host_times()
        times = {name: statistics.median(each) for name, each in samples.items()}
        limit_us = limit.combine([times[number] for number in range(len(limit_timers))])
        choices = self._plan.choices
        multipliers = dict.fromkeys(_multiplier(each, limit.name) for each in choices)
        return Comparison(
            workload=self._workload.name,
            megabytes=least_bytes(fusion) / 1e6,
            schedulers="+".join(choice.scheduler for choice in choices),
            implementation="; ".join(filter(None, multipliers)),
            params_from="+".join(dict.fromkeys(choice.origin for choice in choices)),
            limit=limit.name,
            limit_us=limit_us,
            over_limit=times[_OURS] / limit_us,
            fusetune_us=times[_OURS],
            cold_us=times.get(_COLD),
            eager_us=times.get(Peer.eager),
            inductor_us=times.get(Peer.inductor),
            max_autotune_us=times.get(Peer.max_autotune),
            liger_us=times.get(Peer.liger),
            cublaslt_us=times.get(Peer.cublaslt),
            cupy_fuse_us=times.get(Peer.cupy_fuse),
            fusetune_host_us=host.get(_OURS),
            eager_host_us=host.get(Peer.eager),
            inductor_host_us=host.get(Peer.inductor),
            library=f"{library.name} {library.module.__version__}",
        )

    def _host_times(self) -> dict[str, float]:
        """The CPU time of a warm call, for fusetune, eager PyTorch and Inductor.

        Ours is called as a user would call it, so that its time includes the look-up of its plan.
        """
        functions = self._functions | {_OURS: _as_its_user_calls_it(self._workload)}
        functions[_OURS](*self._sets[0])
        return {
            name: timing.host_microseconds(self._library, function, self._sets[0])
            for name, function in functions.items()
            if name in (_OURS, Peer.eager, Peer.inductor)
        }


def _multiplier(choice: Choice, library: str) -> str | None:
    """What computes a segment's matmul, if it has one."""
    parts = choice.program.kernels
    for place, part in enumerate(parts):
        if part.multiplier:
            return f"{part.multiplier}, after a copy" if place else part.multiplier
    if choice.params.get(KERNEL_PARAMETER) == MATVEC:
        return "a reduction"
    if not any(step.is_matmul for step in choice.program.externs):
        return None
    return f"{library} and a kernel" if parts else library


def _as_its_user_calls_it(workload: Workload) -> Callable[..., Array]:
    if workload.function is not None:
        return fuse(workload.function).with_params(workload.params)
    executor = Executor(lambda _: Definition(workload.fusion, list), workload.params)
    return lambda *arguments: executor.run(arguments)
