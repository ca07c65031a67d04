"""Judges a photo's transparency: whether it outlines a product, and which of it is debris."""

import math

import cv2
import numpy as np
from PIL import Image

from hoi_core.arrays import Array, Mask
from hoi_core.layout.product import FAINT
from hoi_core.media.morphology import dilate, fill_holes, strays

LEAST_CLEAR = 0.002  # of the photo; less is no outline
ANALYSED_SIDE = 2048
SECOND_OBJECT = 0.25  # of the largest piece: one so large is the other shoe, however far it lies
SHADOW_LEVEL = 96  # a faint pixel that is darker than this is shadow, not glass
WIDEST_PHOTO = 1.8  # long side over short; a slimmer rectangle is a phone or a can


def has_clear_pixels(photo: Image.Image) -> bool:
    return sum(photo.getchannel("A").histogram()[:128]) > LEAST_CLEAR * photo.width * photo.height


def is_framed_photo(photo: Image.Image) -> bool:
    """Whether the transparency only frames a photo with a background: a clear rim, padding or rounded corners."""
    small = _sampled(photo)
    opaque = fill_holes(small[..., 3] >= 128)
    x, y, width, height = cv2.boundingRect(opaque.astype(np.uint8))
    if min(width, height) < 16:
        return False
    across, down = width / opaque.shape[1], height / opaque.shape[0]
    shape, colours = opaque[y : y + height, x : x + width], small[y : y + height, x : x + width, :3].astype(np.int16)
    inner = dilate(np.pad(shape, 1), -2)[1:-1, 1:-1]
    rim = inner & ~dilate(np.pad(shape, 1), -4)[1:-1, 1:-1]
    if not rim.any():
        return False
    backdrop = np.median(colours[rim], axis=0)
    is_backdrop = np.abs(colours - backdrop.astype(np.int16)).max(axis=2) <= 6
    if is_backdrop[inner].mean() > 0.995:  # a plain shape, with nothing on it to find
        return False
    if opaque[[0, 0, -1, -1], [0, -1, 0, -1]].sum() >= 3 and opaque.mean() > 0.8:  # something was erased from it
        return True
    radius = _corner_radius(shape)
    fills_the_canvas = max(across, down) >= 0.94
    if backdrop.min() >= 215 and is_backdrop[rim].mean() > 0.9 and is_backdrop[inner].mean() > 0.2:  # a shop's white
        return (radius is not None or bool(shape.mean() > 0.95)) and (fills_the_canvas or across * down >= 0.6)
    is_photo_shaped = max(width, height) <= WIDEST_PHOTO * min(width, height)
    # A real box's corners are slightly worn, and a frame's are square or well rounded.
    alpha = small[y : y + height, x : x + width, 3] / 255
    is_square = radius == 0 and bool(alpha[0, 0] >= 0.95 * alpha[0, width // 2] * alpha[height // 2, 0])
    is_drawn = is_square or (radius is not None and 0.03 <= radius <= 0.25)
    return is_drawn and is_photo_shaped and (fills_the_canvas or across * down >= 0.8)


def _corner_radius(shape: Mask) -> float | None:
    """The radius over the shorter side, if the shape is an exact rectangle with equally rounded corners."""
    height, width = shape.shape
    radius = min(math.sqrt(np.count_nonzero(~shape) / (4 - math.pi)), min(width, height) / 2)
    down, across = (np.maximum(np.abs(np.arange(n) + 0.5 - n / 2) - (n / 2 - radius), 0) for n in shape.shape)
    outside = np.hypot(down[:, None], across) - radius
    in_corner = (down[:, None] > 0) & (across > 0)
    slack = 0.75 + 0.02 * radius
    is_wrong = np.where(in_corner, (np.abs(outside) > slack) & (shape != (outside < 0)), ~shape)
    return radius / min(width, height) if is_wrong.sum() <= 4 + 0.02 * np.count_nonzero(~shape) else None


def without_debris(photo: Image.Image) -> Image.Image:
    """Clears the crumbs, haze and shadows that would shrink the product in its box. A clean photo is returned as is."""
    small = _sampled(photo)
    alpha = small[..., 3]
    solid = alpha > alpha.max() // 2
    visible = alpha > FAINT
    if not visible.any():
        return photo
    _, labels = cv2.connectedComponents(visible.astype(np.uint8))
    is_anchored = np.bincount(labels[solid & visible], minlength=labels.max() + 1) > 0
    anchored = is_anchored[labels]  # glass is faint too, but joins something solid
    pieces = anchored & ~_haze_and_shadow(small, solid)
    far = strays(pieces)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(pieces.astype(np.uint8))
    areas = stats[:, cv2.CC_STAT_AREA]
    product = pieces & (~far | (areas >= SECOND_OBJECT * areas[1:].max())[labels])
    # Faint wisps of fur or lace lie close by.
    product |= visible & ~anchored & dilate(product, 0.02 * math.sqrt(np.count_nonzero(product)))
    margin = 0 if small.shape[:2] == photo.size[::-1] else 2  # for what lies between the samples
    keep = Image.fromarray(dilate(product, 1.5 + margin)).resize(photo.size, Image.Resampling.NEAREST)
    before = photo.getchannel("A")
    after = Image.composite(before, Image.new("L", photo.size), keep)
    if _extent(after) == _extent(before) and not (visible & ~product).mean() > 0.01:
        return photo
    cleaned = photo.copy()
    cleaned.putalpha(after)
    return cleaned


def _haze_and_shadow(rgba: Array, solid: Mask) -> Mask:
    """Faint pixels that belong to a veil over the background, or to a shadow that reaches well past the product."""
    alpha = rgba[..., 3]
    border = np.concatenate([alpha[0], alpha[-1], alpha[:, 0], alpha[:, -1]])
    veil = int(np.median(border))
    unwanted = ~solid & (alpha <= (veil + FAINT if veil > FAINT // 2 else 0))
    shadow = ~solid & (alpha > FAINT) & (rgba[..., :3].max(axis=2) < SHADOW_LEVEL)
    sizes = [np.array(cv2.boundingRect(each.astype(np.uint8))[2:]) for each in (solid, solid | shadow)]
    return unwanted | shadow if (sizes[1] > 1.05 * sizes[0] + 4).any() else unwanted


def _extent(alpha: Image.Image) -> tuple[int, int, int, int] | None:
    return alpha.point(lambda level: 255 if level > FAINT else 0).getbbox()


def _sampled(photo: Image.Image) -> Array:
    step = math.ceil(max(photo.size) / ANALYSED_SIDE)
    size = (math.ceil(photo.width / step), math.ceil(photo.height / step))
    return np.asarray(photo.resize(size, Image.Resampling.NEAREST))
