import subprocess
import sys
from collections import deque

import pandas as pd
import pytest

from autotune.bench import models as bench_models
from autotune.errors import RunError
from autotune.tuning import run
from autotune.tuning.lane import Task
from autotune.workloads import models

TRAINING = """
import torch
import compiler.frontend.torch_backend
from compiler.heuristics import tuned

origins, load = [], tuned.load
tuned.load = lambda problem: origins.append(load(problem) is not None) or load(problem)

def model(x, small):
    small = small.cos().cumsum(0)
    for _ in range(3):
        x = x.sin().cumsum(0)
    return (x * 2).cumsum(1), small

torch.compile(model, backend="fusetune")(torch.ones(512, 2048), torch.ones(8))
print(len(origins) >= 3, all(origins))
"""


def test_a_models_longest_fusions_are_tuned_first_and_its_next_run_uses_them(autotune, tmp_path):
    (script := tmp_path / "train.py").write_text(TRAINING)
    status, output, _ = autotune("run", script, "--trials", 2, "--device", "host", "--json")
    assert status == 0
    order = [winner["problem"].split("-")[0] for winner in output["winners"]]
    assert order == ["sin", "mul", "cos"]  # three large ones, one large one, and a small one
    again = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert again.stdout.strip() == "True True"


def test_a_time_limit_goes_mostly_to_the_longest_fusions():
    long, *others = (Task(None, None, step_us) for step_us in (900, 99, 1))
    assert run._seconds_for(long, deque(others), 1, 100) == 90
    assert run._seconds_for(long, deque(others), 1, 100, is_first=True) == 96
    assert run._seconds_for(others[1], deque([long]), 1, 100) == 3
    assert run._seconds_for(others[1], deque([long]), 1, 2) == 2
    assert run._seconds_for(Task(None, None), deque(others), 1, 90) == 30


def test_bench_reports_a_models_step_and_first_call(autotune):
    arguments = ("bert_inference", "--peer", "eager", "--rounds", 1, "--device", "host", "--json")
    status, (row,), _ = autotune("bench", *arguments)
    assert (status, row["inputs"], row["inductor_ms"], row["fused_share"]) == (0, "small", None, 1)
    assert 0 < row["fusetune_error"] < 0.02
    assert row["cold_first_s"] * 1e3 > row["cold_ms"] > 0
    stored = pd.read_csv("results/host/models.csv")
    assert stored.eager_ms.tolist() == [pytest.approx(row["eager_ms"], rel=1e-3)]


def test_a_model_that_is_further_from_eager_than_dropout_explains_is_not_timed():
    errors = {"fusetune": 0.86, "cold": 0.01, "eager": 0.85}
    bench_models._check(errors, 0.3)
    for wrong in ({"fusetune": 1.0}, {"cold": float("nan")}, {"eager": 0.0}):
        with pytest.raises(RunError, match="away from eager"):
            bench_models._check(errors | wrong, 0.3)


def test_a_missing_package_is_named_before_anything_runs(autotune, monkeypatch):
    monkeypatch.setattr(models, "find_spec", lambda name: name != "timm")
    for command in ("bench", "run"):
        status, _, messages = autotune(command, "models")
        assert (status, messages) == (
            2,
            "autotune: vit_inference needs timm: run `pip install timm`\n",
        )
