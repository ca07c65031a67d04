"""Propagates masks forwards and backwards from the frames where they are known."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat

import cv2
import numpy as np

from hoi_core.arrays import Frame, Mask
from hoi_core.media.masks import Masks
from hoi_core.media.video import Video
from hoi_core.progress import progress
from hoi_core.tracking.sam import Rect, Sam


@dataclass(frozen=True)
class TrackPrompt:
    """An object to follow through `frames`, and how to outline it on the frame `anchor`."""

    frames: range
    anchor: int
    outline: Callable[[Frame], Mask]


def follow_both_ways(
    sam: Sam,
    video: Video,
    prompts: Iterable[TrackPrompt],
    label: str,
    cuts: Sequence[int] = (),
    rects: list[Rect] | None = None,
) -> Iterator[Mask]:
    """Yields a mask for every frame of the video; empty outside the prompts, which come in order and do not overlap."""
    frames, done, blank = video.frames(), 0, np.zeros((video.height, video.width), bool)
    for prompt in prompts:
        yield from (blank for _ in islice(frames, prompt.frames.start - done))
        yield from _follow(sam, islice(frames, len(prompt.frames)), prompt, label, cuts, rects)
        done = prompt.frames.stop
    yield from repeat(blank, len(video) - done)


def _follow(
    sam: Sam, frames: Iterator[Frame], prompt: TrackPrompt, label: str, cuts: Sequence[int], rects: list[Rect] | None
) -> Iterator[Mask]:
    anchor, before = prompt.anchor, prompt.anchor - prompt.frames.start
    # Videos decode forwards only, so the frames before the anchor are spooled to disk.
    with tempfile.TemporaryFile() as spool:
        jpegs = (cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 97])[1] for frame in islice(frames, before))
        sizes = [spool.write(jpeg.tobytes()) for jpeg in jpegs]
        anchor_frame = next(frames)
        start = prompt.outline(anchor_frame)

        def earlier() -> Iterator[Frame]:
            for size in reversed(sizes):
                spool.seek(-size, os.SEEK_CUR)
                yield cv2.imdecode(np.frombuffer(spool.read(size), np.uint8), cv2.IMREAD_COLOR)
                spool.seek(-size, os.SEEK_CUR)

        cuts_behind = {anchor - cut + 1 for cut in cuts if cut <= anchor}
        cuts_ahead = {cut - anchor for cut in cuts if cut > anchor}
        backwards = sam.follow(chain([anchor_frame], earlier()), start, cuts_behind, rects and rects[anchor::-1])
        forwards = sam.follow(chain([anchor_frame], frames), start, cuts_ahead, rects and rects[anchor:])
        masks = chain(islice(backwards, 1, None), forwards) if before else forwards
        found = progress(masks, len(prompt.frames), label)
        behind = Masks.of(islice(found, before))
        yield from (behind[index] for index in reversed(range(before)))
        yield from found
