import subprocess
import sys
from collections import deque
from unittest import mock

import pandas as pd
import pytest
import torch

from autotune.bench import contest
from autotune.bench.backends import compiled_by
from autotune.bench.memory import peak_memory
from autotune.errors import RunError
from autotune.tuning import run
from autotune.tuning.lane import Task
from autotune.workloads import models

MARK_STEP = "torch.compiler.cudagraph_mark_step_begin"
TRAINING = """
import torch
import compiler.frontend.torch_backend
from compiler.heuristics import tuned

origins, load = [], tuned.load
tuned.load = lambda problem: origins.append(load(problem) is not None) or load(problem)

def model(x, small):
    small = small.cos().digamma()
    for _ in range(3):
        x = x.sin().digamma()
    return (x * 2).digamma(), small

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


def test_bench_reports_a_models_figures_though_one_contender_fails(autotune, monkeypatch):
    monkeypatch.setattr(contest, "NO_REPLAY", "liger")  # which is no backend
    options = ("--peer", "liger", "--second-process", "--rounds", 1, "--device", "host", "--json")
    status, (row,), messages = autotune("bench", "bert_inference", *options)
    assert (status, row["inputs"], row["inductor_ms"], row["fused_share"]) == (1, "small", None, 1)
    assert "autotune: bert_inference with liger: InvalidBackend: " in messages
    assert 0 < row["fusetune_error"] < 0.02
    assert row["cold_first_s"] * 1e3 > row["cold_ms"] > 0
    assert min(row["fusetune_second_s"], row["dynamo_second_s"], row["setup_s"]) > 0
    stored = pd.read_csv("results/host/models.csv")
    for column in ("eager_ms", "fusetune_second_s"):
        assert stored[column].tolist() == [pytest.approx(row[column], rel=1e-3)]


def test_a_second_process_has_not_imported_the_compiler_when_its_clock_starts():
    code = "import sys, autotune.bench.first_step; print('compiler' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_reduce_overhead_is_told_of_each_step_and_no_replay_turns_our_graphs_off():
    with mock.patch("torch.compile") as compile_, mock.patch(MARK_STEP) as mark:
        step = compiled_by("reduce_overhead", abs)
        step(1), step(2)
        compiled_by("no_replay", abs)
    theirs, ours = compile_.call_args_list
    assert (theirs.kwargs, mark.call_count) == ({"mode": "reduce-overhead"}, 2)
    assert ours.kwargs["options"]["cudagraphs"] is False


def test_a_kernel_workload_says_that_it_leaves_out_reduce_overhead(autotune):
    options = ("--peer", "reduce_overhead", "--rounds", 1, "--device", "host")
    status, _, messages = autotune("bench", "demo_matmul", *options)
    assert (status, "leaving reduce_overhead out for kernels" in messages) == (0, True)


@pytest.mark.gpu
def test_reserved_memory_counts_what_a_cuda_graph_keeps():
    x, graph = torch.ones(25_000_000, device="cuda"), torch.cuda.CUDAGraph()
    x.sin().sum()
    with torch.cuda.graph(graph):
        x.sin().sum()
    memory = peak_memory(graph.replay)
    assert memory.reserved_mb >= memory.allocated_mb + 99


def test_a_model_that_is_further_from_eager_than_dropout_explains_is_not_timed():
    contest.check("fusetune", {"fusetune": 0.86, "eager": 0.85}, 0.3)
    for ours, eager in ((1.0, 0.85), (float("nan"), 0.85), (0.86, 0.0)):
        with pytest.raises(RunError, match="away from eager"):
            contest.check("cold", {"cold": ours, "eager": eager}, 0.3)


def test_a_missing_package_is_named_before_anything_runs(autotune, monkeypatch):
    monkeypatch.setattr(models, "find_spec", lambda name: name != "timm")
    for command in ("bench", "run"):
        status, _, messages = autotune(command, "models")
        assert (status, messages) == (
            2,
            "autotune: vit_inference needs timm: run `pip install timm`\n",
        )
