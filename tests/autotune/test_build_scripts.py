"""After `autotune build script.py`, the script runs from a copied cache and builds nothing."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from autotune import build
from compiler.heuristics.problem import H100
from compiler.runtime.build.recipes import mainloop_recipe
from tests.manual import ROOT

# Says what it has built, and which of our modules it has started as processes.
WITNESS = """
import atexit, sys, compiler

started = []
sys.addaudithook(lambda event, about: event == "subprocess.Popen" and started.extend(about[1]))
ours = lambda: [each for each in started if str(each).startswith("compiler.")]
atexit.register(lambda: print(compiler.counters().compiles, ours()))
"""
TRAINING = """
import torch
import compiler.frontend.torch_backend

layers = torch.nn.Linear(16, 16), torch.nn.GELU(), torch.nn.Softmax(0)
model = torch.nn.Sequential(*layers).to(sys.argv[1])
model = torch.compile(model, backend="fusetune", dynamic=True)
for length in [20, 300] + [290] * 20:
    model(torch.randn(length, 16, device=sys.argv[1])).square().sum().backward()
"""
ON_A_STAND_IN = """
import ml_dtypes, numpy
from compiler import fuse, ops
from compiler.runtime import arguments
from tests.matmul_cutlass.stand_in import HopperStandIn

arguments.HostDevice = lambda _: HopperStandIn()
x, w = (numpy.ones(shape, ml_dtypes.bfloat16) for shape in [(2048, 64), (1024, 64)])
step = fuse(lambda x, w: ops.relu(ops.linear(x, w)))
step(x, w)
print(step.explain(x, w).segments[0].params.get("kernel"), end=" ")
"""


def output_from_a_read_only_copy(home, *arguments):
    copy = Path(shutil.copytree(home, "elsewhere")).absolute()
    shutil.rmtree(locks := copy / "kernels/v1/locks")
    locks.touch()  # which root cannot write into either
    path = os.pathsep.join([str(ROOT), *sys.path[1:]])
    environment = os.environ | {"FUSETUNE_HOME": str(copy), "PYTHONPATH": path}
    del environment["FUSETUNE_BACKGROUND_BUILDS"]
    command = [sys.executable, "script.py", *arguments]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "cannot write" not in ended.stderr
    return ended.stdout


@pytest.fixture
def home(autotune, monkeypatch):
    monkeypatch.setenv("FUSETUNE_HOME", str(home := Path("built").absolute()))
    monkeypatch.setattr(build, "needed", lambda *_: ([], []))  # the tuner's mainloops take minutes
    return home


def test_a_model_whose_sizes_vary_builds_nothing_more(autotune, home, device):
    Path("script.py").write_text(WITNESS + TRAINING)
    status, output, messages = autotune("build", "script.py", "--", device)
    assert (status, f"every kernel that it ran is in {home}" in output) == (0, True)
    assert ("it ran on the CPU" in messages) == (device == "cpu")
    assert output_from_a_read_only_copy(home, device) == "0 []\n"


def test_a_script_runs_again_once_its_mainloops_are_built(autotune, home, monkeypatch):
    def quick(mainloop):  # the stand-in asks only whether it is there
        return replace(mainloop_recipe(mainloop), build=lambda: b"a mainloop")

    monkeypatch.setattr(build, "mainloop_recipe", quick)
    Path("script.py").write_text(WITNESS + ON_A_STAND_IN)
    status, report, _ = autotune("build", "script.py", "--json")
    assert (status, len(report["built"]), report["script_runs"]) == (0, 1, 2)
    assert output_from_a_read_only_copy(home) == "cutlass 0 []\n"
    assert autotune("build", "script.py", "--json")[1]["script_runs"] == 1


def test_on_a_gpu_without_cutlass_only_a_script_has_anything_to_build(
    autotune, script, monkeypatch
):
    ampere = SimpleNamespace(target=replace(H100, arch="sm_80"))
    monkeypatch.setattr(build, "why_no_gpu", lambda: None)
    monkeypatch.setattr(build, "cuda_device", lambda _: ampere)
    assert autotune("build", script, "--json", "--", 8)[1]["script_runs"] == 1
    status, _, messages = autotune("build", "demo")
    assert (status, "only for --arch sm_90a, and not sm_80" in messages) == (2, True)
