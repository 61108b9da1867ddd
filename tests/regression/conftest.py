import json
import sys
from dataclasses import dataclass
from xml.etree import ElementTree

import pytest


class Quick:
    """pytest-benchmark takes a second to learn these."""

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_benchmark_generate_machine_info(self):
        return {"node": "here"}

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_benchmark_generate_commit_info(self):
        return {}


@dataclass
class Outcome:
    status: int
    output: str
    failures: dict  # as JUnit XML has them: the text, by the test's name


class Project:
    """A user's folder of tests."""

    def __init__(self, path, capsys):
        self.path, self.capsys = path, capsys
        self.files = set()

    def write(self, source, name="test_model"):
        self.files.add(name)
        (self.path / f"{name}.py").write_text(source)

    def run(self, *flags):
        report = self.path / "junit.xml"
        report.unlink(missing_ok=True)
        plugins = ["-ppytest_benchmark.plugin", "-pfusetune.pytest_plugin"]
        plugins.append("-pno:unraisableexception")  # whose garbage collections are slow
        try:  # pytester would forget every module that the run imports, which PyTorch cannot bear
            status = pytest.main([*plugins, f"--junitxml={report}", "-q", *flags], [Quick()])
        finally:
            for each in self.files:
                sys.modules.pop(each, None)
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else []
        failures = {
            c.get("name"): f.text for c in cases for f in c if f.tag in ("failure", "error")
        }
        return Outcome(status, "".join(self.capsys.readouterr()), failures)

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
def project(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # which would turn timing off
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # a file may change twice in a second
    return Project(tmp_path, capsys)
