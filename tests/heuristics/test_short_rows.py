"""A large padded image, whose rows are too short to peel, is stored in lanes that fill its rows."""

import pytest

from autotune.workloads.workload import dense
from compiler import ops
from compiler.heuristics.schedulers import pointwise
from tests.tensors import problems_for


@pytest.mark.parametrize(("side", "lanes"), [(18, 4), (112, 2)])
def test_the_rule_and_the_search_keep_to_lanes_that_divide_a_row(side, lanes):
    (problem,) = problems_for(lambda x: ops.pad(x, [1] * 4), [dense(64, 256, side, side)])
    rule, points = pointwise.default(problem), pointwise.space(problem).points()
    assert (rule["vector"], rule["vector"] * rule["unroll"]) == (lanes, 16)
    assert rule in points
    assert {(side + 2) % point["vector"] for point in points} == {0}
    assert min(point["vector"] * point["unroll"] for point in points) == 16
