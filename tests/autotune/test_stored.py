"""What earlier releases stored must be found, and must open. Its keys are part of its format."""

import json
from pathlib import Path

import pandas as pd
import pytest

from autotune import records
from autotune.workloads.suites import suites
from compiler.heuristics.choose import choose
from compiler.heuristics.problem import HOST
from tests.tensors import H100

RESULTS = Path(__file__).parents[2] / "results"
SUITES = ("pointwise", "movement", "reduction", "normalization", "backward", "matmul")
WORKLOADS = {each.name: each for name in SUITES for each in suites()[name]}
RECORDED_VERSIONS = {"reduction": 2}  # of the schedulers; the others were at 1


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_h100s_records_and_winners_open(name, monkeypatch, empty_home):
    winners = pd.read_csv(RESULTS / H100.folder / "winners.csv").query("workload == @name")
    monkeypatch.setattr(records, "driver_version", lambda: "13.0")
    folder = empty_home / "tuned" / H100.folder
    folder.mkdir(parents=True)
    for job, winner in zip(WORKLOADS[name].jobs(H100), winners.itertuples(), strict=True):
        assert len(records.Records(RESULTS, H100).trials(job.problem)) == winner.trials

        scheduler, params = winner.scheduler, json.loads(winner.params)
        version = RECORDED_VERSIONS.get(scheduler, 1)
        stored = {
            "format": 1,
            "scheduler": scheduler,
            "scheduler_version": version,
            "params": params,
        }
        (folder / f"{winner.problem[-16:]}.json").write_text(json.dumps(stored))
        choice = choose(job.problem, None, lambda _: False)
        assert (choice.origin, choice.scheduler, choice.params) == ("tuned", scheduler, params)


def test_a_table_gains_a_column_in_its_place_and_keeps_its_rows(tmp_path):
    store = records.Records(tmp_path, HOST)
    store.update_table("bench", "workload", {"workload": "old", "eager_us": 2.5})
    store.update_table("bench", "workload", {"workload": "new", "eager_us": 3.5, "liger_us": 1.5})
    table = pd.read_csv(store.folder / "bench.csv", dtype=str, keep_default_na=False)
    assert table.iloc[:, :3].to_numpy().tolist() == [["old", "2.5", ""], ["new", "3.5", "1.5"]]
    assert table.columns[-1] == "format"
