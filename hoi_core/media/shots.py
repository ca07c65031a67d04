"""Where a video cuts from one shot to the next."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise

import numpy as np

from hoi_core.arrays import Frame
from hoi_core.media.video import Video

SIDE = 256  # pixels; PySceneDetect's thresholds are set for about this size
CONTEXT = 2  # frames on each side that a change must stand out from


def find_cuts(video: Video) -> tuple[int, ...]:
    """The first frame of each shot but the first. Fast motion changes every frame, so it is no cut."""
    from scenedetect import AdaptiveDetector, FrameTimecode

    detector, cuts = AdaptiveDetector(min_scene_len=0, window_width=CONTEXT), []
    for index, frame in enumerate(_with_held_ends(video.frames(SIDE))):
        found = detector.process_frame(FrameTimecode(index, 25.0), np.ascontiguousarray(frame[..., ::-1]))
        cuts += [cut.frame_num - CONTEXT for cut in found]
    return tuple(cuts)


def _with_held_ends(frames: Iterator[Frame]) -> Iterator[Frame]:
    """The detector is blind near both ends, where a trimmed clip often has a frame of the next shot."""
    frame = next(frames)
    yield from [frame] * (CONTEXT + 1)
    for frame in frames:
        yield frame
    yield from [frame] * CONTEXT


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
