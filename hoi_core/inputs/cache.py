"""The cache of what is worked out once for a video and once for a product, whatever they are paired with."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin
from pydantic import BaseModel, ConfigDict
from upath import UPath

from hoi_core.arrays import Array
from hoi_core.input_warnings import stored_warnings
from hoi_core.layout.geometry import BoxTrack
from hoi_core.layout.product import Product
from hoi_core.media.video import FrameIndex, Video
from hoi_core.recipe import Placement
from hoi_core.store import atomic_write, check_version, fingerprint, locate
from hoi_core.tracking.boxes import fit_boxes
from hoi_core.tracking.grip import with_grips
from hoi_core.tracking.motion import texture_motion
from hoi_core.tracking.track import StoredMasks, Track

VERSION = 1
INDEX_ARRAYS = ("stamps", "last_duration", "key_frames")  # the stored names of `FrameIndex`'s fields
BOX_ARRAYS = ("steady", "cover", "clearness")  # and of `BoxTrack`'s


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
    fingers: str | None = None  # the hands' track, given or found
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

    outline: BoxTrack
    faces: Array  # (N, F, 4)
    shape: tuple[int, ...]  # of the frames
    rigid: BoxTrack | None = None  # if the hands were tracked

    @classmethod
    def of(cls, track: Track) -> "TrackSummary":
        return cls(track.boxes, track.faces, track.masks[0].shape)

    @classmethod
    def with_hands(cls, track: Track, hands: Track, video: Video) -> "TrackSummary":
        fps, shape = track.notes.fps, (video.height, video.width)
        rigid = fit_boxes(track.masks, fps, track.notes.cuts, texture_motion(video.frames(), track.masks))
        hand_sides = np.full(len(video), np.nan)
        for seen in hands.notes.hands or track.notes.hands or ():
            hand_sides[seen.frame] = np.fmax(hand_sides[seen.frame], seen.side)  # the smaller is partly hidden
        rigid = with_grips(replace(rigid, hand_sides=hand_sides), track.masks, hands.masks, fps)
        outline = replace(track.boxes, grips=rigid.grips, hand_sides=rigid.hand_sides)
        return cls(outline, track.faces_with(hands), shape, rigid)

    def boxes(self, settings: Placement) -> BoxTrack:
        return self.rigid if settings.rigid and self.rigid else self.outline


@dataclass(frozen=True)
class InputCache:
    """Reads and writes the cache's frame indices, track summaries and cut-outs."""

    root: UPath

    def index_path(self, keys: VideoKeys) -> UPath:
        return self.root / "indices" / f"{keys.index}.npz"

    def summary_path(self, keys: VideoKeys) -> UPath:
        return self.root / "surveys" / f"{fingerprint(keys.track, keys.fingers) if keys.fingers else keys.track}.npz"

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
        per_frame = {
            name: values[: keys.limit] for name, values in stored.items() if name not in ("version", "cuts", "shape")
        }
        cuts = [cut for cut in stored["cuts"].tolist() if cut < len(per_frame["faces"])]

        def boxes(prefix: str) -> BoxTrack:
            smoothed, cover, visibility = (per_frame[prefix + name] for name in BOX_ARRAYS)
            return BoxTrack(smoothed, cover, visibility, cuts, per_frame.get("grips"), per_frame.get("hand_sides"))

        rigid = boxes("rigid_") if keys.fingers else None
        return TrackSummary(boxes(""), per_frame["faces"], tuple(stored["shape"].tolist()), rigid)

    def product(self, keys: ProductKeys) -> Product:
        with self.cutout_path(keys).open("rb") as file:
            image = Image.open(file, formats=["PNG"])
            return Product(image, float(image.info.get("doubt", 0)))

    def aspect(self, keys: ProductKeys) -> float:
        """The cut-out's width over its height, from its header alone."""
        with self.cutout_path(keys).open("rb") as file, Image.open(file, formats=["PNG"]) as image:
            return image.width / image.height

    def save_index(self, keys: VideoKeys, index: FrameIndex) -> None:
        _save(self.index_path(keys), dict(zip(INDEX_ARRAYS, index, strict=True)))

    def save_summary(self, keys: VideoKeys, summary: TrackSummary) -> None:
        arrays: dict[str, Any] = {"cuts": summary.outline.cuts, "faces": summary.faces, "shape": summary.shape}
        for prefix, boxes in (("", summary.outline), ("rigid_", summary.rigid)):
            if boxes:
                values = (boxes.smoothed, boxes.cover, boxes.visibility)
                arrays |= {prefix + name: array for name, array in zip(BOX_ARRAYS, values, strict=True)}
        if summary.rigid:
            arrays |= {"grips": summary.rigid.grips, "hand_sides": summary.rigid.hand_sides}
        _save(self.summary_path(keys), arrays)

    def save_product(self, keys: ProductKeys, product: Product) -> None:
        (info := PngImagePlugin.PngInfo()).add_text("doubt", str(product.doubt))
        with atomic_write(self.cutout_path(keys)) as partial:
            product.image.save(partial, "PNG", compress_level=1, icc_profile=None, pnginfo=info)


def _save(path: UPath, values: dict[str, Any]) -> None:
    with atomic_write(path) as partial, partial.open("wb") as file:
        np.savez(file, version=VERSION, allow_pickle=False, **values)


def _load(path: UPath) -> dict[str, Array]:
    with path.open("rb") as file:
        stored = dict(np.load(file, allow_pickle=False))
    check_version(int(stored["version"]), VERSION, str(path))
    return stored
