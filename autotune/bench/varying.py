"""`autotune bench models_varying`: whole jobs whose lengths vary, beside eager and Inductor."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from autotune import display
from autotune.bench.models import GRADIENTS_ERROR, LOGITS_ERROR
from autotune.bench.peers import Peer
from autotune.bench.settings import Settings
from autotune.bench.stalls import Figures, figures_of
from autotune.bench.varying_runner import Attention, VaryingRunner
from autotune.errors import RunError
from autotune.placement import uses_gpu
from autotune.records.folder import Records
from autotune.remote import Remote
from autotune.workloads.varying import VaryingJob
from compiler.heuristics.problem import HOST
from compiler.runtime.cuda import cuda_device

_OURS = "fusetune"
BACKENDS = (_OURS, Peer.inductor.value, Peer.eager.value)
# The settings that move each cache of compiled code. The last is the CUDA driver's own cache.
_CACHES = ("FUSETUNE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


@dataclass(frozen=True)
class VaryingRun(Figures):
    """One job under one backend: a row of `varying.csv`."""

    workload: str
    backend: str
    attention: Attention
    inputs: str
    seed: int
    error: float  # the largest distance from eager's results
    library: str

    def store(self, records: Records) -> None:
        run = f"{self.workload}/{self.backend}/{self.attention}"
        records.update_table("varying", "run", {"run": run, **asdict(self)})


def bench_varying(
    jobs: Sequence[VaryingJob],
    batches: int | None,
    attention: Attention,
    settings: Settings,
    failures: list[str],
) -> list[VaryingRun]:
    """Runs each job under each backend, and adds a message to `failures` for any run that fails.

    A job has at most `batches` batches. Each row is written as soon as it is known.
    """
    rows: list[VaryingRun] = []
    # Compiles are part of what is timed, so two jobs never share the machine.
    for (job,) in replace(settings, jobs=1).batches(jobs, "varying jobs"):
        on_gpu = uses_gpu(settings.device)
        records = Records(settings.results, cuda_device(0).target if on_gpu else HOST)
        job = job if on_gpu else job.small()
        job = job if batches is None else job.shortened(batches)
        with ExitStack() as running:
            started = _start(job, attention, settings, running, failures)
            for backend, (runner, library) in started.items():
                display.say(f"running {job.name} with {backend}")
                try:
                    row = _measure(job, backend, attention, runner, settings.seed, library)
                except Exception as error:  # such as a GPU's memory running out
                    failures.append(_failure(job, backend, error))
                else:
                    rows.append(row)
                    row.store(records)
                runner.stop()
    return rows


def _start(
    job: VaryingJob,
    attention: Attention,
    settings: Settings,
    running: ExitStack,
    failures: list[str],
) -> dict[str, tuple[Remote[VaryingRunner], str]]:
    """Starts a process with empty caches for each backend, and waits until all of them are idle.

    Returns each backend's process, and the versions of its libraries.
    """
    empty = Path(
        running.enter_context(
            tempfile.TemporaryDirectory(prefix="fusetune-", ignore_cleanup_errors=True)
        )
    )
    runners, started = {}, {}
    # Ours goes last, since its background builds may outlive its process.
    for backend in (each for each in BACKENDS[::-1] if each == _OURS or each in settings.peers):
        caches = {setting: str(empty / backend / setting.lower()) for setting in _CACHES}
        runners[backend] = Remote(
            functools.partial(
                VaryingRunner, job, backend, attention, uses_gpu(settings.device), settings.seed
            ),
            caches,
        )
        running.callback(runners[backend].stop)
    for backend, runner in runners.items():
        try:
            started[backend] = runner, runner.call(None, VaryingRunner.start)
        except Exception as error:
            failures.append(_failure(job, backend, error))
    return started


def _measure(
    job: VaryingJob,
    backend: str,
    attention: Attention,
    runner: Remote[VaryingRunner],
    seed: int,
    library: str,
) -> VaryingRun:
    first, second = (runner.call(None, VaryingRunner.timed_pass) for _ in range(2))
    # The check comes last, since a length that had been checked would no longer be new.
    errors = runner.call(None, VaryingRunner.errors)
    _check(errors, GRADIENTS_ERROR if job.is_training else LOGITS_ERROR)
    return VaryingRun(
        **asdict(figures_of(first, second)),
        workload=job.name,
        backend=backend,
        attention=attention,
        inputs=f"small, {job.summary}" if job.is_small else job.summary,
        seed=seed,
        error=max(errors.values()),
        library=library,
    )


def _check(errors: Mapping[int, float], allowed: float) -> None:
    """Raises if the results at any length are too far from eager's."""
    for length, error in errors.items():
        if not error <= allowed:  # so that NaN fails too
            raise RunError(
                f"it is not recorded, because at {length} tokens it is {error:.1%} away from eager"
            )


def _failure(job: VaryingJob, backend: str, error: Exception) -> str:
    kind = "" if isinstance(error, RunError) else f"{type(error).__name__}: "
    return f"{job.name} with {backend}: {kind}{error}"


def print_varying(rows: Sequence[VaryingRun]) -> None:
    columns = {
        "workload": "workload",
        "backend": "backend",
        "total s": "total_s",
        "first steps s": "first_steps_s",
        "step ms": "step_ms",
        "new ms": "new_ms",
        "seen ms": "seen_ms",
        "stalls s": "stalls_s",
        "longest ms": "longest_stall_ms",
        "growth MB": "growth_mb",
        "graphs": "graphs",
        "late": "late_graphs",
    }
    display.print_records(columns, rows)
