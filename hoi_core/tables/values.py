"""What a cell, an option or a request's field may hold, and how people write it."""

import json
import re
from collections import defaultdict
from functools import partial
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_POINTS, MAX_CORRECTIONS = 20, 200
CLOCK_TIME = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]\d(?:[.,]\d+)?)")
GROUPED_NUMBER = re.compile(r"\d{1,3}([,.\s])\d{3}(?!\1)[.,]\d+")  # 1,250.5 or 1.250,5


def _numbers(count: int, cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    listed = cell.replace('"', "").strip("[]() ")
    numbers = re.split(r"[\s,;]+", listed)
    if len(numbers) != count:  # then some commas are decimal marks: 10,5 20,5
        numbers = [number.replace(",", ".") for number in re.split(r",\s+|[\s;]+", listed)]
    if len(numbers) != count:
        raise ValueError(f"needs {count} numbers")
    return numbers


def _seconds(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    if clock := CLOCK_TIME.fullmatch(cell):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise ValueError(f"could be {cell.replace(',', '.')} or {cell.replace(',', '')} seconds: write one of these")
    if grouped := GROUPED_NUMBER.fullmatch(cell):
        cell = cell.replace(grouped[1], "")
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        raise ValueError("needs seconds, such as 65.5, or a time, such as 1:05.5 or 0:01:05.5") from None


def _decimal(cell: Any) -> Any:
    return cell.replace(",", ".") if isinstance(cell, str) else cell


def _centimetres(cell: Any) -> Any:
    return _decimal(re.sub(r"(?i)\s*cm$", "", cell)) if isinstance(cell, str) else cell


BoxCell = Annotated[tuple[float, float, float, float] | None, BeforeValidator(partial(_numbers, 4))]
Point = Annotated[tuple[float, float], BeforeValidator(partial(_numbers, 2))]
PointCell = Annotated[tuple[float, float] | None, BeforeValidator(partial(_numbers, 2))]
Seconds = Annotated[float, BeforeValidator(_seconds)]
Scale = Annotated[float, Field(ge=0.05, le=20), BeforeValidator(_decimal)]
Degrees = Annotated[float, BeforeValidator(_decimal)]
Centimetres = Annotated[Annotated[float, Field(ge=0.5, le=300)] | None, BeforeValidator(_centimetres)]
Share = Annotated[float, Field(ge=-5, le=5)]
ShiftCell = Annotated[tuple[Share, Share] | None, BeforeValidator(partial(_numbers, 2))]
Seed = Annotated[int, Field(ge=0, lt=2**53)]  # JSON and spreadsheets round larger ones


class Correction(BaseModel):
    """A further prompt for a track, on the frame shown at `at` seconds. As text: `2.5 point=300,410 not=330,520`."""

    model_config = ConfigDict(allow_inf_nan=False, frozen=True, extra="forbid")

    at: Annotated[Seconds, Field(ge=0)]
    box: BoxCell = None
    points: Annotated[tuple[Point, ...], Field(max_length=MAX_POINTS)] = ()  # on the object
    negatives: Annotated[tuple[Point, ...], Field(max_length=MAX_POINTS)] = ()  # on what is not the object

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        at, *words = (word.strip(" ,") for word in re.split(r"(?i)\b(box|point|not) ?=", " ".join(cell.split())))
        values = defaultdict(list)
        for name, numbers in zip(words[::2], words[1::2], strict=True):
            values[name.lower()].append(numbers)
        if not at or not values or len(values["box"]) > 1:
            raise ValueError("needs a time, then at most one box=X0,Y0,X1,Y1 and any number of point=X,Y and not=X,Y")
        box = values["box"][0] if values["box"] else None
        return {"at": at.rstrip(" s:"), "box": box, "points": values["point"], "negatives": values["not"]}

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not (self.box or self.points or self.negatives):
            raise ValueError("needs a box, a point or a negative point")
        return self


def _listed(cell: Any) -> Any:
    """Splits a cell at semicolons and line breaks. A JSON or Parquet table's list arrives as JSON."""
    if not isinstance(cell, str):
        return () if cell is None else cell
    return json.loads(cell) if cell.startswith("[") else [one for one in re.split(r"[;\r\n]", cell) if one.strip()]


Corrections = Annotated[tuple[Correction, ...], Field(max_length=MAX_CORRECTIONS), BeforeValidator(_listed)]
