"""Shot boundary detection."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise

import cv2
import numpy as np

from hoi_core.arrays import Frame
from hoi_core.media.video import Video

SIDE = 256  # pixels; PySceneDetect's thresholds are set for about this size
CONTEXT = 2  # frames on each side that a change must stand out from
MIN_CHANGE = 7  # a jump cut within one scene changes less than PySceneDetect's default of 15
MIN_RGB_CHANGE = 7  # PySceneDetect measures hue, which is noisy in grey and red areas
SAME_FRAME, MAX_REPEATS = 0.3, 3  # mean levels of difference; frames


def find_cuts(video: Video) -> tuple[int, ...]:
    """The first frame of each shot but the first. Fast motion changes every frame, so it is no cut."""
    from scenedetect import AdaptiveDetector, FrameTimecode

    detector = AdaptiveDetector(min_scene_len=0, window_width=CONTEXT, min_content_val=MIN_CHANGE)
    recent: deque[tuple[int, Frame]] = deque(maxlen=CONTEXT + 2)
    cuts = []
    for step, (index, frame) in enumerate(_pad_and_dedupe(video.frames(SIDE))):
        recent.append((index, frame))
        if detector.process_frame(FrameTimecode(step, 25.0), np.ascontiguousarray(frame[..., ::-1])):
            (_, before), (cut, after), *_ = recent  # it answers once it has seen the context
            if cv2.absdiff(before, after).mean() > MIN_RGB_CHANGE:
                cuts.append(cut)
    return tuple(cuts)


def _pad_and_dedupe(frames: Iterator[Frame]) -> Iterator[tuple[int, Frame]]:
    """Pads both ends, where the detector is blind, and drops repeated frames, after which any move looks sudden."""
    last = (0, next(frames))
    yield from [last] * (CONTEXT + 1)
    for index, frame in enumerate(frames, 1):
        if index - last[0] > MAX_REPEATS or cv2.absdiff(frame, last[1]).mean() > SAME_FRAME:
            yield (last := (index, frame))
    yield from [last] * CONTEXT


def shots_of(count: int, cuts: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(chain([0], cuts, [count]))]


def split_frames(frames: Iterator[Frame], spans: Iterable[range]) -> Iterator[tuple[range, Iterator[Frame]]]:
    """Yields each of the ascending `spans` with its frames, in one pass. What the caller leaves unread is skipped."""
    done = 0
    for span in spans:
        span_frames = islice(frames, span.start - done, span.stop - done)
        yield span, span_frames
        deque(span_frames, maxlen=0)
        done = span.stop
