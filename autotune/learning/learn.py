"""`autotune learn`: fits a model for each scheduler and device, and keeps those that help."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from operator import attrgetter
from pathlib import Path

from autotune import display
from autotune.learning.examples import Example, by_scheduler
from autotune.learning.fit import fit
from autotune.learning.validate import (
    Loss,
    costs,
    lost_by,
    lost_with_an_empty_cache,
    withheld_costs,
)
from autotune.records import tables
from autotune.records.history import device_folders, histories
from compiler.files import write_atomically
from compiler.heuristics import learned
from compiler.heuristics.learned import Model
from compiler.heuristics.tuned import UnreadableError

LEAST_SHAPES = 6
LOSSES = {
    "rule": "the rule",
    "shapes": "withheld shapes",
    "workloads": "withheld workloads",
    "shapes_empty_cache": "withheld shapes, empty CUTLASS cache",
    "workloads_empty_cache": "withheld workloads, empty CUTLASS cache",
    "shipped": "the shipped model",
}


@dataclass
class Lesson:
    """The outcome of learning from one scheduler's records on one device."""

    device: str  # its folder's name
    arch: str | None
    scheduler: str
    problems: int
    exhausted: int  # of those, how many had every candidate measured
    losses: dict[str, Loss] = field(default_factory=dict)  # by the keys of `LOSSES`
    model: Model | None = None
    refusal: str | None = None  # why there is no model

    def summary(self) -> dict[str, object]:
        """The lesson as one flat row, without the model's rules."""
        losses = {
            f"{name}_{figure}": value
            for name, loss in self.losses.items()
            for figure, value in asdict(loss).items()
        }
        counts = {"problems": self.problems, "exhausted": self.exhausted}
        verdict = {"installed": self.model is not None, "refusal": self.refusal}
        return {"device": self.device, "scheduler": self.scheduler, **counts, **losses, **verdict}


def learn(folders: Sequence[Path], rivals_shipped: bool = True) -> Iterator[Lesson]:
    """Yields a lesson for each scheduler in each device's folder.

    Each model is also written to that folder, with a table of the losses. If `rivals_shipped`, a
    model is refused when it does worse than a shipped one that learned from more problems.
    """
    for folder in folders:
        recorded = list(histories(folder))
        groups, rows = by_scheduler(recorded), []
        if outdated := sum(each.outdated for each in recorded):
            display.say(f"{folder}: {outdated:,} trials of other scheduler versions do not count")
        used = {each.history.problem for examples in groups.values() for each in examples}
        if unused := sum(len(each.times) > 1 and each.problem not in used for each in recorded):
            display.say(f"{folder}: {unused:,} problems lack some features, and do not count")
        for scheduler, examples in groups.items():
            lesson = _lesson(folder.name, scheduler, examples, rivals_shipped)
            if lesson.model:
                write_atomically(model_path(folder, scheduler), lesson.model.as_json())
            rows.append(tables.cells(lesson.summary() | {"format": tables.FORMAT}))
            yield lesson
        if rows:
            tables.write(folder / "learned.csv", rows)


def install(lesson: Lesson) -> None:
    """Makes the lesson's model, if it has one, this user's own for its device."""
    if lesson.model:
        write_atomically(learned.own_path(lesson.device, lesson.scheduler), lesson.model.as_json())


def model_path(folder: Path, scheduler: str) -> Path:
    return folder / "learned" / f"{scheduler}.json"


def folders_in(results: Path, on_host: bool | None = None) -> list[Path]:
    return [each for each in device_folders(results) if on_host in (None, each.name == "host")]


def _lesson(device: str, scheduler: str, examples: list[Example], rivals_shipped: bool) -> Lesson:
    """Cross-validates a model, and fits it to all the examples unless a rival does better."""
    exhausted = sum(len(each.points) >= each.history.candidates for each in examples)
    lesson = Lesson(device, examples[0].history.arch, scheduler, len(examples), exhausted)
    losses = lesson.losses = {"rule": Loss.of([each.lost[0] for each in examples])}
    if (shapes := len({each.history.shape for each in examples})) < LEAST_SHAPES:
        lesson.refusal = f"too few records: it takes {LEAST_SHAPES} shapes, and there are {shapes}"
        return lesson
    display.say(f"{device}: learning {scheduler} from {len(examples):,} problems")
    for name, group in (("shapes", "shape"), ("workloads", "program")):
        if withheld := withheld_costs(examples, attrgetter(group)):
            losses[name] = Loss.of(lost_by(examples, withheld))
            if unbuilt := list(lost_with_an_empty_cache(examples, withheld)):
                losses[f"{name}_empty_cache"] = Loss.of(unbuilt)
    shipped = _shipped(lesson) if rivals_shipped else None
    if shipped and shipped.problems > len(examples):  # else these may be its own records
        losses["shipped"] = Loss.of(lost_by(examples, costs(shipped, examples)))
    for rival in ("rule", "shipped"):
        if rival in losses and losses[rival].mean < losses["shapes"].mean:
            lesson.refusal = f"on withheld shapes, it does worse than {LOSSES[rival]}"
            return lesson
    lesson.model = fit(examples)
    return lesson


def _shipped(lesson: Lesson) -> Model | None:
    try:
        return learned.load(learned.shipped_path(f"{lesson.arch}", lesson.scheduler))
    except UnreadableError:
        return None
