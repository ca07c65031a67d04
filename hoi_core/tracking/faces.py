"""Links sightings of faces and smooths them over time, so that the hole and the product can leave them alone."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from scipy.ndimage import maximum_filter1d, minimum_filter1d, uniform_filter1d

from hoi_core.arrays import Array, Frame
from hoi_core.media.shots import shots_of
from hoi_core.media.video import Video

SIDE = 640  # pixels, so that a face of 72 in a 1080p frame is found
MIN_SIDE = 24  # the cascade's own window
SAMPLES_A_SECOND = 2
# Keeping too much costs little, so a head may turn away for this long.
BRIDGED_SECONDS, HELD_SECONDS = 6, 3
REACH = np.array([-0.62, -0.7, 0.62, 0.72])  # in sides, from a sighting's middle to ears, hair and chin


class Sighting(NamedTuple):
    frame: int
    x: float
    y: float
    side: float


def sampled_frames(video: Video, cuts: Sequence[int], side: int) -> tuple[Iterator[tuple[int, Frame]], int]:
    """The frames on which people are sought, with their indices; and how many they are."""
    sampled = {frame for shot in shots_of(len(video), cuts) for frame in _sample_frames(shot, video.timeline.fps)}
    frames = zip(range(max(sampled) + 1), video.frames(side), strict=False)
    return ((index, frame) for index, frame in frames if index in sampled), len(sampled)


def find_frontal_faces(video: Video, cuts: Sequence[int]) -> list[Sighting]:
    """Finds faces with scikit-image's cascade, so that a video with given masks needs no download."""
    return [
        Sighting(index, *(round(value * video.width / frame.shape[1], 1) for value in face))
        for index, frame in sampled_frames(video, cuts, SIDE)[0]
        for face in _detect(frame)
    ]


def _detect(frame: Frame) -> list[tuple[float, float, float]]:
    """The centre and side of each face's square."""
    grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
    if min(grey.shape) < 2 * MIN_SIDE:
        return []
    sizes = {"min_size": (MIN_SIDE,) * 2, "max_size": (min(grey.shape),) * 2}
    hits = _cascade().detect_multi_scale(img=grey, scale_factor=1.2, step_ratio=1, **sizes)
    return [(hit["c"] + hit["width"] / 2, hit["r"] + hit["height"] / 2, float(hit["width"])) for hit in hits]


def smooth_faces(sightings: Sequence[Sighting], count: int, fps: float, cuts: Sequence[int]) -> Array:
    """(N, F, 4) x0, y0, x1, y1 of the faces on every frame; NaN where there are fewer than F."""
    slots: list[Array] = []
    for shot in shots_of(count, cuts):
        for tracklet in _link([seen for seen in sightings if seen.frame in shot], fps):
            # Seen once in many samples, it was a false positive.
            if len(tracklet) == 1 and len(_sample_frames(shot, fps)) > 3:
                continue
            hold = round(HELD_SECONDS * fps)
            frames = np.arange(max(tracklet[0].frame - hold, shot.start), min(tracklet[-1].frame + hold + 1, shot.stop))
            free = next((slot for slot in slots if np.isnan(slot[frames]).all()), None)
            if free is None:
                slots.append(free := np.full((count, 4), np.nan, np.float32))
            free[frames] = _smooth(tracklet, frames, fps)
    return np.stack(slots, axis=1) if slots else np.zeros((count, 0, 4))


def _sample_frames(shot: range, fps: float) -> list[int]:
    count = min(math.ceil(len(shot) / fps * SAMPLES_A_SECOND), len(shot))
    return [shot[int((sample + 0.5) / count * len(shot))] for sample in range(count)]


def _link(sightings: Sequence[Sighting], fps: float) -> list[list[Sighting]]:
    """Links the sightings into one tracklet for each face, in order."""
    tracklets: list[list[Sighting]] = []

    def continues(seen: Sighting, last: Sighting) -> bool:
        is_near = math.hypot(seen.x - last.x, seen.y - last.y) < max(seen.side, last.side)
        return is_near and 0.5 < seen.side / last.side < 2 and 0 < seen.frame - last.frame <= BRIDGED_SECONDS * fps

    for seen in sightings:
        if tracklet := next((tracklet for tracklet in tracklets if continues(seen, tracklet[-1])), None):
            tracklet.append(seen)
        else:
            tracklets.append([seen])
    return tracklets


def _smooth(tracklet: list[Sighting], frames: Array, fps: float) -> Array:
    """Interpolates a tracklet to (len(frames), 4) rectangles: smooth, and never smaller than a sighting."""
    seen = np.array(tracklet)
    rects = np.tile(seen[:, 1:3], 2) + seen[:, 3:] * REACH
    edges = np.column_stack([np.interp(frames, seen[:, 0], edge) for edge in rects.T])
    span = round(fps) | 1
    widest = np.hstack([minimum_filter1d(edges[:, :2], span, axis=0), maximum_filter1d(edges[:, 2:], span, axis=0)])
    return uniform_filter1d(widest, span, axis=0)


@cache
def _cascade() -> Any:
    from skimage.data import lbp_frontal_face_cascade_filename
    from skimage.feature import Cascade

    return Cascade(lbp_frontal_face_cascade_filename())
