"""Runs candidates in another process, which is replaced when one of them crashes or hangs.

It takes a process, since a kernel that faults ruins its CUDA context for good.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from autotune.errors import RunError
from autotune.locks import gpu_turn
from autotune.measure.data import default_library
from autotune.measure.rig import Rig, WrongResultError
from autotune.remote import LostError, OverdueError, Remote
from autotune.workloads.workload import Job
from compiler.launch.program import Program
from compiler.runtime.arrays import Library
from compiler.runtime.cuda import cuda_device

Argument = TypeVar("Argument")
Result = TypeVar("Result")

# A candidate times out after this long, plus 20 times what the problem's first candidate took. For
# the first one, the set-up's time stands in.
PATIENCE_SECONDS = 30.0
_SETUP_SECONDS = 900.0


class CandidateError(Exception):
    """A candidate could not be timed. `status` names the failure as the records do."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(status, detail)
        self.status, self.detail = status, detail


class Worker:
    """Checks and times programs on one device, through a `Rig` in a replaceable process."""

    def __init__(self, gpu: int | None) -> None:
        self._uuid = None if gpu is None else cuda_device(gpu).uuid
        self._environment = {} if gpu is None else _only_visible(gpu)
        self._process: Remote[_Bench] | None = self._start()  # PyTorch takes seconds to import
        self._task: tuple[Job, Library | None, int] | None = None
        self._setup_seconds: float | None = None  # None until the worker has the task's data
        self._usual_seconds: float | None = None

    def turn_to(self, job: Job, library: Library | None, seed: int) -> None:
        """Sets the problem that later calls measure. Its data is made at the first of them."""
        if library is not None and library.gpu is not None:
            library = replace(library, gpu=0)  # the only one that the worker sees
        self._task, self._setup_seconds, self._usual_seconds = (job, library, seed), None, None

    def measure(self, program: Program) -> list[float]:
        return self._call(Rig.measure, program, weight=1)

    def compare(self, programs: Sequence[Program]) -> list[list[float]]:
        return self._call(Rig.compare, programs, weight=4 * len(programs))

    def stop(self) -> None:
        if self._process is not None:
            self._process.stop()
        self._process, self._setup_seconds = None, None

    def _start(self) -> Remote[_Bench]:
        return Remote(functools.partial(_Bench, self._uuid), self._environment)

    def _call(
        self, method: Callable[[Rig, Argument], Result], argument: Argument, weight: int
    ) -> Result:
        process = self._process = self._process or self._start()
        self._setup_seconds = self._setup_seconds or self._set_up(process)
        patience = weight * (PATIENCE_SECONDS + 20 * (self._usual_seconds or self._setup_seconds))
        with gpu_turn(self._uuid), self._replacing():
            start = time.monotonic()
            result = process.call(patience, _Bench.apply, method, argument)
        self._usual_seconds = self._usual_seconds or (time.monotonic() - start) / weight
        return result

    def _set_up(self, process: Remote[_Bench]) -> float:
        assert self._task is not None
        try:
            with self._replacing():
                return process.call(_SETUP_SECONDS, _Bench.set_up, *self._task)
        except CandidateError as error:
            raise RunError(f"cannot prepare its inputs: {error.detail}") from None

    @contextlib.contextmanager
    def _replacing(self) -> Iterator[None]:
        """Turns a lost or late process into a `CandidateError`, and stops it after a failure.

        Only a wrong result leaves the process fit for more work.
        """
        try:
            yield
        except (LostError, OverdueError) as error:
            self.stop()
            status = "timeout" if isinstance(error, OverdueError) else "crashed"
            raise CandidateError(status, str(error)) from None
        except CandidateError as error:
            if error.status != "wrong_result":
                self.stop()
            raise


def _only_visible(gpu: int) -> dict[str, str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[gpu] if visible else str(gpu)}


class _Bench:
    """The object in the worker's process, which holds the current problem's `Rig`."""

    def __init__(self, uuid: str | None) -> None:
        self._uuid = uuid
        self._rig: Rig | None = None
        with _as_candidate_error():
            self._library = default_library(on_gpu=uuid is not None)

    def set_up(self, job: Job, library: Library | None, seed: int) -> float:
        """Makes a problem's rig, and returns the seconds that this took."""
        self._rig, start = None, time.monotonic()  # the last problem's arrays are freed first
        with _as_candidate_error():
            self._rig = Rig(job, library or self._library, seed, lambda: gpu_turn(self._uuid))
        return time.monotonic() - start

    def apply(self, method: Callable[[Rig, Argument], Result], argument: Argument) -> Result:
        assert self._rig is not None
        with _as_candidate_error():
            return method(self._rig, argument)


@contextlib.contextmanager
def _as_candidate_error() -> Iterator[None]:
    try:
        yield
    except WrongResultError as error:
        raise CandidateError("wrong_result", str(error)) from None
    except Exception as error:  # PyTorch and CuPy each have their own for a lack of memory
        status = "out_of_memory" if "MemoryError" in type(error).__name__ else "crashed"
        raise CandidateError(status, f"{type(error).__name__}: {error}") from None
