"""Where a video cuts from one shot to the next."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise

import cv2
import numpy as np

from hoi_core.arrays import Frame
from hoi_core.media.video import Video

SIDE = 256  # pixels; PySceneDetect's thresholds are set for about this size
CONTEXT = 2  # frames on each side that a change must stand out from
LEAST_CHANGE = 7  # a jump cut within one scene changes less than PySceneDetect's default of 15
LEAST_IN_RGB = 7  # it measures hue, which noise throws about where there is grey or red
SAME_FRAME, MOST_REPEATS = 0.3, 3  # mean levels of difference; frames


def find_cuts(video: Video) -> tuple[int, ...]:
    """The first frame of each shot but the first. Fast motion changes every frame, so it is no cut."""
    from scenedetect import AdaptiveDetector, FrameTimecode

    detector = AdaptiveDetector(min_scene_len=0, window_width=CONTEXT, min_content_val=LEAST_CHANGE)
    recent: deque[tuple[int, Frame]] = deque(maxlen=CONTEXT + 2)
    cuts = []
    for step, (index, frame) in enumerate(_as_the_detector_needs(video.frames(SIDE))):
        recent.append((index, frame))
        if detector.process_frame(FrameTimecode(step, 25.0), np.ascontiguousarray(frame[..., ::-1])):
            (_, before), (cut, after), *_ = recent  # it answers once it has seen the context
            if cv2.absdiff(before, after).mean() > LEAST_IN_RGB:
                cuts.append(cut)
    return tuple(cuts)


def _as_the_detector_needs(frames: Iterator[Frame]) -> Iterator[tuple[int, Frame]]:
    """Both ends are held, since it is blind there. Repeats are dropped, since after them any move looks sudden."""
    last = (0, next(frames))
    yield from [last] * (CONTEXT + 1)
    for index, frame in enumerate(frames, 1):
        if index - last[0] > MOST_REPEATS or cv2.absdiff(frame, last[1]).mean() > SAME_FRAME:
            yield (last := (index, frame))
    yield from [last] * CONTEXT


def shots_of(count: int, cuts: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(chain([0], cuts, [count]))]


def split_frames(frames: Iterator[Frame], spans: Iterable[range]) -> Iterator[tuple[range, Iterator[Frame]]]:
    """Each of the rising `spans` with its frames, from one pass. What the caller leaves unread is skipped."""
    done = 0
    for span in spans:
        own = islice(frames, span.start - done, span.stop - done)
        yield span, own
        deque(own, maxlen=0)
        done = span.stop
