"""Per-frame masks: stored compressed, or read from a user's video or folder."""

import logging
import re
import tempfile
import threading
import weakref
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice
from typing import Literal

import cv2
import numpy as np
from upath import UPath

from hoi_core.arrays import Array, Mask
from hoi_core.errors import InputError
from hoi_core.media.mattes import (
    BLACK,
    NOISE,
    THRESHOLD,
    border_colour,
    has_several_labels,
    is_photograph,
    labelled,
    levels_of,
    marks_of,
    read_mask_image,
)
from hoi_core.media.video import Video
from hoi_core.store import content_digest, fingerprint, is_folder

log = logging.getLogger(__name__)
MaskKind = Literal["object", "hands", "regions"]

SURVEYED_FRAMES = 25  # the first ones, whose borders show the background's colour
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


def read_masks(path: UPath, video: Video, kind: MaskKind = "regions") -> Masks:
    """A user's masks for `video`: one for each frame of its file, or of its `start` to `end` range.

    Regions can fill the frame, so only the other kinds may be black on white. An object has just one label.
    """
    name = f"mask {path}"
    source = images_in(path) if is_folder(path) else Video(path, what="mask")
    first = _first_frame(name, len(source), video)

    def all_marks() -> Iterator[Array]:
        pictures: Iterator[Array]
        if isinstance(source, Video):
            pictures = islice(source.frames_with_alpha(), first, first + len(video))
        else:
            pictures = (np.asarray(read_mask_image(file)) for file in source[first : first + len(video)])
        return (marks_of(_fitted(name, picture, video)) for picture in pictures)

    borders = [border_colour(marks, least_share=0.6) for marks in islice(all_marks(), SURVEYED_FRAMES)]
    background = sorted(borders, key=np.sum)[(len(borders) - 1) // 2]
    is_lifted_black = isinstance(source, Video) and background.max() <= NOISE
    if kind == "regions" and np.ptp(background) <= NOISE and not is_lifted_black:
        background = BLACK
    holds_labels = all(levels_of(marks, background).max() <= THRESHOLD for marks in all_marks())
    if holds_labels and background.max() > THRESHOLD:  # one colour throughout, so there is no background
        background, holds_labels = BLACK, False
    faults: Counter[str] = Counter()

    def binary(marks: Array) -> Mask:
        levels = levels_of(marks, background)
        # A folder may mix labels with frames that were redrawn in white. In a video, a dim frame is an empty one.
        is_dim_image = isinstance(source, list) and levels.max() <= THRESHOLD and len(np.unique(levels)) == 2
        mask = labelled(levels) if holds_labels or is_dim_image else levels > THRESHOLD
        if is_photograph(levels):
            faults["is a picture, not a mask: it must show the object on one flat colour, or by alpha"] += 1
        elif kind == "object" and has_several_labels(marks, mask):
            faults["marks several objects by different labels or colours: keep only the held one"] += 1
        return mask

    masks = Masks.of(map(binary, all_marks()))
    for fault, frames in faults.most_common(1):
        if frames > 0.1 * len(video):
            raise InputError(f"{name} {fault}")
    if background.max() > THRESHOLD:
        log.warning("%s is not on black: all that differs from its border's colour is taken as marked", name)
    return masks


def _first_frame(name: str, count: int, video: Video) -> int:
    """Which of `count` masks goes with the first frame of the video's range."""
    if count == len(video):
        return 0
    whole = Video(video.path) if video.start or video.end else video
    if count != len(whole):
        raise InputError(f"{name} has {count} frames, but video {video.path} has {len(whole)}")
    return whole.frame_at(float(video.origin - whole.origin)) if video.start else 0


def _fitted(name: str, picture: Array, video: Video) -> Array:
    """The picture at the video's size. Tools round an odd side to an even one."""
    (height, width), size = picture.shape[:2], (video.width, video.height)
    if max(abs(width - size[0]), abs(height - size[1])) > 1:
        raise InputError(f"{name} is {width}x{height}, but video {video.path} is {size[0]}x{size[1]}")
    return picture if (width, height) == size else cv2.resize(picture, size, interpolation=cv2.INTER_NEAREST)


def masks_digest(path: UPath) -> str:
    """A digest of only the files that `read_masks` reads, so that a stray `.DS_Store` changes nothing."""
    return fingerprint([*map(content_digest, images_in(path))]) if is_folder(path) else content_digest(path, "mask")


def images_in(folder: UPath) -> list[UPath]:
    files = [f for f in folder.iterdir() if f.suffix.lower() in IMAGE_SUFFIXES and not f.name.startswith(".")]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))  # 2 before 10
