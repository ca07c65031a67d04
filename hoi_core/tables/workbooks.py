"""Reads the cells of an xlsx workbook that hold something, at a cost that does not depend on where they lie."""

import io
import re
import warnings
import zipfile
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import time, timedelta
from typing import Any

from hoi_core.tables.cells import Unreadable

Sheet = dict[int, dict[int, Any]]  # values by row and column, both from 1
MAX_UNPACKED = 500_000_000  # bytes; about a million rows of ten cells
# The parts of a number format that pads or decorates a whole number: 00000, 000-000, "SKU"\-0000.
FORMAT_PART = re.compile(r'0|"[^"]*"|\\.|[-+ ()]')


def read_sheets(content: bytes) -> Iterator[Sheet]:
    """Yields each visible sheet, the active one first. Raises ValueError with the cause."""
    import openpyxl  # slow to import, and most tables do without

    with _parsing():
        size = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist())
    if size > MAX_UNPACKED:
        raise ValueError(f"it unpacks to more than the limit of {MAX_UNPACKED // 10**6} MB: save it as CSV")
    with _parsing():
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, keep_links=False)
    for sheet in sorted(book.worksheets, key=lambda sheet: sheet is not book.active):
        if sheet.sheet_state == "visible":
            with _parsing():
                values = _read_sheet(book, sheet)
            yield values


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it would not save again
            yield
    except MemoryError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl share no base class
        raise ValueError("it is damaged, protected by a password or not an xlsx workbook") from error


def _read_sheet(book: Any, sheet: Any) -> Sheet:
    # openpyxl's public readers make an object for every cell up to the farthest one that is formatted or merged.
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    dates = (book.epoch, book._date_formats, book._timedelta_formats)
    results, formulas = (
        WorkSheetParser(sheet._get_source(), sheet._shared_strings, data_only, *dates) for data_only in (True, False)
    )
    rows: Sheet = {}
    for (number, cells), (_, as_formulas) in zip(results.parse(), formulas.parse(), strict=True):
        for cell, as_formula in zip(cells, as_formulas, strict=True):
            if (value := _cell_value(ReadOnlyCell(sheet, **cell), as_formula["data_type"] == "f")) is not None:
                rows.setdefault(number, {})[cell["column"]] = value
    numbers = sorted(rows)
    for merged in results.merged_cells.mergeCell if results.merged_cells else ():
        value = rows.get(merged.min_row, {}).get(merged.min_col)  # a group's name, written once beside all its rows
        for number in numbers[bisect_right(numbers, merged.min_row) : bisect_right(numbers, merged.max_row)]:
            rows[number][merged.min_col] = value
    return {number: rows[number] for number in numbers}


def _cell_value(cell: Any, is_formula: bool) -> Any:
    value = cell.value
    if value is None:
        if is_formula and cell.data_type not in ("s", "str"):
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
