import re
import runpy
from pathlib import Path

import pytest

from compiler import ops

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
