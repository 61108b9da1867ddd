"""Runs that are killed, run out of room, or share their results with another."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

from autotune.measure import rig, worker
from autotune.remote import LostError, OverdueError, Remote
from compiler.errors import BuildError
from compiler.runtime.build.cache import Recipe
from tests.autotune.runs import descendants, is_running, recorded, start, wait_for

# The command, but for a mark that it leaves as each measurement begins.
MARKING = """
from autotune.cli import main
from autotune.measure.worker import Worker

def measure(self, implementation, measure=Worker.measure):
    with open("begun", "a") as marks:
        marks.write(".")
    return measure(self, implementation)

Worker.measure = measure
main()
"""
ON_THE_GPU = [pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(10)]


@pytest.mark.parametrize(("kind", "seed"), [("host", 0), *ON_THE_GPU])
def test_five_kills_at_random_moments_lose_and_repeat_no_trial(autotune, kind, seed):
    arguments = ["run", "demo", "--device", kind, "--trials", {"host": "4", "cuda": "20"}[kind]]
    rng, marks, rows, kills = random.Random(seed), Path("begun"), [], 0
    while kills < 5:
        marks.write_text("")
        command = [sys.executable, "-c", MARKING, *arguments]
        run = subprocess.Popen(command, stdout=subprocess.DEVNULL)  # it may get to its table
        if rng.random() < 0.8:  # and else while it starts
            wait_for(lambda run=run: len(marks.read_text()) > 1 or run.poll() is not None)
        time.sleep(rng.random())
        run.kill()
        if run.wait() == 0:  # too late, so start anew
            shutil.rmtree("results")
            rows = []
            continue
        assert run.returncode == -signal.SIGKILL
        earlier, rows, kills = rows, recorded(), kills + 1
        assert set(earlier) <= set(rows)
        assert len(rows) - len(earlier) >= len(marks.read_text()) - 1  # all but the one under way
    status, output, _ = autotune(*arguments, "--json")
    assert (status, len(output["winners"])) == (0, 4)
    assert set(rows) <= set(recorded())
    assert len({(row.problem, row.params) for row in recorded()}) == len(recorded())


@pytest.mark.parametrize(("number", "jobs"), [(signal.SIGINT, 1), (signal.SIGINT, 2), (9, 2)])
def test_a_signal_to_the_terminals_group_leaves_no_process_and_no_false_failure(
    autotune, number, jobs
):
    run = start("run", "demo", "--device", "host", "--jobs", jobs, start_new_session=True)
    wait_for(recorded, run)
    family = descendants(run.pid)
    os.killpg(run.pid, number)
    _, messages = run.communicate(timeout=60)
    assert (run.returncode != 0, "Traceback" in messages) == (True, False)
    wait_for(lambda: not any(map(is_running, family)))
    assert {row.status for row in recorded()} == {"ok"}


def test_two_runs_share_a_results_folder(autotune):
    runs = [start("run", "demo", "--device", "host", "--trials", 3, "--json") for _ in range(2)]
    outputs = [json.loads(run.communicate()[0]) for run in runs]
    assert [[w["trials"] for w in each["winners"]] for each in outputs] == [[3, 3, 3, 3]] * 2
    assert len({(row.problem, row.params) for row in recorded()}) == len(recorded()) == 12
    assert len(pd.read_csv("results/host/winners.csv")) == 4
    assert [row.status for row in recorded() if '"mma"' in row.params] == ["ok"] * 2


@pytest.mark.parametrize("cut", [2, 40, 150])
def test_a_line_that_was_cut_short_is_measured_again(autotune, script, cut):
    autotune("run", script, "--trials", 3, "--", 8)
    whole, (path,) = recorded(), Path("results/host/trials").glob("*.csv")
    path.write_bytes(path.read_bytes()[:-cut])
    assert autotune("run", script, "--trials", 3, "--", 8)[0] == 0
    assert len(recorded()) == 3
    assert set(whole[:2]) < set(recorded())


def test_a_full_disk_ends_the_run_and_costs_nothing_that_was_recorded(autotune, script):
    write, room = Path.write_bytes, iter(range(2))

    def filling(path, content):
        if path.parent.name == "trials" and next(room, None) is None:
            write(path, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, content)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "write_bytes", filling)
        status, _, messages = autotune("run", script, "--trials", 4, "--", 8)
    assert (status, len(kept := recorded())) == (1, 2)
    assert "cannot write results/host/trials" in messages
    assert "No space left" in messages
    assert autotune("run", script, "--trials", 4, "--", 8)[0] == 0
    assert set(kept) < set(recorded())
    assert len({row.params for row in recorded()}) == len(recorded()) == 4


def test_a_compiler_that_finds_the_disk_full_does_not_condemn_a_candidate(autotune, monkeypatch):
    def fetch(_):
        raise BuildError("ld: final link failed: No space left on device")

    monkeypatch.setattr(Recipe, "fetch", fetch)
    status, _, messages = autotune("run", "demo_adam_step", "--device", "host")
    assert (status, "full disk" in messages, recorded()) == (1, True, [])


def exhaust_memory(_rig, _implementation):
    return bytearray(2**60)


def test_running_out_of_memory_costs_one_trial(autotune, script, monkeypatch):
    methods = iter([rig.Rig.measure, exhaust_memory, rig.Rig.measure])

    def measure(self, implementation):
        return self._call(next(methods), implementation, weight=1)

    monkeypatch.setattr(worker.Worker, "measure", measure)
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    assert autotune("run", script, "--trials", 3, "--", 8)[0] == 0
    assert [row.status for row in recorded()] == ["ok", "out_of_memory", "ok"]


def test_a_remote_object_answers_raises_and_can_be_lost():
    remote = Remote(list)
    remote.call(60, list.append, 3)
    assert remote.call(60, list.pop) == 3
    with pytest.raises(IndexError, match="empty list"):
        remote.call(60, list.pop)
    remote.stop()
    with pytest.raises(LostError, match="status -9"):
        remote.call(60, len)
    asleep = Remote(signal.pause)
    with pytest.raises(OverdueError):
        asleep.call(0.1, len)
    asleep.stop()


def test_ctrl_c_while_the_command_starts_prints_no_traceback(tmp_path):
    (tmp_path / "typer.py").write_text("raise KeyboardInterrupt")
    command, path = [sys.executable, "-m", "autotune", "list"], {"PYTHONPATH": str(tmp_path)}
    ended = subprocess.run(command, env=os.environ | path, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (130, "")
