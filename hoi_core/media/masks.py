"""Per-frame masks: stored compressed, or read from a user's video or folder."""

import re
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice

import cv2
import numpy as np
from upath import UPath

from hoi_core.arrays import Array, Mask
from hoi_core.errors import InputError
from hoi_core.media.photo import open_image
from hoi_core.media.video import Video
from hoi_core.store import content_digest, fingerprint

MAX_IN_MEMORY = 1 << 22  # bytes
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff"}


class Masks:
    """A sequence of (H, W) bool masks, as 1-bit PNGs of a few kilobytes. Those of a long video spill to disk."""

    def __init__(self, pngs: Iterable[bytes]) -> None:
        self._file = tempfile.SpooledTemporaryFile(MAX_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", accumulate(map(self._file.write, pngs), initial=0))

    @classmethod
    def of(cls, masks: Iterable[Mask]) -> "Masks":
        bilevel = [cv2.IMWRITE_PNG_BILEVEL, 1]
        return cls(cv2.imencode(".png", mask.astype(np.uint8), bilevel)[1].tobytes() for mask in masks)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Mask:
        return cv2.imdecode(np.frombuffer(self.png(index), np.uint8), cv2.IMREAD_GRAYSCALE) > 0

    def __iter__(self) -> Iterator[Mask]:
        return (self[index] for index in range(len(self)))

    def png(self, index: int) -> bytes:
        with self._lock:
            self._file.seek(self._offsets[index])
            return self._file.read(self._offsets[index + 1] - self._offsets[index])


def read_masks(path: UPath, video: Video) -> Masks:
    """A user's masks for `video`: one for each frame of its file, or of its `start` to `end` range."""
    pictures: Iterator[Array]
    if path.is_dir():
        files = _images_in(path)
        count, pictures = len(files), map(mask_levels, files)
    else:
        mask_video = Video(path, what="mask")
        count, pictures = len(mask_video), (frame.max(axis=2) for frame in mask_video.frames())
    first = 0
    if count != len(video):
        whole = Video(video.path) if video.start or video.end else video
        if count != len(whole):
            raise InputError(f"mask {path} has {count} frames, but video {video.path} has {len(whole)}")
        first = whole.frame_at(float(video.origin - whole.origin)) if video.start else 0

    def binary(levels: Array) -> Mask:
        if levels.shape != (video.height, video.width):
            size = f"{levels.shape[1]}x{levels.shape[0]}"
            raise InputError(f"mask {path} is {size}, but video {video.path} is {video.width}x{video.height}")
        return levels > 63  # well above compression noise, and below the half-bright colours of labelling tools

    return Masks.of(map(binary, islice(pictures, first, first + len(video))))


def masks_digest(path: UPath) -> str:
    """A digest of only the files that `read_masks` reads, so that a stray `.DS_Store` changes nothing."""
    return fingerprint([*map(content_digest, _images_in(path))]) if path.is_dir() else content_digest(path, "mask")


def _images_in(folder: UPath) -> list[UPath]:
    files = [f for f in folder.iterdir() if f.suffix.lower() in IMAGE_SUFFIXES and not f.name.startswith(".")]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))  # 2 before 10


def mask_levels(file: UPath) -> Array:
    """Reads a mask image as (H, W) uint8, bright on the object, whether alpha, brightness or labels mark it."""
    image = open_image(file, "mask")
    if image.mode.startswith("I"):
        return np.where(np.asarray(image) > 0, 255, 0).astype(np.uint8)
    rgba = np.asarray(image.convert("RGBA"))
    if rgba[..., 3].min() < 255:
        return rgba[..., 3]
    levels: Array = rgba[..., :3].max(axis=2)
    holds_labels = levels.max() < 64 and file.suffix.lower() not in (".jpg", ".jpeg")  # 0 and 1, not 0 and 255
    return np.where(levels > 0, 255, 0).astype(np.uint8) if holds_labels else levels
