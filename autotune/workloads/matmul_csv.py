"""Reads a list of matmul problems from a CSV file, and refuses any line that is ambiguous."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path

from autotune import spreadsheets
from autotune.display import say
from autotune.errors import UsageError
from autotune.spreadsheets import Line, Sheet
from autotune.workloads.grouped import grouped_matmul
from autotune.workloads.matmuls import LAYOUTS, matmul_workload, matrix, name_of
from autotune.workloads.quantized import GROUP, float8_matmul, int4_linear, int8_linear
from autotune.workloads.workload import Workload
from compiler.ir.dtypes import DataType

MAX_FILE_BYTES = 2**20
MAX_SIZE = 2**31 - 1

# Each column's usual names, in lower case and with only their letters.
_NAMES = {
    **{size: f"((size|dim|gemm)?{size.lower()}|{size.lower()}(size|dim))" for size in "MNK"},
    "batch": "(num)?batch(es|size|count|dim)?|bsz?|b",
    "groups": "(num|n)?(groups|experts)",
    "dtype": "(d|data|element|input)?type|precision|prec",
    "layout": "(matrix|memory)?layouts?|trans(pose)?",
    "transa": "trans(pose)?a",
    "transb": "trans(pose)?b",
}
_DTYPES: dict[str, DataType | str] = {
    **dict.fromkeys(("bfloat16", "bf16"), DataType.BFloat16),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), DataType.Half),
    **dict.fromkeys(("float32", "fp32", "f32", "float", "single"), DataType.Float),
    **dict.fromkeys(("float64", "fp64", "f64", "double"), DataType.Double),
    **dict.fromkeys(("float8_e4m3fn", "float8", "fp8", "f8", "e4m3"), DataType.Float8_e4m3fn),
    **dict.fromkeys(("float8_e5m2", "e5m2"), DataType.Float8_e5m2),
    **dict.fromkeys(("int8", "w8a16"), "int8"),  # these two are of B alone
    **dict.fromkeys(("int4", "w4a16"), "int4"),
}
_COMMENT = re.compile(r"#(?!(N/A|[A-Z/0]+[!?])$)")  # a spreadsheet's #REF! is no comment
_REMARKS = re.compile(r"notes?|comments?|remarks?|description|name|label")
_ROW_OF_SIZES = re.compile(r"\d\s*[,;\t|]\s*\d+\s*[,;\t|]\s*\d")


def read_matmul_csv(path: Path) -> list[Workload]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_FILE_BYTES // 2**20} MiB, the limit for a CSV")
    if (
        sheet := spreadsheets.parse(path, spreadsheets.decoded(path.read_bytes()), _is_header)
    ) is None:
        raise UsageError(f"{path} has no header line with the columns M, N and K")
    workloads, ignored = dict[str, Workload](), dict[str, None]()
    for table in _tables(sheet):
        line = table.header
        try:
            reader = _Reader(path, table)
            ignored |= dict.fromkeys(reader.ignored)
            for line in table.rows:
                if workload := reader.workload(line):
                    workloads[workload.name] = workload
        except ValueError as error:
            raise UsageError(f"{path}, line {line.number}: {error}") from None
    if ignored:
        say(
            f"{path}: ignoring the column{'s' * (len(ignored) > 1)} {', '.join(map(repr, ignored))}"
        )
    if not workloads:
        raise UsageError(f"{path} has a header, but no problems under it")
    return list(workloads.values())


def _letters(name: str) -> str:
    """A column's name without case, punctuation or brackets: `Batch size (B)` is `batchsize`."""
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", name.lower())


def _column(name: str) -> str | None:
    letters = _letters(name)
    return next((each for each, usual in _NAMES.items() if re.fullmatch(usual, letters)), None)


