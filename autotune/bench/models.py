"""`autotune bench models`: a model's step, first call and memory, beside eager and Inductor."""

from __future__ import annotations

import functools
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from autotune import display
from autotune.bench.contender import Contender
from autotune.bench.peers import Peer
from autotune.bench.settings import Settings
from autotune.errors import RunError
from autotune.measure.timing import interleave
from autotune.placement import uses_gpu
from autotune.records.folder import Records
from autotune.remote import Remote
from autotune.workloads.models import Model
from compiler.heuristics.problem import HOST
from compiler.runtime.build import background
from compiler.runtime.cuda import cuda_device

# "fusetune" has the user's kernel cache and parameters, and "cold" has none.
_OURS = ("fusetune", "cold")
# Rounding to bfloat16 alone moves Llama's logits by 3%, and ResNet's gradients by 20%.
LOGITS_ERROR, GRADIENTS_ERROR = 0.1, 0.3


@dataclass(frozen=True)
class StepComparison:
    """One model's row of `models.csv`."""

    workload: str
    inputs: str
    fusetune_ms: float
    cold_ms: float
    eager_ms: float
    inductor_ms: float | None
    speed: float | None  # Inductor's time over fusetune's
    fusetune_first_s: float
    cold_first_s: float
    inductor_first_s: float | None
    fusetune_mb: float | None
    cold_mb: float | None
    eager_mb: float | None
    inductor_mb: float | None
    fusetune_error: float
    inductor_error: float | None
    fused_share: float
    jobs: int
    library: str


def bench_models(
    models: Sequence[Model], settings: Settings, failures: list[str]
) -> list[StepComparison]:
    """Times each model's step, and adds a message to `failures` for any that cannot be timed.

    Each row is written to `models.csv` as soon as it is known.
    """
    rows: list[StepComparison] = []
    for batch in settings.batches(models, "models"):
        records = Records(
            settings.results, cuda_device(0).target if uses_gpu(settings.device) else HOST
        )
        with ExitStack() as running:
            contests = [_Contest(model, settings, running) for model in batch]
            display.say(f"compiling {', '.join(each.model.name for each in contests)}")
            _compile(contests)
            for contest in contests:
                try:
                    rows.append(contest.compare())
                except Exception as error:  # such as a GPU's memory running out
                    failures.append(f"{contest.model.name}: {type(error).__name__}: {error}")
                else:
                    records.update_table("models", "workload", asdict(rows[-1]))
                contest.stop()
    return rows


def _compile(contests: Sequence[_Contest]) -> None:
    """Starts every contender, and then makes all their first calls at once.

    So no process is still importing when a first call begins, or compiling when a step is timed.
    """
    entrants = [(contest, name) for contest in contests for name in contest.contenders]
    for contest, name in entrants:
        contest.start(name)
    with ThreadPoolExecutor(len(entrants)) as threads:
        list(threads.map(lambda each: each[0].compile(each[1]), entrants))


class _Contest:
    """The contenders for one model, each in a process of its own."""

    def __init__(self, model: Model, settings: Settings, running: ExitStack) -> None:
        self.model, self._settings = model, settings
        self._firsts: dict[str, float] = {}
        self._failures: list[Exception] = []
        self._library = ""
        empty = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="fusetune-")))
        caches = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
        self.contenders: dict[str, Remote[Contender]] = {}
        names = (*_OURS, Peer.inductor) if Peer.inductor in settings.peers else _OURS
        for name in names:
            folders = caches | ({"FUSETUNE_HOME": "home"} if name == "cold" else {})
            environment = {key: str(empty / name / each) for key, each in folders.items()}
            backend = "fusetune" if name in _OURS else "inductor"
            self.contenders[name] = Remote(
                functools.partial(Contender, model, backend, uses_gpu(settings.device)),
                environment | {background.SETTING: "0"},
            )
        running.callback(self.stop)

    def start(self, name: str) -> None:
        try:
            self._library = self.contenders[name].call(None, Contender.start)
        except Exception as error:
            self._failures.append(error)

    def compile(self, name: str) -> None:
        try:
            self._firsts[name] = self.contenders[name].call(None, Contender.first_call_seconds)
        except Exception as error:
            self._failures.append(error)

    def compare(self) -> StepComparison:
        if self._failures:
            raise self._failures[0]
        own = self.contenders["fusetune"]
        runners = {name: (remote, False) for name, remote in self.contenders.items()}
        runners[Peer.eager] = own, True
        prints = {n: r.call(None, Contender.footprint, eager) for n, (r, eager) in runners.items()}
        errors = {name: each.error for name, each in prints.items()}
        _check(errors, GRADIENTS_ERROR if self.model.mode == "training" else LOGITS_ERROR)
        timers = {
            name: functools.partial(remote.call, None, Contender.step_milliseconds, eager)
            for name, (remote, eager) in runners.items()
        }
        samples = interleave(timers, self._settings.rounds)
        times = {name: statistics.median(each) for name, each in samples.items()}
        memory = {name: each.megabytes for name, each in prints.items()}
        theirs = times.get(Peer.inductor)
        return StepComparison(
            workload=self.model.name,
            inputs=self.model.summary if uses_gpu(self._settings.device) else "small",
            fusetune_ms=times["fusetune"],
            cold_ms=times["cold"],
            eager_ms=times[Peer.eager],
            inductor_ms=theirs,
            speed=theirs and theirs / times["fusetune"],
            fusetune_first_s=self._firsts["fusetune"],
            cold_first_s=self._firsts["cold"],
            inductor_first_s=self._firsts.get(Peer.inductor),
            fusetune_mb=memory["fusetune"],
            cold_mb=memory["cold"],
            eager_mb=memory[Peer.eager],
            inductor_mb=memory.get(Peer.inductor),
            fusetune_error=errors["fusetune"],
            inductor_error=errors.get(Peer.inductor),
            fused_share=own.call(None, Contender.fused_share),
            jobs=self._settings.jobs,
            library=self._library,
        )

    def stop(self) -> None:
        for remote in self.contenders.values():
            remote.stop()


def _check(errors: Mapping[str, float], least: float) -> None:
    """Raises if our results are too far from eager's. An error up to `least` always passes.

    Dropout makes eager differ from itself by much the same amount each time, so a little more than
    that difference passes too.
    """
    allowed = max(least, 1.1 * errors[Peer.eager])
    for name in _OURS:
        if not errors[name] <= allowed:  # so that NaN fails too
            raise RunError(f"it is not timed, because it is {errors[name]:.1%} away from eager")


def print_steps(rows: Sequence[StepComparison]) -> None:
    columns = {
        "workload": "workload",
        "fusetune ms": "fusetune_ms",
        "cold ms": "cold_ms",
        "eager ms": "eager_ms",
        "Inductor ms": "inductor_ms",
        "speed": "speed",
        "first s": "fusetune_first_s",
        "cold first s": "cold_first_s",
        "Inductor first s": "inductor_first_s",
        "MB": "fusetune_mb",
        "eager MB": "eager_mb",
        "Inductor MB": "inductor_mb",
        "fused": "fused_share",
    }
    display.print_records(columns, rows)
