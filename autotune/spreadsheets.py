"""Reads a table as people and spreadsheets save it: with any separator, a title, and empty rows."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import UsageError

_DELIMITERS = ",;\t|"
_TOTAL = re.compile(r"((grand|sub)\W?)?(totals?|sum|average|mean)\W*", re.IGNORECASE)


@dataclass(frozen=True)
class Line:
    number: int  # in the file, where it starts
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    header: Line
    rows: list[Line]  # those under it that are not empty
    delimiter: str


def is_total(line: Line) -> bool:
    """Whether a line is a row of totals, by the label in its first cell that is not empty."""
    return bool(_TOTAL.fullmatch(next(filter(None, line.cells))))


def decoded(content: bytes) -> str:
    return content.decode(json.detect_encoding(content), errors="replace")  # UTF-8, 16 or 32


def parse(path: Path, text: str, is_header: Callable[[Sequence[str]], bool]) -> Sheet | None:
    """The table under the first line that is a header, with whichever separator makes it one."""
    for delimiter in _DELIMITERS:
        lines = _lines(path, text, delimiter)
        if header := next((each for each in lines if is_header(each.cells)), None):
            return Sheet(header, list(lines), delimiter)
    return None


def _lines(path: Path, text: str, delimiter: str) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    start = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield Line(start, cells)
            start = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {start}: {error}") from None
