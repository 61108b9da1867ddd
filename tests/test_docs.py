"""The README and docs/ say what is so: their examples run, and their figures are the records'."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean
from unittest import mock
from xml.etree import ElementTree

import pandas as pd
import pytest

from autotune import cli
from autotune.errors import RunError
from autotune.records.folder import Records
from autotune.report import headline
from autotune.workloads import sweeps
from autotune.workloads.resolve import resolve
from autotune.workloads.suites import suites
from compiler import ops
from compiler.frontend.missing import MISSING
from compiler.heuristics.problem import HOST
from compiler.ir.printer import format_fusion
from compiler.runtime import link, pipeline
from compiler.runtime.arguments import describe_call
from compiler.runtime.host import HostDevice
from tests.autotune.made_up import record
from tests.manual import PAGES, ROOT, blocks, commands, fences, tables, text_of

RECORDS = ROOT / "results/NVIDIA_H100_80GB_HBM3"


def examples(language):
    return [
        pytest.param(text, id=f"{page}-{number}")
        for page in PAGES
        for number, text in enumerate(blocks(page, language))
    ]


def test_every_kind_of_example_has_a_test():
    """`py` and `yaml` are in tests/regression/test_fixture.py, and `text` and `cuda` are output."""
    kinds = {language for page in PAGES for language, _ in fences(page)}
    assert kinds == {"python", "sh", "csv", "py", "yaml", "text", "cuda"}


@pytest.mark.parametrize("code", examples("python"))
def test_an_example_runs_and_gives_its_result(code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    assert runpy.run_path(str(tmp_path / "example.py"))["y"].min() > 0


@pytest.mark.parametrize("text", examples("csv"))
def test_an_example_of_a_csv_is_read(text, autotune):
    Path("problems.csv").write_text(text)
    status, accounts, _ = autotune("explain", "problems.csv", "--json")
    assert (status, len(accounts)) == (0, len(text.splitlines()) - 1)


def make_the_users_files():
    """A model's script is slow to start, and has tests of its own, so a plain one stands for it."""
    for name in ("example.py", "my_script.py", "train.py"):
        Path(name).write_text(blocks("README.md", "python")[0])
    unchanged = blocks("docs/nvfuser.md", "python")[0].replace(
        "from compiler", "from nvfuser_direct"
    )
    Path("my_nvfuser_script.py").write_text(unchanged)
    for machine in ("machine_a", "machine_b"):
        record(folder := Path(machine, "results"), sizes=[2**10])
        winner = {"problem": f"{machine}-{'0' * 16}", "scheduler": "pointwise", "params": {}}
        Records(folder, HOST).update_table("winners", "problem", winner)


def check_tests_exist(words):
    paths = [ROOT / each for each in words if each.startswith("tests/")]
    assert paths
    assert all(each.exists() for each in paths)
    if "-k" in words:
        paths.append(ROOT / "tests/conftest.py")  # which names the devices
        files = (file for each in paths for file in (each, *each.glob("*.py")) if file.is_file())
        assert any(words[words.index("-k") + 1] in file.read_text() for file in files)


@pytest.mark.parametrize("script", examples("sh"))
def test_an_example_of_commands_runs(script, autotune, monkeypatch):
    monkeypatch.setattr(
        sweeps, "SWEEPS", {name: dict.fromkeys(each, 1) for name, each in sweeps.SWEEPS.items()}
    )
    monkeypatch.setattr("autotune.workloads.resolve.sweep", sweeps.sweep.__wrapped__)
    make_the_users_files()
    assert commands(script)
    for program, *words in commands(script):
        if program == "make":
            subprocess.run(
                ["make", "--dry-run", "-C", ROOT, *words], check=True, capture_output=True
            )
        elif program == "python":
            path = os.environ | {"PYTHONPATH": str(ROOT)}
            assert "params (tuned)" in subprocess.check_output(
                [sys.executable, *words], env=path, text=True
            )
        elif program != "autotune":
            if words[0] != "benchmarks":  # which tests/regression/test_fixture.py runs
                check_tests_exist(words)
        elif words[0] in ("run", "bench") and not words[1].endswith(".py"):
            with mock.patch.object(cli, "_workloads", side_effect=stop_once_resolved):
                assert autotune(*words)[::2] == (1, "autotune: resolved\n")
        else:
            shorter = {"run": ["--trials", 2], "build": ["--time-limit", 60 * (len(words) > 3)]}
            status, _, messages = autotune(words[0], *shorter.get(words[0], ()), *words[1:])
            assert status == 0, messages


def stop_once_resolved(context, words, *_):
    resolve(words)
    raise RunError("resolved")


