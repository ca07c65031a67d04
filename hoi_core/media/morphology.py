"""Mask morphology, and a smooth fill of an image from its known pixels."""

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame, Mask


def inpaint(image: Frame, known: Mask) -> Frame:
    """Inpaints every pixel outside `known` from known ones nearby. Unlike `cv2.inpaint`, it never flickers."""
    weight = known.astype(np.float32)[..., None]
    filled = _push_pull(np.dstack([image * weight, weight]))
    return np.where(known[..., None], image, np.rint(filled).clip(0, 255).astype(np.uint8))


def _push_pull(weighted: Array) -> Array:
    """Pyramid fill: (H, W, 4) premultiplied colour and weight -> (H, W, 3), from coarser levels where weight is low."""
    weight = weighted[..., 3:]
    colour: Array = weighted[..., :3] / np.maximum(weight, 1e-12)
    if max(weighted.shape[:2]) == 1:
        return colour
    coarse = cv2.pyrUp(_push_pull(cv2.pyrDown(weighted)), dstsize=weighted.shape[1::-1])
    return coarse + np.minimum(3 * weight, 1) * (colour - coarse)


def dilate(mask: Mask, pixels: float) -> Mask:
    """The mask dilated by a disc, or eroded if `pixels` is negative."""
    if pixels < 0:
        return ~dilate(~mask, -pixels)
    return cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5) <= pixels


def convex_hull(mask: Mask) -> Mask:
    hull = np.zeros(mask.shape, np.uint8)
    if mask.any():
        contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        cv2.fillConvexPoly(hull, cv2.convexHull(np.concatenate(contours)), 1)
    return hull > 0


def fill_holes(mask: Mask) -> Mask:
    outside = np.pad(mask, 1).astype(np.uint8)
    cv2.floodFill(outside, None, (0, 0), 2)
    return outside[1:-1, 1:-1] != 2
