"""Runs candidates in another process, which is replaced when one of them crashes or hangs.

A kernel that faults ruins its process's CUDA context for good, so nothing less will do.
"""

from __future__ import annotations

import multiprocessing
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self, TypeVar

from autotune.errors import RunError
from autotune.measure.data import default_library
from autotune.measure.rig import Rig, WrongResultError
from autotune.workloads.workload import Job
from compiler.heuristics.scheduler import Implementation
from compiler.runtime.libraries import Library

Argument = TypeVar("Argument")
Result = TypeVar("Result")

PATIENCE_SECONDS = 30.0  # for one candidate, beyond 20 times what the problem's first one took
_SETUP_SECONDS = 900.0


class CandidateError(Exception):
    """A candidate that gave no time. `status` is what the records call that."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(status, detail)
        self.status, self.detail = status, detail


@dataclass(frozen=True)
class _Setup:
    job: Job
    library: Library | None
    seed: int


class Worker:
    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None
        self._setup: _Setup | None = None
        self._is_set_up = False
        self._usual_seconds: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def turn_to(self, job: Job, library: Library | None, seed: int) -> None:
        self._setup, self._is_set_up, self._usual_seconds = _Setup(job, library, seed), False, None

    def measure(self, implementation: Implementation) -> float:
        return self._call(Rig.measure, implementation, weight=1)

    def compare(self, implementations: Sequence[Implementation]) -> list[list[float]]:
        return self._call(Rig.compare, implementations, weight=4 * len(implementations))

    def _call(
        self, method: Callable[[Rig, Argument], Result], argument: Argument, weight: int
    ) -> Result:
        if not self._is_set_up:
            try:
                self._exchange(self._setup, _SETUP_SECONDS)
            except CandidateError as error:
                raise RunError(f"cannot prepare its inputs: {error.detail}") from None
            self._is_set_up = True
        usual, start = self._usual_seconds, time.monotonic()
        patience = _SETUP_SECONDS if usual is None else weight * (PATIENCE_SECONDS + 20 * usual)
        result: Result = self._exchange((method, argument), patience)  # type: ignore[assignment]
        self._usual_seconds = usual or (time.monotonic() - start) / weight
        return result

    def _exchange(self, request: object, seconds: float) -> object:
        process, connection = self._running = self._running or _start()
        try:
            connection.send(request)
            if connection.poll(seconds):
                reply = connection.recv()
            else:
                reply = CandidateError("timeout", f"no answer in {seconds:.0f} s")
        except (EOFError, OSError):
            process.join(5)
            reply = CandidateError("crashed", f"the worker died with status {process.exitcode}")
        if not isinstance(reply, CandidateError):
            return reply
        if reply.status != "wrong_result":
            self._stop()
        raise reply

    def _stop(self) -> None:
        if self._running is not None:
            process, connection = self._running
            process.kill()
            process.join()
            connection.close()
        self._running, self._is_set_up = None, False


def _start() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on
    rig = None
    try:
        while True:
            request, reply = connection.recv(), None
            try:
                if isinstance(request, _Setup):
                    rig = None  # free the last problem's arrays first
                    on_gpu = request.job.problem.target.arch is not None
                    rig = Rig(request.job, request.library or default_library(on_gpu), request.seed)
                else:
                    method, argument = request
                    reply = method(rig, argument)
            except WrongResultError as error:
                reply = CandidateError("wrong_result", str(error))
            except Exception as error:
                reply = CandidateError("crashed", f"{type(error).__name__}: {error}")
            connection.send(reply)
    except (EOFError, OSError):  # the parent is gone
        return
