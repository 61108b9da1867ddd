"""The `models` suite's jobs whose lengths vary."""

from dataclasses import asdict, replace
from pathlib import Path

import pandas as pd
import pytest
import torch

from autotune import cli
from autotune.bench import varying as bench_varying
from autotune.bench.settings import Settings
from autotune.bench.stalls import Step, figures_of
from autotune.bench.varying_runner import Attention, VaryingRunner
from autotune.errors import RunError
from autotune.records.folder import Records
from autotune.report.manual_tables import manual_tables
from autotune.workloads.models import LARGE_BATCHES, MODELS, SMALL_BATCHES
from autotune.workloads.varying import VARYING_JOBS, Shape
from compiler.heuristics.problem import HOST

BERT, TRAINING, GENERATE = list(VARYING_JOBS.values())[:3]


def steps(shapes, seconds, megabytes=None, graphs=None):
    zeros = [0] * len(shapes)
    resident = [each * 10**6 for each in megabytes or zeros]
    return [Step(*each) for each in zip(shapes, seconds, resident, graphs or zeros, strict=True)]


def test_stalls_and_growth_count_from_the_first_dynamic_compile():
    shapes = [Shape(length) for length in (50, 20, 90, 30, 70)]
    first = steps(shapes, [10, 20, 4, 1, 9], [100, 500, 510, 540, 530], [1, 2, 2, 2, 3])
    second, last = steps(shapes, [1, 1, 3, 2, 2]), steps(shapes, [9, 9, 1, 1, 1])
    assert asdict(figures_of(first, second, second, last)) == {
        "total_s": 44,
        "first_steps_s": 30,
        "step_ms": 9000,
        "new_ms": 4000,
        "seen_ms": 2000,
        "settled_ms": 1000,
        "second_pass_s": 9,
        "last_pass_s": 21,
        "stalls_s": 1 + 1 + 7,
        "longest_stall_ms": 7000,
        "growth_mb": 40,
        "graphs": 3,
        "late_graphs": 1,
    }


def test_decode_steps_compile_apart_from_prefills_and_a_repeated_length_is_not_new():
    shapes = [Shape(20), Shape(1, 20), Shape(1, 21), Shape(1, 22)]
    shapes += [Shape(21), Shape(1, 21), Shape(1, 22), Shape(1, 23)]
    figures = figures_of(steps(shapes, [10, 10, 10, 3, 10, 1, 1, 5]), steps(shapes, [1] * 8))
    assert (figures.first_steps_s, figures.new_ms, figures.stalls_s) == (40, 4000, 2 + 4)


def test_a_second_visit_may_fall_in_the_first_pass():
    shapes = [Shape(10), Shape(20), Shape(30), Shape(30)]
    figures = figures_of(steps(shapes, [9, 9, 3, 7]), steps(shapes, [1] * 4))
    assert (figures.new_ms, figures.seen_ms, figures.settled_ms) == (3000, 7000, 1000)


def test_reduce_overhead_is_left_out_of_generation_with_a_reason(capsys):
    settings = Settings(Path(), None, ["reduce_overhead"], rounds=1, jobs=1, seed=0, deadline=0)
    assert bench_varying._backends_for(BERT, settings) == ["reduce_overhead", "fusetune"]
    assert bench_varying._backends_for(GENERATE, settings) == ["fusetune"]
    assert "leaving out reduce_overhead, which would overwrite" in capsys.readouterr().err


def test_a_seed_gives_300_different_lengths():
    lengths = BERT.sizes.lengths(0)
    assert lengths == TRAINING.sizes.lengths(0) != BERT.sizes.lengths(1)
    assert len(set(lengths)) == 300
    assert 16 <= min(lengths) < 100 < 2000 < max(lengths) <= 2048


def test_a_batch_is_padded_to_its_longest_row_and_padding_has_no_label():
    (batch,) = TRAINING.batches(TRAINING.small().make("cpu"), [40], seed=0)
    ends = batch.mask.sum(1).tolist()
    assert 20 <= min(ends) < max(ends) == batch.length == 40
    assert batch.mask.tolist() == [[1] * end + [0] * (40 - end) for end in ends]
    assert ((batch.labels == -100) == (batch.mask == 0)).all()


def test_each_generated_token_is_a_step_at_the_lengths_that_the_model_sees():
    job, seen, laps = GENERATE.small(), [], []
    module = job.make("cpu")

    def look(_, arguments, options):
        cache = options.get("past_key_values", options.get("cache"))  # transformers renamed it
        seen.append(Shape(options["input_ids"].shape[1], cache.get_seq_length()))

    module.register_forward_pre_hook(look, with_kwargs=True)
    job.run(module, *job.batches(module, [20], seed=0), laps.append)
    assert laps == seen == [Shape(20), Shape(1, 20), Shape(1, 21), Shape(1, 22)]


@pytest.mark.parametrize("name", [BERT.name, TRAINING.name, GENERATE.name])
def test_a_model_whose_results_differ_from_eagers_fails_its_check(name):
    runner = VaryingRunner(VARYING_JOBS[name].small(), "eager", Attention.default, False, 0)
    errors = runner.errors()
    assert len(errors) == 3
    assert max(errors.values()) < 0.02
    next(runner._module.parameters()).data.neg_()
    with pytest.raises(RunError, match=r"at \d+ tokens it is .* away from eager"):
        bench_varying._check(runner.errors(), 0.3)


