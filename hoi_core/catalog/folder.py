"""A catalog's folder: the results, and under `_catalog` the record of how each was made."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.listing import MAX_REQUESTS, files_under, remove_folder, remove_partial_files, sizes_under
from hoi_core.render.chunks import Outcome
from hoi_core.store import atomic_write, content_digest, exists, info_of, read_json, remove_file, write_json
from hoi_core.tables.pairs import STATE

VERSION = 1
KEYFRAME = ".keyframe.png"
Stored = TypeVar("Stored")


class Provenance(BaseModel):
    """What a result is made from."""

    video_id: str
    product_id: str
    inputs_hash: str  # covers both files, their rows' settings and the seed
    video_sha256: str
    image_sha256: str
    seed: int
    model: str
    model_digest: str
    fingers_hash: str | None = None  # of the hands' masks, if they were given and used
    description_hash: str | None = None  # of the product's description, if it was used
    flops: float = 0  # as estimated, so that later estimates can go by measured time

    def state(self, wanted: "Provenance") -> Literal["changed", "stale", "current"]:
        """Inputs that only some renderers use count only while the renderer is the same."""
        if self.inputs_hash != wanted.inputs_hash:
            return "changed"
        if self.model_digest != wanted.model_digest:
            return "stale"
        is_same = (self.fingers_hash, self.description_hash) == (wanted.fingers_hash, wanted.description_hash)
        return "current" if is_same else "changed"


class Record(BaseModel):
    """A result's provenance and outcome, written just before it appears, and valid if a file of that size does."""

    origin: Provenance
    outcome: Outcome
    finished_at: datetime
    replaces: int | None = None  # the size of our earlier result, until this one has taken its place

    def owns(self, size: int) -> bool:
        """Whether the file in the result's place is ours, and not someone's retouched copy."""
        return size in (self.outcome.size, self.replaces)

    def state(self, wanted: Provenance, size: int) -> Literal["changed", "stale", "current"]:
        """Compares the result with the `wanted` one. `size` is that of the file in its place."""
        return "changed" if self.outcome.size != size or size == self.replaces else self.origin.state(wanted)


class KeyframeRecord(BaseModel):
    """The provenance of a key frame's picture, written just before it appears."""

    origin: Provenance
    sha256: str
    size: int
    replaces: str | None = None  # that of our earlier picture, which is there until this one has taken its place
    is_written: bool = False


class Failure(BaseModel):
    inputs_hash: str
    model_digest: str
    reason: str


