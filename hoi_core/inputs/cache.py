"""The cache of what is worked out once for a video and once for a product, whatever they are paired with."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict
from upath import UPath

from hoi_core.arrays import Array
from hoi_core.input_warnings import stored_warnings
from hoi_core.layout.geometry import BoxTrack
from hoi_core.layout.product import Product
from hoi_core.media.video import FrameIndex, Video
from hoi_core.store import atomic_write, check_version, locate
from hoi_core.tracking.track import StoredMasks, Track

VERSION = 1
INDEX_ARRAYS = ("stamps", "last_duration", "key_frames")  # the stored names of `FrameIndex`'s fields


class VideoKeys(BaseModel):
    """A range of a video file, and its cache keys."""

    model_config = ConfigDict(frozen=True)

    url: str
    start: float
    end: float | None
    content: str  # the file's SHA-256
    identity: str  # that, with the range, the prompt and the masks but for `fingers`; no setting of ours
    index: str
    track: str
    fingers: str | None = None
    keep: str | None = None
    limit: int | None = None  # only so many frames are rendered; the whole range is tracked


class ProductKeys(BaseModel):
    model_config = ConfigDict(frozen=True)

    content: str
    identity: str
    cutout: str


@dataclass(frozen=True)
class TrackSummary:
    """A track without its masks: enough to lay out any product, and read in milliseconds."""

    boxes: BoxTrack
    faces: Array  # (N, F, 4)
    shape: tuple[int, ...]  # of the frames

    @classmethod
    def of(cls, track: Track) -> "TrackSummary":
        return cls(track.boxes, track.faces, track.masks[0].shape)


@dataclass(frozen=True)
class InputCache:
    """Reads and writes the cache's frame indices, track summaries and cut-outs."""

    root: UPath

    def index_path(self, keys: VideoKeys) -> UPath:
        return self.root / "indices" / f"{keys.index}.npz"

    def summary_path(self, keys: VideoKeys) -> UPath:
        return self.root / "surveys" / f"{keys.track}.npz"

    def cutout_path(self, keys: ProductKeys) -> UPath:
        return self.root / "products" / f"{keys.cutout}.png"

    def warnings(self, keys: VideoKeys | ProductKeys) -> list[str]:
        if isinstance(keys, ProductKeys):
            return stored_warnings(self.root, keys.cutout)
        return stored_warnings(self.root, keys.index, keys.track, keys.fingers, keys.keep)

    def index(self, keys: VideoKeys) -> FrameIndex:
        stored = _load(self.index_path(keys))
        return FrameIndex(stored["stamps"], int(stored["last_duration"]), stored["key_frames"])

    def video(self, keys: VideoKeys) -> Video:
        return Video(locate(keys.url), keys.start, keys.end, index=self.index(keys), limit=keys.limit)

    def masks(self, key: str) -> StoredMasks:
        return StoredMasks(self.root, key)

    def summary(self, keys: VideoKeys) -> TrackSummary:
        stored = _load(self.summary_path(keys))
        boxes, cover, visibility, faces = (stored[n][: keys.limit] for n in ("steady", "cover", "clearness", "faces"))
        track = BoxTrack(boxes, cover, visibility, [cut for cut in stored["cuts"].tolist() if cut < len(boxes)])
        return TrackSummary(track, faces, tuple(stored["shape"].tolist()))

    def product(self, keys: ProductKeys) -> Product:
        with self.cutout_path(keys).open("rb") as file:
            return Product(Image.open(file, formats=["PNG"]))

    def aspect(self, keys: ProductKeys) -> float:
        """The cut-out's width over its height, from its header alone."""
        with self.cutout_path(keys).open("rb") as file, Image.open(file, formats=["PNG"]) as image:
            return image.width / image.height

    def save_index(self, keys: VideoKeys, index: FrameIndex) -> None:
        _save(self.index_path(keys), dict(zip(INDEX_ARRAYS, index, strict=True)))

    def save_summary(self, keys: VideoKeys, summary: TrackSummary) -> None:
        boxes = summary.boxes
        arrays = {"steady": boxes.smoothed, "cover": boxes.cover, "clearness": boxes.visibility, "cuts": boxes.cuts}
        _save(self.summary_path(keys), arrays | {"faces": summary.faces, "shape": summary.shape})

    def save_product(self, keys: ProductKeys, product: Product) -> None:
        with atomic_write(self.cutout_path(keys)) as partial:
            product.image.save(partial, "PNG", compress_level=1, icc_profile=None)


def _save(path: UPath, values: dict[str, Any]) -> None:
    with atomic_write(path) as partial, partial.open("wb") as file:
        np.savez(file, version=VERSION, allow_pickle=False, **values)


def _load(path: UPath) -> dict[str, Array]:
    with path.open("rb") as file:
        stored = dict(np.load(file, allow_pickle=False))
    check_version(int(stored["version"]), VERSION, str(path))
    return stored
