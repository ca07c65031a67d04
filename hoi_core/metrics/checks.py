"""Checks on a result that need neither a model nor the true video. They order results for a person to review.

Pixels are compared on a small square that travels and turns with the product, in Lab with lightness at half weight,
since a model relights the product.
"""

import math
from collections import deque
from itertools import pairwise
from statistics import fmean

import cv2
import numpy as np
from pydantic import BaseModel

from hoi_core.arrays import Array, Boxes, Frame, MaskSequence
from hoi_core.layout.box_track import BoxTrack
from hoi_core.layout.geometry import turn
from hoi_core.layout.plan import Layout
from hoi_core.layout.view import View
from hoi_core.media.fill import fill_from, grow

SIDE, OVERSAMPLING = 64, 3
DROPOUT_SECONDS = 0.5
SAME_COLOUR = 15  # delta E
LEAST_PRODUCT, MOST_LEFTOVER, MOST_FLICKER, LEAST_EDITED = 0.5, 0.05, 2.0, 0.5  # beyond these a result is flagged


class Scores(BaseModel):
    product: float  # the share of the placed photo whose colours the result has, there
    leftover: float  # the share of the old object that still shows beside the product
    flicker: float  # delta E by which a frame departs from its neighbours' mean, beyond the source's own
    edited: float = 1  # the share of the video's frames on which the object was found
    dropouts: int = 0  # times that it was lost for a moment, and may show as it was

    @classmethod
    def worst(cls, many: list["Scores"], edited: float, dropouts: int) -> "Scores":
        products, leftovers, flickers = zip(*((one.product, one.leftover, one.flicker) for one in many), strict=True)
        return cls(
            product=min(products), leftover=max(leftovers), flicker=max(flickers), edited=edited, dropouts=dropouts
        )

    @property
    def risks(self) -> dict[str, float]:
        """Each is 1 at its limit."""
        return {
            "product": (1 - self.product) / (1 - LEAST_PRODUCT),
            "leftover": self.leftover / MOST_LEFTOVER,
            "flicker": self.flicker / MOST_FLICKER,
            "unedited": (1 - self.edited) / (1 - LEAST_EDITED),
            "dropout": math.sqrt(2 * self.dropouts),
        }

    @property
    def risk(self) -> float:
        return max(self.risks.values())

    @property
    def flags(self) -> list[str]:
        return [name for name, risk in self.risks.items() if risk > 1]


def find_dropouts(boxes: BoxTrack, fps: float) -> list[range]:
    """The short gaps between two appearances in one shot."""
    gaps = (range(before.stop, after.start) for before, after in pairwise(boxes.appearances))
    return [
        gap
        for gap in gaps
        if 0 < len(gap) < DROPOUT_SECONDS * fps and not any(gap.start <= cut <= gap.stop for cut in boxes.cuts)
    ]


class Checker:
    """Sees consecutive frames of one appearance."""

    def __init__(self, layout: Layout, old_boxes: Boxes, old_masks: MaskSequence) -> None:
        self._layout, self._old_boxes, self._old_masks = layout, old_boxes, old_masks
        self._recent: deque[Array] = deque(maxlen=3)  # (2, SIDE, SIDE, 3): source and result
        self._products: list[float] = []
        self._leftovers: list[float] = []
        self._flickers: list[float] = []

    @property
    def scores(self) -> Scores:
        """A product that is never in the frame scores 0."""
        product, leftover, flicker = (fmean(seen or [0]) for seen in (self._products, self._leftovers, self._flickers))
        return Scores(product=product, leftover=leftover, flicker=max(flicker, 0))

    def see(self, index: int, source: Frame, result: Frame) -> None:
        box = self._layout.boxes[index]
        pixel = 1.2 * max(*box[2:4], *self._old_boxes[index, 2:4]) / SIDE
        grid = np.stack(np.meshgrid(range(SIDE), range(SIDE)), axis=-1) + 0.5 - SIDE / 2
        x, y = np.moveaxis(np.floor(box[:2] + turn(pixel * grid, box[4])).astype(int), -1, 0)
        inside = (x >= 0) & (y >= 0) & (x < source.shape[1]) & (y < source.shape[0])
        old = inside & self._old_masks[index][y * inside, x * inside]
        own_box = np.array([SIDE / 2, SIDE / 2, *box[2:4] / pixel, 0])
        drawn = self._layout.product.draw(own_box, View.native(0, 0, SIDE, SIDE))
        before, after = (_square(frame, box, pixel) for frame in (source, result))
        shown = inside & (drawn[..., 3] > 0.5)

        if shown.any():
            expected = 255 * drawn[..., :3] + (1 - drawn[..., 3:]) * after
            found, wanted = (_lab(cv2.GaussianBlur(image, (0, 0), 1)) for image in (after, expected))
            self._products.append(float((_distance(found, wanted)[shown] < SAME_COLOUR).mean()))
        self._recent.append(labs := np.stack([_lab(before), _lab(after)]))
        if old.any():
            # Where the old object looks like its surroundings, nobody could tell whether it is gone.
            background = _lab(fill_from(before, ~grow(old, 2)))
            stands_out = _distance(labs[0], background) > SAME_COLOUR
            stays = _distance(*labs) < np.minimum(_distance(labs[1], background), SAME_COLOUR)
            uncovered = old & ~grow(drawn[..., 3] > 0.1, 1)
            self._leftovers.append(float((uncovered & stands_out & stays).sum() / old.sum()))
        if len(self._recent) == 3 and (old | shown).any():
            jolts = _distance(self._recent[1], (self._recent[0] + self._recent[2]) / 2)[:, old | shown].mean(axis=1)
            self._flickers.append(float(jolts[1] - jolts[0]))


def _square(frame: Frame, box: Boxes, pixel: float) -> Frame:
    """(SIDE, SIDE, 3) around the centre of `box`, turned with it."""
    side = SIDE * OVERSAMPLING
    axes = turn(np.eye(2) * pixel / OVERSAMPLING, box[4]).T
    origin = box[:2] - 0.5 - axes @ np.full(2, (side - 1) / 2)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    large = cv2.warpAffine(
        frame, np.column_stack([axes, origin]), (side, side), flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    small: Frame = cv2.resize(large, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    return small


def _lab(rgb: Array) -> Array:
    lab: Array = cv2.cvtColor((rgb / 255).astype(np.float32), cv2.COLOR_RGB2Lab)
    lab[..., 0] /= 2
    return lab


def _distance(one: Array, other: Array) -> Array:
    distance: Array = np.linalg.norm(one - other, axis=-1)
    return distance
