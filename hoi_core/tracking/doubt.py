"""Rates how doubtful a cut-out is, cause by cause: 0 is sure, and above 1 it is flagged."""

import cv2
import numpy as np

from hoi_core.arrays import Frame, Mask
from hoi_core.media.morphology import convex_hull, dilate
from hoi_core.tracking.gaps import colour_shares, continuation, surroundings
from hoi_core.tracking.packshot import Separation
from hoi_core.tracking.pieces import pieces
from hoi_core.tracking.rects import box_iou
from hoi_core.tracking.sam import bounding_rect
from hoi_core.tracking.target import Box

Doubts = dict[str, float]  # by cause, which is worded to follow "since"
# The most that passes, as shares of: the outline, the photo's border, the box, and the product's area.
MAX_SOFT, MAX_ON_BORDER, MAX_UNSPANNED = 0.3, 0.1, 0.4
MAX_GUESSED, MAX_LEFT_OUT, MAX_DISPUTED, MAX_SCENE = 0.05, 0.03, 0.2, 0.65
MAX_PIECES = 3.5
CUT_OFF = "the photo's border cuts it off"
FLAT, WALL = 0.8, 0.2  # shares of the mask, and of the photo's border, that have one colour
VISIBLE_STEP = 4  # levels


def outline_doubts(image: Frame, mask: Mask, box: Box) -> Doubts:
    """Doubts that hold for any photo. `box` is where the product was sought."""
    return {
        "much of its outline follows no edge in the photo": _unseen_share(image, mask) / MAX_SOFT,
        CUT_OFF: _border_share(mask) / MAX_ON_BORDER,
        "it fills only a part of the product's box": (1 - box_iou(bounding_rect(mask), box)) / MAX_UNSPANNED,
        "it falls into pieces": max(len(list(pieces(mask, 0.01 * mask.sum()))) - 1, 0) / (MAX_PIECES - 1),
    }


def backdrop_doubts(separation: Separation) -> Doubts:
    area = separation.mask.sum()
    return {
        "patches of the backdrop's colour may be holes or print": float(separation.guessed.sum() / area / MAX_GUESSED),
        "something beside it was left out": float(separation.left_out.sum() / area / MAX_LEFT_OUT),
    }


def scene_doubts(image: Frame, mask: Mask, rough: Mask) -> Doubts:
    """Compares the mask with the colours around it, and with the `rough` one that SAM gave on the whole photo."""
    own, beyond = colour_shares(image, mask), colour_shares(image, surroundings(convex_hull(mask)))
    border = np.ones_like(mask)
    border[4:-4, 4:-4] = False
    is_wall = own[mask].mean() > FLAT and colour_shares(image, border)[mask].mean() > WALL
    return {
        CUT_OFF: _border_share(mask | rough) / MAX_ON_BORDER,
        "it is a patch of the plain wall or table": 2.0 if is_wall else 0.0,
        "SAM outlines it in two ways": float((mask ^ rough).sum() / (mask | rough).sum() / MAX_DISPUTED),
        "most of it has the colours of the scene": float(np.minimum(beyond[mask] / own[mask], 1).mean() / MAX_SCENE),
        "its colours go on beyond its outline": float(continuation(mask, image).sum() / mask.sum() / MAX_LEFT_OUT),
    }


def _border_share(mask: Mask) -> float:
    near = dilate(mask, 1)
    return float(np.concatenate([near[0], near[-1], near[:, 0], near[:, -1]]).mean())


def _unseen_share(image: Frame, mask: Mask) -> float:
    """The share of the outline across which the mean colour hardly changes."""
    width = max(0.006 * max(mask.shape), 2)
    outline, means = mask & ~dilate(mask, -1), []
    for band in (mask & ~dilate(mask, -2 * width), dilate(mask, 2 * width) & ~mask):
        weighted = np.dstack([image, np.ones_like(mask)]).astype(np.float32) * band[..., None]
        sums = cv2.GaussianBlur(weighted, (0, 0), width)[outline]  # (N, 4)
        means.append(sums[:, :3] / np.maximum(sums[:, 3:], 1e-6))
    return float((np.abs(means[0] - means[1]).max(axis=1) < VISIBLE_STEP).sum() / max(outline.sum(), 1))
