"""Tables of videos, as CSV, JSON Lines or Parquet."""

import csv
import io
import json
import re
from collections import Counter
from typing import Annotated, Any, Literal, Self

import pyarrow.parquet as pq
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from upath import UPath

from hoi_core.errors import InputError, explain
from hoi_core.store import locate, require_file
from hoi_core.tracking.target import Target


def _numbers(cell: Any) -> Any:
    return re.split(r"[\s,;]+", cell.strip("[]() ")) if isinstance(cell, str) else cell


def _split(cell: Any) -> Any:
    return {"val": "validation"}.get(cell.lower(), cell.lower()) if isinstance(cell, str) else cell


class VideoRow(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, frozen=True)

    id: str
    video: str
    box: Annotated[tuple[float, float, float, float] | None, BeforeValidator(_numbers)] = None
    point: Annotated[tuple[float, float] | None, BeforeValidator(_numbers)] = None
    mask: str | None = None
    at: float | None = None
    start: Annotated[float, Field(ge=0)] = 0
    end: float | None = None
    group: str | None = None
    split: Annotated[Literal["train", "validation", "test"] | None, BeforeValidator(_split)] = None

    @model_validator(mode="after")
    def _ends_after_its_start(self) -> Self:
        if self.end is not None and self.end <= self.start:
            raise ValueError(f"end {self.end:g} is not after start {self.start:g}")
        return self

    def target(self) -> Target:
        return Target(self.box, self.point, locate(self.mask) if self.mask else None, self.at)


def read_video_table(path: UPath) -> list[VideoRow]:
    """Paths in the rows come back absolute; relative ones count from the table."""
    rows = []
    for number, cells in _read_cells(path):
        for column in {"video", "mask"} & cells.keys():
            if "://" not in (name := str(cells[column])):
                cells[column] = str(path.parent / name)
        try:
            rows.append(VideoRow.model_validate(cells))
        except ValidationError as error:
            raise InputError(f"table {path}, row {number}: {explain(error)}") from error
    if not rows:
        raise InputError(f"table {path} has no rows")
    repeated, count = Counter(row.id for row in rows).most_common(1)[0]
    if count > 1:
        raise InputError(f"table {path} has the id {repeated!r} {count} times")
    return rows


def _read_cells(path: UPath) -> list[tuple[int, dict[str, Any]]]:
    """Each row that is not blank, with its number, under lower-case names and without empty cells."""
    readers = {".csv": _csv, ".tsv": _csv, ".jsonl": _json_lines, ".parquet": _parquet}
    if path.suffix.lower() not in readers:
        raise InputError(
            f"{path} is not a table ({', '.join(readers)}). Each clip needs a row: id, video, and box, point or mask"
        )
    require_file(path, "table")
    try:
        numbered = readers[path.suffix.lower()](path.read_bytes())
    except UnicodeDecodeError as error:
        raise InputError(f"table {path} is not UTF-8: save it as 'CSV UTF-8'") from error
    except (ValueError, csv.Error) as error:
        raise InputError(f"table {path} cannot be read: {error}") from error
    rows = []
    for number, row in numbered:
        tidy = {name.strip().lower(): cell.strip() if isinstance(cell, str) else cell for name, cell in row.items()}
        if cells := {name: cell for name, cell in tidy.items() if cell not in (None, "") and cell == cell}:
            rows.append((number, cells))
    return rows


def _csv(content: bytes) -> list[tuple[int, dict[str, Any]]]:
    """The header is the first line that names the columns id and video; it also shows the delimiter."""
    lines = list(io.StringIO(content.decode("utf-8-sig"), newline=""))
    for skipped, line in enumerate(lines):
        for delimiter in ",;\t|":
            header = [
                name.strip().lower()
                for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if {"id", "video"} <= set(header):
                return _csv_rows(header, lines[skipped + 1 :], delimiter, first_number=skipped + 2)
    raise ValueError("no line names the columns id and video")


def _csv_rows(
    header: list[str], lines: list[str], delimiter: str, first_number: int
) -> list[tuple[int, dict[str, Any]]]:
    if repeated := [name for name in VideoRow.model_fields if header.count(name) > 1]:
        raise ValueError(f"it has two columns named {repeated[0]}")
    rows = []
    for number, cells in enumerate(
        csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), first_number
    ):
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(f"row {number} has more cells than the header; a box needs quotes around it")
        row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
        if delimiter == ";":  # spreadsheets use it where the comma is the decimal mark
            row |= {name: row[name].replace(",", ".") for name in ("at", "start", "end") if name in row}
        rows.append((number, row))
    return rows


def _json_lines(content: bytes) -> list[tuple[int, dict[str, Any]]]:
    rows = []
    for number, line in enumerate(content.splitlines(), 1):
        try:
            row = json.loads(line) if line.strip() else {}
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON: {error.msg}") from error
        if not isinstance(row, dict):
            raise ValueError(f"line {number} is not a JSON object")
        rows.append((number, row))
    return rows


def _parquet(content: bytes) -> list[tuple[int, dict[str, Any]]]:
    return list(enumerate(pq.ParquetFile(io.BytesIO(content)).read().to_pylist(), 1))
