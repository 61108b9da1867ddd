"""Studies in a real PostgreSQL, which these tests start on loopback."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import optuna
import pytest

from autotune import placement
from autotune.measure import worker
from autotune.records.folder import Trial
from autotune.tuning import run
from autotune.tuning.studies import Database
from autotune.workloads.suites import suites
from compiler.heuristics.registry import candidates
from tests.autotune.runs import recorded, start, wait_for
from tests.tensors import H100, problem_for, randn

PASSWORD = "s3cr3t@word"
OTHER_GPU = replace(H100, name="NVIDIA H200")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def postgresql():
    pytest.importorskip("psycopg")
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if found is None and not os.environ.get("FUSETUNE_TEST_POSTGRESQL"):
        pytest.skip("PostgreSQL is not installed")
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)

        def tool(name, *arguments):
            command = [Path(found).with_name(name), "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        port = free_port()
        tool("initdb", "-U", "tuner", "-A", "scram-sha-256", "--pwfile=password", "--no-sync")
        options = f"-h 127.0.0.1 -p {port} -k '' -F"
        tool("pg_ctl", "-o", options, "-l", "log", "-w", "start")
        url = f"postgresql://tuner:{quote(PASSWORD)}@127.0.0.1:{port}/postgres"
        yield SimpleNamespace(url=url, stop=lambda: tool("pg_ctl", "-m", "immediate", "stop"))
        if Path(folder, "data/postmaster.pid").exists():
            tool("pg_ctl", "-m", "immediate", "stop")


def assert_secret_is_kept(*texts):
    files = [path.read_text() for path in Path().glob("results*/**/*.csv")]
    assert not [text for text in (*texts, *files) if "s3cr3t" in text]


def test_three_workers_share_the_studies_and_one_is_killed(autotune, postgresql):
    arguments = ["run", "demo", "--device", "host", "--trials", 5, "--json"]
    arguments += ["--storage", postgresql.url, "--results"]
    killed = start(*arguments, "results0")
    others = [start(*arguments, f"results{n}") for n in (1, 2)]
    wait_for(lambda: recorded("results0"), killed)
    killed.kill()
    texts = [each.communicate() for each in (*others, killed)]
    assert [each.returncode for each in others] == [0, 0], texts
    for output, _ in texts[:2]:
        assert [winner["trials"] for winner in json.loads(output)["winners"]] == [5, 5, 5, 5]

    storage = optuna.storages.RDBStorage(postgresql.url.replace("://", "+psycopg://"))
    names = optuna.get_all_study_names(storage)
    studies = [optuna.load_study(study_name=name, storage=storage).trials for name in names]
    assert sorted(len({str(t.params) for t in each}) for each in studies) == [1, 4, 5, 5, 5]
    assert sum(map(len, studies)) == 20

    assert autotune("merge", "results0", "results1", "results2")[0] == 0
    rows = recorded()
    assert len({(row.problem, row.params) for row in rows}) == len(rows) >= 19  # it was killed
    assert_secret_is_kept(*(text for pair in texts for text in pair))


def test_a_wrong_password_and_a_lost_server_are_told_without_the_password(autotune, postgresql):
    arguments = ["run", "demo", "--device", "host", "--storage"]
    status, _, refusal = autotune(*arguments, postgresql.url.replace("word", "ward"))
    assert (status, "password authentication failed" in refusal) == (2, True)
    process = start(*arguments, postgresql.url)
    wait_for(recorded, process)
    postgresql.stop()
    kept = recorded()
    _, messages = process.communicate()
    assert (process.returncode, "Traceback" in messages) == (1, False), messages
    assert "the --storage database failed" in messages
    assert set(kept) <= set(recorded())
    assert_secret_is_kept(refusal, messages)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tuner:s3cr3t@127.0.0.1:{port}/x",
        "postgresql://tuner@127.0.0.1:{port}/x?password=s3cr3t",
        "postgresql://tuner:s3cr3t@127.0.0.1:port/x",
        "postgresql//tuner:s3cr3t@127.0.0.1",
        "nosuch://tuner:s3cr3t@127.0.0.1",
        "sqlite://tuner:s3cr3t@127.0.0.1/x",
    ],
)
def test_a_bad_url_is_refused_at_once_without_its_password(autotune, url):
    url = url.format(port=free_port())
    status, _, messages = autotune("run", "demo", "--storage", url)
    assert (status, Path("results").exists()) == (2, False)
    assert_secret_is_kept(messages)


def test_different_devices_never_share_a_study(tmp_path):
    database = Database(url := f"sqlite:///{tmp_path}/studies.db")
    for target in (H100, OTHER_GPU, H100):
        problem = problem_for(lambda x: -x, randn(64), target=target)
        database.studies(problem, candidates(problem))
    devices = [name.partition("/")[0] for name in optuna.get_all_study_names(url)]
    assert devices == ["NVIDIA_H100_80GB_HBM3", "NVIDIA_H200"]


def test_each_visible_gpu_gets_a_lane_and_each_kind_every_problem(tmp_path, monkeypatch):
    targets, started, tuned = [H100, OTHER_GPU, H100], [], []

    class Lane:
        def __init__(self, create):
            self.gpu = create.args[0]
            started.append(self.gpu)

        def call(self, seconds, method, task, deadline):
            assert task.job.problem.target == targets[self.gpu]
            tuned.append((targets[self.gpu].name, task.job.workload))
            return SimpleNamespace(best_us=1.0, trials=1)

        def stop(self):
            pass

    monkeypatch.setattr(placement, "why_no_gpu", lambda: None)
    monkeypatch.setattr(placement, "gpu_count", lambda: 3)
    monkeypatch.setattr(placement, "cuda_device", lambda n: SimpleNamespace(target=targets[n]))
    monkeypatch.setattr(run, "Remote", Lane)
    run.run(suites()["demo"], None, run.Settings(tmp_path, 1, 0, None, float("inf")), jobs=1)
    assert (sorted(started), len(set(tuned)), len(tuned)) == ([0, 1, 2], 8, 8)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
    assert worker._only_visible(1) == {"CUDA_VISIBLE_DEVICES": "2"}


def test_trials_outlast_a_change_in_the_candidates(tmp_path):
    problem = problem_for(lambda x: x.reshape(-1) * 2, randn(512, 512))
    points, url = candidates(problem), f"sqlite:///{tmp_path}/studies.db"
    trial = Trial(points[0].scheduler, 1, points[0].params, "ok", 7.0)
    Database(url).studies(problem, points[:2]).add(trial)
    assert Database(url).studies(problem, points).trials == [trial]
    assert len(optuna.get_all_study_names(url)) == 2
