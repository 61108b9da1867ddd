import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import optuna
import pandas as pd
import pytest

from autotune.measure import worker
from autotune.tuning.tune import beats
from compiler.heuristics.problem import HOST
from compiler.heuristics.schedulers import pointwise
from compiler.launch.builder import single_launch
from tests.tensors import H100

ON_HOST = ("--device", "host")


def trials_in(results="results"):
    return pd.concat(
        map(pd.read_csv, sorted(Path(results).glob("*/trials/*.csv"))), ignore_index=True
    )


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def test_a_script_is_tuned_and_a_new_process_uses_the_winner(autotune, script):
    assert run_python(script, 64) == "rule"
    status, output, _ = autotune("run", script, "--trials", 4, "--json", "--", 64)
    assert status == 0
    (winner,) = output["winners"]
    trials = trials_in()
    assert list(trials.status) == ["ok"] * 4
    assert (trials.time_us > 0).all()
    assert winner["params"] in [json.loads(each) for each in trials.params]
    assert winner["best_us"] <= winner["default_us"]
    assert (run_python(script, 64), run_python(script, 65)) == ("tuned", "rule")


def test_recorded_trials_count_and_no_point_is_measured_twice(autotune, script):
    for total in (3, 3, 11):
        status, table, _ = autotune("run", script, "--trials", total, "--", 8)
        assert (status, len(trials_in()), trials_in().params.nunique()) == (0, total, total)
    assert table.split()[:7] == ["workload", "trials", "default", "µs", "best", "µs", "gain"]
    assert len(pd.read_csv("results/host/winners.csv")) == 1


def test_a_script_with_its_own_classes_and_terms_that_cancel(autotune, tmp_path):
    (tmp_path / "own.py").write_text(
        "import enum, numpy\n"
        "from compiler import fuse, ops\n"
        "zero = fuse(lambda x, mode: ops.sin(x) ** 2 + ops.cos(x) ** 2 - mode.value)\n"
        "zero(numpy.ones(4096, 'f4'), enum.Enum('Mode', 'ONE').ONE)\n"
    )
    assert autotune("run", "own.py", "--trials", 2)[0] == 0
    assert list(trials_in().status) == ["ok", "ok"]


def test_a_shorter_run_elsewhere_keeps_a_faster_earlier_winner(autotune, script, monkeypatch):
    def compare(self, implementations):
        return [[2.0 if each.kernels[0].block[0] == 128 else 1.0] * 4 for each in implementations]

    monkeypatch.setattr(worker.Worker, "compare", compare)
    first = autotune("run", script, "--trials", 6, "--json", "--", 8)[1]
    second = autotune("run", script, "--trials", 1, "--results", "other", "--json", "--", 8)[1]
    assert first["winners"][0]["params"]["block"] != 128
    assert second["winners"][0]["params"] == first["winners"][0]["params"]


def test_trials_of_an_older_scheduler_do_not_count(autotune, script, monkeypatch):
    autotune("run", script, "--trials", 2, "--", 8)
    monkeypatch.setattr(pointwise, "VERSION", pointwise.VERSION + 1)
    autotune("run", script, "--trials", 2, "--", 8)
    assert sorted(trials_in().scheduler_version.value_counts()) == [2, 2]


FAULTS = {
    "wrong_result": "if (threadIdx.x == 1) return;",
    "crashed": "*(volatile int*)8 = 0;",
    "timeout": "for (volatile int spin = 0;; spin = spin + 1) {}",
    "build_failed": "not C++",
}


@pytest.mark.parametrize("kind", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bad_candidates_are_recorded_and_the_run_goes_on(autotune, script, monkeypatch, kind):
    schedule, faults = pointwise.schedule, {}
    statuses = iter([None, *FAULTS, None])

    def sabotaged(problem, params):
        made = schedule(problem, params)
        if str(params) not in faults:
            faults[str(params)] = FAULTS.get(next(statuses), "")
        first_line = "  const index_t bid_x"
        (kernel,) = made.kernels
        body = kernel.body.replace(first_line, faults[str(params)] + first_line)
        return single_launch(dataclasses.replace(kernel, body=body))

    monkeypatch.setattr(pointwise, "schedule", sabotaged)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})  # builds go in order
    monkeypatch.setattr(worker, "PATIENCE_SECONDS", 3)
    status, _, _ = autotune("run", script, "--trials", 6, "--device", kind, "--", 64)
    assert status == 0
    assert list(trials_in().status) == ["ok", *FAULTS, "ok"]
    assert list(trials_in().time_us.isna()) == [False, True, True, True, True, False]


