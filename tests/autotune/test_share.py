import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from autotune.errors import UsageError
from autotune.records import tables
from tests.autotune.runs import recorded

WINNER = {
    "device": "host",
    "problem": "neg-8-float32-0123456789abcdef",
    "scheduler": "pointwise",
    "scheduler_version": 1,
    "params": {"vector": 4, "unroll": 1, "block": 64, "grid": "flat"},
}


def test_two_machines_results_merge_and_their_winners_deploy_as_one_file(
    autotune, script, untuned_home
):
    autotune("run", script, "--trials", 3, "--results", "a", "--", 8)
    autotune("run", script, "--trials", 2, "--results", "b", "--", 8)
    autotune("run", script, "--trials", 2, "--results", "b", "--", 9)
    assert autotune("merge", "a", "b", "--json")[:2] == (0, {"trials": 7})
    assert autotune("merge", "b", "a", "results", "--json")[:2] == (0, {"trials": 0})
    assert sorted(recorded()) == sorted(recorded("a") + recorded("b"))
    assert list(pd.read_csv("results/host/winners.csv").trials) == [3, 2]  # the longer search's

    def origin():
        return subprocess.check_output([sys.executable, script, "9"], text=True).strip()

    for _ in range(2):
        assert autotune("export", "team.json", "--json")[:2] == (0, {"winners": 2})
    shutil.rmtree(untuned_home / "tuned")
    assert origin() == "rule"
    assert autotune("import", "team.json", "--json")[:2] == (0, {"winners": 2})
    assert origin() == "tuned"


def test_an_export_replaces_no_other_file_and_a_merge_needs_records(autotune, script):
    text = script.read_text()
    assert (autotune("export", script)[0], script.read_text()) == (2, text)
    status, _, messages = autotune("merge", "nowhere")
    assert (status, "nowhere is no results folder" in messages) == (2, True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"format": 2, "winners": []}, "upgrade"),
        ({"format": 0, "winners": [WINNER]}, "has format 0"),
        ({"format": 1.5, "winners": [WINNER]}, "its format is 1.5"),
        ({"format": "n/a", "winners": []}, "not as `autotune export` writes it"),
        ({"format": 1, "winners": [{"device": "host"}]}, "it has no 'problem'"),
        ([], "not as `autotune export` writes it"),
        ({"format": 1, "winners": [WINNER, WINNER | {"device": "../../x"}]}, "no device's folder"),
        ({"format": 1, "winners": [WINNER, WINNER | {"problem": "x-../../../../ab"}]}, "problem"),
        ({"format": 1, "winners": [WINNER, WINNER | {"params": {"block": [1]}}]}, "parameters"),
    ],
)
def test_a_bad_file_of_winners_installs_none(autotune, untuned_home, content, cause):
    Path("team.json").write_text(json.dumps(content))
    status, _, messages = autotune("import", "team.json")
    assert (status, cause in messages, (untuned_home / "tuned").exists()) == (2, True, False)


@pytest.mark.parametrize(
    "content",
    [b"SQLite\xa0" * 9999, json.dumps({"format": "x" * 9999}).encode()],
    ids=["binary", "a long value"],
)
def test_another_kind_of_file_is_refused_in_a_line(autotune, content):
    Path("other").write_bytes(content)
    status, _, messages = autotune("import", "other")
    assert (status, "other is not as" in messages, len(messages) < 300) == (2, True, True)


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_records_that_a_spreadsheet_saved_read_as_they_were(tmp_path, delimiter):
    rows = [{"problem": "a", "params": '{"x": 1, "y": 2}', "time_us": "12.5", "format": "1"}]
    decimal = "." if delimiter == "," else ","
    with (path := tmp_path / "winners.csv").open("w", encoding="utf-8-sig", newline="") as file:
        cells = [each.replace(".", decimal) for each in rows[0].values()]
        csv.writer(file, delimiter=delimiter).writerows([rows[0], cells, [""] * 4, []])
    assert tables.read(path) == rows
    path.write_text("problem,format\na,1\nb,\n")
    with pytest.raises(UsageError, match="line 3 has '' for its format"):
        tables.read(path)
