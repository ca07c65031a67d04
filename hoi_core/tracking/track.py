"""A track, and its file: the held object's masks, with the video's cuts, faces and hands."""

import json
from dataclasses import dataclass
from functools import cached_property, lru_cache

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel
from upath import UPath

from hoi_core.arrays import Array, Mask
from hoi_core.layout.geometry import BoxTrack
from hoi_core.media.masks import Masks
from hoi_core.store import atomic_write, check_version
from hoi_core.tracking.boxes import fit_boxes
from hoi_core.tracking.faces import Sighting, smooth_faces
from hoi_core.tracking.people import HandSighting
from hoi_core.tracking.target import Finding

VERSION = 1
ROW_GROUP = 256  # frames, so that a part of a long track is read alone


class TrackMeta(BaseModel):
    fps: float
    cuts: tuple[int, ...] = ()
    faces: list[Sighting] = []
    hands: list[HandSighting] | None = None  # None if the detector has not looked for people
    findings: list[Finding] = []  # one a shot, if a detector chose the object

    def within(self, frames: range) -> "TrackMeta":
        """The notes of a video trimmed to `frames`."""
        cuts = tuple(cut - frames.start for cut in self.cuts if cut in frames[1:])
        faces = [seen._replace(frame=seen.frame - frames.start) for seen in self.faces if seen.frame in frames]
        hands = self.hands and [
            one._replace(frame=one.frame - frames.start) for one in self.hands if one.frame in frames
        ]
        return self.model_copy(update={"cuts": cuts, "faces": faces, "hands": hands})


@dataclass(frozen=True)
class Track:
    key: str
    masks: Masks
    notes: TrackMeta

    @cached_property
    def boxes(self) -> BoxTrack:
        return fit_boxes(self.masks, self.notes.fps, self.notes.cuts)

    @property
    def faces(self) -> Array:
        """(N, F, 4) the faces' rectangles on every frame."""
        return smooth_faces(self.notes.faces, len(self.masks), self.notes.fps, self.notes.cuts)

    def faces_with(self, hands: "Track | None") -> Array:
        """The faces that the detector saw when `hands` were tracked, if it looked; else its own."""
        return (self if hands is None or hands.notes.hands is None else hands).faces

    def save(self, cache: UPath) -> None:
        metadata = {"version": str(VERSION), "notes": self.notes.model_dump_json()}
        schema = pa.schema([("png", pa.large_binary())], metadata=metadata)
        path = track_path(cache, self.key)
        with atomic_write(path) as partial, pq.ParquetWriter(partial, schema, write_statistics=False) as writer:
            for first in range(0, len(self.masks), ROW_GROUP):
                pngs = [self.masks.png(index) for index in range(len(self.masks))[first : first + ROW_GROUP]]
                writer.write_table(pa.table([pngs], schema=schema))

    @classmethod
    def load(cls, cache: UPath, key: str, frames: range | None = None) -> "Track":
        with track_path(cache, key).open("rb") as reader:
            file = pq.ParquetFile(reader)
            metadata = file.schema_arrow.metadata
            check_version(int(metadata[b"version"]), VERSION, f"track {track_path(cache, key)}")
            frames = frames or range(file.metadata.num_rows)
            groups = range(frames[0] // ROW_GROUP, frames[-1] // ROW_GROUP + 1)
            pngs = (png for group in groups for png in _read_pngs(file, group))
            masks = Masks(png for index, png in enumerate(pngs, groups[0] * ROW_GROUP) if index in frames)
        return cls(key, masks, TrackMeta(**json.loads(metadata[b"notes"])).within(frames))


class StoredMasks:
    """Random access to a stored track's masks, with an LRU cache of row groups: each encoder thread is at another."""

    def __init__(self, cache: UPath, key: str) -> None:
        self._path, self._group = track_path(cache, key), lru_cache(maxsize=16)(self._read_group)

    def __getitem__(self, index: int) -> Mask:
        return self._group(index // ROW_GROUP)[index % ROW_GROUP]

    def _read_group(self, group: int) -> Masks:
        with self._path.open("rb") as reader:
            return Masks(_read_pngs(pq.ParquetFile(reader), group))


def _read_pngs(file: pq.ParquetFile, group: int) -> list[bytes]:
    return file.read_row_group(group, use_threads=False)["png"].to_pylist()


def track_path(cache: UPath, key: str) -> UPath:
    return cache / "tracks" / f"{key}.parquet"
