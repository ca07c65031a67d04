"""What travels through the stages: a clip, the parts that it is cut into, and why either is left out."""

from typing import Literal, TypeAlias

from pydantic import BaseModel

from hoi_core.errors import InputError
from hoi_core.tables.rows import VideoRow

ProblemKind: TypeAlias = Literal[
    "bad input", "too short", "no held object", "lost track", "tiny object", "duplicate", "unreadable", "failed"
]
PASSING: tuple[ProblemKind, ...] = ("unreadable", "failed")  # another try may go better


class Problem(BaseModel):
    kind: ProblemKind
    reason: str


class Unusable(InputError):
    def __init__(self, kind: ProblemKind, reason: str) -> None:
        super().__init__(reason)
        self.problem = Problem(kind=kind, reason=reason)


class Scan(BaseModel):
    """What one pass over a clip's frames shows."""

    frames: int
    fps: float
    width: int
    height: int
    cuts: tuple[int, ...]


class Part(BaseModel):
    """A stretch of one shot, short enough to handle whole. Each stage fills in its own fields."""

    first: int
    stop: int
    clean: str = ""
    track: str = ""
    doubtful: bool = False  # which object is held
    shard: str = ""
    buckets: list[tuple[int, int]] = []  # of each pair
    signature: str = ""
    problem: Problem | None = None

    @property
    def frames(self) -> range:
        return range(self.first, self.stop)


class Item(BaseModel):
    """A row of the input with some or all of its parts."""

    row: VideoRow
    source: str = ""  # the video's digest
    scan: Scan | None = None
    parts: list[Part] = []
    problem: Problem | None = None
    was_tracked: bool = False  # in this run
    was_encoded: bool = False

    @property
    def is_prompted(self) -> bool:
        """The user said where or when to look, so one track covers the whole row."""
        return bool(self.row.box or self.row.point or self.row.mask) or self.row.at is not None

    @property
    def open_parts(self) -> list[Part]:
        return [] if self.problem else [part for part in self.parts if not part.problem]

    def apart(self) -> list["Item"]:
        """An item for each part, so that a long recording spreads over the cluster."""
        scan = self.scan and self.scan.model_copy(update={"cuts": ()})  # each part would carry them all
        return [self.model_copy(update={"scan": scan, "parts": [part]}) for part in self.parts] or [self]

    def fail(self, problem: Problem) -> None:
        if not self.parts:
            self.problem = problem
        for part in self.open_parts:
            part.problem = problem


def rejoined(items: list[Item]) -> Item | None:
    """The inverse of `Item.apart`; None while parts are missing."""
    first = items[0]
    if (
        first.scan
        and first.parts
        and sum(len(part.frames) for item in items for part in item.parts) < first.scan.frames
    ):
        return None
    parts = sorted((part for item in items for part in item.parts), key=lambda part: part.first)
    done = {name: any(getattr(item, name) for item in items) for name in ("was_tracked", "was_encoded")}
    return first.model_copy(update={"parts": parts, **done})
