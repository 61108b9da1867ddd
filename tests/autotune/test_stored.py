"""What earlier releases stored must be found, and must open. Its keys are part of its format."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from autotune.records import folder as records
from autotune.workloads.suites import suites
from compiler.heuristics.choose import choose
from compiler.heuristics.problem import HOST, Problem
from compiler.passes.segment import segment
from tests.tensors import H100

RESULTS = Path(__file__).parents[2] / "results"
EARLIER = Path(__file__).with_name("earlier_results")  # with no descriptions, and fewer columns
SUITES = ("pointwise", "movement", "reduction", "normalization", "backward", "matmul")
SUITES += ("matmul_backward", "matmul_general", "epilogue", "epilogue_few_tokens")
WORKLOADS = {each.name: each for name in SUITES for each in suites()[name]}
RECORDED_VERSIONS = {"reduction": 2, "matmul": 2}  # of the schedulers; the others were at 1


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_h100s_records_and_winners_open(name, monkeypatch, empty_home):
    winners = pd.read_csv(RESULTS / H100.folder / "winners.csv").set_index("problem", drop=False)
    monkeypatch.setattr(records, "driver_version", lambda: "13.0")
    folder = empty_home / "tuned" / H100.folder
    folder.mkdir(parents=True)
    # GroupNorm's backward pass was tuned as four segments.
    for part in segment(WORKLOADS[name].concretized(), H100, groups_rows=False):
        problem = Problem(part.fusion, H100)
        winner = winners.loc[problem.name]
        trials = records.Records(RESULTS, H100).trials(problem)
        assert len({each.point for each in trials}) == winner.trials

        scheduler, params = winner.scheduler, json.loads(winner.params)
        version = RECORDED_VERSIONS.get(scheduler, 1)
        stored = {
            "format": 1,
            "scheduler": scheduler,
            "scheduler_version": version,
            "params": params,
        }
        (folder / f"{winner.problem[-16:]}.json").write_text(json.dumps(stored))
        choice = choose(problem, None, lambda _: True)
        assert (choice.origin, choice.scheduler, choice.params) == ("tuned", scheduler, params)


def test_a_matmuls_parameters_of_version_1_are_upgraded(empty_home):
    (job,) = WORKLOADS["gpt2_mlp_up"].jobs(H100)
    params = {"tile_m": 128, "tile_n": 128, "tile_k": 64, "cluster_m": 2, "cluster_n": 1}
    params |= {"schedule": "pingpong", "stages": 4, "raster": "along_n", "swizzle": 2}
    path = empty_home / "tuned" / H100.folder / "7c89096e7479bb30.json"
    path.parent.mkdir(parents=True)
    stored = {"format": 1, "scheduler": "matmul", "scheduler_version": 1, "params": params}
    path.write_text(json.dumps(stored))
    choice = choose(job.problem, None, lambda _: True)
    assert (choice.origin, choice.scheduler) == ("tuned", "matmul")
    assert choice.params == params | {"kernel": "cutlass", "swap_operands": 0, "split_k": 1}


def test_a_table_gains_a_column_in_its_place_and_keeps_its_rows(tmp_path):
    store = records.Records(tmp_path, HOST)
    store.update_table("bench", "workload", {"workload": "old", "eager_us": 2.5})
    store.update_table("bench", "workload", {"workload": "new", "eager_us": 3.5, "liger_us": 1.5})
    table = pd.read_csv(store.folder / "bench.csv", dtype=str, keep_default_na=False)
    assert table.iloc[:, :3].to_numpy().tolist() == [["old", "2.5", ""], ["new", "3.5", "1.5"]]
    assert table.columns[-1] == "format"


def test_earlier_results_are_merged_exported_reported_and_learned_from(autotune):
    shutil.copytree(EARLIER, "old")
    count = sum(len(pd.read_csv(path)) for path in EARLIER.glob("*/trials/*.csv"))
    assert autotune("merge", "old", "--json")[1] == {"trials": count}
    assert autotune("export", "team.json")[0] == autotune("import", "team.json")[0] == 0
    for name in ("gpt2_mlp_up", "row_sums"):
        (job,) = WORKLOADS[name].jobs(H100)
        assert choose(job.problem, None, lambda _: True).origin == "tuned"
    assert autotune("report")[0] == 0
    assert f"{count} trials" in Path("results/report.html").read_text()
    status, _, messages = autotune("learn")
    assert (status, "2 problems count once `autotune run` describes them" in messages) == (0, True)


def test_a_run_describes_earlier_trials_and_measures_none_again(autotune, script):
    autotune("run", script, "--trials", 3, "--", 8)
    (path,) = Path("results/host/trials").glob("*.csv")
    described = pd.read_csv(path)
    described.drop(columns="about").to_csv(path, index=False)
    autotune("run", script, "--trials", 3, "--", 8)
    assert list(Path("results/host/trials").glob("*.csv")) == [path]
    pd.testing.assert_frame_equal(pd.read_csv(path), described, check_like=True)
