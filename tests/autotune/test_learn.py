import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from autotune.learning.validate import Loss
from autotune.records.history import History
from compiler import fuse
from compiler.heuristics import learned
from compiler.heuristics.schedulers import pointwise
from compiler.heuristics.space import Point
from tests.autotune.made_up import SIZES, double, negate, record
from tests.tensors import randn


def segment_for(size):
    return fuse(negate).explain(randn(size)).segments[0]


def test_what_is_learned_serves_shapes_never_seen(autotune, untuned_home):
    record(Path("results"))
    assert segment_for(5000).params_from == "rule"
    status, (lesson,), _ = autotune("learn", "--json")
    assert (status, lesson["installed"], lesson["problems"]) == (0, True, 24)
    assert (lesson["rule_mean"], lesson["rule_p95"]) == (30, 30)
    assert max(lesson["shapes_mean"], lesson["workloads_mean"]) < 3
    assert any("block" in rule for rule in lesson["rules"])

    small, large = segment_for(5000), segment_for(700_001)
    assert (small.params_from, small.params["block"], large.params["block"]) == ("learned", 64, 512)
    x = randn(700_001)
    torch.testing.assert_close(fuse(double)(x), x * 2)
    stored = Path("results/host/learned/pointwise.json").read_bytes()
    assert stored == (untuned_home / "learned/host/pointwise.json").read_bytes()
    assert json.loads(stored)["format"] == 1
    assert list(pd.read_csv("results/host/learned.csv").rule_mean) == [30]


def test_lost_time_is_minimized_and_not_the_number_of_misses(autotune):
    def time_of(size, params):
        """Blocks of 256 win narrowly three times in four, and else lose badly."""
        is_unlucky = SIZES.index(size) % 8 in (2, 5)
        return {256: 20.0 if is_unlucky else 9.9, 512: 10.0}.get(params["block"], 12.0)

    record(Path("results"), time_of)
    assert "installed: " in autotune("learn")[1]
    blocks = [segment_for(size).params["block"] for size in (1100, 7000, 15_000, 4 * 10**5, 10**6)]
    assert blocks == [512] * 5


@pytest.mark.parametrize(("fastest", "blocks"), [(9.7, [256, 128]), (9.0, [256, 256])])
def test_on_large_data_only_a_clear_gain_displaces_the_rule(autotune, fastest, blocks):
    def time_of(_, params):
        return {128: 10.0, 256: fastest}.get(params["block"], 12.0)

    record(Path("results"), time_of, sizes=[*SIZES, *(size + 4 for size in SIZES)])
    assert "installed: " in autotune("learn")[1]
    assert [segment_for(size).params["block"] for size in (10**6, 2**22)] == blocks


def test_a_model_that_does_worse_than_the_rule_is_not_installed(autotune, untuned_home):
    def time_of(size, params):
        """Each size's neighbours mislead."""
        return {128: 10.0, 256: [5.0, 21.0][SIZES.index(size) % 2]}.get(params["block"], 30.0)

    record(Path("results"), time_of, programs=[negate])
    status, (lesson,), _ = autotune("learn", "--json")
    assert lesson["shapes_mean"] > lesson["rule_mean"]
    assert (status, lesson["installed"]) == (0, False)
    assert "worse than the rule" in lesson["refusal"]
    assert not (untuned_home / "learned").exists()


def test_too_few_records_is_a_message(autotune):
    status, _, messages = autotune("learn")
    assert (status, "too few records" in messages) == (0, True)
    record(Path("results"), sizes=SIZES[:3])
    status, output, _ = autotune("learn")
    assert (status, "it takes 6 shapes, and there are 3" in output) == (0, True)


def test_an_older_schedulers_records_and_model_are_not_taken_for_current(autotune, monkeypatch):
    record(Path("results"))
    autotune("learn")
    monkeypatch.setattr(pointwise, "VERSION", pointwise.VERSION + 1)
    segment = segment_for(5000)
    assert segment.params_from == "rule"
    assert "learned for another version of pointwise" in segment.fallback
    _, lessons, messages = autotune("learn", "--json")
    assert (lessons, "120 trials of other scheduler versions" in messages) == ([], True)


def test_a_loss_is_a_geometric_mean_and_a_percentile():
    assert Loss.of([0] * 19 + [100 * 0.6931472] * 2) == Loss(6.82, 100)  # 2^(2/21), and twice


@pytest.mark.parametrize("path", sorted(learned.SHIPPED.glob("*/*.json")), ids=lambda p: p.stem)
def test_a_shipped_model_is_for_the_schedulers_as_they_are(path):
    assert path.stem in learned.load(path).versions


def test_a_prediction_imports_nothing_heavy():
    program = (
        "import sys\n"
        "from autotune.workloads.suites import suites\n"
        "from compiler.heuristics.choose import choose\n"
        "from compiler.heuristics.problem import H100\n"
        "(job,) = suites()['demo'][0].jobs(H100)\n"
        "print(choose(job.problem, None, bool).origin)\n"
        "print({'pandas', 'sklearn', 'optuna', 'torch'} & set(sys.modules))\n"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["learned", "set()"]


def test_the_library_is_placed_by_the_comparison_of_the_finalists():
    library, ours = Point("expr_eval", {}), Point("matmul", {"kernel": "mma"})
    history = History("matmul-8x8-float16-0", "made_up", {library: 9.0, ours: 10.0})
    history.place_the_library(
        {"trials": "2", "best_us_by_scheduler": '{"expr_eval": 15.0, "matmul": 12.0}'}
    )
    assert history.times == {library: 12.5, ours: 10.0}
