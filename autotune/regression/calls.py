"""A user's call of a fusion, as the subject of a benchmark."""

from __future__ import annotations

import functools
import hashlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from threadpoolctl import ThreadpoolController

import compiler
from autotune.locks import gpu_turn
from autotune.measure import processor, timing
from autotune.measure.limit import Limit, limit_of, operations_of
from autotune.measure.rotation import rotation
from autotune.regression.saved import Clock
from autotune.regression.takes import Subject, Take, Work
from autotune.workloads.workload import least_bytes
from compiler.errors import ToolchainError
from compiler.frontend.fuse import Fused
from compiler.frontend.nvfuser.definition import FusionDefinition
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.pipeline import Plan
from compiler.runtime.arrays import Array, CuPy, Library
from compiler.runtime.build.recipes import mainloop_recipe
from compiler.runtime.build.toolchains import cxx_version, nvrtc_version
from compiler.runtime.cuda import cuda_device
from compiler.runtime.driver import driver_version
from compiler.runtime.executor import Executor
from compiler.runtime.explanation import explain
from compiler.runtime.runner import link

_ROUNDS = 3  # in each take


def bind(
    fused: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Executor, Sequence[object]]:
    """The executor that a call of `fused` would run, and the arguments that it would get."""
    if not isinstance(fused, Fused | FusionDefinition):
        raise TypeError(
            "fusion_benchmark takes a `fuse` function or a FusionDefinition, and then its "
            f"arguments, not a {type(fused).__name__}"
        )
    binder: Callable[..., tuple[Executor, Sequence[object]]] = fused._bind
    return binder(*args, **kwargs)


@dataclass(frozen=True)
class BuiltCall:
    """One call of a fusion, planned and built, with its arguments."""

    plan: Plan
    library: Library
    run: Callable[..., Array]
    arguments: Sequence[object]

    @staticmethod
    def of(executor: Executor, arguments: Sequence[object]) -> BuiltCall:
        """Plans and builds a call.

        It waits for CUTLASS's builds, or else the state of the cache would decide what is timed.
        """
        plan, library, definition = executor.planned(arguments)
        fetched: set[Mainloop] = set()
        with suppress(ToolchainError):  # then the entry has the fallback, and its reason
            while awaited := set(plan.awaited) - fetched:
                for mainloop in awaited:
                    mainloop_recipe(mainloop).fetch()
                fetched |= awaited
                plan, library, definition = executor.planned(arguments)
        run = link(plan.program, library, definition.finish)
        return BuiltCall(plan, library, run, (*arguments, *definition.numbers))

    def subject(self) -> Subject:
        """The call as a benchmark, which measures its device time on copies of the arguments."""
        work = work_of(self.plan, self.library)
        with _turn(self.library):
            timing.release_memory(self.library)
            limit = limit_of(self.plan.fusion, self.library)
        if self.library.gpu is None:
            take = functools.partial(self._take_on_host, limit, ThreadpoolController())
            return Subject(work, Clock.host, processor.REFERENCE, limit.name, take)
        return Subject(work, Clock.gpu, limit.description, limit.name, lambda: self._take(limit))

    def _take(self, limit: Limit) -> Take:
        with _turn(self.library):
            timer = timing.device_timer(self.library, self.run, self._copies())
            times, *parts = _rounds(*map(_rested, [timer, *limit.timers()]))
        limits = list(map(limit.combine, zip(*parts, strict=True)))
        return Take(times, limits, statistics.median(limits))

    def _take_on_host(self, limit: Limit, pools: ThreadpoolController) -> Take:
        """One take on the CPU, where BLAS is held to one core, since our kernels use one."""
        with pools.limit(limits=1):
            timer = timing.clock_timer(self.run, self._copies()[0], processor.own_clock())
            times, references = _rounds(timer, processor.reference_timer())
            return Take(times, references, limit.combine([each() for each in limit.timers()]))

    def _copies(self) -> list[list[Array]]:
        return rotation(self.arguments, self.library, least_bytes(self.plan.fusion))


def _rested(timer: timing.Timer) -> timing.Timer:
    """A timer that sleeps after each sample, for as long as the sample took.

    Otherwise the GPU's power limit would soon slow each kernel by a different amount.
    """

    def sample() -> float:
        start, microseconds = time.perf_counter(), timer()
        time.sleep(time.perf_counter() - start)
        return microseconds

    return sample


def _rounds(*timers: timing.Timer) -> list[list[float]]:
    return list(timing.interleave(dict(enumerate(timers)), _ROUNDS).values())


def work_of(plan: Plan, library: Library) -> Work:
    device, card = plan.target.name, ""
    software = [f"fusetune {compiler.__version__}", f"{library.name} {library.module.__version__}"]
    if library.gpu is None:
        device = f"{device} ({processor.processor_name()})"
        software.append(cxx_version())
    else:
        card = _digest(cuda_device(library.gpu).uuid)
        software += [f"CUDA {driver_version()}", f"NVRTC {nvrtc_version()}"]
    amounts = least_bytes(plan.fusion), operations_of(plan.fusion)
    return Work(device, card, ", ".join(software), *amounts, _segments(plan))


def _segments(plan: Plan) -> list[dict[str, object]]:
    return [
        {"scheduler": each.scheduler, "params": each.params, "params_from": each.params_from}
        | ({"source": _digest(each.source)} if each.source else {})
        | ({"fallback": each.fallback} if each.fallback else {})
        for each in explain(plan).segments
    ]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


@contextmanager
def _turn(library: Library) -> Iterator[None]:
    """Makes the arrays' GPU current, and holds its lock, so that no tuner disturbs the timing."""
    with ExitStack() as stack:
        if library.gpu is not None:
            stack.enter_context(gpu_turn(cuda_device(library.gpu).uuid))
        if isinstance(library, CuPy):
            stack.enter_context(library.module.cuda.Device(library.gpu))
        yield
