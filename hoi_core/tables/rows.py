"""Tables of videos, products and pairs: the columns and what their cells may hold."""

import logging
import re
from collections import Counter
from difflib import get_close_matches
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from upath import UPath

from hoi_core.errors import InputError, explain
from hoi_core.store import read_file
from hoi_core.tables.cells import Unreadable, as_text
from hoi_core.tables.readers import READERS, Header

log = logging.getLogger(__name__)

TABLE_SUFFIXES = tuple(READERS)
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


def _split(cell: Any) -> Any:
    return {"val": "validation"}.get(cell.lower(), cell.lower()) if isinstance(cell, str) else cell


def _decimal(cell: Any) -> Any:
    return cell.replace(",", ".") if isinstance(cell, str) else cell


def _centimetres(cell: Any) -> Any:
    return _decimal(re.sub(r"(?i)\s*cm$", "", cell)) if isinstance(cell, str) else cell


BoxCell = Annotated[tuple[float, float, float, float] | None, BeforeValidator(partial(_numbers, 4))]
PointCell = Annotated[tuple[float, float] | None, BeforeValidator(partial(_numbers, 2))]
Scale = Annotated[float, Field(ge=0.05, le=20), BeforeValidator(_decimal)]
Degrees = Annotated[float, BeforeValidator(_decimal)]
Centimetres = Annotated[Annotated[float, Field(ge=0.5, le=300)] | None, BeforeValidator(_centimetres)]
Share = Annotated[float, Field(ge=-5, le=5)]
ShiftCell = Annotated[tuple[Share, Share] | None, BeforeValidator(partial(_numbers, 2))]
Seed = Annotated[int, Field(ge=0, lt=2**53)]  # JSON and spreadsheets round larger ones


class Row(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, frozen=True)
    paths: ClassVar[tuple[str, ...]] = ()  # columns that name files
    identity: ClassVar[tuple[str, ...]] = ("id",)  # columns that no two rows share
    header: ClassVar[Header]

    extra: dict[str, str] = Field(default_factory=dict)  # the table's other columns, under their names as typed

    @property
    def files(self) -> list[str]:
        return [url for column in self.paths if (url := getattr(self, column))]


class VideoRow(Row):
    paths = ("video", "mask", "fingers", "keep_mask")
    header = Header(("id", "video"), {"keep": "keep_mask"})

    id: str
    video: str
    box: BoxCell = None
    point: PointCell = None
    mask: str | None = None
    text: str | None = None  # words that name the held object
    at: Annotated[float | None, BeforeValidator(_seconds)] = None
    start: Annotated[float, Field(ge=0), BeforeValidator(_seconds)] = 0.0  # cache keys tell 0 from 0.0
    end: Annotated[float | None, BeforeValidator(_seconds)] = None
    fingers: str | None = None  # masks of the hands, which stay in front of the product
    keep_mask: str | None = None  # masks of what the hole leaves alone, besides faces
    object_height_cm: Centimetres = None
    group: str | None = None
    split: Annotated[Literal["train", "validation", "test"] | None, BeforeValidator(_split)] = None

    @model_validator(mode="after")
    def _ends_after_its_start(self) -> Self:
        if self.end is not None and self.end <= self.start:
            raise ValueError(f"end {self.end:g} is not after start {self.start:g}")
        return self

    @property
    def label(self) -> str:
        return f"video {self.id}"


class ProductRow(Row):
    paths = ("image", "mask")
    header = Header(("id", "image"), {"product_box": "box", "product_mask": "mask"})

    id: str
    image: str
    box: BoxCell = None
    mask: str | None = None
    scale: Scale = 1.0
    rotate: Degrees = 0.0
    height_cm: Centimetres = None
    shift: ShiftCell = None

    @property
    def label(self) -> str:
        return f"product {self.id}"


class PairRow(Row):
    """Ids of a video and a product. `scale`, `rotate`, `height_cm` and `shift` replace the product's own."""

    identity = ("video", "product")
    header = Header(identity, {"video_id": "video", "product_id": "product"})

    video: str
    product: str
    scale: Scale | None = None
    rotate: Degrees | None = None
    height_cm: Centimetres = None
    shift: ShiftCell = None
    seed: Seed | None = None


PLACING = {"scale", "rotate", "height_cm", "shift"}  # the columns of a product that a pair may replace
AnyRow = TypeVar("AnyRow", bound=Row)


def read_table(path: UPath, kind: type[AnyRow]) -> list[AnyRow]:
    """Reads and validates a table's rows. Relative paths in them are resolved against the table's folder."""
    if path.suffix.lower() not in READERS:
        raise InputError(f"{path} is not a table ({', '.join(TABLE_SUFFIXES)})")
    content = read_file(path, "table")
    try:
        numbered = list(READERS[path.suffix.lower()](content, kind.header))
    except ValueError as error:
        raise InputError(f"table {path} cannot be read: {error}") from error
    rows = []
    for number, cells in numbered:
        try:
            if row := _parse_row(kind, cells, path.parent):
                rows.append(row)
        except ValueError as error:
            cause = explain(error) if isinstance(error, ValidationError) else error
            raise InputError(f"table {path}, row {number}: {cause}") from error
    if not rows:
        raise InputError(f"table {path} has no rows")
    names = (" with ".join(f"the {column} {getattr(row, column)!r}" for column in kind.identity) for row in rows)
    repeated, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"table {path} has {repeated} {count} times")
    _warn_of_near_misses(path, kind, {name for _, cells in numbered for name, _ in cells})
    return rows


def _warn_of_near_misses(path: UPath, kind: type[Row], names: set[str]) -> None:
    """Names each unused column that looks like one of ours that the table lacks, such as `bbox` or `rotation`."""
    columns = {name: kind.header.column(name) for name in sorted(names)}
    absent = kind.model_fields.keys() - {"extra", *columns.values()}
    for name, column in columns.items():
        if column not in kind.model_fields:
            meant = [each for each in sorted(absent) if len(each) > 4 and column.startswith(each[:5])]
            if meant := meant or get_close_matches(column, absent, 1, cutoff=0.85):
                log.warning("table %s: the column %r has no effect; if it means %s, name it so", path, name, meant[0])


def _parse_row(kind: type[AnyRow], cells: list[tuple[str, Any]], folder: UPath) -> AnyRow | None:
    """Validates one row's cells. Returns None for a blank row."""
    fields: dict[str, str] = {}
    extra: dict[str, str] = {}
    seen: Counter[str] = Counter()
    for name, cell in cells:
        column = kind.header.column(name)
        if column not in kind.model_fields or column == "extra":
            seen[name] += 1
            extra[name if seen[name] == 1 else f"{name} ({seen[name]})"] = as_text(cell)
        elif column in fields:
            raise ValueError(f"it has two columns named {column}")
        elif isinstance(cell, Unreadable):
            raise ValueError(f"{column}: {cell.cause}")
        else:
            fields[column] = as_text(cell)
    fields = {column: text for column, text in fields.items() if text}
    if not fields and not any(extra.values()):
        return None
    paths = {column: _absolute(fields[column], folder) for column in kind.paths if column in fields}
    return kind.model_validate({**fields, **paths, "extra": extra})


def _absolute(name: str, folder: UPath) -> str:
    if re.match(r"[A-Za-z]:[\\/]|\\\\", name):
        raise ValueError(f"{name} is a path on a Windows drive: write it relative to the table")
    return name if "://" in name else str(folder / name.replace("\\", "/"))
