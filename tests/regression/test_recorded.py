"""Verdicts on runs from four H100s, in format 1. docs/regressions.md says how they were made."""

import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
from pytest_benchmark.utils import parse_compare_fail

from autotune.regression.saved import Clock, read_run
from autotune.regression.verdict import Verdict

CHECKS = [parse_compare_fail("median:3%")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    with tarfile.open(Path(__file__).with_name("h100_runs.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return {path.stem: read_run(path).entries for path in sorted(folder.iterdir())}


def verdicts(runs, run):
    return {name: Verdict(e, runs["baseline"][name], CHECKS) for name, e in runs[run].items()}


def slowed(entry, factor, **details):
    seconds = {name: value * factor for name, value in entry.seconds.items()}
    return replace(entry, seconds=seconds, details=replace(entry.details, **details))


@pytest.mark.parametrize("number", range(1, 12))
def test_an_unchanged_run_raises_no_alarm(runs, number):
    found = verdicts(runs, f"unchanged_{number:02}")
    assert len(found) == 184
    assert [name for name, verdict in found.items() if verdict.is_slower] == []


@pytest.mark.parametrize("run", ["slowed_1", "slowed_2"], ids=["same card", "another card"])
def test_kernels_with_parameters_that_cost_5_percent_fail(runs, run):
    found = [each for each in verdicts(runs, run).values() if each.then.microseconds >= 10]
    slower = [each for each in found if each.now.microseconds >= 1.045 * each.then.microseconds]
    assert len(slower) >= 30
    assert all(each.is_slower for each in slower)


def test_5_percent_is_seen_in_nearly_every_kernel_of_10_microseconds(runs):
    seen = [
        replace(each, now=slowed(each.now, 1.05)).is_slower
        for each in verdicts(runs, "unchanged_01").values()
        if each.now.details.clock is Clock.gpu and each.then.microseconds >= 10
    ]
    assert sum(seen) >= 0.95 * len(seen) > 100


def test_a_card_that_is_slower_in_all_things_raises_no_alarm(runs):
    for each in verdicts(runs, "unchanged_01").values():
        now = slowed(each.now, 1.4, reference_us=1.4 * each.now.details.reference_us)
        assert not replace(each, now=now).is_slower