@pytest.mark.parametrize("attention", Attention)
def test_cudnn_attention_is_off_only_if_asked(attention):
    try:
        VaryingRunner(BERT.small(), "eager", attention, False, 0)
        assert torch.backends.cuda.cudnn_sdp_enabled() == (attention == "default")
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def test_a_result_that_is_not_a_number_fails_its_check():
    with pytest.raises(RunError, match="at 30 tokens"):
        bench_varying._check({20: 0.0, 30: float("nan")}, 0.1)


def test_bench_runs_one_job_and_stores_a_row_for_each_backend(autotune, untuned_home):
    built = set((untuned_home / "kernels").rglob("*"))
    options = ("--peer", "eager", "--lengths", 3, "--device", "host", "--json")
    status, (eager, ours), _ = autotune("bench", BERT.name, *options)
    assert (status, ours["inputs"]) == (0, "small, 3 batches of 2 x 16 to 48 tokens")
    assert (ours["graphs"], ours["late_graphs"], eager["graphs"]) == (2, 0, 0)
    assert 0 == eager["error"] < ours["error"] < 0.02
    assert set((untuned_home / "kernels").rglob("*")) == built
    stored = pd.read_csv("results/host/varying.csv")
    assert stored.run.tolist() == [f"{BERT.name}/{each}/default" for each in ("eager", "fusetune")]
    assert stored.total_s[1] == pytest.approx(ours["total_s"], rel=1e-3)
    assert not Path("results/host/models.csv").exists()


def test_a_backend_that_fails_is_named_and_the_others_still_run(autotune, monkeypatch):
    monkeypatch.setattr(bench_varying, "FUSETUNE", "missing")
    monkeypatch.setattr(bench_varying, "BACKENDS", ("missing", "eager"))
    status, rows, messages = autotune(
        "bench", BERT.name, "--peer", "eager", "--jobs", 2, "--device", "host", "--json"
    )
    assert (status, [row["backend"] for row in rows]) == (1, ["eager"])
    assert f"autotune: {BERT.name} with missing: InvalidBackend: " in messages


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("models", [*MODELS, *VARYING_JOBS]),
        ("models_fixed", [*MODELS]),
        ("models_large", [each.name for each in LARGE_BATCHES]),
        ("models_small", [each.name for each in SMALL_BATCHES]),
        ("models_varying", [*VARYING_JOBS]),
    ],
)
def test_the_suite_has_a_fixed_and_a_varying_part(word, expected, autotune, monkeypatch):
    names = []
    for bench in ("bench_models", "bench_varying"):
        monkeypatch.setattr(cli, bench, lambda own, *_: names.extend(e.name for e in own) or [])
    assert (autotune("bench", word)[0], names) == (0, expected)


def test_a_job_cannot_be_tuned_or_have_too_few_lengths_to_see_a_new_one(autotune):
    status, _, messages = autotune("run", GENERATE.name)
    assert status == 2
    assert f"run `autotune bench {GENERATE.name}`" in messages
    assert autotune("bench", GENERATE.name, "--lengths", 2)[0] == 2


def record(results, job, backend, total_s, attention=Attention.default):
    shapes = [Shape(20), Shape(30), Shape(40)]
    figures = figures_of(steps(shapes, [3, 2, 0.5]), steps(shapes, [0.25] * 3))
    measured = asdict(replace(figures, total_s=total_s)).values()
    about = job.name, backend, attention, job.summary, 0, 0.0, ""
    run = bench_varying.VaryingRun(*measured, *about, peak_mb=1, reserved_mb=2, passes=2, jobs=1)
    run.store(Records(Path(results), HOST))


def test_whole_runs_reach_the_manuals_table_and_every_run_the_report(autotune):
    record("elsewhere", BERT, "inductor", 77.0)
    record("elsewhere", TRAINING.shortened(3), "fusetune", 66.0)
    record("results", BERT, "fusetune", 44.0, Attention.no_cudnn)
    record("results", BERT, "fusetune", 55.0)
    assert autotune("merge", "elsewhere")[0] == autotune("report")[0] == 0
    same = ["5.00", "2,000", "500.0", "250.0", "0.25", "250.0", "0.00", "0"]
    assert manual_tables(Path("results/host"))["models_varying"][1:] == [
        [f"`{BERT.name}`", "`default`", "fusetune", "55.0", *same],
        [f"`{BERT.name}`", "`default`", "Inductor", "77.0", *same],
        [f"`{BERT.name}`", "`no_cudnn`", "fusetune", "44.0", *same],
    ]
    visits = manual_tables(Path("results/host"))["models_visits"]
    assert visits[1][2:] == ["fusetune", "500.0", "250.0", "250.0", "0.75", "0.75", "2.00"]
    page = Path("results/report.html").read_text()
    assert all(f"<td>{total}.00</td>" in page for total in (44, 55, 66, 77))