@pytest.mark.parametrize("page", PAGES)
def test_links_and_file_names_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text_of(page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", e).lower().replace(" ", "-") for e in headings]
    files = [
        str(f)
        for top in ("compiler", "autotune", "fusetune", "tests")
        for f in (ROOT / top).rglob("*")
    ]
    users = {"example.py", "benchmarks/test_fusions.py"}
    for name in set(re.findall(r"`([\w/]+\.(?:py|cuh))`", text_of(page))) - users:
        assert any(each.endswith(f"/{name}") for each in files), name


def kernel_records():
    rows = pd.read_csv(RECORDS / "bench.csv", index_col="workload")
    rows["ours"] = rows.fusetune_us / rows.limit_us
    rows["theirs"] = rows[["inductor_us", "max_autotune_us"]].min(axis=1) / rows.limit_us
    return rows


def of_suite(rows, name):
    rows = rows.loc[[each.name for each in suites()[name]]]
    return rows[(rows.limit != "copy") | (rows.megabytes >= 32)]


def mean(ratios):
    return f"{geometric_mean(ratios):.2f}"


def test_the_readmes_figures_are_the_records():
    rows, models = kernel_records(), pd.read_csv(RECORDS / "models.csv")
    large = rows[(rows.limit == "copy") & (rows.megabytes >= 32)]
    epilogues = of_suite(rows, "epilogue")
    shown = (" ".join(list(row.values())[::-1]) for row in tables("README.md") if "Inductor" in row)
    figures = [re.findall(r"(?<![\w-])\d+(?:\.\d+)?", each) for each in shown]
    steps, cold = models.inductor_ms, epilogues.cold_us / epilogues.limit_us
    assert figures == [
        [str(len(models)), mean(steps / models.fusetune_ms), mean(steps / models.cold_ms), "1"],
        [mean(models.cold_first_s / models.inductor_first_s), "1"],
        [str(len(large)), "32", mean(large.ours), mean(large.theirs)],
        [str(len(epilogues)), mean(epilogues.ours), mean(cold), mean(epilogues.theirs)],
    ]
    assert not rows.params_from.str.contains("tuned").any()
    lost, text = (
        pd.read_csv(RECORDS / "learned.csv").shapes_mean,
        " ".join(text_of("README.md").split()),
    )
    assert f"lose {lost.min():.1f} to {lost.max():.1f}%" in text
    twice = large.ours.filter(like="batch_norm_channels_last")
    assert f"take {twice.min():.1f} to {twice.max():.1f} times a copy's" in text


def test_the_readmes_plot_is_of_the_records(tmp_path):
    def labels(path):
        texts = ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")
        return [
            each.text
            for each in texts
            if "font-size: 8px" in each.get("style") or "font: 8px" in each.get("style")
        ]

    names = [
        "pointwise",
        "movement",
        "reduction",
        "normalization",
        "backward",
        "epilogue",
        "matmul_int8",
    ]
    groups = [of_suite(kernel_records(), name) for name in names]
    expected = [mean(rows[contender]) for contender in ("ours", "theirs") for rows in groups]
    headline.draw(headline.over_the_limit(RECORDS), tmp_path / "speed.svg")
    assert labels(ROOT / "docs/speed.svg") == labels(tmp_path / "speed.svg") == expected


COLUMNS = {
    "fusetune": "fusetune_us",
    "eager": "eager_us",
    "max-autotune": "max_autotune_us",
    "Liger": "liger_us",
    "copy": "limit_us",
    "bare": "limit_us",
    "over the copy": "over_limit",
    "over bare": "over_limit",
    "step, ms": "fusetune_ms",
    "cold": "cold_us",
}


def test_the_benchmarks_tables_are_the_records():
    models = pd.read_csv(RECORDS / "models.csv", index_col="workload")
    records = pd.concat(
        [kernel_records(), models.assign(eager_us=models.eager_ms, cold_us=models.cold_ms)]
    )
    rows = [row for row in tables("docs/benchmarks.md") if row.get("workload", "").startswith("`")]
    cells = [(row["workload"], h, row[h]) for row in rows for h in COLUMNS if row.get(h)]
    assert len(cells) > 300
    for workload, heading, cell in cells:
        last_digit = 10 ** -len(cell.partition(".")[2])
        recorded = records.loc[workload.strip("`"), COLUMNS[heading]]
        assert float(cell.replace(",", "")) == pytest.approx(recorded, abs=0.6 * last_digit)


def test_the_manual_lists_every_op():
    section = (ROOT / "docs/library.md").read_text().split("## Ops")[1].split("The dtypes")[0]
    listed = set(re.findall(r"`(\w+)`", section[section.index("|") :]))
    assert listed == {name for name in dir(ops) if not name.startswith("_")}


def test_the_manual_lists_all_that_is_missing_of_nvfuser():
    section = (ROOT / "docs/nvfuser.md").read_text().split("## What is missing")[1]
    listed = set(re.findall(r"`([\w.]+)` ", section[section.index("|") :]))
    names = (f"{owner}.{name}" for owner, own in MISSING.items() for name in own)
    assert listed == {name.removeprefix("nvfuser_direct.") for name in names}


def stages_of(code):
    scope = {}
    with mock.patch.object(link, "define", wraps=link.define) as define:
        exec(code, scope)
    parameters, lines, _ = define.call_args.args
    fd = scope["fd"]
    plan = pipeline.plan(fd._fusion, describe_call(scope["inputs"]).arguments, HostDevice(), {})
    kernel = plan.steps[0][1].implementation
    return [
        fd.fusion.print_math(),
        format_fusion(plan.fusion),
        "\n\n".join(format_fusion(segment.fusion) for segment, _ in plan.steps),
        format_fusion(kernel.fusion).splitlines()[-2],
        kernel.source[kernel.source.index('extern "C"') :].rstrip(),
        "\n    ".join([f"def run({parameters}):", *lines]),
    ]


def test_the_architecture_page_shows_what_the_compiler_really_gives(untuned_home):
    page = (ROOT / "docs/architecture.md").read_text()
    code, *listings = re.findall(r"```(?:python|text|cuda)\n(.*?)\n```", page, re.DOTALL)
    assert listings == stages_of(code)
