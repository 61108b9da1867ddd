"""Reads a CSV of matmul problems, as people and spreadsheets save them."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path

from autotune.errors import UsageError
from autotune.workloads.matmuls import LAYOUTS, matmul_workload
from autotune.workloads.workload import Workload
from compiler.ir.dtypes import DataType

MAX_FILE_BYTES = 2**20
MAX_SIZE = 2**31 - 1

_COLUMNS = ("m", "n", "k", "layout", "batch", "dtype")
_COMMENT = re.compile(r"#(?!(N/A|[A-Z/0]+[!?])$)")  # a spreadsheet's #REF! is no comment
_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), DataType.BFloat16),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), DataType.Half),
    **dict.fromkeys(("float32", "fp32", "f32", "float"), DataType.Float),
    **dict.fromkeys(("float64", "fp64", "f64", "double"), DataType.Double),
}


def read_matmul_csv(path: Path) -> list[Workload]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_FILE_BYTES // 2**20} MiB, the limit for a CSV")
    workloads = {}
    for line, row in _rows(path):
        try:
            workload = _workload(row)
        except ValueError as error:
            raise UsageError(f"{path}, line {line}: {error}") from None
        workloads[workload.name] = workload
    if not workloads:
        raise UsageError(f"{path} has a header, but no problems under it")
    return list(workloads.values())


def _text(path: Path) -> str:
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Every cell that matters is ASCII, so an unknown encoding of the others does no harm.
    return content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows under the header, which is the first line to name M, N and K."""
    text = _text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise UsageError(f"{path}, line {reader.line_num}: {error}") from None
        header: list[str] = []
        for line, cells in rows:
            names = [cell.lower() for cell in cells]
            if {"m", "n", "k"} <= set(names):
                header = names
                if twice := [name for name in _COLUMNS if header.count(name) > 1]:
                    raise UsageError(f"{path}, line {line}: two columns are named {twice[0]}")
            elif header and any(cells) and not _COMMENT.match(cells[0]):
                if any(cells[len(header) :]):
                    raise UsageError(
                        f"{path}, line {line}: {len(cells)} cells under {len(header)} columns: "
                        'quote a number that has a comma, as in "4,096"'
                    )
                yield line, dict(zip(header, cells, strict=False))
        if header:
            return
    raise UsageError(f"{path} has no header line with the columns M, N and K")


def _workload(row: Mapping[str, str]) -> Workload:
    m, n, k = (_size(name, row.get(name.lower(), "")) for name in "MNK")
    layout, dtype = row.get("layout") or "TN", row.get("dtype") or "bfloat16"
    if layout.upper() not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}, and must be one of {', '.join(LAYOUTS)}")
    if (known := _DTYPES.get(dtype.lower().removeprefix("torch."))) is None:
        raise ValueError(f"dtype is {dtype!r}, and must be bfloat16, float16, float32 or float64")
    return matmul_workload(m, n, k, layout.upper(), _size("batch", row.get("batch") or "1"), known)


def _size(column: str, cell: str) -> int:
    if re.fullmatch(r"\d{1,3}(\.\d{3})+", cell):
        raise ValueError(f"{column} is {cell!r}, whose point may mark thousands: leave it out")
    grouped = re.fullmatch(r"(\d{1,3}([,\s'_]\d{3})+)(\.0*)?", cell)
    digits = re.sub(r"\D", "", grouped[1]) if grouped else cell.replace(",", ".")
    if re.fullmatch(r"\+?\d+(\.\d*)?([eE]\+?\d{1,2})?", digits):
        number = Decimal(digits)
        if 1 <= number <= MAX_SIZE and number == int(number):
            return int(number)
    found = repr(cell) if cell else "empty"
    raise ValueError(f"{column} is {found}, and must be a whole number from 1 to {MAX_SIZE:,}")
