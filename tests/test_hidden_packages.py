"""A user's own module may have the name of one of our packages."""

import os
import subprocess
import sys

import pytest

from tests.manual import ROOT

TESTS = """
import autotune, compiler

def test_their_own(benchmark):
    assert benchmark(lambda: autotune.OWNER + compiler.OWNER) == "theirs" * 2

def test_ours(fusion_benchmark):
    pass
"""


@pytest.fixture
def python(tmp_path):
    for name in ("autotune", "compiler"):
        (tmp_path / f"{name}.py").write_text("OWNER = 'theirs'")
    (tmp_path / "test_it.py").write_text(TESTS)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run(*words):
        command = [sys.executable, *words]
        ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        return ended.returncode, (ended.stdout + ended.stderr).decode()

    return run


def test_their_tests_run_and_only_our_fixture_says_that_a_package_is_hidden(python):
    command = "-m", "pytest", "-ppytest_benchmark.plugin", "-pfusetune.pytest_plugin"
    for option in ("--benchmark-save=first", "--benchmark-compare"):
        status, output = python(*command, "-k", "their", "--benchmark-max-time=0.01", option)
        assert status == 0, output
    status, output = python(*command, "-k", "ours")
    assert (status, "autotune.py hides fusetune's own package `autotune`" in output) == (1, True)


@pytest.mark.parametrize(
    "code", ["import fusetune.torch_plugin", "import fusetune; fusetune.main()"]
)
def test_the_command_and_the_backend_say_so_too(python, code):
    status, output = python("-c", code)
    assert (status, ".py hides fusetune's own package" in output) == (1, True)
