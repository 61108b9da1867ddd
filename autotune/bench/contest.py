"""One model's contenders, each in a process of its own, and what is measured of each.

A contender that fails leaves the contest, and the others go on.
"""

from __future__ import annotations

import functools
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from autotune import display
from autotune.bench.backends import DYNAMO, EAGER, FUSETUNE, INDUCTOR, NO_REPLAY, REDUCE_OVERHEAD
from autotune.bench.contender import Contender
from autotune.bench.second_process import SecondProcess
from autotune.bench.settings import Settings
from autotune.errors import RunError, described
from autotune.measure.timing import interleave
from autotune.placement import uses_gpu
from autotune.remote import Remote
from autotune.workloads.models import Model
from compiler.runtime.build import background

COLD = "cold"  # fusetune, without the user's kernel cache and parameters
_OURS = (FUSETUNE, COLD, NO_REPLAY)
# Rounding to bfloat16 alone moves Llama's logits by 3%, and ResNet's gradients by 20%.
LOGITS_ERROR, GRADIENTS_ERROR = 0.1, 0.3


@dataclass
class Score:
    """What has been measured of one contender."""

    step_ms: float | None = None
    first_s: float | None = None
    allocated_mb: float | None = None
    reserved_mb: float | None = None
    error: float | None = None
    skipped_cuda_graphs: int | None = None
    fused_share: float | None = None
    setup_s: float | None = None  # a second process's imports, and its building of the model
    second_s: float | None = None  # from there to the end of that process's first step


class Contest:
    """Takes a model's contenders through their stages, in the order of these methods."""

    def __init__(
        self, model: Model, settings: Settings, running: ExitStack, failures: list[str]
    ) -> None:
        self.model, self.library = model, ""
        self._settings, self._running, self._failures = settings, running, failures
        self._on_gpu = uses_gpu(settings.device)
        self._caches = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="fusetune-")))
        peers = [each for each in (NO_REPLAY, INDUCTOR, REDUCE_OVERHEAD) if each in settings.peers]
        self.scores = {name: Score() for name in (FUSETUNE, COLD, EAGER, *peers)}
        self._contenders: dict[str, Remote[Contender]] = {}
        self._second_processes: dict[str, SecondProcess] = {}
        for name in self.scores:
            backend = FUSETUNE if name == COLD else name
            self._contenders[name] = Remote(
                functools.partial(Contender, model, backend, self._on_gpu), self._environment(name)
            )
            running.callback(self._contenders[name].stop)

    def start(self) -> None:
        """Has each contender build its model, one at a time, since that takes the most memory."""
        for name, contender in list(self._contenders.items()):
            with self._dropping_on_failure(name):
                self.library = contender.call(None, Contender.start)

    def first_calls(self) -> list[Callable[[], None]]:
        """The contenders' first calls, which may be made at once."""
        return [functools.partial(self._first_call, name) for name in self._contenders]

    def measure(self) -> None:
        """Checks and times the contenders' warm steps, and then ends their processes."""
        for name in list(self._contenders):
            with self._dropping_on_failure(name):
                self._measure_footprint(name)
        least = GRADIENTS_ERROR if self.model.mode == "training" else LOGITS_ERROR
        errors = {name: s.error for name, s in self.scores.items() if s.error is not None}
        for name, contender in list(self._contenders.items()):
            with self._dropping_on_failure(name):
                check(name, errors, least)
                contender.call(None, Contender.warm_up)  # its memory has been released since
        timers = {name: functools.partial(self._sample, name) for name in self._contenders}
        samples = interleave(timers, self._settings.rounds)
        for name, contender in self._contenders.items():
            self.scores[name].step_ms = statistics.median(samples[name])
            contender.stop()

    def start_second_processes(self) -> None:
        """Starts a process on the caches that we and Inductor have filled, and one for Dynamo."""
        for name in (*(each for each in (FUSETUNE, INDUCTOR) if each in self._contenders), DYNAMO):
            process = SecondProcess(self.model, name, self._on_gpu, self._environment(name))
            self._second_processes[name] = process
            self._running.callback(process.stop)

    def await_second_processes(self) -> None:
        for name, process in list(self._second_processes.items()):
            with self._dropping_on_failure(name):
                self.scores.setdefault(name, Score()).setup_s = process.setup_seconds()

    def second_calls(self) -> list[Callable[[], None]]:
        """The second processes' first steps, which may be taken at once."""
        return [functools.partial(self._second_call, name) for name in self._second_processes]

    def _first_call(self, name: str) -> None:
        with self._dropping_on_failure(name):
            seconds = self._contenders[name].call(None, Contender.first_call_seconds)
            self.scores[name].first_s = seconds

    def _measure_footprint(self, name: str) -> None:
        contender, score = self._contenders[name], self.scores[name]
        footprint = contender.call(None, Contender.footprint)
        score.allocated_mb = footprint.memory.allocated_mb
        score.reserved_mb = footprint.memory.reserved_mb
        score.error, score.skipped_cuda_graphs = footprint.error, footprint.skipped_cuda_graphs
        report_skips(self.model.name, footprint.skipped_cuda_graphs)
        if name == FUSETUNE:
            score.fused_share = contender.call(None, Contender.fused_share)

    def _sample(self, name: str) -> float:
        """One sample of a step's time, or NaN from a contender that has failed."""
        if contender := self._contenders.get(name):
            with self._dropping_on_failure(name):
                return contender.call(None, Contender.step_milliseconds)
        return math.nan

    def _second_call(self, name: str) -> None:
        with self._dropping_on_failure(name):
            self.scores[name].second_s = self._second_processes[name].first_step_seconds()
            self._second_processes[name].stop()

    def _environment(self, name: str) -> dict[str, str]:
        folders = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
        folders |= {"FUSETUNE_HOME": "home"} if name == COLD else {}
        moved = {setting: str(self._caches / name / each) for setting, each in folders.items()}
        return moved | {background.SETTING: "0"}

    @contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # such as a GPU's memory running out
            self._failures.append(f"{self.model.name} with {name}: {described(error)}")
            display.say(f"{self.model.name} with {name} has failed")
            for processes in (self._contenders, self._second_processes):
                if name in processes:
                    processes.pop(name).stop()


def check(name: str, errors: Mapping[str, float], least: float) -> None:
    """Raises if one of our contenders is too far from eager. An error up to `least` always passes.

    Dropout makes eager differ from itself by much the same amount each time, so a little more than
    that difference passes too.
    """
    allowed = max(least, 1.1 * errors.get(EAGER, 0.0))
    if name in _OURS and not errors[name] <= allowed:  # so that NaN fails too
        raise RunError(f"it is not timed, because it is {errors[name]:.1%} away from eager")


def report_skips(workload: str, skipped_cuda_graphs: int) -> None:
    """Says so if Inductor was asked for CUDA graphs, and so is not at its best without them."""
    if skipped_cuda_graphs:
        display.say(
            f"{workload}: {REDUCE_OVERHEAD} runs {skipped_cuda_graphs} of its graphs without CUDA "
            "graphs, for the reasons that PyTorch has logged"
        )
