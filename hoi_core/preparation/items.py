"""What travels through the stages: a clip, the parts that it is cut into, and why either is left out."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from pydantic import BaseModel, Field
from upath import UPath

from hoi_core.dataset.encoding import Encoding
from hoi_core.errors import TaskError
from hoi_core.recipe import Recipe, Stage
from hoi_core.store import exists
from hoi_core.tables.rows import VideoRow

ProblemKind: TypeAlias = Literal[
    "bad input",
    "too short",
    "no held object",
    "doubtful pick",
    "lost track",
    "tiny object",
    "duplicate",
    "unreadable",
    "failed",
]
RETRIED_BY_A_RERUN: tuple[ProblemKind, ...] = ("unreadable", "failed")
BATCH_BYTES, BATCH_FRAMES = 1 << 20, 400


@dataclass(frozen=True)
class Workspace:
    """The recipe, and where the stages store their results."""

    recipe: Recipe
    encoding: Encoding
    root: UPath
    cache: UPath
    reusable: dict[Stage, list[Encoding]] = field(default_factory=dict)  # see `reusable_encodings`

    def clean_path(self, key: str) -> UPath:
        return self.cache / "clips" / f"{key}.clip"  # an MP4, named so that no listing takes it for a recording

    def stored_clean(self, key: str) -> UPath:
        if not exists(path := self.clean_path(key)):
            raise FileNotFoundError(f"{path} is gone: every node must see the same cache, until the run ends")
        return path


class Problem(BaseModel):
    kind: ProblemKind
    reason: str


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
    hands: str = ""  # their track, if the recipe uses hands
    doubtful: bool = False  # which object is held
    shard: str = ""
    keyframe_shard: str | None = None  # if the key frames' latents are in another file
    buckets: list[tuple[int, int]] = []  # of each pair
    signature: str = ""
    problem: Problem | None = None

    @property
    def shards(self) -> set[str]:
        return {self.shard, self.keyframe_shard or self.shard}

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
    warnings: list[str] = []  # about its files
    size: int = Field(default=0, exclude=True)  # the file's bytes
    was_tracked: bool = Field(default=False, exclude=True)  # in this run
    was_encoded: bool = Field(default=False, exclude=True)

    @property
    def name(self) -> str:
        return f"clip {self.row.id}"

    @property
    def weight(self) -> float:
        frames = sum(len(part.frames) for part in self.open_parts)
        return frames / BATCH_FRAMES if self.parts else self.size / BATCH_BYTES

    def attempt_key(self) -> Hashable:
        return tuple(part.first for part in self.parts[:1])

    @property
    def is_prompted(self) -> bool:
        """Whether the user said where or when to look, so that one track covers the whole row."""
        return bool(self.row.box or self.row.point or self.row.mask or self.row.corrections) or self.row.at is not None

    @property
    def open_parts(self) -> list[Part]:
        return [] if self.problem else [part for part in self.parts if not part.problem]

    def apart(self) -> list["Item"]:
        """Splits it into an item for each part, so that a long recording spreads over the cluster."""
        scan = self.scan and self.scan.model_copy(update={"cuts": ()})  # each part would carry them all
        return [self.model_copy(update={"scan": scan, "parts": [part]}) for part in self.parts] or [self]

    def fail(self, error: TaskError) -> None:
        problem = Problem.model_validate({"kind": error.kind, "reason": error.reason})
        if not self.parts:
            self.problem = problem
        for part in self.open_parts:
            part.problem = problem


def has_all_parts(items: list[Item]) -> bool:
    scan, frames = items[0].scan, sum(len(part.frames) for item in items for part in item.parts)
    return not (scan and frames) or frames >= scan.frames


def rejoined(results: Sequence[tuple[Item, TaskError | None]]) -> Item:
    """The inverse of `Item.apart`, with each error noted on the parts that it befell."""
    items = [item for item, _ in results]
    for item, error in results:
        if error:
            item.fail(error)
    parts = sorted((part for item in items for part in item.parts), key=lambda part: part.first)
    done = {name: any(getattr(item, name) for item in items) for name in ("was_tracked", "was_encoded")}
    warnings = list(dict.fromkeys(line for item in items for line in item.warnings))
    return items[0].model_copy(update={"parts": parts, "warnings": warnings, **done})
