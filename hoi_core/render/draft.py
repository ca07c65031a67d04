"""The draft, which shows the layout with no model: old object removed, sharp product placed, fingers in front."""

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame, Mask
from hoi_core.effects import Affects
from hoi_core.layout.hole import margin, paste_back
from hoi_core.media.morphology import convex_hull, dilate, fill_holes, inpaint
from hoi_core.recipe import Recipe
from hoi_core.render.generator import FrameGenerator, Generator, SwapInputs


class DraftGenerator(FrameGenerator):
    kind, label, pixels, needs_hands = "draft", "draft", Affects.DRAFT_PIXELS, True

    def draw(self, source: Frame, index: int, inputs: SwapInputs) -> Frame:
        layout, view = inputs.layout, inputs.layout.holes.around(index)
        assert layout.old is not None and layout.hands is not None
        old, hand = layout.old[index][view.slices], layout.hands[index][view.slices]
        product = layout.product.draw(layout.boxes[index], view)
        slack = float(margin(inputs.boxes.cover[index], self.recipe.hole))
        crop = _swap(source[view.slices], old, hand, product, slack)
        return paste_back(source, crop, view, layout.holes, index)


class SourceGenerator(Generator):
    """Changes nothing. The service uses it to re-encode an upload as an MP4 that browsers play."""

    kind, label, pixels, edits = "source", "source", Affects.DRAFT_PIXELS, False

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.identity = DraftGenerator.kind  # stored jobs name their work by it


def _swap(source: Frame, old: Mask, hand: Mask, product: Array, slack: float) -> Frame:
    """Inpaints the old object and composites the product. The object may reach `slack` pixels past its mask."""
    old = old | fill_holes(old) & ~hand  # SAM leaves out bright reflections
    hand = hand & ~dilate(old, 1)  # the hand's rim is tinted by the old object
    gone = dilate(old, slack)
    # Skin is kept out of the fill, or it would smear across the background.
    known = ~dilate(old, 1.5 * slack) & ~dilate(hand, slack)
    background = inpaint(source, known if known.any() else ~old).astype(np.float32)
    crop = _over(background, source.astype(np.float32), _soft(gone, slack / 4))

    hand_alpha = _soft(hand, 0.8)
    crop = _over(source, crop, hand_alpha)
    crop = 255 * product[..., :3] + (1 - product[..., 3:]) * crop
    # Only a hand that hides some of the old object is known to be in front of it.
    if (hand & dilate(convex_hull(old), slack)).any():
        contact_shadow = 0.35 * _soft(hand, slack) * product[..., 3:]
        crop = _over(source, crop * (1 - contact_shadow), hand_alpha)
    return np.rint(crop).clip(0, 255).astype(np.uint8)


def _soft(mask: Mask, sigma: float) -> Array:
    """The mask as a feathered alpha, (h, w, 1)."""
    blurred: Array = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), sigma)
    return blurred[..., None]


def _over(top: Array, bottom: Array, alpha: Array) -> Array:
    blended: Array = bottom + alpha * (top - bottom)
    return blended
