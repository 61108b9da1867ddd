"""Replays the tuner's search on the H100's records, beside random search. It needs no GPU.

pytest -s tests/benchmarks/search_replay.py
"""

import math
from pathlib import Path

import numpy as np
import pytest

from autotune.learning.examples import by_scheduler, scrambled
from autotune.learning.validate import withheld_costs
from autotune.records.history import histories
from autotune.tuning.search import Search, opening
from compiler.heuristics.problem import H100
from tests.autotune.test_search import measured

RESULTS = Path(__file__).parents[2] / "results"


@pytest.mark.parametrize("scheduler", ["pointwise", "transpose", "reduction", "normalization"])
def test_a_replay_of_the_h100s_sweeps_comes_within_2_percent_in_30_measurements(scheduler):
    """Neither a problem's model nor its neighbours have seen its shape."""
    examples = by_scheduler(histories(RESULTS / H100.folder))[scheduler]
    all_costs = withheld_costs(examples, lambda each: str(scrambled(each.shape)[0] % 2))  # halves
    ours, by_chance = [], []
    for example, costs in zip(examples, all_costs, strict=True):
        points, history = example.points, example.history
        if not len(points) >= history.candidates > 30:
            continue  # not exhausted, or else 30 measurements exhaust it
        ranking = [points[place] for place in costs.argsort(kind="stable")]
        others = (each for each in examples if each.history.shape != history.shape)
        tuned = [(each.features.counts, each.points[each.lost.argmin()]) for each in others]
        search = Search(points, opening(example.features, points, ranking, [], tuned), ranking, 0)
        near = {point for point in points if history.times[point] <= 1.02 * history.best_us}
        ours.append(not near.isdisjoint(measured(search, history.times.get, 30)))
        misses = math.comb(len(points) - len(near), 30) / math.comb(len(points), 30)
        by_chance.append(1 - misses)
    print(f"\n{scheduler}: {sum(ours)} of {len(ours)}, and {sum(by_chance):.1f} at random")
    assert len(ours) >= 20
    assert np.mean(ours) >= 0.9
    assert np.mean(ours) > np.mean(by_chance)
