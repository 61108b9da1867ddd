import json

import numpy as np
import pytest
import torch

from autotune.workloads.workload import dense
from compiler import FusionError, fuse
from compiler.frontend.fuse import trace
from compiler.heuristics import tuned
from compiler.heuristics.choose import choose
from compiler.heuristics.problem import HOST, Problem
from compiler.heuristics.schedulers.matmul import cutlass
from compiler.passes.concretize import concretize
from tests.tensors import problem_for, randn

X = np.ones((4, 8), np.float32)

# As the first release wrote it. Later ones must go on finding and reading this very file.
STORED_PATH = "tuned/host/358ed21682f24d36.json"
STORED = {
    "format": 1,
    "scheduler": "pointwise",
    "scheduler_version": 1,
    "params": {"vector": 2, "unroll": 4, "block": 64, "grid": "flat"},
    "problem": [
        "input %0 float32 [4, 8] [8, 1] align=16",
        "%1 float32 = mul %0 float32(2.0)",
        "output %1 float32 [4, 8] [8, 1] align=16",
    ],
}


def double(x):
    return x * 2


def store(home, text):
    (home / STORED_PATH).parent.mkdir(parents=True)
    (home / STORED_PATH).write_text(text)


def test_by_hand_comes_before_tuned_which_comes_before_the_rule(empty_home):
    assert fuse(double).explain(X).segments[0].params_from == "rule"
    store(empty_home, json.dumps(STORED))
    (segment,) = fuse(double).explain(X).segments
    assert (segment.params_from, segment.params) == ("tuned", STORED["params"])
    (segment,) = fuse(double).with_params({0: {"block": 256}}).explain(X).segments
    assert (segment.params_from, segment.params["block"]) == ("manual", 256)


def test_tuned_parameters_are_for_that_very_problem(empty_home):
    store(empty_home, json.dumps(STORED))
    for function, x in [(double, X[:2]), (double, np.asfortranarray(X)), (lambda x: x + 2, X)]:
        assert fuse(function).explain(x).segments[0].params_from == "rule"


def test_what_is_saved_is_format_1(empty_home):
    tuned.save(problem_for(double, X, target=HOST), tuned.Tuned("pointwise", 1, STORED["params"]))
    assert json.loads((empty_home / STORED_PATH).read_text()) == STORED


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (json.dumps(STORED)[:50], "cannot be read"),
        ("[]", "cannot be read"),
        (json.dumps(STORED | {"format": 99}), "upgrade fusetune"),
        (json.dumps(STORED | {"scheduler_version": 0}), "scheduler has changed"),
        (json.dumps(STORED | {"params": STORED["params"] | {"block": 3}}), "block must be one of"),
    ],
)
def test_an_unusable_file_falls_to_the_rule_and_explain_says_why(empty_home, text, reason):
    store(empty_home, text)
    explanation = fuse(double).explain(X)
    assert explanation.segments[0].params_from == "rule"
    assert reason in str(explanation)


def test_a_call_does_not_wait_for_a_tuned_cutlass_kernel_to_build(empty_home):
    problem = problem_for(lambda a, b: a @ b, *[randn(64, 64, dtype=torch.half)] * 2)
    tuned.save(problem, tuned.Tuned("matmul", cutlass.VERSION, cutlass.default(problem)))
    assert choose(problem, None, lambda _: True).scheduler == "matmul"
    choice = choose(problem, None, lambda _: False)
    assert (choice.program.mainloops, choice.awaits.layout) == ([], "TT")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({0: {"vector": 3}}, r"vector must be one of \[1, 2, 4, 8, 16\], not 3"),
        ({0: {"vector": True}}, "vector must be one of"),
        ({0: {"grid": "flat); abort("}}, "grid must be one of"),
        ({0: {"tile_m": 128}}, r"pointwise takes \['vector'"),
        ({1: {"vector": 2}}, r"segment 1, but .* are these 1.*\n  segment 0 \(pointwise\): mul"),
        ({"vector": 2}, "dict of dicts"),
    ],
)
def test_bad_parameters_are_refused(params, message):
    with pytest.raises(FusionError, match=message):
        fuse(double).with_params(params)(X)


def test_a_segment_that_no_scheduler_takes_gives_each_reason():
    uncut = trace(lambda x: x @ x.T @ x, [dense(4, 8)]).fusion
    with pytest.raises(FusionError, match="reduction declined: the segment has a matmul"):
        choose(Problem(concretize(uncut, [dense(4, 8)]), HOST), None, lambda _: False)
