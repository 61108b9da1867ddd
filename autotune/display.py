"""Terminal output. Results go to standard output, and everything else to standard error."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import unquote

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

# No markup: names from users' files stay text.
_MESSAGES = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


_secrets: set[str] = set()


def say(message: str) -> None:
    _MESSAGES.print(without_secrets(message))


def keep_secret(url: str) -> None:
    """Registers the password in a URL, so that `without_secrets` hides it.

    Its pieces are registered too, since a database driver that misparses the URL may quote any of
    them in a message.
    """
    passwords = [*re.findall(r"://[^:/]*:(.+)@", url), *re.findall(r"password=([^&]+)", url)]
    pieces = {piece for each in passwords for piece in re.split("[@/?:]", each) if len(piece) > 2}
    _secrets.update(passwords, pieces, map(unquote, passwords))


def without_secrets(text: str) -> str:
    """The text with `***` for each registered secret, and for the password in any URL."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
    return re.sub(r"(://[^:/\s]*:)\S+@", r"\1***@", text)


def progress() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    return Progress(*columns, console=_MESSAGES, transient=True, disable=not _MESSAGES.is_terminal)


def print_json(content: object) -> None:
    print(json.dumps(content, indent=1))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> None:
    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, column in enumerate(columns):
        is_text = any(isinstance(row[place], str) for row in rows)
        table.add_column(column, justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 400  # a log has no edge to wrap at
    console.print(table)


def print_records(columns: Mapping[str, str], records: Sequence[object]) -> None:
    """Prints a table with a row for each record, or nothing if there are no records.

    `columns` maps each heading to the attribute that is shown under it.
    """
    if records:
        rows = ([getattr(each, name) for name in columns.values()] for each in records)
        print_table(list(columns), rows)


def _cell(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:,.2f}" if value < 100 else f"{value:,.1f}"
    return "-" if value is None else str(value)
