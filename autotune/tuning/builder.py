"""Builds candidates in threads, while earlier ones are timed."""

from __future__ import annotations

import time
from concurrent.futures import Future

from autotune.display import say
from autotune.waiting import as_finished
from compiler.errors import ToolchainError
from compiler.heuristics.choose import schedule
from compiler.heuristics.problem import Problem
from compiler.heuristics.space import Point
from compiler.launch.memory import plan_memory
from compiler.launch.program import Program
from compiler.runtime.build.recipes import mainloop_recipe
from compiler.runtime.build.threads import BuildPool, core_count
from compiler.runtime.build.versions import why_cutlass_cannot_run
from compiler.runtime.device import Device

_MAINLOOP_SECONDS = 45  # no mainloop's build starts with less time left than this


class NoMainloopError(ToolchainError):
    """A candidate's CUTLASS mainloop cannot be had. Its scheduler's others may still work."""


def finished(build: Future[Program]) -> Program:
    """Waits for a build."""
    return next(as_finished([build])).result()


class Builder:
    """A pool of threads that schedule candidates and build their kernels."""

    def __init__(self, device: Device) -> None:
        self._device, self._said = device, dict[str, object]()
        self._threads = BuildPool(core_count())

    def start(self, problem: Problem, point: Point, deadline: float) -> Future[Program]:
        return self._threads.submit(self._build, problem, point, deadline)

    def stop(self) -> None:
        self._threads.abandon()

    def say_once(self, message: str) -> None:
        if self._said.setdefault(message, mark := object()) is mark:
            say(message)

    def _build(self, problem: Problem, point: Point, deadline: float) -> Program:
        program = plan_memory(schedule(problem, point))
        for mainloop in program.mainloops:
            if reason := why_cutlass_cannot_run():
                raise NoMainloopError(reason)
            if not (recipe := mainloop_recipe(mainloop)).cached():
                if deadline - time.monotonic() < _MAINLOOP_SECONDS:
                    raise NoMainloopError("the time limit leaves too little for a build")
                self.say_once(f"building a CUTLASS mainloop, which takes about 20 s: {mainloop}")
                try:
                    recipe.fetch()
                except ToolchainError as error:
                    raise NoMainloopError(str(error)) from None
        for kernel in program.kernels:
            self._device.recipe(kernel).fetch()
        return program
