"""One problem's data on its device, against which programs are checked and timed."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from autotune.locks import Turn
from autotune.measure.data import Inputs, follow_tf32
from autotune.measure.rotation import rotation
from autotune.measure.timing import Timer, device_timer, interleave, release_memory
from autotune.workloads.workload import Job, least_bytes
from compiler.ir.array_spec import ArraySpec
from compiler.launch.program import Program
from compiler.runtime.arrays import Allocator, Array, Library
from compiler.runtime.runner import link

_SEARCH_SAMPLES = 5
_HOPELESS = 1.25  # times the best so far
_CONFIRM_ROUNDS = 21


class WrongResultError(Exception):
    """A program ran, and computed something else."""


class Rig:
    """One problem's inputs and expected results on a device, to check and time its candidates."""

    def __init__(self, job: Job, library: Library, seed: int, turn: Turn = nullcontext) -> None:
        fusion = job.problem.as_written
        follow_tf32(fusion, library)
        self._inputs, self._library = Inputs(fusion, job.arguments, seed, library, turn), library
        self._best_us: float | None = None
        with turn():
            release_memory(library)
            self._checker = self._inputs.checker(library)
            self._rotation = rotation(self._inputs.on(library), library, least_bytes(fusion))
            library.synchronize()

    def measure(self, program: Program) -> list[float]:
        """Checks a program, and returns samples of its time in microseconds.

        A candidate that is far behind the best is dropped after two samples, and only the shorter
        is returned. One would not do, since a stalled CPU can make a sample many times too long.
        """
        timer = self.checked_timer(program)
        samples = [timer(), timer()]
        if min(samples) > _HOPELESS * (self._best_us or math.inf):
            return [min(samples)]
        samples += (timer() for _ in range(_SEARCH_SAMPLES - len(samples)))
        self._best_us = min(statistics.median(samples), self._best_us or math.inf)
        return samples

    def compare(self, programs: Sequence[Program]) -> list[list[float]]:
        """Checks several programs, and returns samples of each from the same interleaved rounds."""
        timers = dict(enumerate(map(self.checked_timer, programs)))
        return list(interleave(timers, _CONFIRM_ROUNDS if len(timers) > 1 else 3).values())

    def checked_timer(self, program: Program) -> Timer:
        """A timer for a program. Raises `WrongResultError` if its results are wrong."""
        is_in_place = bool(program.updated)  # then timing changes the inputs
        arguments = self._inputs.on(self._library) if is_in_place else self._rotation[0]
        outputs = link(program, self._library, allocator=poisoning(self._library))(*arguments)
        if reason := self._checker.why_wrong(outputs):
            raise WrongResultError(reason)
        function = link(program, self._library)
        return device_timer(self._library, function, self._rotation, self._best_us)


def poisoning(library: Library) -> Allocator:
    """An allocator that fills each array with NaN, or with 113 if it is not of floats.

    An element that a kernel leaves unwritten then shows, and cannot pass on an earlier result.
    """

    def allocator(spec: ArraySpec) -> Callable[[], Array]:
        allocate = library.allocator(spec)

        def poisoned() -> Array:
            array = allocate()
            array[...] = math.nan if spec.dtype.is_inexact else 113
            return array

        return poisoned

    return allocator
