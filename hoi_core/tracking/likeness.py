"""Whether two masks show the same object, going by its colours."""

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
LOOKS = 12  # at each appearance
LEAST_LIKENESS = 0.6


def palette(frame: Frame, mask: Mask) -> Array:
    """A unit vector of the colours under `mask`, such that the product of two is their likeness, from 0 to 1."""
    lab = cv2.cvtColor(frame[mask][None], cv2.COLOR_RGB2Lab)[0]
    # Lightness counts for little: it changes whenever the object turns.
    counts, _ = np.histogramdd(lab.clip((0, 63, 63), (255, 193, 193)), (4, 11, 11), ((0, 256), (62, 194), (62, 194)))
    blurred = gaussian_filter(counts, 0.6).ravel()
    unit: Array = np.sqrt(blurred / blurred.sum())
    return unit


def jumps(rects: Array) -> list[int]:
    """The frames whose rectangle, of (N, 4), lies clear of the one before."""
    is_apart = np.minimum(rects[1:, 2:], rects[:-1, 2:]) <= np.maximum(rects[1:, :2], rects[:-1, :2])
    frames: list[int] = (1 + np.flatnonzero(is_apart.any(axis=1))).tolist()
    return frames


def drop_id_switches(video: Video, masks: Masks, cuts: Sequence[int], anchors: Sequence[int]) -> Masks:
    """After a cut, an absence or a jump SAM may be on something else. Such a stretch is unlike any anchored one."""
    rects = np.array([bounding_rect(mask) for mask in masks])
    appearances = runs(rects[:, 2] > 0, [*cuts, *jumps(rects)])
    anchored = [any(anchor in frames for anchor in anchors) for frames in appearances]
    if all(anchored) or not any(anchored):
        return masks
    palettes = []
    for span, shown in split_frames(video.frames(SIDE), appearances):
        spread = islice(enumerate(shown, span.start), 0, None, len(span) // LOOKS + 1)
        palettes.append(np.array([_palette_on(frame, masks[index]) for index, frame in spread]))
    known = np.concatenate([own for own, is_anchored in zip(palettes, anchored, strict=True) if is_anchored])
    is_stranger = np.zeros(len(masks), bool)
    for frames, own in zip(appearances, palettes, strict=True):
        if (likeness := (own @ known.T).max()) < LEAST_LIKENESS:
            log.info(
                "at %.1f s SAM followed another object (likeness %.2f); left as it is",
                video.time_of(frames[0]),
                likeness,
            )
            is_stranger[frames.start : frames.stop] = True
    return Masks.of(mask & ~stranger for mask, stranger in zip(masks, is_stranger, strict=True))


def _palette_on(small: Frame, mask: Mask) -> Array:
    coverage = cv2.resize(mask.astype(np.float32), small.shape[1::-1], interpolation=cv2.INTER_AREA)
    return palette(small, coverage >= 0.5 * coverage.max())
