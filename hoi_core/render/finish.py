"""Pastes a rendered view back, with the fine detail that the view was too coarse for.

Where the view agrees with the photo, but for detail, it shows the product and no finger; where it agrees with the
source, beside both objects, nothing has changed.
"""

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame
from hoi_core.layout.geometry import corners
from hoi_core.layout.paste import paste_back
from hoi_core.layout.plan import Layout
from hoi_core.layout.view import View
from hoi_core.recipe import Paste

BLUR = 1.2  # the view's pixels: what is finer than this counts as detail


def finish(source: Frame, patch: Frame, view: View, layout: Layout, index: int, settings: Paste) -> Frame:
    if not (settings.photo_within or settings.source_within):
        return paste_back(source, patch, view, layout.holes, index)
    inner, sigma = view.within(source.shape), BLUR * float(view.pixel.max())
    result = view.uncrop(patch, source.shape).astype(np.float32)
    if settings.source_within:
        change = source[inner.slices] - result
        beside = 1 - _blurred(_boxes(layout, index, inner, grown=2 * sigma), sigma / 2)[..., None]
        result += beside * _agreement(_blurred(change, sigma), settings.source_within) * change
    if settings.photo_within:
        photo = layout.product.draw(layout.boxes[index], inner)
        change = 255 * photo[..., :3] - photo[..., 3:] * result
        coarse = _blurred(change, sigma)  # the model's lighting, which stays
        result += _agreement(coarse, settings.photo_within) * (change - photo[..., 3:] * coarse)
    return paste_back(source, np.rint(result).clip(0, 255).astype(np.uint8), inner, layout.holes, index)


def _agreement(difference: Array, within: float) -> Array:
    """(h, w, 1): 1 up to half of `within`, and 0 from there on."""
    distance = np.sqrt(np.square(difference).mean(axis=-1, keepdims=True))
    agreement: Array = (2 - 2 * distance / within).clip(0, 1)
    return agreement


def _boxes(layout: Layout, index: int, view: View, grown: float) -> Array:
    """(h, w) 1 on the old object's box and on the product's."""
    boxes = layout.holes.objects[index] + np.array([-view.x - 0.5, -view.y - 0.5, 2 * grown, 2 * grown, 0])
    covered = np.zeros(view.size[::-1], np.float32)
    for outline in corners(boxes):
        cv2.fillConvexPoly(covered, np.rint(outline).astype(np.int32), 1)
    return covered


def _blurred(image: Array, sigma: float) -> Array:
    blurred: Array = cv2.GaussianBlur(image, (0, 0), sigma)
    return blurred