def _fits(name: str, cells: Sequence[str]) -> bool:
    """Whether a column's cells suit its name. Only `type` and `B` are ambiguous enough to check."""
    pattern = {
        "type": r"(torch\.)?(b?f(p|loat)?|u?int|tf)\d|half|float|single|double|e\dm|w\da",
        "b": r"\d",
    }
    wanted = pattern.get(_letters(name))
    return wanted is None or any(re.match(wanted, cell.lower()) for cell in cells)


def _is_header(cells: Sequence[str]) -> bool:
    return {"M", "N", "K"} <= set(map(_column, cells))


def _tables(sheet: Sheet) -> list[Sheet]:
    """Splits a sheet at each further header, which files that were concatenated have."""
    tables = [Sheet(sheet.header, [], sheet.delimiter)]
    for line in sheet.rows:
        if not any(cell.isdigit() for cell in line.cells) and _is_header(line.cells):
            tables.append(Sheet(line, [], sheet.delimiter))
        else:
            tables[-1].rows.append(line)
    return tables


class _Reader:
    """Reads the rows under one header."""

    def __init__(self, path: Path, table: Sheet) -> None:
        self._path, self._table, names = path, table, table.header.cells
        below = [
            [cell for row in table.rows for cell in row.cells[n : n + 1]] for n in range(len(names))
        ]
        self._columns = [
            _column(name) if _fits(name, own) else None
            for name, own in zip(names, below, strict=True)
        ]
        pairs = zip(names, self._columns, strict=True)
        self.ignored = [name for name, column in pairs if name and not column]
        for place, column in enumerate(self._columns):
            if column and (first := self._columns.index(column)) < place:
                raise ValueError(f"both {names[first]!r} and {names[place]!r} name {column}")
        # The ignored columns that hold text, in which a number is out of place.
        self._text_places = [
            place
            for place, name in enumerate(names)
            if not self._columns[place]
            if _REMARKS.fullmatch(_letters(name)) or any(e[:1].isalpha() for e in below[place])
        ]

    def workload(self, line: Line) -> Workload | None:
        """The matmul on a line, or None for a comment or a row of totals."""
        cells = line.cells
        row = {column: cell for column, cell in zip(self._columns, cells, strict=False) if column}
        if any(_ROW_OF_SIZES.search(later) for cell in cells for later in cell.splitlines()[1:]):
            raise ValueError('a quote is not closed, and takes in the next rows: write " as ""')
        if self._is_comment(cells, row):
            return None
        if spreadsheets.is_total(line) or self._is_unnamed_total(line):
            say(f"{self._path}, line {line.number}: leaving out a row of totals")
            return None
        self._check_commas(cells)
        m, n, k = (self._size(name, row.get(name, "")) for name in "MNK")
        batch, groups = (self._size(name, row.get(name) or "1") for name in ("batch", "groups"))
        return _workload(
            m, n, k, _layout(row), batch, groups, _dtype(row.get("dtype") or "bfloat16")
        )

    def _is_comment(self, cells: Sequence[str], row: Mapping[str, str]) -> bool:
        if not _COMMENT.match(cells[0]):
            return False
        if self._columns[0] or not all(row.get(name, "")[:1].isdigit() for name in "MNK"):
            return True
        if re.fullmatch(r"#\s*\d+", cells[0]):  # a row's number
            return False
        raise ValueError(f"{cells[0]!r} may be a name or a comment: remove the # or the line")

    def _is_unnamed_total(self, line: Line) -> bool:
        """Whether a line is last, lacks the label that the others have, and holds their sums."""
        if line is not self._table.rows[-1] or len(self._table.rows) < 3:
            return False
        columns = itertools.zip_longest(*(each.cells for each in self._table.rows), fillvalue="")
        pairs = list(zip(self._columns, columns, strict=False))
        sizes = [cells for column, cells in pairs if column in ("M", "N", "K")]
        return any(not own and all(cells[:-1]) and not cells[-1] for own, cells in pairs) and all(
            all(map(str.isdecimal, cells)) and sum(map(int, cells[:-1])) == int(cells[-1])
            for cells in sizes
        )

    def _check_commas(self, cells: Sequence[str]) -> None:
        """Refuses a line where a number such as 4,096 may have been split into two cells."""
        advice = 'quote a number that has a comma, as in "4,096"'
        if any(cells[len(self._columns) :]):
            raise ValueError(f"{len(cells)} cells under {len(self._columns)} columns: {advice}")
        numbers = [n for n in self._text_places if n < len(cells) and cells[n].isdigit()]
        for place, pair in enumerate(itertools.pairwise(cells)):
            joined = self._table.delimiter.join(pair)
            has_moved = pair[1].startswith("0") or any(each > place for each in numbers)
            if has_moved and re.fullmatch(r"\d{1,3},\d{3}", joined) and self._columns[place]:
                raise ValueError(f"{joined} may be one number or two: {advice}")

    def _size(self, column: str, cell: str) -> int:
        marks = ".," if self._table.delimiter == ";" and cell.endswith(",000") else "."
        if re.fullmatch(rf"\d{{1,3}}([{marks}]\d{{3}})+", cell):
            raise ValueError(f"{column} is {cell!r}, where a sign may mark thousands: leave it out")
        grouped = re.fullmatch(r"(\d{1,3}([,\s'_]\d{3})+)(\.0*)?", cell)
        digits = re.sub(r"\D", "", grouped[1]) if grouped else cell.replace(",", ".")
        if re.fullmatch(r"\+?\d+(\.\d*)?([eE]\+?\d{1,2})?", digits):
            number = Decimal(digits)
            if 1 <= number <= MAX_SIZE and number == int(number):
                return int(number)
        found = repr(cell) if cell else "empty"
        raise ValueError(f"{column} is {found}, and must be a whole number from 1 to {MAX_SIZE:,}")


