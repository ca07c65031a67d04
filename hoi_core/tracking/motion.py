"""Measures how the held object's texture turns and grows in the image, from one frame to the next."""

from collections.abc import Iterable

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame, Mask
from hoi_core.media.morphology import dilate

SIDE = 160  # pixels of the object's longer side, at which it is followed
MIN_CORNERS = 8


def texture_motion(frames: Iterable[Frame], masks: Iterable[Mask]) -> Array:
    """(N, 2, 2) the linear part of the affine map from the frame before to each; NaN where it cannot be measured."""
    maps, before = [], None
    for frame, mask in zip(frames, masks, strict=True):
        maps.append(np.full((2, 2), np.nan) if before is None else _between(before, (frame, mask)))
        before = frame, mask
    return np.array(maps)


def _between(before: tuple[Frame, Mask], after: tuple[Frame, Mask]) -> Array:
    """Follows corners inside the mask with Lucas-Kanade, on crops that are centred on the object."""
    unknown = np.full((2, 2), np.nan)
    rects = np.array([cv2.boundingRect(mask.astype(np.uint8)) for _, mask in (before, after)])
    if rects[:, 2:].min() < 4:
        return unknown
    extent = round(1.3 * rects[:, 2:].max())
    (grey, inside), (next_grey, next_inside) = (
        _crop(*shown, rect[:2] + rect[2:] // 2 - extent // 2, extent)
        for shown, rect in zip((before, after), rects, strict=True)
    )
    corners = cv2.goodFeaturesToTrack(grey, 150, 0.01, 5, mask=dilate(inside, -4).astype(np.uint8))
    if corners is None:
        return unknown
    moved = cv2.calcOpticalFlowPyrLK(grey, next_grey, corners, None, winSize=(11, 11), maxLevel=2)[0]
    back = cv2.calcOpticalFlowPyrLK(next_grey, grey, moved, None, winSize=(11, 11), maxLevel=2)[0]
    x, y = moved[:, 0].clip(0, len(grey) - 1).astype(int).T
    good = (np.linalg.norm(back - corners, axis=-1)[:, 0] < 0.7) & next_inside[y, x]
    if good.sum() < MIN_CORNERS:
        return unknown
    affine, inliers = cv2.estimateAffine2D(corners[good], moved[good], ransacReprojThreshold=1.2)
    if affine is None or inliers.sum() < max(MIN_CORNERS, 0.3 * len(corners)):
        return unknown
    linear: Array = affine[:, :2]
    return linear


def _crop(frame: Frame, mask: Mask, corner: Array, extent: int) -> tuple[Array, Mask]:
    """A grey square of `extent` pixels and its mask, scaled. It may reach past the frame."""
    shift, size = np.array([[1.0, 0, -corner[0]], [0, 1, -corner[1]]]), (round(1.3 * SIDE),) * 2
    pixels, inside = (
        cv2.resize(
            cv2.warpAffine(image, shift, (extent, extent), flags=cv2.INTER_NEAREST), size, None, 0, 0, cv2.INTER_AREA
        )
        for image in (frame, mask.astype(np.uint8))
    )
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), inside > 0
