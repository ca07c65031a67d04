"""A job: what was asked, how far it is, and its file in the store."""

import re
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field
from upath import UPath

from hoi_core.listing import MAX_REQUESTS, files_under, remove_partial_files
from hoi_core.metrics.scores import Scores
from hoi_core.render.generator import RendererKind
from hoi_core.service.settings import Settings
from hoi_core.store import exists, read_json, remove_file, write_json
from hoi_core.tables.rows import ProductRow, VideoRow
from hoi_core.tables.values import Centimetres, Corrections, Scale, Seed, ShiftCell
from hoi_core.tracking.target import Box

VERSION = 1
JobKind: TypeAlias = Literal["result", "draft", "keyframe", "source"]
Status: TypeAlias = Literal["queued", "running", "done", "failed", "cancelled", "expired"]
File = Annotated[str, Field(max_length=4096, description="An upload's id, or a URL under an allowed folder.")]
Words = Annotated[str, Field(max_length=1000)]
Seconds = Annotated[float, Field(ge=0, le=1e9)]


class JobRequest(BaseModel):
    """The fields are those of `hoi reenact`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    video: File
    product: File
    kind: JobKind = Field("result", description="`keyframe` is one picture; `source` is the video as it was, as MP4.")
    box: Box | None = None
    point: tuple[float, float] | None = None
    text: Words | None = None
    mask: File | None = None
    at: Seconds | None = None
    corrections: Corrections = ()
    start: Seconds = 0.0
    end: Seconds | None = None
    fingers: File | None = None
    keep_mask: File | None = None
    product_box: Box | None = None
    product_mask: File | None = None
    scale: Scale = 1.0
    rotate: float = 0.0
    height_cm: Centimetres = None
    object_height_cm: Centimetres = None
    shift: ShiftCell = None
    keyframe: File | None = None
    description: Words | None = None
    seed: Seed = 0
    label: Words = Field("", description="Yours; the page shows it.")


class Verdict(BaseModel):
    model_config = ConfigDict(extra="forbid")

    verdict: Literal["approved", "rejected"]
    note: Words = ""


class Job(BaseModel):
    id: str
    request: JobRequest
    status: Status = "queued"
    progress: float = Field(0, description="From 0 to 1. It stays at 0 while the object is tracked.")
    reason: str | None = None
    created_at: datetime
    finished_at: datetime | None = None
    expires_at: datetime | None = None
    renderer: RendererKind | None = None
    model_digest: str | None = None
    frames: int | None = None
    gpu_seconds: float | None = None
    scores: Scores | None = None
    flags: list[str] = []
    warnings: list[str] = Field([], description="What was noticed about the video, the masks or the photo.")
    verdict: Verdict | None = None

    @property
    def is_open(self) -> bool:
        return self.status in ("queued", "running")


class StoredJob(Job):
    """A job with the fields that clients are not shown."""

    video: VideoRow
    product: ProductRow
    keyframe: str | None = None
    is_short: bool
    idempotency: str | None = None  # the key's hash


def new_id(prefix: str) -> str:
    """Makes an id that sorts by time and cannot be guessed."""
    return f"{prefix}-{time.time_ns() // 1000:014x}{secrets.token_hex(10)}"


def made_at(name: str, prefix: str) -> float | None:
    """When an id was made, in seconds since 1970; None if `name` is no such id."""
    match = re.fullmatch(rf"{prefix}-([0-9a-f]{{14}})[0-9a-f]{{20}}", name)
    return int(match[1], 16) / 1e6 if match else None


def open_store(settings: Settings) -> None:
    """Refuses a store of a later release, and shows that this one can be written."""
    if exists(settings.marker):
        read_json(settings.marker, "service store", VERSION)
    write_json(settings.marker, {"version": VERSION})
    remove_partial_files(settings.store, but="cache/")


class JobFiles:
    """Reads and writes the jobs' files. Expired ones lie apart, with their verdicts, so that a start skips them."""

    def __init__(self, store: UPath) -> None:
        self._live, self._expired = store / "jobs", store / "expired"

    def load(self) -> list[StoredJob]:
        paths = [self._live / name for name in sorted(files_under(self._live)) if name.endswith(".json")]
        with ThreadPoolExecutor(MAX_REQUESTS) as pool:
            return list(pool.map(_read, paths))

    def expired(self, job_id: str) -> StoredJob | None:
        return _read(path) if made_at(job_id, "job") and exists(path := self._expired / f"{job_id}.json") else None

    def is_open(self, job_id: str) -> bool:
        return exists(path := self._live / f"{job_id}.json") and _read(path).is_open

    def save(self, job: StoredJob) -> None:
        folder = self._expired if job.status == "expired" else self._live
        write_json(folder / f"{job.id}.json", {"version": VERSION, **job.model_dump(mode="json")})
        if job.status == "expired":
            remove_file(self._live / f"{job.id}.json")


def _read(path: UPath) -> StoredJob:
    return StoredJob(**read_json(path, "job", VERSION))
