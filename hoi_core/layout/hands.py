"""The hands that a close hole leaves alone, and which parts of them lie behind the held object.

A hand's edge against the object is the hand's own where it is in front, and the object's where it is behind. The
second kind traces the object's silhouette, which in a training pair is the answer, so it must not reach a DiT.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import distance_transform_edt
from scipy.spatial import ConvexHull

from hoi_core.arrays import Array, Boxes, Mask, MaskSequence
from hoi_core.layout.geometry import side
from hoi_core.layout.view import View

# Shares of the held object's side:
SLACK = 0.012  # how far its soft edge may reach past its mask
TOUCH = 0.04  # the gap that two masks may leave where they meet, and how deep a bite must be to count
CORNER = 0.1  # around a bite, where the hand in front crosses the object's outline
ROOM = 0.3  # around the hole, within which the hands are measured
GRID = 40  # cells along its side, at which front and behind are told apart


class HandMaps(NamedTuple):
    """The hands on a grid, (h, w) float32 each."""

    cover: Array  # 1 on the hands
    depth: Array  # pixels inside their edge, less the slack for the object's soft edge
    behind: Array  # 1 on the parts that are behind the object, 0 on those in front


class KnownHands:
    """The hands on the held object, on each of N frames."""

    def __init__(self, hands: MaskSequence, held: MaskSequence, boxes: Boxes, bounds: Array) -> None:
        """`boxes` (N, 5) are around the masks in `held`, and `bounds` (N, 4) around the holes."""
        self._hands, self._held, self._sides, self._bounds = hands, held, side(boxes), bounds
        self._measured = lru_cache(maxsize=16)(self._measure)

    def sample(self, frame: int, x: Array, y: Array) -> HandMaps:
        """The maps on the grid of `x` (w,) and `y` (h,). They hold within the hole's bounds and somewhat beyond."""
        rect, step, depth, behind = self._measured(frame)
        rows, columns = y - 0.5 - rect.y, x - 0.5 - rect.x
        depth, slack = _bilinear(depth, rows, columns), max(SLACK * float(self._sides[frame]), 1)
        return HandMaps(depth.clip(0, 1), depth - slack, _bilinear(behind, rows / step, columns / step))

    def _measure(self, frame: int) -> tuple[View, int, Array, Array]:
        """A rectangle of the frame, a step, the hands' depth on every pixel, and `behind` on every step."""
        unit, held = float(self._sides[frame]), self._held[frame]
        x0, y0, x1, y1 = np.rint(self._bounds[frame] + ROOM * unit * np.array([-1, -1, 1, 1])).astype(int).tolist()
        rect, step = View.native(x0, y0, x1 - x0, y1 - y0).within(held.shape), max(round(unit / GRID), 1)
        held = held[rect.slices]
        hands = self._hands[frame][rect.slices] & ~held
        behind = behind_the_object(hands[::step, ::step], held[::step, ::step], unit / step)
        return rect, step, _depth(hands), behind.astype(np.float32)


def behind_the_object(hands: Mask, held: Mask, unit: float) -> Mask:
    """The cells that are nearer to where a hand meets the object's outline than to where one bites into it.

    `unit` is the object's side in cells. A hand in a concavity of the object counts as in front of it.
    """
    if not (hands.any() and held.any()):
        return np.zeros_like(hands)
    touch, inside = max(TOUCH * unit, 1.5), _depth(_convex_hull(held))
    to_bite = _distance_to(hands & (inside > touch))
    meets_outline = hands & (_distance_to(held & (inside <= touch)) <= touch) & (to_bite > CORNER * unit + touch)
    return _distance_to(meets_outline) < to_bite


def _convex_hull(mask: Mask) -> Mask:
    rows = np.flatnonzero(mask.any(axis=1))
    first, last = mask[rows].argmax(axis=1), mask.shape[1] - 1 - mask[rows, ::-1].argmax(axis=1)
    ends = np.concatenate([np.column_stack([first, rows]), np.column_stack([last, rows])])
    if np.linalg.matrix_rank(ends - ends[0]) < 2:
        return mask
    hull = Image.new("1", mask.shape[::-1])
    ImageDraw.Draw(hull).polygon(ends[ConvexHull(ends).vertices].ravel().tolist(), fill=1)
    return np.asarray(hull) | mask


def _distance_to(mask: Mask) -> Array:
    distance: Array = distance_transform_edt(~mask) if mask.any() else np.full(mask.shape, np.inf)
    return distance


def _depth(mask: Mask) -> Array:
    """Each pixel's distance to the nearest one outside the mask, as float32. Only the mask's rectangle is searched."""
    depth = np.zeros(mask.shape, np.float32)
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if len(rows):
        around = np.s_[max(rows[0] - 1, 0) : rows[-1] + 2, max(columns[0] - 1, 0) : columns[-1] + 2]
        depth[around] = np.minimum(_distance_to(~mask[around]), max(mask.shape))
    return depth


def _bilinear(image: Array, rows: Array, columns: Array) -> Array:
    """(h, w) samples of `image` on the grid of `rows` (h,) and `columns` (w,). Its edges repeat."""
    for positions in (rows, columns):
        positions = positions.clip(0, len(image) - 1)
        before, share = positions.astype(int), (positions % 1).astype(np.float32)[:, None]
        image = ((1 - share) * image[before] + share * image[np.minimum(before + 1, len(image) - 1)]).T
    return image
