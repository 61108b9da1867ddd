"""`autotune bench models`: a model's step, first call and memory, beside eager and Inductor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass

from autotune import display
from autotune.bench.backends import DYNAMO, EAGER, FUSETUNE, INDUCTOR, NO_REPLAY, REDUCE_OVERHEAD
from autotune.bench.contest import COLD, Contest, Score
from autotune.bench.settings import Settings
from autotune.placement import uses_gpu
from autotune.records.folder import Records
from autotune.remote import at_once
from autotune.workloads.models import Model
from compiler.heuristics.problem import HOST
from compiler.runtime.cuda import cuda_device


@dataclass(frozen=True)
class StepComparison:
    """One model's row of `models.csv`. A figure that failed or was not asked for is None."""

    workload: str
    inputs: str
    fusetune_ms: float | None
    cold_ms: float | None
    no_replay_ms: float | None
    eager_ms: float | None
    inductor_ms: float | None
    reduce_overhead_ms: float | None
    speed: float | None  # Inductor's time over fusetune's
    fusetune_first_s: float | None
    cold_first_s: float | None
    inductor_first_s: float | None
    reduce_overhead_first_s: float | None
    fusetune_mb: float | None
    cold_mb: float | None
    no_replay_mb: float | None
    eager_mb: float | None
    inductor_mb: float | None
    reduce_overhead_mb: float | None
    fusetune_reserved_mb: float | None
    cold_reserved_mb: float | None
    no_replay_reserved_mb: float | None
    eager_reserved_mb: float | None
    inductor_reserved_mb: float | None
    reduce_overhead_reserved_mb: float | None
    fusetune_second_s: float | None
    inductor_second_s: float | None
    dynamo_second_s: float | None
    setup_s: float | None  # what our second process takes before its clock starts
    fusetune_error: float | None
    inductor_error: float | None
    reduce_overhead_error: float | None
    reduce_overhead_skips: int | None
    fused_share: float | None
    jobs: int
    library: str


def bench_models(
    models: Sequence[Model], settings: Settings, failures: list[str]
) -> list[StepComparison]:
    """Times each model's step, and adds a message to `failures` for any contender that fails.

    Each row is written to `models.csv` as soon as it is known.
    """
    rows: dict[str, StepComparison] = {}

    def store(contest: Contest) -> None:
        if any(score.step_ms for score in contest.scores.values()):
            row = rows[contest.model.name] = _row_of(contest, settings)
            records.update_table("models", "workload", asdict(row))

    for batch in settings.batches(models, "models"):
        records = Records(
            settings.results, cuda_device(0).target if uses_gpu(settings.device) else HOST
        )
        with ExitStack() as running:
            contests = [Contest(model, settings, running, failures) for model in batch]
            display.say(f"compiling {', '.join(model.name for model in batch)}")
            # Nothing is still importing when a first call begins, or compiling in a timed step.
            for contest in contests:
                contest.start()
            at_once([call for contest in contests for call in contest.first_calls()])
            for contest in contests:
                display.say(f"timing {contest.model.name}")
                contest.measure()
                store(contest)
            if settings.second_process:
                _time_second_processes(contests, store)
    return list(rows.values())


def _time_second_processes(contests: Sequence[Contest], store: Callable[[Contest], None]) -> None:
    """All the processes build their models at once, and then one model's take their steps."""
    display.say("starting second processes")
    for contest in contests:
        contest.start_second_processes()
    for contest in contests:
        contest.await_second_processes()
    for contest in contests:
        at_once(contest.second_calls())
        store(contest)


def _row_of(contest: Contest, settings: Settings) -> StepComparison:
    scores = defaultdict(Score, contest.scores)
    ours, cold, no_replay = scores[FUSETUNE], scores[COLD], scores[NO_REPLAY]
    eager, inductor, graphs = scores[EAGER], scores[INDUCTOR], scores[REDUCE_OVERHEAD]
    return StepComparison(
        workload=contest.model.name,
        inputs=contest.model.summary if uses_gpu(settings.device) else "small",
        fusetune_ms=ours.step_ms,
        cold_ms=cold.step_ms,
        no_replay_ms=no_replay.step_ms,
        eager_ms=eager.step_ms,
        inductor_ms=inductor.step_ms,
        reduce_overhead_ms=graphs.step_ms,
        speed=inductor.step_ms and ours.step_ms and inductor.step_ms / ours.step_ms,
        fusetune_first_s=ours.first_s,
        cold_first_s=cold.first_s,
        inductor_first_s=inductor.first_s,
        reduce_overhead_first_s=graphs.first_s,
        fusetune_mb=ours.allocated_mb,
        cold_mb=cold.allocated_mb,
        no_replay_mb=no_replay.allocated_mb,
        eager_mb=eager.allocated_mb,
        inductor_mb=inductor.allocated_mb,
        reduce_overhead_mb=graphs.allocated_mb,
        fusetune_reserved_mb=ours.reserved_mb,
        cold_reserved_mb=cold.reserved_mb,
        no_replay_reserved_mb=no_replay.reserved_mb,
        eager_reserved_mb=eager.reserved_mb,
        inductor_reserved_mb=inductor.reserved_mb,
        reduce_overhead_reserved_mb=graphs.reserved_mb,
        fusetune_second_s=ours.second_s,
        inductor_second_s=inductor.second_s,
        dynamo_second_s=scores[DYNAMO].second_s,
        setup_s=ours.setup_s,
        fusetune_error=ours.error,
        inductor_error=inductor.error,
        reduce_overhead_error=graphs.error,
        reduce_overhead_skips=graphs.skipped_cuda_graphs,
        fused_share=ours.fused_share,
        jobs=settings.jobs,
        library=contest.library,
    )


_STEPS = {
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
_REPLAY = {
    "fusetune ms": "fusetune_ms",
    "no replay ms": "no_replay_ms",
    "reduce-overhead ms": "reduce_overhead_ms",
    "reserved MB": "fusetune_reserved_mb",
    "no replay reserved MB": "no_replay_reserved_mb",
    "reduce-overhead reserved MB": "reduce_overhead_reserved_mb",
}
_SECOND_PROCESS = {
    "second process s": "fusetune_second_s",
    "Inductor s": "inductor_second_s",
    "Dynamo alone s": "dynamo_second_s",
    "setup s": "setup_s",
}


def print_steps(rows: Sequence[StepComparison]) -> None:
    """Prints the steps, and then any figures of CUDA graphs and of second processes."""
    tables = (
        (_STEPS, rows),
        (_REPLAY, [row for row in rows if row.no_replay_ms or row.reduce_overhead_ms]),
        (_SECOND_PROCESS, [row for row in rows if row.fusetune_second_s or row.dynamo_second_s]),
    )
    for columns, shown in tables:
        display.print_records({"workload": "workload", **columns}, shown)
