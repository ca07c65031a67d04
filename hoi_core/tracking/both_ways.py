"""Follows a mask forwards and backwards from the frame where it is known."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import cv2
import numpy as np

from hoi_core.arrays import Frame, Mask
from hoi_core.media.masks import Masks
from hoi_core.media.video import Video
from hoi_core.progress import progress
from hoi_core.tracking.sam import Rect, Sam


def follow_both_ways(
    sam: Sam, video: Video, anchor: int, start: Mask, label: str, rects: Sequence[Rect] | None = None
) -> Masks:
    frames = video.frames()
    # Videos decode forwards only, so the frames before the anchor wait on disk.
    with tempfile.TemporaryFile() as spool:
        sizes = [spool.write(_compress(frame)) for frame in islice(frames, anchor)]
        anchor_frame = next(frames)

        def earlier() -> Iterator[Frame]:
            for size in reversed(sizes):
                spool.seek(-size, os.SEEK_CUR)
                yield cv2.imdecode(np.frombuffer(spool.read(size), np.uint8), cv2.IMREAD_COLOR)
                spool.seek(-size, os.SEEK_CUR)

        forwards = sam.follow(chain([anchor_frame], frames), start, rects and rects[anchor:])
        backwards = sam.follow(chain([anchor_frame], earlier()), start, rects and rects[anchor::-1])
        found = chain(forwards, islice(backwards, 1, None) if anchor else ())
        pngs = Masks.of(progress(found, len(video), label)).pngs
    later = len(video) - anchor
    return Masks(pngs[later:][::-1] + pngs[:later])


def _compress(frame: Frame) -> bytes:
    jpeg: bytes = cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 97])[1].tobytes()
    return jpeg
