import math
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.tuning.search import AHEAD, Search, nearest, opening
from compiler.heuristics.features import ProblemFeatures
from compiler.heuristics.registry import candidates
from compiler.heuristics.space import Point
from tests.tensors import problem_for, randn


def measured(search, time_of, budget):
    """The points in their order, with proposals ahead of the measurements as in a real run."""
    ahead, done = [], []
    while True:
        while len(ahead) < AHEAD and (point := search.propose(budget - len(done) - len(ahead))):
            ahead.append(point)
        if not ahead:
            return done
        done.append(ahead.pop(0))
        search.tell(done[-1], time_of(done[-1]))


@settings(max_examples=15)
@given(budget=st.integers(1, 150), seed=st.integers(0, 99), has_model=st.booleans())
def test_no_point_is_visited_twice_and_every_scheduler_is_tried(budget, seed, has_model):
    problem = problem_for(lambda x, y: x + y.T, randn(64, 96), randn(96, 64))
    points, rng = candidates(problem), random.Random(seed)
    ranking = rng.sample(points, len(points)) if has_model else []
    first = opening(ProblemFeatures.of(problem), points, ranking, [], [])
    search = Search(points, first, ranking, seed)
    visited = measured(search, lambda _: rng.choice([None, 1.0, 2.0, 9.0]), budget)
    assert len(set(visited)) == len(visited) == min(budget, len(points))
    assert set(visited) <= set(points)
    assert visited[0] == (ranking or points)[0]
    assert budget < 3 or {each.scheduler for each in visited} == {"transpose", "pointwise"}


def test_the_search_starts_from_the_winners_of_the_nearest_problems():
    def features(size):
        return ProblemFeatures.of(problem_for(lambda x: -x, randn(size)))

    def point(block, vector=4):
        return Point("pointwise", {"vector": vector, "unroll": 2, "block": block, "grid": "flat"})

    points = candidates(problem_for(lambda x: -x, randn(5000)))
    winners = {10**6: point(64), 4040: point(256, 16), 9000: point(512), 100: point(1024)}
    tuned = [(features(size).counts, winner) for size, winner in winners.items()]
    first = opening(features(5000), points, [], [], [({"m": 5000}, point(128)), *tuned])
    assert first == [points[0], point(256, 8), point(512), point(1024)]
    assert nearest(point(256), [Point("other", {}), point(1024)]) == point(1024)


def test_with_no_model_the_search_finds_the_bottom_of_a_bowl_in_a_quarter_of_the_space():
    points = candidates(problem_for(lambda x, bias: x + bias, randn(8, 4096), randn(4096)))
    bottom = {"vector": 2, "unroll": 4, "block": 512}

    def time_us(point):
        distance = sum(abs(math.log2(point.params[name] / best)) for name, best in bottom.items())
        return 1 + distance + (point.params["grid"] != "rows")

    def best_found(seed):
        search = Search(points, points[:1], [], seed)
        return min(map(time_us, measured(search, time_us, len(points) // 4)))

    # Random search would find it in one run of four.
    assert [best_found(seed) for seed in range(8)].count(1) >= 6
