"""Whole pytest runs, on benchmarks whose samples are given and not timed."""

import pytest
from pytest_benchmark.session import PerformanceRegression

from autotune.cli import main
from tests.autotune.test_report import NAME, Page

pytestmark = pytest.mark.filterwarnings("ignore::pytest_benchmark.logger.PytestBenchmarkWarning")

HEADER = """
import itertools, pytest
from fusetune.pytest_plugin import gate_of
from autotune.regression.saved import Clock
from autotune.regression.takes import Subject, Take, Work

@pytest.fixture
def took(request, benchmark):
    def track(*times, reference=80.0, device="GPU A", words="a copy", block=128, limit="copy",
              card="a"):
        gate, each = gate_of(request.config), itertools.cycle(times)
        work = Work(device, card, "v1", 4_000_000, 0, [{"params": {"block": block}}])
        take = lambda: Take([next(each)] * 3, [reference] * 3, reference)
        if gate.is_timing():
            gate.track(benchmark, Subject(work, Clock.gpu, words, limit, take))
    return track
"""


def write(project, file="test_model", **bodies):
    tests = (f"def test_{name}(took, benchmark):\n    {body}\n" for name, body in bodies.items())
    project.write("\n".join([HEADER, *tests]), file)


@pytest.fixture
def saved(project):
    write(project, norm="took(100)", gelu="took(200)")
    project.save()
    return project


def test_an_entry_has_its_time_bandwidth_share_and_parameters(saved):
    entry = saved.entries()["test_norm"]
    assert entry["stats"]["median"] == pytest.approx(100e-6)
    assert entry["extra_info"]["gigabytes_per_s"] == pytest.approx(40)
    assert entry["extra_info"]["share_of_limit"] == pytest.approx(0.8)
    assert entry["extra_info"]["segments"] == [{"params": {"block": 128}}]


def test_five_percent_fails_by_name_and_says_what_changed(saved):
    write(saved, norm="took(105, block=64)", gelu="took(200)")
    outcome = saved.compare()
    assert (outcome.status, list(outcome.failures)) == (1, ["test_norm"])
    for words in ("105.00 µs, where 100.00 µs", "+5.0%", '"block": 128', '"block": 64'):
        assert words in outcome.failures["test_norm"]


@pytest.mark.parametrize(
    ("body", "threshold", "status"),
    [
        ("took(100)", "median:3%", 0),
        ("took(50)", "median:3%", 0),
        ("took(102.9)", "median:3%", 0),
        ("took(103.1)", "median:3%", 1),
        ("took(108)", "median:10%", 0),
        ("took(108)", "min:5%", 1),
        ("took(108)", "mean:0.000007", 1),
        ("took(108)", "mean:0.000009", 0),
        ("took(120, reference=96)", "median:3%", 0),  # a slower card
        ("took(90, reference=64)", "median:3%", 1),  # a faster card, which hides nothing
        ("took(100, reference=72, limit='cuBLAS')", "median:3%", 0),  # only cuBLAS is faster
        ("took(105, reference=72, limit='cuBLAS')", "median:3%", 1),
        ("took(100, reference=64, limit='cuBLAS')", "median:3%", 1),
        ("took(105, card='b')", "median:3%", 0),  # the same kernel on another card
        ("took(107, card='b')", "median:3%", 1),
        ("took(104, card='b', block=64)", "median:3%", 1),
        ("took(200, reference=160, words='a longer copy')", "median:3%", 1),
        ("took(100, reference=40, words='a shorter copy')", "median:3%", 0),
        ("took(85, 95, 105, 115, 125)", "median:3%", 0),  # within its own noise
        ("took(185, 195, 205, 215, 225)", "median:3%", 1),
        ("took(*[110] * 5, *[100] * 10)", "median:3%", 0),  # a closer look clears it
    ],
)
def test_the_verdict(saved, body, threshold, status):
    write(saved, norm=body, gelu="took(200)")
    assert saved.compare(threshold=threshold).status == status


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        ({}, "no test has that name"),
        ({"renamed": "took(100)"}, "no test has that name"),
        ({"norm": "pytest.skip()"}, "was skipped"),
        ({"norm": "pass"}, "did not time it"),
        ({"norm": "benchmark.pedantic(int)"}, "did not time it"),
    ],
)
def test_a_missing_benchmark_fails_by_name(saved, others, cause):
    write(saved, gelu="took(200)", **others)
    outcome = saved.compare()
    assert (outcome.status, list(outcome.failures)) == (1, ["test_norm"])
    assert cause in outcome.failures["test_norm"]


def test_it_fails_even_if_no_test_is_left(saved):
    (saved.path / "test_model.py").unlink()
    outcome = saved.compare()
    assert (outcome.status, sorted(outcome.failures)) == (1, ["test_gelu", "test_norm"])


