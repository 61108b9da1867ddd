"""Reads and writes the CSV files of a results folder. docs/formats.md lists their columns."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from autotune import spreadsheets
from autotune.errors import UsageError
from compiler.files import flaw, write_atomically

FORMAT = 1
Row: TypeAlias = dict[str, str]

_FORMULA_STARTS = tuple("=+-@\t\r")


def cells(values: Mapping[str, object]) -> Row:
    return {column: _cell(value) for column, value in values.items()}


def _cell(value: object) -> str:
    if isinstance(value, float):
        return str(float(f"{value:.5g}"))
    if isinstance(value, dict):
        return json.dumps(value)
    # A script's name is the user's text, which a spreadsheet must not run as a formula.
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return "" if value is None else str(value)


def text_of(cell: str) -> str:
    """A cell's text, without the quote that keeps a spreadsheet from running it as a formula."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell


def write(path: Path, rows: Sequence[Row]) -> None:
    """Writes the rows as CSV. The file is replaced atomically, so it parses at any moment."""
    widest = max(rows, key=len)  # a row may lack the columns of peers that it did not time
    columns = dict.fromkeys(column for row in (widest, *rows) for column in row)
    writer = csv.DictWriter(text := io.StringIO(), list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    try:
        write_atomically(path, text.getvalue().encode(errors="backslashreplace"))
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None


def read(path: Path) -> list[Row]:
    """A file's rows, or none if there is no such file."""
    try:
        return parse(path, path.read_bytes())
    except FileNotFoundError:
        return []


def parse(path: Path, content: bytes) -> list[Row]:
    """The rows of a file, without a last line that was cut short, as by an interrupted copy."""
    text = spreadsheets.decoded(content)
    sheet = spreadsheets.parse(path, text, lambda cells: "format" in map(str.lower, cells))
    if sheet is None:
        if "\n" not in text.strip():  # cut short in its header
            return []
        raise damaged(path, ValueError("it has no header line with the column format"))
    rows, names = [], [name.lower() for name in sheet.header.cells]
    for line in sheet.rows:
        if spreadsheets.is_total(line):
            raise damaged(path, ValueError(f"line {line.number} is a row of totals"))
        cells = line.cells if sheet.delimiter == "," else map(_with_a_point, line.cells)
        row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        version = row.get("format", "")
        if not version and line is sheet.rows[-1] and not text.endswith("\n"):
            break
        if not version.isdecimal():
            raise damaged(path, ValueError(f"line {line.number} has {version!r} for its format"))
        if int(version) > FORMAT:
            raise UsageError(
                f"{path} has format {version}, from a later fusetune: upgrade to read it"
            )
        rows.append(row)
    return rows


def _with_a_point(cell: str) -> str:
    """A cell with a point for its decimal comma: a sheet with semicolons writes 1.5 as 1,5."""
    return cell.replace(",", ".") if re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", cell) else cell


def damaged(path: Path, error: Exception) -> UsageError:
    return UsageError(f"{path} is damaged ({flaw(error)}): mend it, or move it out of that folder")
