"""How a user's script is run and stopped, and what becomes of the processes that we start."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.workloads import capture, supervise
from compiler.runtime.build import background
from tests.autotune.runs import command_line, descendants, is_running, recorded, start, wait_for
from tests.manual import ROOT

TRAINING = """
import atexit, os, subprocess, sys, time
import numpy
from compiler import fuse

step, x = fuse(lambda x: x * 2), numpy.ones(8)
log = open("log", "w")
log.write(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid} begun")
atexit.register(lambda: (step(x), log.write(" atexit"), log.close()))
try:
    while True:
        try:
            step(x)
        except Exception:
            pass
        with open("checkpoint", "w") as file:
            file.write("first half, ")
            file.flush()
            time.sleep(float(sys.argv[1]))
            file.write("second half")
finally:
    step(x)
    time.sleep(1)
    log.write(" finally")
"""


@pytest.fixture
def training(autotune, monkeypatch):
    monkeypatch.setattr(supervise, "_LEFTOVER_SECONDS", 0.2)
    Path("train.py").write_text(TRAINING)


def assert_it_ended_well():
    script, child, *steps = Path("log").read_text().split()
    assert steps == ["begun", "finally", "atexit"]
    wait_for(lambda: not is_running(script) and not is_running(child))


def test_a_script_is_stopped_in_its_next_call_so_its_checkpoint_is_whole(autotune, training):
    status, _, messages = autotune("build", "train.py", "--time-limit", 4, "--", 3)
    assert (status, "stopped train.py, at half the time limit" in messages) == (0, True)
    assert Path("checkpoint").read_text() == "first half, second half"
    assert_it_ended_well()


def test_an_exit_handler_may_pickle_the_scripts_own_class(autotune):
    Path("train.py").write_text(
        "import atexit, pathlib, pickle, numpy, compiler\n"
        "class State: pass\n"
        "atexit.register(lambda: pathlib.Path('state').write_bytes(pickle.dumps(State())))\n"
        "compiler.fuse(lambda x: x * 2)(numpy.ones(8))\n"
    )
    assert autotune("explain", "train.py")[0] == 0
    assert b"State" in Path("state").read_bytes()


def test_a_compiled_model_is_stopped_as_a_step_starts(autotune):
    Path("model.py").write_text(
        "import torch\n"
        "import compiler.frontend.torch_backend\n"
        "step = torch.compile(lambda x: x.add_(1).cumsum(0) * 2, backend='fusetune')\n"
        "x, steps = torch.zeros(8), 0\n"
        "try:\n"
        "    while True: step(x); steps += 1\n"
        "finally: open('log', 'w').write(str(x[0].item() == steps))\n"
    )
    status, _, messages = autotune("explain", "model.py")
    assert (status, "nothing new" in messages, Path("log").read_text()) == (0, True, "True")


def test_a_script_that_makes_no_further_call_is_interrupted(autotune, training, monkeypatch):
    monkeypatch.setattr(supervise, "IDLE_SECONDS", 1)
    status, _, messages = autotune("explain", "train.py", "--", 600)
    assert (status, "no compiled call for 1 s" in messages) == (0, True)
    assert_it_ended_well()


def test_a_script_that_ignores_ctrl_c_is_killed_once_it_has_had_time(autotune, monkeypatch):
    monkeypatch.setattr(supervise, "IDLE_SECONDS", 1)
    monkeypatch.setattr(capture, "GRACE_SECONDS", 1)
    Path("deaf.py").write_text(f"import signal; signal.signal(2, signal.SIG_IGN){TRAINING}")
    status, _, messages = autotune("explain", "deaf.py", "--", 600)
    assert (status, "killing deaf.py" in messages) == (0, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_command_lets_the_script_end_well(training, number):
    Path("train.py").write_text(TRAINING.replace("'600'", "'5'"))
    run = start("explain", "train.py", "--", 600)
    wait_for(Path("checkpoint").exists, run)
    run.send_signal(number)
    assert "Traceback" not in run.communicate(timeout=60)[1]
    assert_it_ended_well()


def test_a_script_may_have_its_own_autotune_but_not_its_own_compiler(autotune, script):
    Path("autotune.py").write_text("SIZE = 8")
    script.write_text("from autotune import SIZE\n" + script.read_text())
    assert autotune("explain", script, "--", 8)[0] == 0
    Path("compiler.py").touch()
    status, _, messages = autotune("explain", script, "--", 8)
    assert (status, "compiler.py hides fusetune's own package" in messages) == (2, True)


def fake_compiler(monkeypatch, text):
    """A C++ compiler that first does something else, whenever it is to build."""
    path = Path("cxx").absolute()
    path.write_text(f'#!/bin/sh\nif [ "$1" != --version ]; then\n{text}\nfi\nexec c++ "$@"\n')
    path.chmod(0o755)
    monkeypatch.setenv("CXX", str(path))


def test_a_compiler_that_was_killed_is_tried_again_by_the_next_run(autotune, monkeypatch):
    monkeypatch.setenv("FUSETUNE_HOME", str(home := Path("new home").absolute()))
    fake_compiler(monkeypatch, "[ -e killing ] && kill -KILL $$")
    Path("killing").touch()
    command = "run", "demo_bias_gelu", "--device", "host", "--trials", 2, "--json"
    status, _, messages = autotune(*command)
    assert (status, list(home.glob("tuned/*/*"))) == (1, [])
    assert "the default could not be measured (build_failed" in messages
    failed = {row.params for row in recorded()}
    Path("killing").unlink()
    status, outcome, _ = autotune(*command)
    assert (status, outcome["winners"][0]["default_us"] > 0) == (0, True)
    assert {row.params for row in recorded() if row.status == "ok"} == failed


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("words", [["build", "gpt2_out_1"], ["run", "demo", "--device", "host"]])
def test_no_compiler_outlives_its_command(autotune, monkeypatch, words, number):
    def compilers():
        words = {word for each in descendants(run.pid) for word in command_line(each)}
        return words & {"compiler.runtime.build.nvrtc_process", "777"}

    monkeypatch.setenv("FUSETUNE_HOME", str(Path("new home").absolute()))
    fake_compiler(monkeypatch, "sleep 777")
    run = start(*words)
    wait_for(compilers, run)
    family = descendants(run.pid)
    run.send_signal(number)
    run.wait(10)
    wait_for(lambda: not any(map(is_running, family)), seconds=5)


RANK = """
from compiler import DataType
from compiler.heuristics.schedulers.matmul.cutlass_tiles import PLAIN
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.runtime.build import background

for tile in PLAIN.by_rule[:4]:
    background.start(Mainloop(DataType.BFloat16, "TN", tile))
"""


def test_eight_ranks_that_want_four_mainloops_share_one_queue(empty_home, monkeypatch):
    def processes(module):
        found = []
        for each in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                words = (each / "cmdline").read_bytes().split(b"\0")
                if words[3:4] == [module] and bytes(empty_home) in (each / "environ").read_bytes():
                    found.append(int(each.name))
        return found

    monkeypatch.delenv(background.SETTING)
    ranks = [subprocess.Popen([sys.executable, "-c", RANK], cwd=ROOT) for _ in range(8)]
    assert [each.wait() for each in ranks] == [0] * 8
    (queue,) = processes(b"compiler.runtime.build.background")
    try:
        wait_for(lambda: processes(b"compiler.runtime.build.nvrtc_process"))
        assert len(processes(b"compiler.runtime.build.nvrtc_process")) <= max(
            os.cpu_count() // 4, 1
        )
        requests = empty_home.glob("kernels/*/locks/queue-*/*.json")
        assert [json.loads(each.read_text())[2] for each in requests] == ["TN"] * 4
    finally:
        os.kill(queue, signal.SIGKILL)
