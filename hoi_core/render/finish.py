"""Pastes a rendered crop back, with the fine detail that the view was too coarse for.

Where the view agrees with the photo, but for detail, it shows the product and no finger; where it agrees with the
source, beside the old object, nothing has changed.
"""

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame
from hoi_core.layout.geometry import side
from hoi_core.layout.hole import paste_back
from hoi_core.layout.placement import Layout
from hoi_core.layout.view import View
from hoi_core.media.morphology import convex_hull, dilate, fill_holes
from hoi_core.recipe import Paste

BLUR = 1.2  # the view's pixels: what is finer than this counts as detail
SLACK = 0.012  # of the old object's side: how far it may reach past its mask
GRIP = 0.015  # likewise: how far from its outline a hand is taken to be in front of it
FINGER = 0.06  # of the way from the photo's colour to the source's
NOISE = 3 * 20**2  # colours this close tell nothing


def finish_frame(source: Frame, crop: Frame, view: View, layout: Layout, index: int, settings: Paste) -> Frame:
    """The finished frame: `source` with the rendered `crop` of `view` blended into its hole."""
    if not (settings.photo_within or settings.source_within):
        return paste_back(source, crop, view, layout.holes, index)
    inner, sigma = view.within(source.shape), BLUR * float(view.pixel.max())
    result = view.uncrop(crop, source.shape).astype(np.float32)
    photo = layout.product.draw(layout.boxes[index], inner)
    to_photo = 255 * photo[..., :3] - photo[..., 3:] * result
    coarse = _blurred(to_photo, sigma)
    kept: Array | float = 0.0
    if settings.source_within and layout.old is not None:
        old, unit = fill_holes(layout.old[index][inner.slices]), float(side(layout.holes.objects[index, 0]))
        beside, on_the_grip = (
            _blurred(mask.astype(np.float32), max(SLACK * unit, 1) / 2)[..., None]
            for mask in (~dilate(old, 1.5 * max(SLACK * unit, 1)), dilate(convex_hull(old), GRIP * unit))
        )
        to_source, alpha = _blurred(source[inner.slices] - result, sigma), photo[..., 3:]
        off_the_product = (1 - alpha) * _agreement(to_source, settings.source_within)
        kept = beside * (off_the_product + alpha * on_the_grip * _is_finger(to_source, coarse))
    if settings.photo_within:  # the coarse difference is the model's lighting, and stays
        result += _agreement(coarse, settings.photo_within) * (to_photo - photo[..., 3:] * coarse)
    result += kept * (source[inner.slices] - result)
    return paste_back(source, np.rint(result).clip(0, 255).astype(np.uint8), inner, layout.holes, index)


def _is_finger(to_source: Array, to_photo: Array) -> Array:
    """A soft mask (h, w, 1) of where the result has left the photo's colour for the source's."""
    apart = to_source - to_photo
    way = -(to_photo * apart).sum(axis=-1, keepdims=True) / (np.square(apart).sum(axis=-1, keepdims=True) + NOISE)
    is_finger: Array = (way / FINGER - 1).clip(0, 1)
    return is_finger


def _agreement(difference: Array, within: float) -> Array:
    """A soft mask (h, w, 1): 1 where the difference is up to half of `within`, and 0 from `within` on."""
    distance = np.sqrt(np.square(difference).mean(axis=-1, keepdims=True))
    agreement: Array = (2 - 2 * distance / within).clip(0, 1)
    return agreement


def _blurred(image: Array, sigma: float) -> Array:
    blurred: Array = cv2.GaussianBlur(image, (0, 0), sigma)
    return blurred
