import json
from dataclasses import replace

import pytest
import torch

from compiler import fuse
from compiler.errors import ScheduleError
from compiler.heuristics import learned
from compiler.heuristics.choose import choose, predictions
from compiler.heuristics.learned import Condition, Rule
from compiler.heuristics.problem import HOST, Target
from compiler.heuristics.registry import candidates
from compiler.heuristics.schedulers import pointwise
from tests.tensors import H100, problem_for, randn

# Format 1, as it must open in every later release.
STORED = {
    "format": 1,
    "versions": {"pointwise": pointwise.VERSION},
    "problems": 9,
    "ranges": {"elements": [1000, 8000]},
    "rules": [
        [-9.0, ["vector", ">", 8]],
        [-8.0, ["grid", "is", "rows"]],
        [-5.0, ["block/rule", ">", 4], ["elements", "<=", 10**9]],
        [-2.5, ["block", ">", 256], ["no_longer_a_trait", ">", 0]],
        [-2.0, ["block", "<=", 64]],
        [1.0, ["changes", ">", 0]],
        [1.0, ["changes", ">", 1]],
    ],
}


def store(content, target=HOST):
    path = learned.own_path(target.folder, "pointwise")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def choice_for(size=4096, target=HOST):
    return choose(problem_for(lambda x: -x, randn(size), target=target), None, lambda _: True)


def test_the_cheapest_candidate_that_the_problem_has_is_chosen(empty_home):
    store(STORED)  # float32 has no vector of 16, and one axis has no rows
    choice = choice_for()
    assert (choice.origin, choice.fallback) == ("learned", None)
    assert choice.params == {"vector": 4, "unroll": 1, "block": 1024, "grid": "flat"}


@pytest.mark.parametrize(("largest", "origin", "block"), [(512, "learned", 64), (0, "rule", 128)])
def test_a_prediction_that_does_not_fit_falls_to_the_next_and_then_to_the_rule(
    empty_home, monkeypatch, largest, origin, block
):
    schedule, count = pointwise.schedule, len(candidates(problem_for(lambda x: -x, randn(4096))))
    calls = []

    def choosy(problem, params):
        calls.append(params)
        if params["block"] > largest and len(calls) <= count:
            raise ScheduleError("too many threads")
        return schedule(problem, params)

    store(STORED)
    monkeypatch.setattr(pointwise, "schedule", choosy)
    choice = choice_for()
    assert (choice.origin, choice.params["block"]) == (origin, block)
    assert choice.fallback == "a learned prediction does not fit: too many threads"


def test_sizes_that_vary_get_the_prediction_for_their_buckets_largest(empty_home):
    rules = [[-5.0, ["block", "<=", 64]], [-9.0, ["block", ">", 512], ["elements", "<=", 2000]]]
    store(STORED | {"rules": [*rules, [1.0, ["changes", ">", 1]]]})
    negate, first = fuse(lambda x: -x), randn(4096)
    assert negate.explain(randn(1900)).segments[0].params["block"] == 1024
    torch.testing.assert_close(negate(first), -first)
    segments = [negate.explain(randn(size)).segments[0] for size in (4096, 1900, 1500)]
    assert [each.params["block"] for each in segments] == [64, 64, 1024]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format": 1, "vers', "cannot be read"),
        ("[]", "cannot be read"),
        (STORED | {"rules": [[1.0, ["block", "near", 3]]]}, "no comparison 'near'"),
        (STORED | {"rules": [[1.0]]}, "cannot be read"),
        (STORED | {"format": 2}, "has format 2: upgrade"),
        (STORED | {"versions": {"pointwise": 0}}, "another version of pointwise"),
    ],
)
def test_a_model_that_cannot_be_used_is_explained(empty_home, content, cause):
    store(content)
    choice = choice_for()
    assert choice.origin == "rule"
    assert cause in choice.fallback


def test_the_shipped_defaults_serve_one_architecture(empty_home):
    other_hopper = replace(H100, name="NVIDIA H100 PCIe", multiprocessors=114)
    targets = (H100, other_hopper, Target("NVIDIA A100", "sm_80", 108), HOST)
    origins = [choice_for(2**22, target).origin for target in targets]
    assert origins == ["learned", "learned", "rule", "rule"]


def test_a_users_model_comes_first_only_near_what_it_saw(empty_home):
    store(STORED | {"rules": [[-1.0, ["vector", "<=", 1], ["unroll", ">", 4]]]}, H100)
    near, far = (choice_for(size, H100).params for size in (9000, 2**24))
    assert (near["vector"], near["unroll"]) == (1, 8)
    assert (far["vector"], far["unroll"]) != (1, 8)


def test_a_product_runs_on_the_best_that_is_built(empty_home):
    a, b = (randn(*shape, dtype=torch.bfloat16) for shape in ((64, 16384), (16384, 64)))
    problem = problem_for(lambda a, b: a @ b, a, b)
    best = choose(problem, None, lambda _: True)
    assert (best.origin, best.scheduler) == ("learned", "matmul")
    (wanted,) = best.program.mainloops
    second, last = (
        choose(problem, None, is_built) for is_built in (wanted.__ne__, lambda _: False)
    )
    assert (second.awaits, last.awaits, last.params["kernel"]) == (wanted, wanted, "mma")
    assert wanted not in second.program.mainloops


def test_a_rule_reads_as_a_sentence():
    conditions = Condition("bytes", ">", 1250000), Condition("hold", "is", "shared")
    assert str(Rule(-2.5, conditions)) == "  -2.5%  if bytes > 1,250,000 and hold is shared"


def test_a_model_that_has_not_seen_the_generated_matmul_kernel_never_ranks_it(empty_home):
    """Its rule would favour the generated kernel's small tiles."""
    content = {"format": 1, "versions": {"expr_eval": 1, "matmul": 2}, "problems": 9, "ranges": {}}
    content["kernels"] = ["cutlass", "library"]
    content["rules"] = [[-50.0, ["tile_m", "<=", 64]], [-50.0, ["tile_m", "<=", 48]]]
    path = learned.own_path(H100.folder, "matmul")
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(content))
    x = randn(128, 256, dtype=torch.half)
    plain = predictions(problem_for(lambda x: x @ x.T, x))
    assert plain[0].params["tile_m"] == 64
    assert {point.params.get("kernel") for point in plain} == {"cutlass", None}
