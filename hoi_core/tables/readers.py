"""Turns CSV, xlsx, JSON Lines and Parquet files into numbered rows of text."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ftfy
import pyarrow as pa
import pyarrow.parquet as pq

from hoi_core.tables.cells import as_text
from hoi_core.tables.delimited import read_records
from hoi_core.tables.workbooks import read_sheets

RawRow = tuple[int, list[tuple[str, Any]]]  # its number in the file, and each cell under its column's name
TIME_COLUMNS = ("at", "start", "end")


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


def _rows_under_headers(lines: Iterable[tuple[int, Mapping[int, Any]]], expected: Header) -> Iterator[RawRow]:
    """Names each line's cells by the latest header above it: tables that were joined each bring their own."""
    names: dict[int, str] = {}
    for number, cells in lines:
        if expected.is_in(cells.values()):
            names = {position: name for position, cell in sorted(cells.items()) if (name := as_text(cell))}
        elif names:
            yield number, [(name, cells.get(position)) for position, name in names.items()]


def _lines(content: bytes) -> list[str]:
    text, _ = ftfy.guess_bytes(content)
    return [line.removeprefix("\ufeff") for line in io.StringIO(text, newline="")]  # each joined file has its mark


def _read_csv(content: bytes, header: Header) -> Iterator[RawRow]:
    records = list(read_records(_lines(content), header.is_in))
    if not records:
        raise header.missing()
    rows = _rows_under_headers(((record.number, dict(enumerate(record.cells))) for record in records), header)
    return _with_decimal_points(list(rows), {record.number for record in records if record.delimiter == ";"})


def _with_decimal_points(rows: list[RawRow], with_semicolons: set[int]) -> Iterator[RawRow]:
    """Rewrites the decimal commas of times: spreadsheets use semicolons where the comma is the decimal mark."""
    times = (cell for _, cells in rows for name, cell in cells if cell and name.lower() in TIME_COLUMNS)
    has_commas = any("," in cell for cell in times)
    for number, cells in rows:
        for index, (name, cell) in enumerate(cells):
            if not cell or number not in with_semicolons or name.lower() not in TIME_COLUMNS:
                continue
            if "." not in cell:
                cells[index] = (name, cell.replace(",", "."))
            elif has_commas and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell.strip()):
                either = f"{cell.replace('.', ',')} or {cell.replace('.', '')}"
                raise ValueError(f"row {number}: {name}: {cell} could be {either} seconds: write one of these")
        yield number, cells


def _read_xlsx(content: bytes, header: Header) -> Iterator[RawRow]:
    for sheet in read_sheets(content):
        if any(header.is_in(cells.values()) for cells in sheet.values()):
            return _rows_under_headers(sheet.items(), header)
    raise header.missing()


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
