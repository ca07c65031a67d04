"""Mask morphology, and a smooth fill of an image from its known pixels."""

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame, Mask

REACH = 3  # times its own size: how far a piece may lie from the rest of its object, from which a hand parts it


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


def deepest_point(mask: Mask) -> tuple[float, float]:
    """The centre (x, y) of the largest disc in the mask."""
    x, y = cv2.minMaxLoc(cv2.distanceTransform(np.pad(mask, 1).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5))[3]
    return x - 0.5, y - 0.5


def strays(mask: Mask) -> Mask:
    """The islands that lie too far from the largest one, for their size, to be pieces of the same object."""
    count, labels, stats, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    belongs = np.zeros(count, bool)
    areas, lengths = stats[:, cv2.CC_STAT_AREA], stats[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(axis=1)
    belongs[1 + areas[1:].argmax()] = True
    reach = REACH * np.where(areas >= areas[1:].max() / 3, lengths, np.sqrt(areas))  # half a pen, but not a scratch
    for _ in range(4):  # a piece may be reached by way of others, between four fingers
        if belongs[1:].all():
            break
        distances = cv2.distanceTransform((~belongs[labels]).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)[mask]
        reached = np.bincount(labels[mask][distances <= reach[labels[mask]]], minlength=count) > 0
        if np.array_equal(reached, belongs):
            break
        belongs = reached
    return mask & ~belongs[labels]


def fill_holes(mask: Mask) -> Mask:
    outside = np.pad(mask, 1).astype(np.uint8)
    cv2.floodFill(outside, None, (0, 0), 2)
    return outside[1:-1, 1:-1] != 2