@pytest.mark.parametrize(
    "choice",
    [
        ["-k", "gelu"],
        ["test_model.py::test_gelu"],
        ["--deselect=test_model.py::test_norm", "--ignore=test_other.py"],
    ],
)
def test_a_test_that_was_not_chosen_is_not_missing(project, choice):
    write(project, norm="took(100)", gelu="took(200)")
    write(project, "test_other", rope="took(300)")
    project.save()
    outcome = project.compare(*choice)
    assert (outcome.status, "1 passed" in outcome.output) == (0, True)


def test_a_new_benchmark_passes_and_is_named(saved):
    write(saved, norm="took(100)", gelu="took(200)", rope="took(300)")
    outcome = saved.compare()
    (row,) = (line for line in outcome.output.splitlines() if "not compared" in line)
    assert (outcome.status, row.split()[0]) == (0, "test_rope")


def test_without_a_threshold_it_only_reports(saved):
    write(saved, norm="took(150)")
    outcome = saved.run("--benchmark-compare")
    assert (outcome.status, "+50.0%" in outcome.output) == (0, True)


def test_another_devices_baseline_is_refused_and_each_device_finds_its_own(saved):
    write(saved, norm="took(500, device='GPU B')")
    refusal = saved.compare().failures["test_norm"]
    assert "another device: it was saved on GPU A, and this is GPU B" in refusal
    saved.save("b")
    assert saved.compare().status == 0
    write(saved, norm="took(100)", gelu="took(210)")
    assert "in the baseline 0001_base.json" in saved.compare().failures["test_gelu"]
    assert "another device" in saved.compare("--benchmark-compare=0002").failures["test_norm"]


def test_the_newest_baseline_counts_unless_one_is_named(saved):
    write(saved, norm="took(150)", gelu="took(200)")
    saved.save("later")
    assert saved.compare().status == 0
    assert list(saved.compare("--benchmark-compare=0001").failures) == ["test_norm"]


def test_with_no_baseline_a_gate_fails(project):
    write(project, norm="took(100)")
    assert "has no baseline" in project.compare().failures["test_norm"]
    failures = project.run("--benchmark-compare-fail=median:3%").failures
    assert "needs --benchmark-compare" in failures["test_norm"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda entry: entry["extra_info"].update(fusetune_format=2), "from a later fusetune"),
        (lambda entry: entry["extra_info"].pop("spread"), "it has no 'spread'"),
        (lambda entry: entry["extra_info"].update(reference_us=0), "no positive number"),
        (lambda entry: entry["stats"].update(median=float("nan")), "no positive number"),
        (lambda entry: entry["stats"].update(median="fast"), "is damaged"),
    ],
)
def test_a_baseline_that_cannot_be_read_is_refused(saved, change, words):
    saved.edit(change)
    assert words in saved.compare().failures["test_norm"]


def test_a_truncated_baseline_is_not_passed_over_for_an_older_one(saved):
    path = saved.save("later")
    path.write_text(path.read_text()[:500])
    assert "0002_later.json is damaged" in saved.compare().failures["test_norm"]


@pytest.mark.parametrize("off", [["--benchmark-disable"], ["-p", "xdist.plugin", "-n", "1"]])
def test_a_gate_cannot_pass_with_timing_off(saved, off):
    outcome = saved.compare(*off)
    assert outcome.status == 1
    assert "timing is off" in outcome.failures["test_norm"]
    write(saved, other="pass")
    outcome = saved.compare(*off)
    assert (outcome.status, sorted(outcome.failures)) == (1, ["test_gelu", "test_norm"])
    assert "timing is off" in outcome.failures["test_norm"]


def test_a_failed_tests_time_is_not_saved(project):
    write(project, right="took(100)", wrong="took(1); assert False", twice="took(1); took(1)")
    failures = project.run("--benchmark-save=base").failures
    assert "only one benchmark" in failures["test_twice"]
    assert list(project.entries()) == ["test_right"]


def test_ordinary_benchmarks_keep_pytest_benchmarks_own_comparison(project):
    write(project, norm="took(100)", plain="benchmark.pedantic(int, iterations=99)")
    project.save()
    project.edit(lambda entry: entry["extra_info"] or entry["stats"].update(median=1e-15))
    with pytest.raises(PerformanceRegression):
        project.compare()
    assert "test_plain (0001_base) - Field 'median' has failed" in project.capsys.readouterr().err


def test_the_report_plots_the_saved_runs_and_names_stay_text(saved):
    write(saved, norm=f"took(132, reference=96, block={NAME!r})")
    saved.save("later")
    write(saved, norm=f"took(7, device={NAME!r})")
    saved.save("other").with_name("0009_cut.json").write_text("{")
    with pytest.raises(SystemExit, match="0"):
        main(["report"])

    page, rows = Page(), {}
    for row in page.rows:
        rows.setdefault(row[0] if row else None, row[1:6])
    assert rows["test_model.py::test_norm"] == ["2", "132.00", "10.0", "30.30 GB/s", "73"]
    assert rows["test_model.py::test_gelu"] == ["1", "200.00", "0.0", "20.00 GB/s", "40"]
    assert f"Saved benchmarks of {NAME}" in page.text
    assert "0009_cut.json is damaged" in page.text
    assert ("script" in page.tags, len(page.sources)) == (False, 3)
