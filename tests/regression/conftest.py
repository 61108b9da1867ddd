import json
from dataclasses import dataclass
from xml.etree import ElementTree

import pytest

import autotune.regression.calls  # before pytester, which forgets the modules that its runs import
import autotune.regression.gate
import autotune.report.page  # noqa: F401

QUICK = """
def pytest_benchmark_generate_machine_info():
    return {"node": "here"}

def pytest_benchmark_generate_commit_info():
    return {}
"""


@dataclass
class Outcome:
    status: int
    output: str
    failures: dict  # as JUnit XML has them: the text, by the test's name


class Project:
    """A user's folder of tests."""

    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path
        pytester.makeconftest(QUICK)

    def write(self, source, name="test_model"):
        (self.path / f"{name}.py").write_text(source)

    def run(self, *flags):
        report = self.path / "junit.xml"
        report.unlink(missing_ok=True)
        plugins = ["-p", "pytest_benchmark.plugin", "-p", "autotune.pytest_plugin"]
        result = self.pytester.runpytest(*plugins, f"--junitxml={report}", "-q", *flags)
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else []
        failures = {
            c.get("name"): f.text for c in cases for f in c if f.tag in ("failure", "error")
        }
        return Outcome(result.ret, f"{result.stdout}\n{result.stderr}", failures)

    def save(self, name="base"):
        assert self.run(f"--benchmark-save={name}").status == 0
        return self.saved()[-1]

    def compare(self, *flags, threshold="median:3%"):
        return self.run("--benchmark-compare", f"--benchmark-compare-fail={threshold}", *flags)

    def saved(self):
        return sorted(self.path.glob(".benchmarks/*/*.json"))

    def entries(self):
        return {
            each["name"]: each for each in json.loads(self.saved()[-1].read_text())["benchmarks"]
        }

    def edit(self, change):
        """Applies it to each entry of the newest saved run."""
        run = json.loads(self.saved()[-1].read_text())
        for entry in run["benchmarks"]:
            change(entry)
        self.saved()[-1].write_text(json.dumps(run))


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # which would turn timing off
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # a file may change twice in a second
    return Project(pytester)