@dataclass(frozen=True)
class Folder:
    """The paths and records of a catalog. Pairs go by `Pair.name`."""

    root: UPath

    @property
    def state(self) -> UPath:
        return self.root / STATE

    def result(self, name: str) -> UPath:
        return self.root / f"{name}.mp4"

    def preview(self, name: str) -> UPath:
        return self.state / "previews" / f"{name}.jpg"

    def keyframe(self, name: str) -> UPath:
        return self.root / f"{name}{KEYFRAME}"

    def work(self, name: str) -> UPath:
        return self.state / "work" / name

    def record_path(self, name: str) -> UPath:
        return self.state / "records" / f"{name}.json"

    def record(self, name: str) -> Record:
        return Record(**read_json(self.record_path(name), "catalog record", VERSION))

    def current_record(self, name: str, wanted: Provenance) -> Record | None:
        if not exists(self.record_path(name)) or not (result := info_of(self.result(name))):
            return None
        record = self.record(name)
        return record if record.state(wanted, result["size"]) == "current" else None

    def size_to_replace(self, name: str) -> int | None:
        """The size of our earlier result, if there is one. Raises if someone else's file is in its place."""
        if not (result := info_of(self.result(name))):
            return None
        record = self.record(name) if exists(self.record_path(name)) else None
        if not (record and record.owns(result["size"])):
            raise InputError(self.why_foreign(name, record))
        return int(result["size"])

    def why_foreign(self, name: str, record: Record | None) -> str:
        if record:
            return f"{self.result(name)} is not the file that this catalog made, so it stays: move it away to render"
        return f"{self.result(name)} exists, and this catalog has no record of making it: move it away"

    def records(self) -> dict[str, Record]:
        return self._read_all("records", self.record)

    def keyframes(self) -> dict[str, tuple[KeyframeRecord, bool]]:
        """The record of each key frame whose picture is there, and whether that was retouched (told by its size)."""
        records = self._read_all("keyframes", self._keyframe_record)
        sizes = sizes_under(self.root) if records else {}
        return {
            name: (record, size != record.size)
            for name, record in records.items()
            if record.is_written and (size := sizes.get(f"{name}{KEYFRAME}")) is not None
        }

    def save_keyframe(self, name: str, origin: Provenance, png: bytes) -> KeyframeRecord:
        """Stores a key frame's picture. Raises if a file in its place is not ours, or has been retouched."""
        path, record_path = self.keyframe(name), self.state / "keyframes" / f"{name}.json"
        if found := content_digest(path) if exists(path) else None:
            earlier = self._keyframe_record(name) if exists(record_path) else None
            if not (earlier and found in (earlier.sha256, earlier.replaces)):
                raise InputError(f"{path} is not the picture that this catalog made, so it stays: move it away")
        record = KeyframeRecord(origin=origin, sha256=hashlib.sha256(png).hexdigest(), size=len(png), replaces=found)
        write_json(record_path, {"version": VERSION, **record.model_dump()})
        with atomic_write(path) as partial:
            partial.write_bytes(png)
        record.is_written = True
        write_json(record_path, {"version": VERSION, **record.model_dump()})
        return record

    def _keyframe_record(self, name: str) -> KeyframeRecord:
        return KeyframeRecord(**read_json(self.state / "keyframes" / f"{name}.json", "catalog record", VERSION))

    def _read_all(self, kind: str, read: Callable[[str], Stored]) -> dict[str, Stored]:
        names = [name.removesuffix(".json") for name in files_under(self.state / kind) if name.endswith(".json")]
        with ThreadPoolExecutor(1 if isinstance(self.root, Path) else MAX_REQUESTS) as pool:
            return dict(zip(names, pool.map(read, names), strict=True))

    def save_record(self, name: str, record: Record) -> None:
        write_json(self.record_path(name), {"version": VERSION, **record.model_dump(mode="json")})

    def sizes(self) -> dict[str, int]:
        """The bytes of each result that is there."""
        return {
            name.removesuffix(".mp4"): size for name, size in sizes_under(self.root).items() if name.endswith(".mp4")
        }

    def failures(self) -> dict[str, Failure]:
        path = self.state / "failures.json"
        stored = read_json(path, "catalog", VERSION)["pairs"] if exists(path) else {}
        return {name: Failure(**failure) for name, failure in stored.items()}

    def save_failures(self, failures: dict[str, Failure]) -> None:
        pairs = {name: failure.model_dump() for name, failure in failures.items()}
        write_json(self.state / "failures.json", {"version": VERSION, "pairs": pairs})

    def remove(self, name: str, record: Record) -> bool:
        """Forgets a result, and deletes its file if that is ours. Returns whether it was.

        The record goes last, so that an interrupted removal is taken up again.
        """
        result = info_of(self.result(name))
        if is_ours := not result or record.owns(result["size"]):
            remove_file(self.result(name))
        remove_file(self.preview(name))
        remove_file(self.record_path(name))
        if isinstance(self.root, Path):
            with suppress(OSError):  # it has other results
                self.result(name).parent.rmdir()
        return is_ours

    def remove_partial_files(self) -> None:
        remove_partial_files(self.root, but=f"{STATE}/cache/")  # other jobs may share the cache

    def remove_work_but(self, names: set[str]) -> None:
        for name in {"/".join(path.split("/")[:2]) for path in files_under(self.state / "work")} - names:
            remove_folder(self.work(name))
