import gc
import json
import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

from autotune.cli import main
from compiler import pipeline
from compiler.files import cache_directory
from compiler.heuristics import times
from compiler.heuristics.fusion_rules import SchedulerRules
from compiler.ir import grain
from compiler.passes import materialize, regroup, segment, staggering, transposes
from compiler.runtime import arguments, runner
from compiler.runtime.cuda import cuda_device
from compiler.runtime.disk import keys
from compiler.runtime.driver import why_no_gpu
from tests.matmul_cutlass.stand_in import HopperStandIn
from tests.runtime import cublas_stand_in


def pytest_configure(config):
    if not config.pluginmanager.has_plugin("fusetune"):  # in a checkout that is not installed
        config.pluginmanager.import_plugin("fusetune.pytest_plugin")
    settings.register_profile(
        "seeded",
        derandomize=config.getoption("--hypothesis-seed") is None,
        deadline=None,
        database=None,
        max_examples=int(os.environ.get("FUSETUNE_TEST_EXAMPLES", "100")),
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if reason := why_no_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason}"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that PyTorch and the tests imported


@pytest.fixture(autouse=True, scope="session")
def own_home(tmp_path_factory):
    """No test sees the user's tuned parameters. A FUSETUNE_HOME lends only its built kernels."""
    home = tmp_path_factory.mktemp("home")
    if os.environ.get("FUSETUNE_HOME"):
        cache_directory().mkdir(parents=True, exist_ok=True)
        (home / "kernels").symlink_to(cache_directory())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSETUNE_HOME", str(home))
        patch.setenv("FUSETUNE_BACKGROUND_BUILDS", "0")
        # Many tests watch or replace a step of the compiler, which a warm start would skip.
        patch.setenv("FUSETUNE_WARM_START", os.environ.get("FUSETUNE_WARM_START", "0"))
        yield home


@pytest.fixture
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSETUNE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def untuned_home(own_home, empty_home):
    """Nothing is tuned, but kernels that other tests built are found."""
    (own_home / "kernels").mkdir(exist_ok=True)
    empty_home.mkdir()
    (empty_home / "kernels").symlink_to(own_home / "kernels")
    return empty_home


@pytest.fixture
def planned(monkeypatch):
    """The plans that are made in this process."""
    plans, plan = [], pipeline.plan
    monkeypatch.setattr(pipeline, "plan", lambda *given: plans.append(plan(*given)) or plans[-1])
    return plans


@pytest.fixture
def warm_start(untuned_home, planned, monkeypatch):
    """Traces and plans are kept, under keys of this test's own. Gives the plans that are made."""
    monkeypatch.setenv("FUSETUNE_WARM_START", "1")
    monkeypatch.setattr(keys, "SOURCE", uuid.uuid4().hex)
    return planned


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def as_if_large(monkeypatch):
    """The passes that only large tensors are worth take small ones too."""
    limits = {
        grain: ["_SHORTEST_RUN", "_NEAR"],
        materialize: ["_WORTH_LAYING_OUT"],
        regroup: ["_WORTH_LIFTING"],
        segment: ["WORTH_A_LAUNCH"],
        staggering: ["_LEAST_TERMS", "_LEAST_FIRST"],
        transposes: ["WORTH_A_LAUNCH", "_WITH_A_WEIGHT"],
    }
    for module, names in limits.items():
        for name in names:
            monkeypatch.setattr(module, name, 2)
    monkeypatch.setattr(times, "_SECTOR_US", 1.0)


@pytest.fixture
def fewest_segments(monkeypatch):
    """Whatever saves a segment is estimated to gain, as it might not at a test's small sizes."""
    real = SchedulerRules.microseconds
    monkeypatch.setattr(SchedulerRules, "microseconds", lambda *given: real(*given) / 1e6 + 1)


@pytest.fixture
def hopper(device, monkeypatch):
    """Where to put arrays, so that they run on CUTLASS and cuBLASLt, or on their stand-ins."""
    if device == "cpu":
        monkeypatch.setattr(arguments, "HostDevice", lambda _: HopperStandIn())
        monkeypatch.setattr(runner, "load_matmul", cublas_stand_in.load_matmul)
    elif cuda_device(0).target.arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    return device


@pytest.fixture
def autotune(capfd, tmp_path, monkeypatch, untuned_home):
    """Runs the command in a folder of its own, and gives its status, output and messages."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        with pytest.raises(SystemExit) as ending:
            main([str(each) for each in words])
        output, messages = capfd.readouterr()
        return ending.value.code, json.loads(output) if "--json" in words else output, messages

    return run
