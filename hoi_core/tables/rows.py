"""Tables of videos, products and pairs, and their columns."""

import logging
import re
from collections import Counter
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from upath import UPath

from hoi_core.errors import InputError, explain
from hoi_core.store import read_file
from hoi_core.tables.cells import Unreadable, as_text
from hoi_core.tables.readers import READERS, Header
from hoi_core.tables.values import (
    BoxCell,
    Centimetres,
    Corrections,
    Degrees,
    PointCell,
    Scale,
    Seconds,
    Seed,
    ShiftCell,
)

log = logging.getLogger(__name__)

TABLE_SUFFIXES = tuple(READERS)


def _split(cell: Any) -> Any:
    return {"val": "validation"}.get(cell.lower(), cell.lower()) if isinstance(cell, str) else cell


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
    at: Seconds | None = None
    corrections: Corrections = ()
    start: Annotated[Seconds, Field(ge=0)] = 0.0  # cache keys tell 0 from 0.0
    end: Seconds | None = None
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
    description: str | None = None
    scale: Scale = 1.0
    rotate: Degrees = 0.0
    height_cm: Centimetres = None
    shift: ShiftCell = None

    @property
    def label(self) -> str:
        return f"product {self.id}"


class PairRow(Row):
    """Ids of a video and a product. `scale`, `rotate`, `height_cm` and `shift` replace the product's own."""

    paths: ClassVar[tuple[str, ...]] = ("keyframe",)
    identity = ("video", "product")
    header = Header(identity, {"video_id": "video", "product_id": "product"})

    video: str
    product: str
    scale: Scale | None = None
    rotate: Degrees | None = None
    height_cm: Centimetres = None
    shift: ShiftCell = None
    seed: Seed | None = None
    keyframe: str | None = None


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
