"""Rewrites the manual's tables and its plot from one device's records, as `make figures` does.

    python -m autotune.report.manual results/DEVICE

A page marks where each of the tables in `manual_tables.py` goes:

    <!-- table: models -->
    <!-- end -->
"""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from pathlib import Path

from autotune.errors import UsageError
from autotune.report import speed_plot
from autotune.report.manual_tables import Table, manual_tables

_BLOCK = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def rewrite_manual(folder: Path, root: Path) -> None:
    tables = manual_tables(folder)
    for page in (root / "README.md", *sorted(root.glob("docs/*.md"))):
        page.write_text(filled(page.read_text(), tables))
    speed_plot.draw(speed_plot.over_the_limit(folder), root / "docs/speed.svg")


def filled(page: str, tables: Mapping[str, Table]) -> str:
    """The page's text, with each marked table written anew."""

    def block(found: re.Match[str]) -> str:
        if found[2] not in tables:
            raise UsageError(f"there is no table {found[2]!r}, only {', '.join(tables)}")
        return f"{found[1]}{_markdown(tables[found[2]])}{found[3]}"

    return _BLOCK.sub(block, page)


def _markdown(table: Table) -> str:
    """A table as Markdown. Columns that hold only numbers are aligned to the right."""
    headings, *rows = table
    if not rows:
        return "This has not been recorded.\n"
    columns = ([row[place] for row in rows] for place in range(len(headings)))
    rule = ["--:" if re.fullmatch(r"[\d., ]*", "".join(each)) else "---" for each in columns]
    lines = (f"| {' | '.join(row)} |".replace("  ", " ") for row in (headings, rule, *rows))
    return "".join(f"{line}\n" for line in lines)


if __name__ == "__main__":
    rewrite_manual(Path(sys.argv[1]), Path.cwd())
