"""Measures a model's loss on problems that it was not fitted to."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.learning.examples import Batch, Example, Floats, scrambled
from autotune.learning.fit import fit
from autotune.records.history import History
from compiler.heuristics.learned import Model
from compiler.heuristics.scheduler import NEEDS_BUILD

FOLDS = 5


@dataclass(frozen=True)
class Loss:
    """How much slower some choices are than the best known parameters, in percent."""

    mean: float  # geometric
    p95: float

    @staticmethod
    def of(lost: Sequence[float]) -> Loss:
        figures = (np.mean(lost), np.quantile(lost, 0.95))
        return Loss(*(round(100 * math.expm1(each / 100), 2) for each in figures))


def withheld_costs(
    examples: Sequence[Example], group_of: Callable[[History], str]
) -> list[Floats] | None:
    """Each problem's predicted costs, by cross-validation, or None if there is only one group.

    A problem is scored by a model that was fitted to no problem of its group.
    """
    groups = sorted({group_of(each.history) for each in examples}, key=scrambled)
    if len(groups) < 2:
        return None
    fold_of = {group: place % FOLDS for place, group in enumerate(groups)}
    folds, found = [fold_of[group_of(each.history)] for each in examples], dict[int, Floats]()
    for fold in set(folds):
        model = fit([each for each, own in zip(examples, folds, strict=True) if own != fold])
        places = [place for place, own in enumerate(folds) if own == fold]
        found |= dict(zip(places, costs(model, [examples[n] for n in places]), strict=True))
    return [found[place] for place in range(len(examples))]


def costs(model: Model, examples: Sequence[Example]) -> list[Floats]:
    """A model's cost for each point of each example. It is infinite for an unknown scheduler."""
    batch = Batch(examples)
    is_known = np.isin(batch.table["scheduler"], list(model.versions))
    return np.split(np.where(is_known, model.costs(batch.table), math.inf), batch.starts[1:])


def lost_by(examples: Sequence[Example], all_costs: Sequence[Floats]) -> list[float]:
    """For each example, the time that is lost by choosing its point of least cost."""
    return [each.lost[own.argmin()] for each, own in zip(examples, all_costs, strict=True)]


def lost_with_an_empty_cache(
    examples: Sequence[Example], all_costs: Sequence[Floats]
) -> Iterator[float]:
    """Like `lost_by`, but choosing only among the points that need no CUTLASS build.

    It skips the problems where CUTLASS is not in question, or where every point needs it.
    """
    for each, own in zip(examples, all_costs, strict=True):
        if (
            NEEDS_BUILD in each.table
            and (ready := np.flatnonzero(each.table[NEEDS_BUILD] != 1)).size
        ):
            yield each.lost[ready[own[ready].argmin()]]
