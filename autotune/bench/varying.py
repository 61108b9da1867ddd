"""`autotune bench models_varying`: whole jobs whose lengths vary, beside eager and Inductor."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from autotune import display
from autotune.bench.backends import EAGER, FUSETUNE, INDUCTOR, NO_REPLAY, REDUCE_OVERHEAD
from autotune.bench.contest import GRADIENTS_ERROR, LOGITS_ERROR, report_skips
from autotune.bench.settings import Settings
from autotune.bench.stalls import COMPILING_STEPS, Figures, Step, figures_of
from autotune.bench.varying_runner import Attention, VaryingRunner
from autotune.errors import RunError, described
from autotune.placement import uses_gpu
from autotune.records.folder import Records
from autotune.remote import Remote, at_once
from autotune.workloads.varying import VaryingJob
from compiler.heuristics.problem import HOST
from compiler.runtime.build import background
from compiler.runtime.cuda import cuda_device

BACKENDS = (FUSETUNE, NO_REPLAY, INDUCTOR, REDUCE_OVERHEAD, EAGER)
# The settings that move each cache of compiled code. The last is the CUDA driver's own cache.
_CACHES = ("FUSETUNE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


@dataclass(frozen=True)
class VaryingOptions:
    """The options of `autotune bench` that only varying jobs take."""

    batches: int | None  # the most that a job has
    passes: int
    attention: Attention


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
    peak_mb: float | None
    reserved_mb: float | None
    passes: int
    jobs: int

    def store(self, records: Records) -> None:
        run = f"{self.workload}/{self.backend}/{self.attention}"
        records.update_table("varying", "run", {"run": run, **asdict(self)})


def bench_varying(
    jobs: Sequence[VaryingJob], options: VaryingOptions, settings: Settings, failures: list[str]
) -> list[VaryingRun]:
    """Runs each job under each backend, and adds a message to `failures` for any run that fails.

    Each row is written as soon as it is known.
    """
    rows: list[VaryingRun] = []
    for batch in settings.batches(jobs, "varying jobs"):
        on_gpu = uses_gpu(settings.device)
        records = Records(settings.results, cuda_device(0).target if on_gpu else HOST)
        with ExitStack() as running:
            entrants = [
                _Entrant(job if on_gpu else job.small(), backend, options, settings, running)
                for job in batch
                for backend in _backends_for(job, settings)
            ]
            for entrant in entrants:  # so that none is still importing when a step is timed
                entrant.start()
            if settings.jobs > 1:
                display.say(f"compiling {', '.join(job.name for job in batch)}")
                at_once([entrant.compile for entrant in entrants])
            for entrant in entrants:
                if row := entrant.measure():
                    rows.append(row)
                    row.store(records)
                failures += entrant.failures
    return rows


def _backends_for(job: VaryingJob, settings: Settings) -> list[str]:
    """The backends in the order in which they run. Ours is last, as its builds may outlive it."""
    backends = [each for each in BACKENDS[::-1] if each == FUSETUNE or each in settings.peers]
    if job.keeps_outputs and REDUCE_OVERHEAD in backends:
        backends.remove(REDUCE_OVERHEAD)
        display.say(
            f"{job.name}: leaving out {REDUCE_OVERHEAD}, which would overwrite the dynamic cache "
            "that each step hands to the next"
        )
    return backends


class _Entrant:
    """One job under one backend, in a process with empty caches. A failure ends its run."""

    def __init__(
        self,
        job: VaryingJob,
        backend: str,
        options: VaryingOptions,
        settings: Settings,
        running: ExitStack,
    ) -> None:
        job = job if options.batches is None else job.shortened(options.batches)
        self._job, self._backend, self._options, self._settings = job, backend, options, settings
        self._library = ""
        self._first_steps: list[Step] = []
        self.failures: list[str] = []
        empty = running.enter_context(
            tempfile.TemporaryDirectory(prefix="fusetune-", ignore_cleanup_errors=True)
        )
        environment = {setting: str(Path(empty, setting.lower())) for setting in _CACHES}
        if settings.jobs > 1:  # its builds would still run while the others are timed
            environment[background.SETTING] = "0"
        on_gpu = uses_gpu(settings.device)
        self._runner = Remote(
            functools.partial(
                VaryingRunner, job, backend, options.attention, on_gpu, settings.seed
            ),
            environment,
        )
        running.callback(self._runner.stop)

    def start(self) -> None:
        with self._noting_failure():
            self._library = self._runner.call(None, VaryingRunner.start)

    def compile(self) -> None:
        """Runs the batches that end with the first dynamic compile, unless they have run."""
        if not self.failures and not self._first_steps:
            with self._noting_failure():
                self._first_steps = self._timed(slice(COMPILING_STEPS))

    def measure(self) -> VaryingRun | None:
        """Runs the rest of the job and its further passes, and then ends the process."""
        display.say(f"running {self._job.name} with {self._backend}")
        self.compile()
        row = None
        if not self.failures:
            with self._noting_failure():
                row = self._row()
        self._runner.stop()
        return row

    def _row(self) -> VaryingRun:
        job, runner = self._job, self._runner
        passes = [self._first_steps + self._timed(slice(COMPILING_STEPS, None))]
        passes += [self._timed(slice(None)) for _ in range(self._options.passes - 1)]
        memory = runner.call(None, VaryingRunner.memory)
        # The check comes last, since a length that had been checked would no longer be new.
        errors = runner.call(None, VaryingRunner.errors)
        _check(errors, GRADIENTS_ERROR if job.is_training else LOGITS_ERROR)
        report_skips(job.name, runner.call(None, VaryingRunner.skipped_cuda_graphs))
        return VaryingRun(
            **asdict(figures_of(*passes)),
            workload=job.name,
            backend=self._backend,
            attention=self._options.attention,
            inputs=f"small, {job.summary}" if job.is_small else job.summary,
            seed=self._settings.seed,
            error=max(errors.values()),
            library=self._library,
            peak_mb=memory.allocated_mb,
            reserved_mb=memory.reserved_mb,
            passes=len(passes),
            jobs=self._settings.jobs,
        )

    def _timed(self, batches: slice) -> list[Step]:
        return self._runner.call(None, VaryingRunner.timed_steps, batches)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # such as a GPU's memory running out
            self.failures.append(f"{self._job.name} with {self._backend}: {described(error)}")
            display.say(f"{self._job.name} with {self._backend} has failed")


def _check(errors: Mapping[int, float], allowed: float) -> None:
    """Raises if the results at any length are too far from eager's."""
    for length, error in errors.items():
        if not error <= allowed:  # so that NaN fails too
            raise RunError(
                f"it is not recorded, because at {length} tokens it is {error:.1%} away from eager"
            )


def print_varying(rows: Sequence[VaryingRun]) -> None:
    columns = {
        "workload": "workload",
        "backend": "backend",
        "total s": "total_s",
        "first steps s": "first_steps_s",
        "step ms": "step_ms",
        "new ms": "new_ms",
        "seen ms": "seen_ms",
        "settled ms": "settled_ms",
        "second pass s": "second_pass_s",
        "last pass s": "last_pass_s",
        "stalls s": "stalls_s",
        "longest ms": "longest_stall_ms",
        "growth MB": "growth_mb",
        "peak MB": "peak_mb",
        "reserved MB": "reserved_mb",
        "graphs": "graphs",
        "late": "late_graphs",
    }
    display.print_records(columns, rows)
