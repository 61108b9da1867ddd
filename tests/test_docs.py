import re
import runpy
from pathlib import Path
from unittest import mock

import pytest

from compiler import ops
from compiler.frontend.missing import MISSING
from compiler.ir.printer import format_fusion
from compiler.runtime import link, pipeline
from compiler.runtime.arguments import describe_call
from compiler.runtime.host import HostDevice

ROOT = Path(__file__).parent.parent
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_and_gives_its_result(code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    assert runpy.run_path(str(tmp_path / "example.py"))["y"].min() > 0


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