def test_the_time_limit_ends_the_run_with_what_it_has(autotune):
    _, output, messages = autotune("run", "demo", *ON_HOST, "--time-limit", 0, "--json")
    assert [winner["trials"] for winner in output["winners"]] == [1]
    assert "3 problems left" in messages


def test_a_storage_gets_each_trial_once(autotune, script):
    for _ in range(2):
        autotune("run", script, "--trials", 3, "--storage", "sqlite:///studies.db", "--", 8)
    (summary,) = optuna.get_all_study_summaries("sqlite:///studies.db")
    assert summary.n_trials == 3
    assert summary.best_trial.value == pytest.approx(trials_in().time_us.min(), rel=1e-3)


def test_a_scripts_name_is_not_a_formula_in_the_records(autotune, script):
    autotune("run", script.rename("=1+[red].py"), "--trials", 1, "--", 8)
    assert list(trials_in().workload) == ["'=1+[red].py:0"]


def test_a_gain_within_the_noise_does_not_beat_the_default():
    default = [100.0] * 9
    assert beats([97, 96, 97, 98, 97, 97, 96, 98, 150], default)
    assert not beats([90, 110, 97, 104, 88, 97, 112, 91, 96], default)
    assert not beats([99.8] * 9, default)


def test_devices_have_folders_of_their_own():
    assert (HOST.folder, H100.folder) == ("host", "NVIDIA_H100_80GB_HBM3")


@pytest.mark.gpu
def test_a_cupy_script_is_tuned_on_cupy_arrays(autotune, tmp_path):
    pytest.importorskip("cupy")
    path = tmp_path / "on_cupy.py"
    path.write_text(
        "import cupy\n"
        "from compiler import fuse, ops\n"
        "layer, x = fuse(lambda x: ops.relu(x @ x)), cupy.ones((256, 256), 'f4')\n"
        "layer(x)\n"
        "print([each.params_from for each in layer.explain(x).segments])\n"
    )
    status, _, messages = autotune("run", path, "--trials", 2)
    assert status == 0, messages
    assert run_python(path) == "['tuned', 'tuned']"


IN_PLACE_SCRIPT = """
import numpy as np
from compiler import fuse, ops

@fuse
def step(state, table, rows, count):
    state *= 0.5
    state += table[rows][:, :count] * ops.rand_like(state)

state = np.lib.format.open_memmap("state.npy", "w+", np.float32, (64, 24))
step(state, np.ones((500, 32), np.float32), np.arange(64), 24)
np.save("after.npy", state)
"""


def test_a_fusion_that_updates_gathers_and_draws_is_tuned_on_arrays_of_its_own(autotune):
    Path("script.py").write_text(IN_PLACE_SCRIPT)
    assert autotune("run", "script.py", "--trials", "3", "--device", "host")[0] == 0
    (trials,) = map(pd.read_csv, Path("results/host/trials").glob("*.csv"))
    assert list(trials.status) == ["ok"] * 3
    assert Path("state.npy").read_bytes() == Path("after.npy").read_bytes()


FOR_NVFUSER = """
import torch
from nvfuser_direct import DataType, FusionDefinition
from nvfuser_direct.pytorch_utils import torch_dtype_to_nvfuser_dtype

with FusionDefinition() as fd:
    z = fd.define_tensor([-1, -1], True, torch_dtype_to_nvfuser_dtype(torch.complex128))
    sizes = fd.ops.abs(fd.ops.mul(z, fd.define_scalar(DataType.ComplexDouble)))
    _, places = fd.ops.topk(sizes, 3)
    fd.add_output(fd.ops.cast(fd.ops.scatter(sizes, places, 0.0, 1), DataType.Float8_e4m3fn))
inputs = [torch.ones(16, 40, dtype=torch.complex128), 2j]
fd.execute(inputs)
print(*(each.params_from for each in fd.explain(inputs).segments if each.source))
"""


def test_a_script_for_nvfuser_is_tuned_as_it_stands(autotune):
    Path("theirs.py").write_text(FOR_NVFUSER)
    status, _, messages = autotune("run", "theirs.py", "--trials", 2)
    assert status == 0, messages
    assert set(trials_in().status) == {"ok"}
    assert autotune("bench", "theirs.py", "--rounds", 1)[0] == 0
    Path("ours.py").write_text(FOR_NVFUSER.replace("nvfuser_direct", "compiler"))
    assert run_python("ours.py").split() == ["tuned"] * 2
