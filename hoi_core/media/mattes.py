"""Reads a mask's picture as its tool meant it: by alpha, brightness, colour or labels, on any flat background."""

import cv2
import numpy as np
from PIL import Image
from upath import UPath

from hoi_core.arrays import Array, Mask
from hoi_core.errors import InputError
from hoi_core.media.photo import read_reduced

THRESHOLD = 63  # well above compression noise, and below the half-bright colours of labelling tools
NOISE = 24  # levels by which compression moves a flat colour
SAMPLED_SIDE = 512  # statistics are taken on about so many rows or columns
BLACK = np.zeros(3, np.uint8)


def read_mask_image(file: UPath) -> Image.Image:
    """An image file as 8-bit RGBA, with its labels or its soft edges intact."""
    return read_reduced(file, "mask", _as_rgba)


def _as_rgba(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.nan_to_num(np.asarray(image))
        if image.mode == "F" and values.min() < 0:  # logits
            values = 255 * (values > 0)
        elif image.mode == "F" and values.max() <= 1:  # probabilities
            values = 255 * values
        elif values.max() >= 2**14:  # brightness, not labels
            values = values / 257
        image = Image.fromarray(np.rint(values.clip(0, 255)).astype(np.uint8))
    return image.convert("RGBA")


def marks_of(picture: Array) -> Array:
    """(H, W, 3 or 4) -> (H, W, 3): the alpha if that outlines the object, and else the colours."""
    if picture.shape[2] == 3:
        return picture
    colours, alpha = cv2.cvtColor(picture, cv2.COLOR_RGBA2RGB), np.ascontiguousarray(picture[..., 3])
    peak = int(alpha.max())
    if alpha.min() > max(peak // 2, THRESHOLD):
        return colours
    is_opaque = alpha > peak // 2
    if is_opaque.mean() > 0.5:
        # A mask drawn in black and white may still have a clear rim, rounded corners or an erased spot.
        levels = _sample(colours)[_sample(is_opaque)].max(axis=1)
        bright = int(levels.max(initial=0))
        if bright > THRESHOLD and (levels <= NOISE).mean() > 0.3 and _mid_tones(levels, bright) < 0.05:
            return colours * is_opaque[..., None]
    return cv2.merge([alpha] * 3)


def border_colour(marks: Array, least_share: float) -> Array:
    """(3,) the colour that at least `least_share` of the picture's border has; black if there is none."""
    border = np.concatenate([marks[0], marks[-1], marks[:, 0], marks[:, -1]])
    colour = np.median(border, axis=0).astype(np.uint8)
    is_flat = (np.abs(border - colour.astype(int)).max(axis=1) <= NOISE).mean() >= least_share
    return colour if is_flat else BLACK


def levels_of(marks: Array, background: Array) -> Array:
    """(H, W) uint8: how far each pixel is from the `background` colour."""
    red, green, blue = cv2.split(cv2.absdiff(marks, (*background.tolist(), 0)) if background.any() else marks)
    return np.maximum(np.maximum(red, green), blue)


def labelled(levels: Array) -> Mask:
    """The foreground of a dim mask, whose values are labels such as 0 and 1."""
    values = np.flatnonzero(np.bincount(levels.ravel()))
    is_lossy = len(values) > 4 and len(values) > values[-1] // 2  # ringing fills the range
    mask: Mask = levels > (values[-1] // 2 if is_lossy else 0)
    is_noise = len(values) > 2 and _eroded(mask).sum() < 0.3 * mask.sum()
    return np.zeros_like(mask) if is_noise else mask


def is_photograph(levels: Array) -> bool:
    """Whether most of the picture is neither background nor mask, as in an overlay on the video."""
    return _mid_tones(_sample(levels), int(levels.max())) > 0.5


def has_several_labels(marks: Array, mask: Mask) -> bool:
    """Whether flat areas of different labels or hues make up the mask. Shades of one are soft edges."""
    inside = _eroded(_sample(mask))
    colours = _sample(marks)[inside].astype(np.int32)
    if not len(colours):
        return False
    is_dim = colours.max() <= THRESHOLD
    codes = (colours if is_dim else (colours + 16) // 32) @ np.array([1 << 16, 1 << 8, 1])
    _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
    is_large = counts >= 0.05 * len(colours)
    if is_large.sum() < 2 or counts[is_large].sum() < 0.95 * len(colours):
        return False
    if is_dim:  # labels are exact, while a lossy mask's values mix from pixel to pixel
        rows = _sample(marks)[..., 0]
        changes = (rows[:, 1:] != rows[:, :-1])[inside[:, 1:] & inside[:, :-1]]
        return bool(changes.sum() < 0.1 * len(changes))
    large = colours[firsts[is_large]]
    return bool(np.ptp(large / np.maximum(large.max(axis=1, keepdims=True), 1), axis=0).max() > 0.4)


def image_levels(image: Image.Image, name: str) -> Array:
    """(H, W) uint8, bright on the object. Only a colour that surrounds it wholly is taken for the background."""
    marks = marks_of(np.asarray(image))
    levels = levels_of(marks, border_colour(marks, least_share=1))
    if levels.max() <= NOISE and marks.max() > THRESHOLD:  # all white: the whole picture
        levels = levels_of(marks, BLACK)
    if levels.max() <= THRESHOLD:
        levels = 255 * labelled(levels).astype(np.uint8)
    if is_photograph(levels):
        raise InputError(f"{name} is a picture, not a mask: it must show the object on one flat colour, or by alpha")
    if has_several_labels(marks, levels > THRESHOLD):
        raise InputError(f"{name} marks several objects by different labels or colours: keep only the product's")
    return levels


def _eroded(mask: Mask) -> Mask:
    return cv2.erode(mask.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0


def _mid_tones(levels: Array, peak: int) -> float:
    return float(((levels > NOISE) & (levels < peak - NOISE)).mean())


def _sample(picture: Array) -> Array:
    step = max(max(picture.shape[:2]) // SAMPLED_SIDE, 1)
    return picture[::step, ::step]
