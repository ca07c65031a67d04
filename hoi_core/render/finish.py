"""Pastes a rendered crop back, with the fine detail that the view was too coarse for.

Where the view agrees with the photo, but for detail, it shows the product and no finger; where it agrees with the
source, beside the old object, nothing has changed. If the hole knows the hands, masks tell all that, and the view
gives only the product's lighting and what the old object hid.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame, Mask
from hoi_core.layout.geometry import side
from hoi_core.layout.hole import paste_back
from hoi_core.layout.placement import Layout
from hoi_core.layout.view import View
from hoi_core.media.morphology import convex_hull, dilate, fill_holes, inpaint
from hoi_core.recipe import Paste

BLUR = 1.2  # the view's pixels: what is finer than this counts as detail
TOKEN_BLUR = 3  # likewise: hides the edges of a small DiT's tokens
SLACK = 0.012  # of the old object's side: how far it may reach past its mask
GRIP = 0.015  # likewise: how far from its outline a hand is taken to be in front of it
SHADOW, SHADOW_DEPTH = 0.03, 0.35  # of a hand on the product: its blur, likewise, and the most light that it takes
FINGER = 0.06  # of the way from the photo's colour to the source's
NOISE = 3 * 20**2  # colours this close tell nothing


@dataclass(frozen=True)
class _Layers:
    """One view at the source's resolution. Colours are (h, w, 3) in 8-bit levels."""

    source: Frame
    result: Array
    photo: Array  # premultiplied by alpha
    alpha: Array  # (h, w, 1)
    old: Mask | None  # the old object, if any of the source may be kept
    unit: float  # its side
    pixel: float  # the size of one of the view's pixels


def finish_frame(source: Frame, crop: Frame, view: View, layout: Layout, index: int, settings: Paste) -> Frame:
    """The finished frame: `source` with the rendered `crop` of `view` blended into its hole."""
    if not (settings.photo_within or settings.source_within):
        return paste_back(source, crop, view, layout.holes, index)
    inner, holes = view.within(source.shape), layout.holes
    photo = layout.product.draw(layout.boxes[index], inner)
    layers = _Layers(
        source=source[inner.slices],
        result=view.uncrop(crop, source.shape).astype(np.float32),
        photo=255 * photo[..., :3],
        alpha=photo[..., 3:],
        old=layout.old[index][inner.slices] if settings.source_within and layout.old is not None else None,
        unit=float(side(holes.objects[index, 0])),
        pixel=float(view.pixel.max()),
    )
    if holes.hands:
        result = _with_known_hands(layers, holes.on_hands(index, inner) > 0.5, settings)
    else:
        result = _with_drawn_hands(layers, settings)
    return paste_back(source, _as_frame(result), inner, holes, index)


def _with_known_hands(layers: _Layers, hands: Mask, settings: Paste) -> Array:
    """Stacks the background, the photo under the result's lighting, and the source's hands with their shadow."""
    alpha, near_hands = layers.alpha, dilate(hands, BLUR * layers.pixel)  # their blur in the view would leave a halo
    product = alpha * layers.result
    if limit := settings.photo_within / 2:  # no finger is left to draw, so a larger difference is a smudge
        lighting = _weighted_blur(product - layers.photo, alpha * ~near_hands[..., None], TOKEN_BLUR * layers.pixel)
        product = layers.photo + alpha * lighting.clip(-limit, limit)
    if layers.old is None:
        return product + (1 - alpha) * layers.result
    hands = hands & ~dilate(layers.old, 1)  # the old object tints their rim
    product *= 1 - SHADOW_DEPTH * _soft(hands, SHADOW * layers.unit)
    old = layers.old | fill_holes(layers.old) & ~hands  # SAM leaves out bright reflections
    result: Array = product + (1 - alpha) * _background(layers, old, near_hands)
    result += _soft(hands, 0.7) * (layers.source - result)
    return result


def _background(layers: _Layers, old: Mask, near_hands: Mask) -> Array:
    """The scene without either object: the source beside the old one, and the smoothed result where that was.

    The result's error around the old object, where the answer is known, is spread inwards and removed: no seam shows.
    """
    slack = max(SLACK * layers.unit, 1)
    gone, near_product = dilate(old, 2.5 * slack), dilate(layers.alpha[..., 0] > 0, BLUR * layers.pixel)
    painted = _blurred(inpaint(_as_frame(layers.result), ~near_product & ~near_hands), TOKEN_BLUR * layers.pixel)
    around = ~dilate(gone | near_hands, slack)
    seamless = painted.astype(np.float32) + inpaint(layers.source, around) - inpaint(painted, around)
    background: Array = layers.source + _soft(gone, slack / 2) * (seamless - layers.source)
    return background


def _with_drawn_hands(layers: _Layers, settings: Paste) -> Array:
    """Takes the photo's detail where the result agrees with the photo, and the source where it agrees with that."""
    result, alpha, sigma = layers.result.copy(), layers.alpha, BLUR * layers.pixel
    to_photo = layers.photo - alpha * result
    coarse = _blurred(to_photo, sigma)
    kept: Array | float = 0.0
    if layers.old is not None:
        old, slack = fill_holes(layers.old), max(SLACK * layers.unit, 1)
        beside = _soft(~dilate(old, 1.5 * slack), slack / 2)
        on_the_grip = _soft(dilate(convex_hull(old), GRIP * layers.unit), slack / 2)
        to_source = _blurred(layers.source - result, sigma)
        off_the_product = (1 - alpha) * _agreement(to_source, settings.source_within)
        kept = beside * (off_the_product + alpha * on_the_grip * _is_finger(to_source, coarse))
    if settings.photo_within:  # the coarse difference is the model's lighting, and stays
        result += _agreement(coarse, settings.photo_within) * (to_photo - alpha * coarse)
    result += kept * (layers.source - result)
    return result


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


def _soft(mask: Array, sigma: float) -> Array:
    """The mask as a feathered alpha, (h, w, 1)."""
    return _blurred(mask.astype(np.float32), sigma)[..., None]


def _weighted_blur(image: Array, weights: Array, sigma: float) -> Array:
    """The local mean of `image` (h, w, 3) under `weights` (h, w, 1). It fades to 0 where there are next to none."""
    mean: Array = _blurred(image * weights, sigma) / np.maximum(_soft(weights[..., 0], sigma), 0.5)
    return mean


def _blurred(image: Array, sigma: float) -> Array:
    blurred: Array = cv2.GaussianBlur(image, (0, 0), sigma)
    return blurred


def _as_frame(image: Array) -> Frame:
    return np.rint(image).clip(0, 255).astype(np.uint8)
