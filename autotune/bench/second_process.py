"""Starts a model's second process, whose program is `first_step.py`, and reads its times."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping

from autotune.bench import first_step
from autotune.errors import RunError
from autotune.workloads.models import Model
from compiler.runtime.build.processes import module_command, same_packages


class SecondProcess:
    """A new process that runs a model with the caches that an earlier one has filled."""

    def __init__(
        self, model: Model, backend: str, on_gpu: bool, environment: Mapping[str, str]
    ) -> None:
        """Starts the process, and returns while that is still building its model."""
        self._process = subprocess.Popen(
            [
                *module_command(first_step.__name__),
                model.name,
                "cuda" if on_gpu else "cpu",
                backend,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**same_packages(), **environment},
            bufsize=0,
            start_new_session=True,
        )

    def setup_seconds(self) -> float:
        """Waits until the model is built, and returns the time of that and of its imports."""
        return self._answer()

    def first_step_seconds(self) -> float:
        """Returns the time to import the backend, compile the built model and take a step."""
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # the missing answer reports it
            self._process.stdin.write(b"\n")
        return self._answer()

    def stop(self) -> None:
        """Kills the process, and any compilers that it has started."""
        with self._process, contextlib.suppress(ProcessLookupError):
            if self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)

    def _answer(self) -> float:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return float(line)
        raise RunError(f"its second process ended with status {self._process.wait()}")
