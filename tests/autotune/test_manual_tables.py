"""`make figures` writes the manual's tables from a results folder."""

import re

import pytest

from autotune.errors import UsageError
from autotune.records.folder import Records
from autotune.report.manual import filled, rewrite_manual
from autotune.report.manual_tables import manual_tables
from compiler.heuristics.problem import HOST
from tests.manual import PAGES, text_of


@pytest.fixture
def folder(tmp_path):
    records = Records(tmp_path, HOST)
    for name, ours in (("llama_silu_gate", 200.0), ("bert_bias_gelu", 50.0)):
        times = {"fusetune_us": ours, "inductor_us": 400.0, "max_autotune_us": 300.0}
        limit = {"limit": "copy", "limit_us": 25.0, "over_limit": ours / 25}
        records.update_table(
            "bench", "workload", {"workload": name, "megabytes": 64} | times | limit
        )
    return records.folder


def test_a_marked_table_is_rewritten_and_the_rest_of_the_page_stays(folder, tmp_path):
    (tmp_path / "docs").mkdir()
    page = tmp_path / "README.md"
    marks = (
        f"<!-- table: {name} -->\nold\n<!-- end -->\n" for name in ("pointwise", "memory_summary")
    )
    page.write_text("Before.\n{}Between.\n{}".format(*marks))
    rewrite_manual(folder, tmp_path)
    assert page.read_text().splitlines() == [
        "Before.",
        "<!-- table: pointwise -->",
        "| workload | MB | fusetune | Inductor | max-autotune | copy | over the copy | speed |",
        "| --- | --: | --: | --: | --: | --: | --: | --: |",
        "| `bert_bias_gelu` | 64.0 | 50.0 | 400.0 | 300.0 | 25.0 | 2.00 | 6.00 |",
        "| `llama_silu_gate` | 64.0 | 200.0 | 400.0 | 300.0 | 25.0 | 8.00 | 1.50 |",
        "<!-- end -->",
        "Between.",
        "<!-- table: memory_summary -->",
        "| the 2 of at least 32 MB | geometric mean | worst |",
        "| --- | --: | --: |",
        "| time over the copy | 4.00 | 8.00 |",
        "| speed against Inductor's better mode | 3.00 | 1.50 |",
        "<!-- end -->",
    ]
    labels = re.findall(r">([\d.]+)</text>", (tmp_path / "docs/speed.svg").read_text())
    assert {"4.00", "12.00"} <= set(labels)


def test_small_batches_have_tables_of_their_own_and_stay_out_of_the_means(folder):
    records = Records(folder.parent, HOST)
    old = {"workload": "vit_inference", "fusetune_ms": 2.0, "inductor_ms": 3.0, "speed": 1.5}
    new = {"workload": "vit_inference_single", "fusetune_ms": 1.0, "speed": 9.0}
    new |= {"no_replay_ms": 4.0, "reduce_overhead_ms": 1.25, "fusetune_reserved_mb": 300.0}
    for row in (old, new | {"fusetune_second_s": 3.0, "dynamo_second_s": 2.0}):
        records.update_table("models", "workload", row)
    tables, name = manual_tables(folder), "`vit_inference_single`"
    assert tables["models_summary"][1] == ["speed", "1.50", "1.50"]
    assert tables["models_replay"][1:] == [[name, "", "1.00", "4.00", "1.25", "4.00", "1.25"]]
    assert tables["models_replay_memory"][1:] == [[name, "300.0"]]
    assert tables["models_second_process"][1:] == [[name, "3.00", "2.00", "1.50"]]


def test_a_table_with_no_records_says_so(folder):
    page = filled("<!-- table: models_replay -->\n<!-- end -->", manual_tables(folder))
    assert page.splitlines()[1:-1] == ["This has not been recorded."]


def test_every_table_that_the_manual_marks_exists(folder):
    tables = manual_tables(folder)
    assert any(filled(text_of(page), tables) != text_of(page) for page in PAGES)
    with pytest.raises(UsageError, match="there is no table 'modles'"):
        filled("<!-- table: modles -->\n<!-- end -->", tables)


def test_chains_are_summarized_by_kind_and_networks_are_listed(folder):
    records = Records(folder.parent, HOST)
    speeds = {"layers_5_0": 2.0, "layers_5_1": 0.5, "layers_5_3": 0.9, "unet/training": 1.5}
    for name, speed in speeds.items():
        row = {"workload": name, "has_convolution": name[-1] not in "13", "speed": speed}
        records.update_table("layers", "workload", row | {"eager_speed": 2 * speed})
    tables = manual_tables(folder)
    assert tables["layers"][1:] == [
        ["with convolutions", "1", "2.00", "0", "0", "2.00", "4.00", "4.00"],
        ["without convolutions", "2", "0.67", "2", "1", "0.50", "1.34", "1.00"],
    ]
    assert [(row[0], row[-1]) for row in tables["networks"][1:]] == [("`unet/training`", "1.50")]
