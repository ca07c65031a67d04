"""Turns CSV, xlsx, JSON Lines and Parquet files into numbered rows of text."""

import csv
import io
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from typing import Any

import ftfy
import pyarrow as pa
import pyarrow.parquet as pq

RawRow = tuple[int, list[tuple[str, Any]]]  # its number in the file, and each cell under its column's name
TIME_COLUMNS = ("at", "start", "end")
# The parts of a number format that pads or decorates a whole number: 00000, 000-000, "SKU"\-0000.
FORMAT_PART = re.compile(r'0|"[^"]*"|\\.|[-+ ()]')


@dataclass(frozen=True)
class Unreadable:
    """A cell whose value cannot be trusted. That is an error only in a column that we use."""

    shown: str
    cause: str


def as_text(cell: Any) -> str:
    if isinstance(cell, Unreadable):
        return cell.shown
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if isinstance(cell, timedelta):
        return str(cell.total_seconds())
    if isinstance(cell, datetime) and cell.time() == time():
        return str(cell.date())
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell).strip()


@dataclass(frozen=True)
class Header:
    """The required columns and their synonyms, by which the header is found among titles and notes."""

    required: tuple[str, ...]
    synonyms: Mapping[str, str]

    def column(self, name: str) -> str:
        name = "_".join(name.lower().replace("-", " ").split())  # `Keep Mask` is `keep_mask`
        return self.synonyms.get(name, name)

    def is_in(self, cells: Iterable[Any]) -> bool:
        return {self.column(as_text(cell)) for cell in cells}.issuperset(self.required)

    def missing(self) -> ValueError:
        return ValueError(f"no line names the columns {' and '.join(self.required)}")


def _rows_under_header(lines: Iterable[Sequence[Any]], header_number: int, expected: Header) -> Iterator[RawRow]:
    lines = iter(lines)
    header = [as_text(name) for name in next(lines)]
    for number, cells in enumerate(lines, header_number + 1):
        if any(map(as_text, cells[len(header) :])):
            raise ValueError(f"row {number} has more cells than the header; a box needs quotes around it")
        if not expected.is_in(cells):  # tables that were joined repeat it
            yield number, [(name, cell) for name, cell in zip(header, cells, strict=False) if name]


def _lines(content: bytes) -> list[str]:
    text, _ = ftfy.guess_bytes(content)
    return list(io.StringIO(text.removeprefix("\ufeff"), newline=""))


def _read_csv(content: bytes, header: Header) -> Iterator[RawRow]:
    """Takes the first line that names the required columns for the header, which also shows the delimiter."""
    lines = _lines(content)
    for skipped, line in enumerate(lines):
        for delimiter in ",;\t|":
            if header.is_in(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
                try:
                    rows = _rows_under_header(reader, skipped + 1, header)
                    yield from _with_decimal_points(list(rows)) if delimiter == ";" else rows
                except csv.Error as error:
                    raise ValueError(f"line {skipped + reader.line_num} has a stray quote: {error}") from error
                return
    raise header.missing()


def _with_decimal_points(rows: list[RawRow]) -> Iterator[RawRow]:
    """Rewrites the decimal commas of times: spreadsheets use semicolons where the comma is the decimal mark."""
    has_commas = any("," in cell for _, cells in rows for name, cell in cells if name.lower() in TIME_COLUMNS)
    for number, cells in rows:
        for index, (name, cell) in enumerate(cells):
            if name.lower() not in TIME_COLUMNS:
                continue
            if "." not in cell:
                cells[index] = (name, cell.replace(",", "."))
            elif has_commas and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell.strip()):
                either = f"{cell.replace('.', ',')} or {cell.replace('.', '')}"
                raise ValueError(f"row {number}: {name}: {cell} could be {either} seconds: write one of these")
        yield number, cells


def _read_xlsx(content: bytes, header: Header) -> Iterator[RawRow]:
    for lines in _sheets(content):
        for skipped, line in enumerate(lines):
            if header.is_in(line):
                return _rows_under_header(lines[skipped:], skipped + 1, header)
    raise header.missing()


def _sheets(content: bytes) -> Iterator[list[list[Any]]]:
    """Yields the rows of each visible sheet of a workbook, the active sheet first."""
    import openpyxl  # slow to import, and most tables do without

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it would not save again
            values, formulas = (openpyxl.load_workbook(io.BytesIO(content), data_only=only) for only in (True, False))
    except Exception as error:  # zipfile, the XML parser and openpyxl share no base class
        raise ValueError("it is damaged, protected by a password or not an xlsx workbook") from error
    for sheet in sorted(values.worksheets, key=lambda sheet: sheet is not values.active):
        if sheet.sheet_state == "visible":
            pairs = zip(sheet.iter_rows(), formulas[sheet.title].iter_rows(), strict=True)
            rows = [list(map(_cell_value, cells, as_formula)) for cells, as_formula in pairs]
            for merged in sheet.merged_cells.ranges:  # a group's name, written once beside all its rows
                for row in rows[merged.min_row : merged.max_row]:
                    row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
            yield rows


def _cell_value(cell: Any, as_formula: Any) -> Any:
    value = cell.value
    if value is None:
        if as_formula.data_type == "f" and cell.data_type not in ("s", "str"):
            return Unreadable("", "its formula has no saved result: open the file in a spreadsheet and save it")
        return None
    if cell.data_type == "e":
        return Unreadable(value, f"the cell shows {value}")
    if isinstance(value, time | timedelta) and "s" not in cell.number_format.lower():
        shown = str(value).removesuffix(":00")
        return Unreadable(shown, f"the spreadsheet took {shown} for hours and minutes: type seconds, or h:mm:ss")
    if cell.data_type == "n" and value >= 0 and value == int(value):
        return _apply_format(int(value), cell.number_format)
    return value


def _apply_format(number: int, number_format: str) -> str:
    """Applies a zero-padding number format: 123 in 00000 is the id 00123. Any other format changes nothing."""
    parts = FORMAT_PART.findall(number_format)
    places = parts.count("0")
    if "".join(parts) != number_format or places < 2:
        return str(number)
    digits = str(number).zfill(places)
    fills = iter([digits[: 1 - places], *digits[1 - places :]])  # surplus digits go to the first place
    return "".join(next(fills) if part == "0" else part.strip('"').removeprefix("\\") for part in parts)


def _read_json_lines(content: bytes, header: Header) -> Iterator[RawRow]:
    for number, line in enumerate(_lines(content), 1):
        try:
            row = json.loads(line) if line.strip() else {}
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON: {error.msg}") from error
        if not isinstance(row, dict):
            raise ValueError(f"line {number} is not a JSON object")
        yield number, [(name.strip(), cell) for name, cell in row.items()]


def _read_parquet(content: bytes, header: Header) -> Iterator[RawRow]:
    try:
        rows = pq.ParquetFile(io.BytesIO(content)).read().to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise ValueError("it is damaged or not Parquet") from error
    return ((number, [(name.strip(), cell) for name, cell in row.items()]) for number, row in enumerate(rows, 1))


# Each raises ValueError with the cause.
READERS: dict[str, Callable[[bytes, Header], Iterator[RawRow]]] = {
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".txt": _read_csv,  # Excel's "Unicode Text"
    ".xlsx": _read_xlsx,
    ".jsonl": _read_json_lines,
    ".parquet": _read_parquet,
}
