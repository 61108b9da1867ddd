"""What release 0.1.0 stored must be found, and must open. A problem's key is part of its format."""

import json
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest

from autotune.records.folder import Records
from autotune.records.history import histories
from compiler import fuse
from compiler.heuristics.choose import choose
from compiler.heuristics.problem import H100, HOST
from tests.tensors import problem_for, randn

STORED = Path(__file__).with_name("stored_by_0_1_0")
PROGRAMS = runpy.run_path(str(STORED / "programs.py"))
WINNERS = pd.read_csv(STORED / "results/host/winners.csv")


def assert_every_winner_applies():
    for number, (function, *arguments) in enumerate(PROGRAMS["CALLS"]):
        winners = WINNERS[WINNERS.workload == f"programs.py:{number}"]
        expected = [("tuned", w.scheduler, json.loads(w.params)) for w in winners.itertuples()]
        segments = fuse(function).explain(*arguments).segments
        assert [(s.params_from, s.scheduler, s.params) for s in segments] == expected


def test_tuned_parameters_apply(empty_home):
    shutil.copytree(STORED / "home", empty_home)
    assert_every_winner_applies()


@pytest.mark.parametrize("call", PROGRAMS["ON_AN_H100"])
def test_tuned_parameters_apply_on_an_h100(call, empty_home):
    shutil.copytree(STORED / "home", empty_home)
    problem = problem_for(*call)
    stored = json.loads((empty_home / "tuned" / H100.folder / f"{problem.key}.json").read_text())
    choice = choose(problem, None, lambda _: True)
    assert (choice.origin, choice.params) == ("tuned", stored["params"])


def test_a_learned_model_applies(empty_home):
    """It was fitted to made-up times, in which blocks of 512 are best for many elements."""
    shutil.copytree(STORED / "home", empty_home)
    (segment,) = fuse(lambda x: -x).explain(randn(700_001)).segments
    assert (segment.params_from, segment.params["block"]) == ("learned", 512)


def test_exported_winners_are_imported(autotune):
    assert autotune("import", STORED / "winners.json")[0] == 0
    assert_every_winner_applies()


def test_results_are_merged_exported_reported_and_learned_from(autotune):
    count = WINNERS.trials.sum()
    assert autotune("merge", STORED / "results", "--json")[1] == {"trials": count}
    assert autotune("export", "team.json")[0] == 0
    assert Path("team.json").read_text() == (STORED / "winners.json").read_text()
    assert autotune("report")[0] == 0
    assert f"{count} trials" in Path("results/report.html").read_text()
    learned = pd.read_csv(STORED / "results/host/learned.csv")
    lessons = autotune("learn", "--json")[1]
    assert [each["rule_mean"] for each in lessons] == pytest.approx(list(learned.rule_mean), 1e-4)


def test_a_run_measures_no_recorded_trial_again(autotune):
    shutil.copytree(STORED / "results", "results")
    before = list(histories(Path("results/host")))
    assert autotune("run", f"{STORED / 'programs.py'}:6", "--trials", 3)[0] == 0
    assert list(histories(Path("results/host"))) == before


def test_a_table_gains_a_column_in_its_place_and_keeps_its_rows(tmp_path):
    store = Records(tmp_path, HOST)
    store.update_table("bench", "workload", {"workload": "old", "eager_us": 2.5})
    store.update_table("bench", "workload", {"workload": "new", "eager_us": 3.5, "liger_us": 1.5})
    table = pd.read_csv(store.folder / "bench.csv", dtype=str, keep_default_na=False)
    assert table.iloc[:, :3].to_numpy().tolist() == [["old", "2.5", ""], ["new", "3.5", "1.5"]]
    assert table.columns[-1] == "format"