def _workload(
    m: int, n: int, k: int, layout: str, batch: int, groups: int, dtype: DataType | str
) -> Workload:
    name = name_of(m, n, k, layout, batch, dtype if isinstance(dtype, str) else dtype.value)
    if groups > 1 and (batch > 1 or isinstance(dtype, str) or not dtype.is_float16):
        raise ValueError("a matmul in groups must be of bfloat16 or float16, and have no batch")
    if batch > 1 and (isinstance(dtype, str) or dtype.is_float8):
        raise ValueError("a matmul of 8-bit floats, int8 or int4 cannot have a batch")
    if isinstance(dtype, str):
        if layout != "TN" or k % GROUP:
            raise ValueError(
                f"{dtype} weights need the layout TN, and a K that is a multiple of {GROUP}"
            )
        is_packed = dtype == "int4"
        return int4_linear(name, m, n, k) if is_packed else int8_linear(name, m, n, k, GROUP)
    a, b = matrix(m, k, layout[0], dtype), matrix(k, n, layout[1], dtype)
    if groups > 1:
        return grouped_matmul(f"{name}_in_{groups}_groups", a, b, groups)
    if dtype.is_float8:
        return float8_matmul(name, a, b, "rows", is_fast=False)
    return matmul_workload(m, n, k, layout, batch, dtype)


def _layout(row: Mapping[str, str]) -> str:
    letters = row.get("transa", "") + row.get("transb", "")
    if letters and letters.upper() not in LAYOUTS:
        found = f"{row.get('transa', '')!r} and {row.get('transb', '')!r}"
        raise ValueError(f"transa and transb are {found}, and each must be T or N")
    layout = row.get("layout") or letters or "TN"
    if layout.upper() not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}, and must be one of {', '.join(LAYOUTS)}")
    if letters and letters.upper() != layout.upper():
        raise ValueError(f"layout is {layout!r}, but transa and transb say {letters!r}")
    return layout.upper()


def _dtype(cell: str) -> DataType | str:
    if (known := _DTYPES.get(cell.lower().removeprefix("torch."))) is None:
        floats = "bfloat16, float16, float32, float64, float8_e4m3fn, float8_e5m2"
        raise ValueError(f"dtype is {cell!r}, and must be {floats}, int8 or int4")
    return known
