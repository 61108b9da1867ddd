import os
import re
import subprocess
import sys
import warnings
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch
from torch import nn

from compiler import FusionError, counters, pipeline
from compiler.frontend.torch_backend import failures, summary
from tests.torch_backend.comparing import assert_like_eager, strict

ROOT = Path(__file__).parents[2]

SCRIPT = """
import torch
{start}
model = torch.compile(lambda x: (x * 3).softmax(0).cumsum(0) + 1, backend="fusetune")
assert abs(model(torch.ones(4))[-1] - 2) < 1e-6
import compiler
print(compiler.counters().compiles)
"""


def python(code, folder):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]])}
    command = [sys.executable, *code]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_it_is_found_with_no_import_and_a_second_process_builds_nothing(empty_home, tmp_path):
    if "fusetune" not in entry_points(group="torch_dynamo_backends").names:
        pytest.skip("fusetune is not installed")
    runs = [python(["-c", SCRIPT.format(start="")], tmp_path) for _ in range(2)]
    assert [each.stdout for each in runs] == ["1\n", "0\n"], runs[0].stderr


def test_an_import_registers_it_where_it_is_not_installed(tmp_path):
    hidden = "import importlib.metadata as m; m.entry_points = lambda **_: m.EntryPoints()"
    start = f"{hidden}\nimport compiler.frontend.torch_backend"
    assert python(["-c", SCRIPT.format(start=start)], tmp_path).returncode == 0


def layers(count):
    def layer():
        return nn.Sequential(nn.Linear(8, 24), nn.SiLU(), nn.Linear(24, 8), nn.LayerNorm(8))

    return nn.Sequential(*(layer() for _ in range(count))).requires_grad_(False)


def test_layers_share_their_kernels_and_each_is_planned_once(empty_home, monkeypatch):
    planned, plan = [], pipeline.plan
    monkeypatch.setattr(pipeline, "plan", lambda *a, **k: planned.append(a) or plan(*a, **k))
    model, before = layers(5), counters()
    assert_like_eager(model, torch.randn(3, 8))
    (graph,) = summary().graphs
    assert (graph.launches, graph.kernels, graph.library_products) == (10, 2, 10)
    assert (len(planned), counters().compiles - before.compiles) == (2, 2)
    assert counters().launches - before.launches == 20


def test_the_summary_says_what_was_left_and_why():
    strict(torch.cos)(torch.ones(3))
    torch.compiler.reset()
    assert str(summary()) == "fusetune has run no graph"
    strict(lambda x: (x.exp() + 1).digamma() * x.to(torch.complex64).tan())(torch.ones(3))
    assert str(summary()).splitlines() == [
        "graph 0, inference: 2 launches of 2 kernels, 0 library matmuls, 2 PyTorch calls",
        "  fused: 1 aten.exp, 1 aten.add, 1 aten._to_copy, 1 aten.mul",
        "  left to PyTorch: 1 aten.digamma, because fusetune does not generate this op",
        "  left to PyTorch: 1 aten.tan, because fusetune does not generate it for complex numbers",
        "66.7% of the pointwise ops and reductions run in our kernels",
    ]


def busy(x, counter):
    counter += 1
    masked = x.t().masked_fill(torch.ones_like(x.t()).tril().bool(), -torch.inf).flatten().exp()
    return nn.functional.gelu(masked.cumsum(0), approximate="tanh").sum(), x.t() * 2


@pytest.fixture
def no_compiler(empty_home, monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    monkeypatch.setattr(failures, "_warned", set())


def test_pytorch_runs_what_fails_to_build_with_one_warning_and_a_script(no_compiler, tmp_path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        compiled = torch.compile(busy, backend="fusetune")
        assert_like_eager(busy, torch.randn(3, 5), torch.zeros(2), compiled=compiled)
    (warning,) = (str(each.message) for each in caught if "fusetune" in str(each.message))
    assert "/no/such/compiler" in warning
    assert not summary().graphs[0].fused
    assert "1 aten.gelu, because its fusion failed to build: ToolchainError" in str(summary())

    script = re.search(r"(\S+\.py) reproduces it", warning)[1].lstrip("(")
    assert "a fusion failed to build" in python([script], tmp_path).stderr
    del os.environ["CXX"]
    assert python([script], tmp_path).returncode == 0


def test_the_ir_of_a_whole_model_is_printed_after_each_pass(monkeypatch, capsys):
    monkeypatch.setenv("FUSETUNE_DUMP_IR", "1")
    strict(lambda x: x.sin().digamma().clone().relu())(torch.randn(4, 8))
    passes = re.split(r"=== after (.*) ===\n", capsys.readouterr().err)
    printed = dict(zip(passes[1::2], passes[2::2], strict=True))
    assert "T2: float32[i4, i8] = extern aten.digamma(T1)" in printed["import"]
    assert "aten.clone" in printed["import"]
    assert printed["partition"].split("\n")[:3] == [
        "T1 = region[aten.sin](T0)",
        "T2 = extern aten.digamma(T1)",
        "T3 = region[aten.relu](T2)",
    ]
    assert "extern aten.digamma(" in printed["plan the model's memory"]


def test_strict_raises_instead(no_compiler):
    with pytest.raises(
        FusionError, match=r"failed to build .*\.py reproduces it.*no/such/compiler"
    ):
        strict(busy)(torch.randn(3, 5), torch.zeros(2))
