"""`autotune run`: tunes every distinct problem of some workloads."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from autotune import display
from autotune.errors import RunError
from autotune.measure.worker import Worker
from autotune.placement import DeviceKind, Placement, place
from autotune.records import Records, Trial
from autotune.tune import Settings, Tuning, Winner
from autotune.workloads.workload import Job, Workload


@dataclass
class Outcome:
    winners: list[Winner] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    not_reached: list[str] = field(default_factory=list)  # within the time limit


def run(
    workloads: Sequence[Workload],
    kind: DeviceKind | None,
    results: Path,
    settings: Settings,
    deadline: float,
) -> Outcome:
    jobs = _distinct_jobs(workloads, kind)
    if not jobs:
        display.say("there is nothing to tune: these fusions make only views and empty arrays")
    records_for = functools.cache(functools.partial(Records, results))
    outcome = Outcome()
    with Worker() as worker, display.progress() as progress:
        task = progress.add_task("", total=len(jobs) * settings.trials)
        for number, (job, placement) in enumerate(jobs):
            now, problem = time.monotonic(), job.problem
            if number and now > deadline:
                outcome.not_reached.append(problem.name)
                continue
            heading = f"[{number + 1}/{len(jobs)}] {job.workload} on {problem.target.name}"

            def show(trials: Sequence[Trial], number: int = number, heading: str = heading) -> None:
                times = [trial.time_us for trial in trials if trial.time_us]
                text = f"{heading}: best {min(times):,.1f} µs" if times else heading
                progress.update(
                    task, completed=number * settings.trials + len(trials), description=text
                )

            records = records_for(problem.target)
            try:
                tuning = Tuning(job, placement, records, worker, settings)
                tuning.search(now + (deadline - now) / (len(jobs) - number), show)
                winner = tuning.confirm(deadline)
            except RunError as error:
                outcome.failures.append(f"{job.workload} ({problem.name}): {error}")
                continue
            records.update_table("winners", "problem", asdict(winner))
            outcome.winners.append(winner)
            display.say(f"{heading}: {winner.best_us:,.1f} µs after {winner.trials} trials")
    return outcome


def _distinct_jobs(
    workloads: Sequence[Workload], kind: DeviceKind | None
) -> list[tuple[Job, Placement]]:
    jobs: dict[tuple[str, str], tuple[Job, Placement]] = {}
    for workload in workloads:
        placement = place(workload, kind)
        for job in workload.jobs(placement.device.target):
            fusion = job.problem.fusion
            if any(output.size and not output.is_view for output in fusion.outputs):
                jobs.setdefault((job.problem.target.name, job.problem.key), (job, placement))
    return list(jobs.values())
