"""Records a pytest session's fusion benchmarks, and fails those that slowed or went missing."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence

import pytest
from pytest_benchmark.fixture import BenchmarkFixture
from pytest_benchmark.session import BenchmarkSession

from autotune.errors import UsageError
from autotune.regression.baselines import Baselines, NoBaselineError
from autotune.regression.saved import Entry, Run
from autotune.regression.scope import Scope
from autotune.regression.summary import summary
from autotune.regression.takes import Subject, Take, entry_of
from autotune.regression.verdict import Verdict

_CLOSER_LOOK = 3  # times the usual number of takes, for a suspect or a saved benchmark
_TIMING_OFF = "timing is off: run without xdist (-n 0) and without --benchmark-disable"


class Gate:
    """The pytest plugin that times fusion benchmarks, and compares them with their baselines."""

    def __init__(self, config: pytest.Config) -> None:
        session = config.pluginmanager.get_plugin("pytest-benchmark")
        assert isinstance(session, BenchmarkSession)
        self._session, self._baselines, self._scope = session, Baselines(session), Scope(config)
        self._entries: dict[str, Entry] = {}
        self._verdicts: dict[str, Verdict] = {}
        self._fixtures: dict[str, BenchmarkFixture] = {}
        self._outcomes: dict[str, str] = {}
        config.pluginmanager.register(self._scope)

    def is_timing(self) -> bool:
        session = self._session
        if session.disabled and (session.compare_fail or session.save):
            pytest.fail(f"nothing can be saved or compared, because {_TIMING_OFF}", pytrace=False)
        return not session.disabled

    def track(self, benchmark: BenchmarkFixture, subject: Subject) -> None:
        """Measures a subject as a test's benchmark. A slowdown fails the test after its body."""
        name, session = benchmark.fullname, self._session
        if name in self._entries and self._fixtures[name] is benchmark:
            pytest.fail("a test can have only one benchmark: parametrize it", pytrace=False)
        baseline = self._baseline(subject.work.device)
        then = baseline.entries.get(name) if baseline else None
        if then and then.details.device != subject.work.device:
            moved = f"it was saved on {then.details.device}, and this is {subject.work.device}"
            pytest.fail(f"its baseline is from another device: {moved}", pytrace=False)
        takes, checks = [subject.take() for _ in range(subject.takes)], session.compare_fail or []
        is_suspect = then and Verdict(entry_of(subject, takes), then, checks).is_suspect
        if is_suspect or session.save or session.autosave:
            takes += [subject.take() for _ in range((_CLOSER_LOOK - 1) * subject.takes)]
        self._entries[name], self._fixtures[name] = entry_of(subject, takes), benchmark
        if then:
            self._verdicts[name] = Verdict(self._entries[name], then, checks)
        benchmark.extra_info.update(self._entries[name].details.extra_info())
        _hand_over(benchmark, takes)

    def _baseline(self, device: str) -> Run | None:
        session = self._session
        try:
            is_wanted = session.compare or session.compare_fail
            return self._baselines.for_device(device) if is_wanted else None
        except UsageError as error:
            if isinstance(error, NoBaselineError) and not session.compare_fail:
                return None  # pytest-benchmark has said so, and so does the summary
            refusal = str(error)
        pytest.fail(refusal, pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        try:
            yield
        except BaseException:
            if item.nodeid in self._fixtures:  # a wrong result's time is not to be saved
                self._fixtures[item.nodeid].has_error = True
            raise
        if (verdict := self._verdicts.get(item.nodeid)) and verdict.is_slower:
            baseline = self._baselines.for_device(verdict.now.details.device).path.name
            heading = f"{item.nodeid} is slower than in the baseline {baseline}"
            pytest.fail(f"{heading}:\n{verdict.account()}", pytrace=False)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._outcomes.get(report.nodeid, "passed") == "passed":
            self._outcomes[report.nodeid] = report.outcome

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        is_worker = hasattr(session.config, "workerinput")  # of xdist: it saw only its own share
        is_gate = self._session.compare_fail and not is_worker
        if is_gate and not session.config.getoption("collectonly"):
            missing = dict(self._missing())
            session.testscollected += len(missing)
            for name, message in missing.items():
                _report_failure(session.config, name, message)
        return result

    def _missing(self) -> Iterator[tuple[str, str]]:
        """Yields the name and a message for each baseline benchmark that should have run."""
        try:
            runs = self._baselines.in_force()
        except UsageError:
            return  # each fusion benchmark has already failed on this, and no other test should
        causes = {
            None: "no test has that name now",
            "skipped": "its test was skipped",
            "passed": "its test did not time it",
        }
        for run in runs:
            for name in run.entries:
                cause = causes.get(self._outcomes.get(name))
                if cause and name not in self._entries and name in self._scope:
                    advised = f"{cause}: restore it, or save a new baseline"
                    why = _TIMING_OFF if self._session.disabled else advised
                    yield name, f"{name} of {run.path.name} is missing: {why}"

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._entries:
            terminalreporter.section("fusion benchmarks", "-")
            for line in summary(self._entries, self._verdicts if self._session.compare else None):
                terminalreporter.line(line)


def _hand_over(benchmark: BenchmarkFixture, takes: Sequence[Take]) -> None:
    """Gives our samples to pytest-benchmark, as if it had measured them.

    It reads its timer before and after each round, so a fake timer returns 0 and then the sample.
    """
    seconds = [each * 1e-6 for take in takes for each in take.times]
    readings = (reading for each in seconds for reading in (0.0, each))

    def device_time() -> float:
        return next(readings)

    benchmark._timer = device_time
    benchmark.pedantic(lambda: None, rounds=len(seconds))


def _report_failure(config: pytest.Config, name: str, message: str) -> None:
    """Reports a failed test of this name, so that the exit status and JUnit XML show it."""
    file, _, test = name.partition("::")
    location = (file, None, test)
    config.hook.pytest_runtest_logstart(nodeid=name, location=location)
    for report in (
        pytest.TestReport(name, location, {}, "failed", message, "call"),
        pytest.TestReport(name, location, {}, "passed", None, "teardown"),
    ):
        config.hook.pytest_runtest_logreport(report=report)
    config.hook.pytest_runtest_logfinish(nodeid=name, location=location)
