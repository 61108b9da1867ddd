"""The README and docs/ say what is so: their examples run, and their links lead somewhere."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from autotune import cli
from autotune.errors import RunError
from autotune.records.folder import Records
from autotune.workloads import sweeps
from autotune.workloads.resolve import resolve
from compiler import ops, pipeline
from compiler.frontend.missing import MISSING
from compiler.heuristics.problem import HOST
from compiler.ir.printer import format_fusion
from compiler.launch.printer import format_program
from tests.autotune.made_up import record
from tests.manual import PAGES, ROOT, blocks, commands, fences, text_of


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
        winner["scheduler_version"] = 1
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


def stop_once_resolved(context, words, *_, **options):
    resolve(words)
    raise RunError("resolved")


@pytest.mark.parametrize("page", PAGES)
def test_links_and_file_names_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)# ]*)#?([^) ]*)\)", text_of(page)):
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


def test_the_manual_lists_every_op():
    section = (ROOT / "docs/reference.md").read_text().split("## Ops")[1].split("The dtypes")[0]
    listed = set(re.findall(r"`(\w+)`", section[section.index("|") :]))
    assert listed == {name for name in dir(ops) if not name.startswith("_")}


def test_the_manual_lists_all_that_is_missing_of_nvfuser():
    section = (ROOT / "docs/nvfuser.md").read_text().split("## What is missing")[1]
    listed = set(re.findall(r"`([\w.]+)` ", section[section.index("|") :]))
    names = (f"{owner}.{name}" for owner, own in MISSING.items() for name in own)
    assert listed == {name.removeprefix("nvfuser_direct.") for name in names}


def listings_for(code):
    """What the architecture page may show of the example's one call."""
    with mock.patch.object(pipeline, "plan", wraps=pipeline.plan) as planning:
        exec(code, {})
    traced, plan = planning.call_args.args[0], pipeline.plan(*planning.call_args.args)
    (kernel,) = plan.program.kernels
    return {
        "traced": format_fusion(traced),
        "prepared": format_fusion(plan.fusion),
        "segments": "\n\n".join(format_fusion(each.fusion) for each in plan.segments),
        "loops": "\n".join(re.findall(".*loop=.*", format_fusion(kernel.fusion))),
        "source": kernel.source[kernel.source.index('extern "C"') :].rstrip(),
        "program": format_program(plan.program),
    }


@pytest.mark.parametrize(
    ("heading", "shown"),
    [
        ("One fusion", ["traced", "prepared", "segments", "loops", "source", "program"]),
        ("A reduction", ["prepared", "loops", "source"]),
    ],
)
def test_the_architecture_page_shows_what_the_compiler_really_gives(heading, shown, untuned_home):
    section = text_of("docs/architecture.md").split(f"\n## {heading}")[1].split("\n## ")[0]
    code, *listings = re.findall(r"```(?:python|text|cuda)\n(.*?)\n```", section, re.DOTALL)
    assert listings == list(map(listings_for(code).get, shown))
