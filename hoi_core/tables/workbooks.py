"""Reads the cells of an xlsx workbook as the person who typed them meant them."""

import io
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import time, timedelta
from typing import Any

# The parts of a number format that pads or decorates a whole number: 00000, 000-000, "SKU"\-0000.
FORMAT_PART = re.compile(r'0|"[^"]*"|\\.|[-+ ()]')


@dataclass(frozen=True)
class Unreadable:
    """A cell whose value cannot be trusted. That is an error only in a column that we use."""

    shown: str
    cause: str


def read_sheets(content: bytes) -> Iterator[list[list[Any]]]:
    """The rows of each visible sheet, the one that was open when the file was saved first."""
    import openpyxl  # slow to import, and most tables do without

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it would not save again
            values, formulas = (openpyxl.load_workbook(io.BytesIO(content), data_only=only) for only in (True, False))
    except Exception as error:  # zipfile, the XML parser and openpyxl share no base class
        raise ValueError("it is damaged, protected by a password or not an xlsx workbook") from error
    for sheet in sorted(values.worksheets, key=lambda sheet: sheet is not values.active):
        if sheet.sheet_state == "visible":
            pairs = zip(sheet.iter_rows(), formulas[sheet.title].iter_rows(), strict=True)
            rows = [list(map(_value, cells, typed)) for cells, typed in pairs]
            for merged in sheet.merged_cells.ranges:  # a group's name, written once beside all its rows
                for row in rows[merged.min_row : merged.max_row]:
                    row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
            yield rows


def _value(cell: Any, typed: Any) -> Any:
    value = cell.value
    if value is None:
        if typed.data_type == "f" and cell.data_type not in ("s", "str"):
            return Unreadable("", "its formula has no saved result: open the file in a spreadsheet and save it")
        return None
    if cell.data_type == "e":
        return Unreadable(value, f"the cell shows {value}")
    if isinstance(value, time | timedelta) and "s" not in cell.number_format.lower():
        shown = str(value).removesuffix(":00")
        return Unreadable(shown, f"the spreadsheet took {shown} for hours and minutes: type seconds, or h:mm:ss")
    if cell.data_type == "n" and value >= 0 and value == int(value):
        return _padded(int(value), cell.number_format)
    return value


def _padded(number: int, number_format: str) -> str:
    """123 in the format 00000 is the id 00123. A format of any other kind changes nothing."""
    parts = FORMAT_PART.findall(number_format)
    places = parts.count("0")
    if "".join(parts) != number_format or places < 2:
        return str(number)
    digits = str(number).zfill(places)
    fills = iter([digits[: 1 - places], *digits[1 - places :]])  # surplus digits go to the first place
    return "".join(next(fills) if part == "0" else part.strip('"').removeprefix("\\") for part in parts)
