"""Faces, for the hole to leave alone. They are sought twice a second and then made steady over time."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from scipy.ndimage import maximum_filter1d, minimum_filter1d, uniform_filter1d

from hoi_core.arrays import Array, Frame
from hoi_core.media.shots import shots_of
from hoi_core.media.video import Video

SIDE = 640  # pixels, so that a face of 72 in a 1080p frame is found
SMALLEST = 24  # the cascade's own window
LOOKS_A_SECOND = 2
# The cascade sees only frontal faces, and keeping too much costs little: a head may turn away for this long.
BRIDGED_SECONDS, HELD_SECONDS = 6, 3
REACH = np.array([-0.62, -0.7, 0.62, 0.72])  # from the middle of the cascade's square to ears, hair and chin


class Sighting(NamedTuple):
    frame: int
    x: float
    y: float
    side: float


def find_faces(video: Video, cuts: Sequence[int]) -> list[Sighting]:
    looks = {frame for shot in shots_of(len(video), cuts) for frame in _looks(shot, video.timeline.fps)}
    return [
        Sighting(index, *(round(value * video.width / frame.shape[1], 1) for value in face))
        for index, frame in zip(range(max(looks) + 1), video.frames(SIDE), strict=False)
        if index in looks
        for face in faces_on(frame)
    ]


def faces_on(frame: Frame) -> list[tuple[float, float, float]]:
    """The centre and side of each face's square."""
    grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
    if min(grey.shape) < 2 * SMALLEST:
        return []
    sizes = {"min_size": (SMALLEST,) * 2, "max_size": (min(grey.shape),) * 2}
    hits = _cascade().detect_multi_scale(img=grey, scale_factor=1.2, step_ratio=1, **sizes)
    return [(hit["c"] + hit["width"] / 2, hit["r"] + hit["height"] / 2, float(hit["width"])) for hit in hits]


def steady_faces(sightings: Sequence[Sighting], count: int, fps: float, cuts: Sequence[int]) -> Array:
    """(N, F, 4) x0, y0, x1, y1 of the faces on every frame; NaN where there are fewer than F."""
    slots: list[Array] = []
    for shot in shots_of(count, cuts):
        for chain in _chains([seen for seen in sightings if seen.frame in shot], fps):
            # Seen once in many looks, it was a pattern that passed for a face.
            if len(chain) == 1 and len(_looks(shot, fps)) > 3:
                continue
            held = round(HELD_SECONDS * fps)
            frames = np.arange(max(chain[0].frame - held, shot.start), min(chain[-1].frame + held + 1, shot.stop))
            free = next((slot for slot in slots if np.isnan(slot[frames]).all()), None)
            if free is None:
                slots.append(free := np.full((count, 4), np.nan, np.float32))
            free[frames] = _steady(chain, frames, fps)
    return np.stack(slots, axis=1) if slots else np.zeros((count, 0, 4))


def _looks(shot: range, fps: float) -> list[int]:
    count = min(math.ceil(len(shot) / fps * LOOKS_A_SECOND), len(shot))
    return [shot[int((look + 0.5) / count * len(shot))] for look in range(count)]


def _chains(sightings: Sequence[Sighting], fps: float) -> list[list[Sighting]]:
    """The sightings of each face, in order."""
    chains: list[list[Sighting]] = []

    def continues(seen: Sighting, last: Sighting) -> bool:
        is_near = math.hypot(seen.x - last.x, seen.y - last.y) < max(seen.side, last.side)
        return is_near and 0.5 < seen.side / last.side < 2 and 0 < seen.frame - last.frame <= BRIDGED_SECONDS * fps

    for seen in sightings:
        if chain := next((chain for chain in chains if continues(seen, chain[-1])), None):
            chain.append(seen)
        else:
            chains.append([seen])
    return chains


def _steady(chain: list[Sighting], frames: Array, fps: float) -> Array:
    """(len(frames), 4): smooth, and never smaller than a sighting."""
    seen = np.array(chain)
    rects = np.tile(seen[:, 1:3], 2) + seen[:, 3:] * REACH
    edges = np.column_stack([np.interp(frames, seen[:, 0], edge) for edge in rects.T])
    span = round(fps) | 1
    widest = np.hstack([minimum_filter1d(edges[:, :2], span, axis=0), maximum_filter1d(edges[:, 2:], span, axis=0)])
    smooth: Array = uniform_filter1d(widest, span, axis=0)
    return smooth


@cache
def _cascade() -> Any:
    from skimage.data import lbp_frontal_face_cascade_filename
    from skimage.feature import Cascade

    return Cascade(lbp_frontal_face_cascade_filename())
