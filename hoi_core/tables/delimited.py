"""Splits CSV and TSV text into records, whether its writer quoted cells or left quotes in them as plain text."""

import csv
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

DELIMITERS = ",;\t|"
FILE_NAME = re.compile(r"\w+://\S+|.*\.[A-Za-z]\w{1,3}")

csv.field_size_limit(2**31 - 1)  # shops' descriptions embed whole pictures


class Record(NamedTuple):
    number: int  # of its row, as a spreadsheet shows it
    cells: list[str]
    delimiter: str


def read_records(lines: list[str], is_header: Callable[[list[str]], bool]) -> Iterator[Record]:
    """Yields the records from the first header on. Each header shows the delimiter and the width of what follows."""
    position, number, delimiter, width = 0, 0, "", 0
    while position < len(lines):
        number, length = number + 1, 1
        for candidate in DELIMITERS:
            if candidate in lines[position] and is_header(cells := _split_line(lines[position], candidate)):
                delimiter, width = candidate, len(cells)
                break
        else:
            cells, length = _next_record(lines, position, delimiter, width) if delimiter else ([], 1)
            if any(cell.strip() for cell in cells[width:]):
                raise ValueError(f"row {number} has more cells than the header; a box needs quotes around it")
        position += length
        if delimiter:
            yield Record(number, cells, delimiter)


def _next_record(lines: list[str], first: int, delimiter: str, width: int) -> tuple[list[str], int]:
    """The cells of the record that begins on line `first`, and how many lines it takes."""
    rest = (lines[index] for index in range(first, len(lines)))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error as error:
        cells = _split_line(lines[first], delimiter)
        if len(cells) != width and delimiter != "\t":  # then the quote may have been meant to hold a cell together
            raise ValueError(f"line {first + 1} has a stray quote: {error}") from error
        return cells, 1
    if reader.line_num > 1:
        own, *swallowed = (_split_line(line, delimiter) for line in lines[first : first + reader.line_num])
        if any(_are_both_rows(own, other, delimiter, width) for other in swallowed):
            return own, 1
    elif delimiter == "\t" and len(cells) < width == lines[first].count("\t") + 1:
        return lines[first].rstrip("\r\n").split("\t"), 1
    return cells, reader.line_num


def _are_both_rows(one: list[str], other: list[str], delimiter: str, width: int) -> bool:
    """Whether two lines that a pair of quotes spans are rows, and not a text with line breaks.

    Prose has no tabs, but may have any number of commas. So there both must also name a file in the same column.
    """
    if delimiter == "\t" and len(one) == len(other) == width:
        return True
    if delimiter != "\t" and not len(one) == len(other) == width:
        return False
    return any(
        FILE_NAME.fullmatch(a.strip()) and FILE_NAME.fullmatch(b.strip()) for a, b in zip(one, other, strict=False)
    )


def _split_line(line: str, delimiter: str) -> list[str]:
    """Splits one line. Only quotes that enclose a whole cell count as quoting."""
    mark = re.escape(delimiter)
    cell = rf'{mark}(?: *"((?:[^"]|"")*+)" *(?={mark}|$)|([^{mark}]*))'
    return [plain or quoted.replace('""', '"') for quoted, plain in re.findall(cell, delimiter + line.rstrip("\r\n"))]
