"""Times calls on the device: with events on a GPU, leaving out host time, or else by the clock."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from compiler.runtime.arrays import Array, Library, PyTorch

Timer: TypeAlias = Callable[[], float]  # takes one sample: microseconds per call
Name = TypeVar("Name")

_CALLS_PER_SAMPLE = 12
_LONG_SAMPLE_MICROSECONDS = 2000  # a sample this long needs no more calls
_HOST_SAMPLE_SECONDS = 2e-3


def device_timer(
    library: Library,
    function: Callable[..., Array],
    rotation: Sequence[Sequence[Array]],
    likely_us: float | None = None,
    is_queued: bool = False,
) -> Timer:
    """A timer of a function's time on the library's device.

    On a GPU, successive calls take successive sets of arguments from `rotation`, and write to
    different outputs. `likely_us`, if known, saves a sample to decide how many calls to time.
    `is_queued` is for a function that no CUDA graph can hold.
    """
    if library.gpu is None:
        return clock_timer(function, rotation[0], time.perf_counter)
    kind = _TorchGraph if isinstance(library, PyTorch) and not is_queued else _Queue

    def timer(calls: Sequence[Sequence[Array]]) -> Timer:
        def run_all() -> object:
            return collections.deque(itertools.starmap(function, calls), maxlen=len(rotation))

        sampler = kind(library, run_all)
        return lambda: sampler.milliseconds() * 1e3 / len(calls)

    once = functools.cache(lambda: timer(rotation))
    calls = min(_CALLS_PER_SAMPLE, _LONG_SAMPLE_MICROSECONDS / (likely_us or once()()))
    repeats = math.ceil(calls / len(rotation))
    return once() if repeats == 1 else timer(list(rotation) * repeats)


def interleave(timers: Mapping[Name, Timer], rounds: int, seed: int = 0) -> dict[Name, list[float]]:
    """Sample all the contenders in each of several shuffled rounds, since clocks drift."""
    order, rng = list(timers), random.Random(seed)
    samples: dict[Name, list[float]] = {name: [] for name in order}
    for _ in range(rounds):
        rng.shuffle(order)
        for name in order:
            samples[name].append(timers[name]())
    return samples


def host_microseconds(
    library: Library, function: Callable[..., Array], arguments: Sequence[Array]
) -> float:
    """The CPU time of one warm call, measured in bursts too short to fill the GPU's queue."""
    samples = []
    for _ in range(15):
        library.synchronize()
        start = time.perf_counter()
        for _ in range(50):
            function(*arguments)
        samples.append((time.perf_counter() - start) * 1e6 / 50)
    library.synchronize()
    return statistics.median(samples)


def release_memory(library: Library) -> None:
    """Give back the memory of discarded graphs and arrays."""
    if library.gpu is None:
        return
    if isinstance(library, PyTorch):
        _workspace.cache_clear()
        library.module.cuda.empty_cache()
    else:
        library.module.get_default_memory_pool().free_all_blocks()


def clock_timer(
    function: Callable[..., Array], arguments: Sequence[Array], clock: Callable[[], float]
) -> Timer:
    """A timer that repeats a call for about 2 ms, and reads the time from `clock`."""

    def sample() -> float:
        start, calls = clock(), 0
        while (elapsed := clock() - start) < _HOST_SAMPLE_SECONDS or not calls:
            function(*arguments)
            calls += 1
        return elapsed * 1e6 / calls

    function(*arguments)
    return sample


@functools.cache
def _workspace(library: Library) -> tuple[Array, Array]:
    """A stream for timing, and a graph whose memory pool all the timed graphs share.

    A pool for each graph would be slow to allocate.
    """
    torch = library.module
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(library.gpu)
    with torch.cuda.stream(stream):
        graph.capture_begin()
        torch.zeros(1, device=f"cuda:{library.gpu}")
        graph.capture_end()
    return stream, graph


class _TorchGraph:
    """Times calls by replaying them as a CUDA graph, in PyTorch.

    Each sample replays twice and times the second, so that the first hides the launch. A graph
    holds only addresses, so this keeps `run_all`, its inputs and its last outputs alive.
    """

    def __init__(self, library: Library, run_all: Callable[[], object]) -> None:
        cuda = self._cuda = library.module.cuda
        self._graph, (self._stream, owner) = cuda.CUDAGraph(), _workspace(library)
        library.synchronize()
        with cuda.stream(self._stream):
            run_all()  # whatever is done once, such as compiling, must not be captured
            library.synchronize()
            self._graph.capture_begin(owner.pool())
            try:
                self._alive = run_all, run_all()
            finally:
                self._graph.capture_end()

    def milliseconds(self) -> float:
        events = [self._cuda.Event(enable_timing=True) for _ in range(2)]
        with self._cuda.stream(self._stream):
            for event in events:
                self._graph.replay()
                event.record()
        events[1].synchronize()
        return float(events[0].elapsed_time(events[1]))


_WAIT = """extern "C" __global__ void wait(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}"""
_CYCLES_PER_SECOND = 3e9  # more than any GPU's clock


class _Queue:
    """Times calls by queueing them up behind a kernel that keeps the GPU busy.

    It is for what a CUDA graph would not do: CuPy cannot capture cuBLAS in one, nor PyTorch a
    backward pass whose parameters are in use on another stream.
    """

    def __init__(self, library: Library, run_all: Callable[[], object]) -> None:
        cuda, self._run_all = library.module.cuda, run_all
        if isinstance(library, PyTorch):
            self._device, self._wait = cuda.device(library.gpu), cuda._sleep
            self._event = functools.partial(cuda.Event, enable_timing=True)
            self._elapsed = cuda.Event.elapsed_time
        else:
            kernel = library.module.RawKernel(_WAIT, "wait")
            self._device, self._wait = cuda.Device(library.gpu), lambda n: kernel((1,), (1,), (n,))
            self._event, self._elapsed = cuda.Event, cuda.get_elapsed_time
        with self._device:
            run_all()
            start = time.perf_counter()
            run_all()
            self._cycles = int(3 * (time.perf_counter() - start) * _CYCLES_PER_SECOND)

    def milliseconds(self) -> float:
        with self._device:
            events = [self._event() for _ in range(2)]
            self._wait(self._cycles)
            for event in events:
                self._run_all()
                event.record()
        events[1].synchronize()
        return float(self._elapsed(*events))
