"""Reads the README and the pages under docs/, so that tests can run what they show."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [
    "README.md",
    "CHANGELOG.md",
    *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md")),
]
_PROGRAMS = ("autotune", "make", "python", "pytest", "compute-sanitizer")


def text_of(page):
    return (ROOT / page).read_text()


def fences(page):
    """Each block's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", text_of(page), re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    return [text for language, text in fences(page) if language in languages]


def commands(script):
    """The words of each command, as a shell expands them. None of them runs."""
    stubs = "".join(
        f"function {name} {{ printf '%s\\t' {name} \"$@\"; echo; }}\n" for name in _PROGRAMS
    )
    lines = subprocess.check_output(["bash", "-euc", f"PATH=\n{stubs}{script}"], text=True)
    return [line.split("\t")[:-1] for line in lines.splitlines()]
