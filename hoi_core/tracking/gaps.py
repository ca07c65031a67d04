"""Tells a product's holes from its white print, and the notches in its outline from stickers."""

import math

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame, Mask
from hoi_core.media.morphology import convex_hull, dilate, fill_holes
from hoi_core.tracking.backdrop import Backdrop
from hoi_core.tracking.pieces import pieces, touching
from hoi_core.tracking.sam import bounding_rect, without_specks

PACKAGE_SOLIDITY = 0.9  # of its convex hull, which a carton, a can or a pouch fills
LARGEST_STICKER = 0.25  # of the product's area
STROKE = 0.03  # of the product's side: half the width of bold lettering
OPENWORK = 0.35  # of a product's silhouette: so much of the backdrop's colour is no print
RARE = 0.003  # share of a region: a colour that has less is not found there
RIPPLES, PRINT_CONTRAST = 20, 60  # levels


def find_holes(outline: Mask, backdrop: Backdrop) -> tuple[Mask, Mask]:
    """The backdrop that shows within SAM's `outline`, and the patches for which that was a guess.

    SAM takes small holes for print, so each patch of the backdrop's colour is judged by its shape and its place.
    """
    side = math.sqrt(outline.sum())
    depth = cv2.distanceTransform((outline | ~backdrop.bare).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
    holes, blank, lettering, guessed = (np.zeros_like(outline) for _ in range(4))
    for window, patch in pieces(_patches(outline, backdrop)):
        filled, is_open = fill_holes(patch), depth[window][patch].min() <= 2
        has_print = (filled & ~patch & (backdrop.contrast[window] > PRINT_CONTRAST)).sum() > 0.01 * patch.sum()
        if has_print or (_is_glyph(patch, side) and not is_open):
            lettering[window] |= filled
        else:
            blank[window] |= patch
    body = fill_holes(outline)
    is_openwork = (body & (blank | ~outline)).sum() > OPENWORK * body.sum()
    is_package = body.sum() >= PACKAGE_SOLIDITY * convex_hull(body).sum() and not is_openwork
    beside_print, hull = dilate(lettering, STROKE * side), convex_hull(outline & (backdrop.contrast > RIPPLES))
    for window, patch in pieces(blank):
        radius, wall = _radius(patch), depth[window][patch].min()
        is_wide, is_open = radius >= STROKE * side, wall <= 2
        is_handle = is_wide and STROKE * side / 2 < wall < radius
        if is_handle or (not is_package and (is_open or not beside_print[window][patch].any())):
            holes[window] |= patch
        elif is_open:  # a highlight on a can's shoulder, with the margin that SAM leaves around everything
            holes[window] |= patch & ~hull[window]
        if is_wide and not is_openwork and (is_package or wall >= radius):
            guessed[window] |= patch
    # A slit narrows to less than a pixel, where it is only paler than its sides.
    sides = cv2.morphologyEx(backdrop.contrast, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
    tips = (backdrop.contrast < 0.35 * sides) & (sides > PRINT_CONTRAST) & dilate(holes, 8) & ~lettering
    return touching(tips | holes, holes), guessed


def _patches(outline: Mask, backdrop: Backdrop) -> Mask:
    """The flat patches of the backdrop's colour within `outline` that end abruptly, as a highlight does not."""
    contrast, patches = backdrop.contrast, np.zeros_like(outline)
    # The wider range takes in JPEG's ringing in a narrow hole, and the narrower parts a hole from a pale product.
    for colours in (contrast < RIPPLES, backdrop.bare):
        for window, patch in pieces(outline & colours, min_area=4):
            radius, own = _radius(patch), contrast[window]
            rim = dilate(patch, 3) & ~dilate(fill_holes(patch), 1.5) & outline[window]
            if not rim.any() or np.percentile(own[patch], 25) > backdrop.tolerance + 8 / radius:
                continue
            # Only at its foot may a hole pass into shadow. A small patch may match by chance, and needs more contrast.
            _, top, _, bottom = bounding_rect(patch)
            foot = bottom - (bottom - top) // 4
            on_edge = dilate(backdrop.edges[window], 3)
            fades = dilate(patch & (own > 2 * backdrop.tolerance), -2)[:foot].sum() > 0.01 * patch.sum()
            is_walled = not fades and (rim & ~(on_edge & (own > RIPPLES)))[:foot].sum() <= 0.15 * rim.sum()
            stands_out = np.median(own[rim]) > RIPPLES + PRINT_CONTRAST / radius
            if (is_walled and stands_out) or (radius > 12 and on_edge[rim].mean() > 0.97):
                patches[window] |= patch
    return patches


def with_labels(mask: Mask, backdrop: Backdrop) -> Mask:
    """Fills the gaps in which print floats: a label of the backdrop's colour. Its unseen edge is drawn straight."""
    body = without_specks(mask & (backdrop.contrast > PRINT_CONTRAST / 2), 0.1)
    if body.sum() < 0.5 * mask.sum():  # a pale product has no outline to go by
        return mask
    ink = (backdrop.contrast > PRINT_CONTRAST) & ~dilate(body, 3)
    labels, hull = np.zeros_like(mask), convex_hull(body)
    for window, gap in pieces(_gaps(body)):
        within = fill_holes(gap)
        marks = [
            mark.sum()
            for around, mark in pieces(ink[window], min_area=6, margin=0)
            if within[around][mark].all() and backdrop.edges[window][around][mark].mean() > 0.3
        ]
        is_printed = len(marks) >= 2 and sum(marks) > 0.02 * within.sum()
        if is_printed and _is_embedded(within, body[window]) and within.sum() < LARGEST_STICKER * hull.sum():
            labels[window] |= dilate(within, 4)
    bulge = touching(mask & ~hull, labels)
    return mask & ~(bulge & backdrop.bare) | labels & hull


def foreign_gaps(mask: Mask, image: Frame) -> Mask:
    """The gaps in a package's mask whose colours are nowhere around it: a sticker, and not the scene behind."""
    hull, stickers = convex_hull(mask), np.zeros_like(mask)
    if mask.sum() < (1 - LARGEST_STICKER) * hull.sum():
        return stickers
    is_rare = colour_shares(image, surroundings(hull)) < RARE
    for window, gap in pieces(_gaps(mask), min_area=0.005 * mask.sum()):
        if _is_embedded(gap, mask[window]) and is_rare[window][gap].mean() > 0.6:
            stickers[window] |= dilate(fill_holes(gap), 4)
    return stickers & hull


def continuation(mask: Mask, image: Frame) -> Mask:
    """What adjoins the mask in colours that are the product's and not the scene's: a handle that SAM left off."""
    own, beyond = colour_shares(image, mask), colour_shares(image, surroundings(convex_hull(mask)))
    return touching((own > 10 * beyond + RARE) | mask, mask) & ~dilate(mask, 0.02 * math.sqrt(mask.sum()))


def surroundings(mask: Mask) -> Mask:
    return dilate(mask, 0.4 * math.sqrt(mask.sum())) & ~dilate(mask, 3)


def colour_shares(image: Frame, region: Mask) -> Array:
    """Histogram backprojection: (H, W), for each pixel the share of `region` that has about its colour."""
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2Lab) + np.array([0, 8, 8])  # so that grey is in the middle of a bin
    bins = lab // (32, 16, 16) @ (17 * 17, 17, 1)
    return np.bincount(bins[region], minlength=bins.max() + 1)[bins] / max(region.sum(), 1)


def _gaps(mask: Mask) -> Mask:
    """The holes and notches of a mask, without the slivers between it and its convex hull."""
    return dilate(dilate(convex_hull(mask) & ~mask, -3), 3)


def _is_embedded(gap: Mask, mask: Mask) -> bool:
    """Whether the mask runs around most of a gap, as it does not around a shallow bay."""
    ring = dilate(gap, 6) & ~dilate(gap, 4)
    return bool(mask[ring].sum() > 0.55 * ring.sum())


def _is_glyph(patch: Mask, side: float) -> bool:
    """Whether a patch is made of thin strokes that turn, as a letter is and a long slit is not."""
    short, long = sorted(cv2.minAreaRect(np.argwhere(patch).astype(np.int32))[1])
    is_thin = _radius(patch) < STROKE * side and patch.sum() < 0.6 * convex_hull(patch).sum()
    return bool(is_thin and short > max(long / 4, 6))


def _radius(patch: Mask) -> float:
    """The radius of the largest disc in a patch."""
    return float(cv2.distanceTransform(np.pad(patch, 1).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5).max())
