"""Real mainloops are built and linked with epilogues, all without a GPU."""

import json
import random
import re
import shutil
import time

import pytest

from autotune.cli import main
from compiler import counters, fuse, ops
from compiler.errors import ToolchainError
from compiler.heuristics.choose import by_name
from compiler.matmul_cutlass.splice import parameter_layout
from compiler.runtime.build import background, recipes, toolchains, versions
from tests.matmul_cutlass.running import PINGPONG, assert_exact, dense, product_of, run_fused
from tests.tensors import problem_for

EPILOGUES = [
    lambda x, w, bias, r: ops.linear(x, w),
    lambda x, w, bias, r: (ops.gelu(before := ops.linear(x, w, bias)), before),
    lambda x, w, bias, r: r + ops.linear(x, w, bias),
    lambda x, w, bias, r: ops.sin(ops.linear(x, w)) + r[ops.iota(512, 511, -1)],
]


def test_one_mainloop_serves_every_epilogue_and_moves_to_a_machine_without_headers(
    empty_home, tmp_path, monkeypatch
):
    arguments = dense(512, 64), dense(384, 64), dense(384), dense(512, 384)
    problems = (problem_for(each, *arguments) for each in EPILOGUES)
    gemms = [by_name(problem, "matmul", PINGPONG).program.kernels[0] for problem in problems]
    reports, run = [], toolchains.run_tethered

    def reporting(command, environment):
        is_ptxas = command[0].endswith("ptxas") and "--version" not in command
        result = run([*command, *["-v"] * is_ptxas], environment)
        reports.extend([result.stderr] * is_ptxas)
        return result

    monkeypatch.setattr(toolchains, "run_tethered", reporting)
    monkeypatch.setenv("PATH", "")  # as on a machine with only a driver
    before = counters().compiles
    for gemm in gemms[:3]:
        cubin = recipes.gemm_recipe(gemm).content()
        assert cubin.startswith(b"\x7fELF")
        assert b"fusetune_cutlass_gemm" in cubin
    assert counters().compiles == before + 1 + 3
    spills = [int(re.search(r"(\d+) bytes spill stores", each)[1]) for each in reports]
    assert (len(spills), spills[0]) == (3, 0)
    assert max(spills) <= 128  # a few registers, and not the accumulators

    _, slots = parameter_layout(recipes.mainloop_recipe(gemms[0].mainloop).content().decode())
    assert [each.box for each in slots] == [(64, 128), (64, 192)]

    shutil.copytree(empty_home, tmp_path / "elsewhere")
    monkeypatch.setenv("FUSETUNE_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setattr(recipes, "cuda_headers", None)
    assert recipes.gemm_recipe(gemms[3]).content().startswith(b"\x7fELF")
    assert ["serialized" in each for each in reports] == [False] * 4


@pytest.mark.parametrize("device", ["cpu"])
def test_a_call_builds_its_mainloop_for_the_next_process(hopper, empty_home, monkeypatch):
    monkeypatch.delenv(background.SETTING)
    a, b = dense(40, 64), dense(64, 48)
    fused = fuse(lambda a, b: ops.relu(a @ b))
    assert "starts its build in the background" in fused.explain(a, b).segments[0].fallback
    assert_exact(fused(a, b), product_of(a, b).relu())
    assert not list(empty_home.glob("kernels/*/*.ptx"))

    deadline = time.monotonic() + 600
    while not list(empty_home.glob("kernels/*/*.ptx")) and time.monotonic() < deadline:
        assert not list(empty_home.rglob("*.log"))
        time.sleep(1)
    (only,) = fuse(lambda a, b: ops.relu(a @ b)).explain(a, b).segments
    assert (only.params["kernel"], only.fallback) == ("cutlass", None)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_with_no_toolkit_the_driver_assembles_a_new_epilogue(hopper, monkeypatch):
    x, w = dense(200, 64, device=hopper), dense(392, 64, device=hopper)
    run_fused(lambda x, w: ops.linear(x, w), x, w, params=PINGPONG)
    monkeypatch.setattr(versions, "find_ptxas", lambda: None)
    unseen, before = float(random.randrange(2**20)), counters().compiles
    result = run_fused(lambda x, w: ops.linear(x, w) + unseen, x, w, params=PINGPONG)
    assert counters().compiles == before + 1
    assert_exact(result, product_of(x, w.T) + unseen)


def autotune_build(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(["build", *map(str, words)])
    return stop.value.code, *capsys.readouterr()


def test_autotune_build_needs_no_gpu(empty_home, capsys, monkeypatch):
    monkeypatch.setattr("compiler.heuristics.schedulers.matmul.cutlass._MAINLOOPS_SEARCHED", 1)
    status, out, err = autotune_build(capsys, "gpt2_qkv_1", "--arch", "sm_90a", "--json")
    report = json.loads(out)
    assert (status, len(report["built"]), report["linked"]) == (0, 1, 1)
    assert "[1/1] cutlass3x_sm90_tensorop_gemm_bf16_bf16_f32" in err
    assert "0 mainloops built, 1 already built" in autotune_build(capsys, "gpt2_qkv_1")[1]

    report = json.loads(autotune_build(capsys, "--time-limit", "0", "--json")[1])
    assert (len(report["already_built"]), len(report["not_reached"])) == (1, 252 - 1)


def test_autotune_build_refuses_another_architecture(capsys):
    status, _, err = autotune_build(capsys, "--arch", "sm_80")
    assert (status, "only for --arch sm_90a" in err) == (2, True)


def test_headers_come_from_wheels_and_a_toolkit_and_a_missing_one_is_named(tmp_path, monkeypatch):
    wheel, toolkit = tmp_path / "wheel", tmp_path / "toolkit/include"
    for header in (
        wheel / "cuda_bf16.h",
        toolkit / "cccl/cuda/std/version",
        toolkit / "crt/host_defines.h",
    ):
        header.parent.mkdir(parents=True)
        header.touch()
    monkeypatch.setattr(
        toolchains.pathfinder, "find_nvidia_header_directory", {"cudart": wheel}.get
    )
    monkeypatch.setattr(toolchains, "find_ptxas", lambda: tmp_path / "toolkit/bin/ptxas")
    assert toolchains.cuda_headers() == [wheel, toolkit, toolkit / "cccl"]

    monkeypatch.setattr(toolchains, "find_ptxas", lambda: None)
    monkeypatch.delenv(background.SETTING)
    with pytest.raises(ToolchainError, match=r"cuda/std/version, which was not found: .*cuda13"):
        toolchains.cuda_headers()
    assert "cuda/std/version" in background.why_not_started()
