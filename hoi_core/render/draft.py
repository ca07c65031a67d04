"""The layout made visible, with no model: old object removed, sharp product placed, fingers in front."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame, Mask, MaskSequence
from hoi_core.layout.geometry import BoxTrack
from hoi_core.layout.hole import margin
from hoi_core.layout.paste import paste_back
from hoi_core.layout.placement import Layout
from hoi_core.media.morphology import convex_hull, dilate, fill_from, without_holes
from hoi_core.recipe import Hole


@dataclass
class DraftRenderer:
    old: MaskSequence
    fingers: MaskSequence
    boxes: BoxTrack
    hole: Hole

    def render(self, frames: Iterator[Frame], span: range, layout: Layout) -> Iterator[Frame]:
        return (self.draw(source, index, layout) for index, source in zip(span, frames, strict=True))

    def draw(self, source: Frame, index: int, layout: Layout) -> Frame:
        view = layout.holes.around(index)
        old, hand = self.old[index][view.slices], self.fingers[index][view.slices]
        product = layout.product.draw(layout.boxes[index], view)
        patch = _swap(source[view.slices], old, hand, product, float(margin(self.boxes.cover[index], self.hole)))
        return paste_back(source, patch, view, layout.holes, index)


def _swap(source: Frame, old: Mask, hand: Mask, product: Array, slack: float) -> Frame:
    """`slack` is how many pixels of the old object may lie outside its mask."""
    old = old | without_holes(old) & ~hand  # SAM leaves out bright reflections
    hand = hand & ~dilate(old, 1)  # the hand's rim is tinted by the old object
    gone = dilate(old, slack)
    # Skin is kept out of the fill, or it would smear across the background.
    known = ~dilate(old, 1.5 * slack) & ~dilate(hand, slack)
    background = fill_from(source, known if known.any() else ~old).astype(np.float32)
    patch = _over(background, source.astype(np.float32), _soft(gone, slack / 4))

    hand_alpha = _soft(hand, 0.8)
    patch = _over(source, patch, hand_alpha)
    patch = 255 * product[..., :3] + (1 - product[..., 3:]) * patch
    # Only a hand that hides some of the old object is known to be in front of it.
    if (hand & dilate(convex_hull(old), slack)).any():
        contact_shadow = 0.35 * _soft(hand, slack) * product[..., 3:]
        patch = _over(source, patch * (1 - contact_shadow), hand_alpha)
    return np.rint(patch).clip(0, 255).astype(np.uint8)


def _soft(mask: Mask, sigma: float) -> Array:
    """(h, w, 1)"""
    blurred: Array = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), sigma)
    return blurred[..., None]


def _over(top: Array, bottom: Array, alpha: Array) -> Array:
    blended: Array = bottom + alpha * (top - bottom)
    return blended
