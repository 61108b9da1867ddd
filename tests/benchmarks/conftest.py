"""Keeps the saved runs in results/<device>/benchmarks. docs/regressions.md has the commands."""

import pytest
import pytest_benchmark.session

from compiler.runtime.driver import why_no_gpu
from tests.tensors import target_of

DEVICE = "cpu" if why_no_gpu() else "cuda"


@pytest.fixture
def device():
    """Only one, since a saved run is one device's baseline."""
    return DEVICE


def pytest_configure(config):
    if config.option.benchmark_storage == "file://./.benchmarks":  # the default
        config.option.benchmark_storage = str(
            config.rootpath / "results" / target_of(DEVICE).folder
        )
        # It would name this folder after the version of Python, which changes no kernel.
        pytest_benchmark.session.get_machine_id = lambda: "benchmarks"


def pytest_benchmark_update_json(output_json):
    """A baseline is published, so it names neither the machine nor the checkout."""
    machine, commit = output_json["machine_info"], output_json["commit_info"]
    machine |= {"node": "", "release": "", "cpu": {"brand_raw": machine["cpu"].get("brand_raw")}}
    output_json["commit_info"] = {key: commit.get(key) for key in ("id", "dirty")}
