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
from compiler.frontend.fuse.function import BoundFused
from compiler.frontend.nvfuser.definition import FusionDefinition
from compiler.heuristics.problem import Target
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
) -> tuple[Executor, Sequence[object]] | None:
    """The executor that a fusion's call would run, with its arguments. None if it is no fusion."""
    if not isinstance(fused, Fused | BoundFused | FusionDefinition):
        return None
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
        fusion, library = self.plan.fusion, self.library
        copies = functools.partial(rotation, self.arguments, library, least_bytes(fusion))
        limit = functools.partial(limit_of, fusion, library)
        return subject_of(work_of(self.plan, library), library, limit, self.run, copies)


def subject_of(
    work: Work,
    library: Library,
    make_limit: Callable[[], Limit],
    run: Callable[..., Array],
    copies: Callable[[], list[list[Array]]],
    device_timer: Callable[..., timing.Timer] = timing.device_timer,
) -> Subject:
    """A benchmark of a function, each of whose takes runs on fresh `copies` of its arguments."""
    with _turn(library):
        timing.release_memory(library)
        limit = make_limit()

    def take() -> Take:
        with _turn(library):
            timer = device_timer(library, run, copies())
            times, *parts = _rounds(*map(_rested, [timer, *limit.timers()]))
        limits = list(map(limit.combine, zip(*parts, strict=True)))
        return Take(times, limits, statistics.median(limits))

    def take_on_host(pools: ThreadpoolController) -> Take:
        with pools.limit(limits=1):  # BLAS is held to one core, since our kernels use one
            timer = timing.clock_timer(run, copies()[0], processor.own_clock())
            times, references = _rounds(timer, processor.reference_timer())
            return Take(times, references, limit.combine([each() for each in limit.timers()]))

    if library.gpu is None:
        on_host = functools.partial(take_on_host, ThreadpoolController())
        return Subject(work, Clock.host, processor.REFERENCE, limit.name, on_host)
    return Subject(work, Clock.gpu, limit.description, limit.name, take)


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
    amounts = least_bytes(plan.fusion), operations_of(plan.fusion)
    return work_on(library, plan.target, *amounts, _segments(plan))


def work_on(
    library: Library, target: Target, size: int, operations: int, segments: list[dict[str, object]]
) -> Work:
    device, card = target.name, ""
    software = [f"fusetune {compiler.__version__}", f"{library.name} {library.module.__version__}"]
    if library.gpu is None:
        device = f"{device} ({processor.processor_name()})"
        software.append(cxx_version())
    else:
        card = _digest(cuda_device(library.gpu).uuid)
        software += [f"CUDA {driver_version()}", f"NVRTC {nvrtc_version()}"]
    return Work(device, card, ", ".join(software), size, operations, segments)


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
