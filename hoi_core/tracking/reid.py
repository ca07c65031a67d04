"""Re-identifies a tracked object by its colour histogram."""

import logging
from collections.abc import Sequence
from itertools import islice

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter

from hoi_core.arrays import Array, Frame, Mask
from hoi_core.layout.geometry import runs
from hoi_core.media.masks import Masks
from hoi_core.media.shots import split_frames
from hoi_core.media.video import Video
from hoi_core.tracking.sam import bounding_rect

log = logging.getLogger(__name__)
SIDE = 480  # pixels
SAMPLES = 12  # frames sampled from each appearance
MIN_SIMILARITY = 0.6


def palette(frame: Frame, mask: Mask) -> Array:
    """The root of the Lab histogram under `mask`: the dot product of two is their Bhattacharyya coefficient, 0 to 1."""
    lab = cv2.cvtColor(frame[mask][None], cv2.COLOR_RGB2Lab)[0]
    # Lightness counts for little: it changes whenever the object turns.
    counts, _ = np.histogramdd(lab.clip((0, 63, 63), (255, 193, 193)), (4, 11, 11), ((0, 256), (62, 194), (62, 194)))
    blurred = gaussian_filter(counts, 0.6).ravel()
    return np.sqrt(blurred / blurred.sum())


def jumps(rects: Array) -> list[int]:
    """The frames whose rectangle, of (N, 4), does not overlap the one before."""
    is_apart = np.minimum(rects[1:, 2:], rects[:-1, 2:]) <= np.maximum(rects[1:, :2], rects[:-1, :2])
    return (1 + np.flatnonzero(is_apart.any(axis=1))).tolist()


def drop_id_switches(video: Video, masks: Masks, cuts: Sequence[int], anchors: Sequence[int]) -> Masks:
    """Clears appearances that look unlike all anchored ones: after a cut, absence or jump SAM may switch objects."""
    rects = np.array([bounding_rect(mask) for mask in masks])
    appearances = runs(rects[:, 2] > 0, [*cuts, *jumps(rects)])
    anchored = [any(anchor in frames for anchor in anchors) for frames in appearances]
    if all(anchored) or not any(anchored):
        return masks
    palettes = []
    for span, shown in split_frames(video.frames(SIDE), appearances):
        sampled = islice(enumerate(shown, span.start), 0, None, len(span) // SAMPLES + 1)
        palettes.append(np.array([_palette_on(frame, masks[index]) for index, frame in sampled]))
    known = np.concatenate([own for own, is_anchored in zip(palettes, anchored, strict=True) if is_anchored])
    is_switched = np.zeros(len(masks), bool)
    for frames, own in zip(appearances, palettes, strict=True):
        if (similarity := (own @ known.T).max()) < MIN_SIMILARITY:
            seconds = video.time_of(frames[0])
            log.info("at %.1f s SAM followed another object (likeness %.2f); left as it is", seconds, similarity)
            is_switched[frames.start : frames.stop] = True
    return Masks.of(mask & ~switched for mask, switched in zip(masks, is_switched, strict=True))


def _palette_on(small: Frame, mask: Mask) -> Array:
    coverage = cv2.resize(mask.astype(np.float32), small.shape[1::-1], interpolation=cv2.INTER_AREA)
    return palette(small, coverage >= 0.5 * coverage.max())
