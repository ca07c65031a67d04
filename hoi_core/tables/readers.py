"""Turns CSV, xlsx, JSON Lines and Parquet files into numbered rows of text."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from typing import Any

import ftfy
import pyarrow as pa
import pyarrow.parquet as pq

from hoi_core.tables.workbooks import Unreadable, read_sheets

RawRow = tuple[int, list[tuple[str, Any]]]  # its number in the file, and each cell under its column's name
TIME_COLUMNS = ("at", "start", "end")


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
    """How a table's header is known among titles and notes."""

    required: tuple[str, ...]
    synonyms: Mapping[str, str]

    def column(self, name: str) -> str:
        name = "_".join(name.lower().replace("-", " ").split())  # `Keep Mask` is `keep_mask`
        return self.synonyms.get(name, name)

    def is_in(self, cells: Iterable[Any]) -> bool:
        return {self.column(as_text(cell)) for cell in cells}.issuperset(self.required)

    def missing(self) -> ValueError:
        return ValueError(f"no line names the columns {' and '.join(self.required)}")


def _under_header(lines: Iterable[Sequence[Any]], header_number: int, known: Header) -> Iterator[RawRow]:
    lines = iter(lines)
    header = [as_text(name) for name in next(lines)]
    for number, cells in enumerate(lines, header_number + 1):
        if any(map(as_text, cells[len(header) :])):
            raise ValueError(f"row {number} has more cells than the header; a box needs quotes around it")
        if not known.is_in(cells):  # tables that were joined repeat it
            yield number, [(name, cell) for name, cell in zip(header, cells, strict=False) if name]


def _lines(content: bytes) -> list[str]:
    text, _ = ftfy.guess_bytes(content)
    return list(io.StringIO(text.removeprefix("\ufeff"), newline=""))


def _csv(content: bytes, header: Header) -> Iterator[RawRow]:
    """The header is the first line that names the required columns; it also shows the delimiter."""
    lines = _lines(content)
    for skipped, line in enumerate(lines):
        for delimiter in ",;\t|":
            if header.is_in(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
                try:
                    rows = _under_header(reader, skipped + 1, header)
                    yield from _with_decimal_points(list(rows)) if delimiter == ";" else rows
                except csv.Error as error:
                    raise ValueError(f"line {skipped + reader.line_num} has a stray quote: {error}") from error
                return
    raise header.missing()


def _with_decimal_points(rows: list[RawRow]) -> Iterator[RawRow]:
    """Spreadsheets put semicolons between cells where the comma is the decimal mark."""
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


def _xlsx(content: bytes, header: Header) -> Iterator[RawRow]:
    for lines in read_sheets(content):
        for skipped, line in enumerate(lines):
            if header.is_in(line):
                return _under_header(lines[skipped:], skipped + 1, header)
    raise header.missing()


def _json_lines(content: bytes, header: Header) -> Iterator[RawRow]:
    for number, line in enumerate(_lines(content), 1):
        try:
            row = json.loads(line) if line.strip() else {}
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON: {error.msg}") from error
        if not isinstance(row, dict):
            raise ValueError(f"line {number} is not a JSON object")
        yield number, [(name.strip(), cell) for name, cell in row.items()]


def _parquet(content: bytes, header: Header) -> Iterator[RawRow]:
    try:
        rows = pq.ParquetFile(io.BytesIO(content)).read().to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise ValueError("it is damaged or not Parquet") from error
    return ((number, [(name.strip(), cell) for name, cell in row.items()]) for number, row in enumerate(rows, 1))


# Each raises ValueError with the cause.
READERS: dict[str, Callable[[bytes, Header], Iterator[RawRow]]] = {
    ".csv": _csv,
    ".tsv": _csv,
    ".txt": _csv,  # Excel's "Unicode Text"
    ".xlsx": _xlsx,
    ".jsonl": _json_lines,
    ".parquet": _parquet,
}
