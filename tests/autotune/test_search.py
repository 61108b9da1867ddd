import math

from autotune.search import Search
from compiler.heuristics import matmul, pointwise
from tests.tensors import problem_for, randn


def test_the_search_starts_at_the_default_and_visits_each_point_once():
    problem = problem_for(lambda a, b: a @ b, *[randn(256, 256).half()] * 2)
    search, visited = Search(problem, matmul, seed=0), []
    while not search.is_exhausted:
        visited.append(search.propose())
        search.tell(visited[-1], None if len(visited) % 3 == 0 else 1.0)
    assert visited[0] == matmul.default(problem)
    assert sorted(map(str, visited)) == sorted(map(str, matmul.space(problem).points()))


def test_the_search_finds_the_bottom_of_a_bowl_in_a_quarter_of_the_space():
    problem = problem_for(lambda x, bias: x + bias, randn(64, 64), randn(64))
    bottom = {"vector": 2, "unroll": 4, "block": 512}

    def time_us(params):
        distance = sum(abs(math.log2(params[name] / best)) for name, best in bottom.items())
        return 1 + distance + (params["grid"] != "rows")

    def best_found(seed):
        search, times = Search(problem, pointwise, seed), []
        for _ in range(40):
            params = search.propose()
            times.append(time_us(params))
            search.tell(params, times[-1])
        return min(times)

    # Random search would find it in one run of four.
    assert [best_found(seed) for seed in range(8)].count(1) >= 6
