"""Cuts a product from a plain backdrop: SAM says roughly where it is, and the pixels say exactly."""

from dataclasses import dataclass

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame, Mask
from hoi_core.media.morphology import convex_hull, dilate, fill_holes
from hoi_core.tracking.alpha import SECOND_OBJECT
from hoi_core.tracking.backdrop import Backdrop
from hoi_core.tracking.gaps import RIPPLES, find_holes, with_labels
from hoi_core.tracking.pieces import pieces, touching
from hoi_core.tracking.rects import box_iou, grown
from hoi_core.tracking.sam import Sam, bounding_rect, without_specks
from hoi_core.tracking.target import Box

SAM_ERROR = 0.015  # of the product's longer side
CLEAR_CONTRAST = 40  # levels
PALE_SHARE, PALE_GAIN = 0.2, 3  # a product with less that is solid is shown to SAM with this much more contrast
FOOT = 0.08  # of the product's height
SOFTEST_PART = 0.25  # of its outline: more of a shadow's or a reflection's lies on no edge


@dataclass(frozen=True, eq=False)
class Separation:
    """A product's mask on a plain backdrop, and where it may be wrong."""

    mask: Mask
    guessed: Mask  # patches that could be holes or white print
    left_out: Mask  # what stands out from the backdrop beside the product


def product_boxes(backdrop: Backdrop) -> list[Box]:
    """The box of what stands on the backdrop, if anything does, and a smaller one if that may hold a mirror image.

    Small things that lie apart, such as a watermark, are left out.
    """
    marks = without_specks(backdrop.edges & dilate(~backdrop.bare, 1), 0.003)
    groups = list(pieces(dilate(marks, 0.012 * max(marks.shape))))
    spans, product = [int(convex_hull(group).sum()) for _, group in groups], np.zeros_like(marks)
    for (window, group), span in zip(groups, spans, strict=True):
        if span >= SECOND_OBJECT * max(spans):
            product[window] |= group
    if not product.any():
        return []
    whole = bounding_rect(product & marks)
    solid = backdrop.solid & convex_hull(product)
    if not solid.any():
        return [whole]
    # A reflection or a hard shadow has edges too, but is fainter than the product, and never above it.
    strength = cv2.GaussianBlur(backdrop.contrast * solid, (0, 0), 0.005 * max(marks.shape))
    x0, _, x1, y1 = bounding_rect(strength >= 0.6 * np.median(strength[solid]))
    strong = x0, whole[1], x1, y1
    return [whole, strong] if box_iou(whole, strong) < 0.85 else [whole]


def rough_outline(image: Frame, backdrop: Backdrop, sam: Sam, box: Box) -> tuple[Mask, float]:
    """SAM's mask for `box`, and its fit. SAM gets a margin of backdrop, or it may take that for the object."""
    x0, y0, x1, y1 = (max(round(edge), 0) for edge in box)
    colour = backdrop.colour
    if backdrop.solid[y0:y1, x0:x1].sum() < PALE_SHARE * (~backdrop.bare[y0:y1, x0:x1]).sum():
        grey = np.clip(colour, 60, 200)
        image, colour = (grey + PALE_GAIN * (image - colour)).clip(0, 255).astype(np.uint8), grey
    pad = max(image.shape) // 6
    padded = np.pad(np.rint(colour).astype(np.uint8), ((pad, pad), (pad, pad), (0, 0)), "edge")
    padded[pad:-pad, pad:-pad] = image
    mask, fit = sam.segment_rated(padded, (x0 + pad, y0 + pad, x1 + pad, y1 + pad))
    return mask[pad:-pad, pad:-pad], fit


def separate(image: Frame, backdrop: Backdrop, outline: Mask, box: Box) -> Separation:
    """Corrects SAM's `outline` of the product in `box`: opens holes, adds lost parts, and snaps it to the edges."""
    reach = max(SAM_ERROR * max(box[2] - box[0], box[3] - box[1]), 2)
    x0, y0, x1, y1 = (max(round(edge), 0) for edge in grown(box, 0.03))
    in_box = np.zeros_like(outline)
    in_box[y0:y1, x0:x1] = True
    outline = outline.copy()
    for window, gap in pieces(fill_holes(outline) & ~outline):
        outline[window] |= gap & (gap.sum() < reach**2)  # SAM's pinholes; real ones are opened again
    holes, guessed = find_holes(outline, backdrop)
    holes |= _shaded(backdrop.floor & outline, holes & backdrop.bare)
    mask = _snap(image, backdrop, outline, _parts(backdrop, outline, in_box, reach), holes, reach)
    mask = with_labels(mask, backdrop)
    mask = touching(mask, without_specks(dilate(mask, 2), 0.01))
    in_box[bounding_rect(mask)[3] :] = False  # a reflection is rightly left out
    return Separation(mask, touching(holes | guessed, guessed), backdrop.solid & in_box & ~dilate(mask, reach))


def _snap(image: Frame, backdrop: Backdrop, outline: Mask, parts: Mask, holes: Mask, reach: float) -> Mask:
    """Marks what is surely product and surely backdrop, and leaves the band between them to a watershed."""
    contrast, bare = backdrop.contrast, backdrop.bare
    ground = dilate(touching(dilate(backdrop.floor, -2), bare & ~outline), 2)  # the backdrop with its shadows
    pale = ~bare & (contrast < RIPPLES) & ~dilate(contrast > 1.5 * CLEAR_CONTRAST, 8)  # and not JPEG's ringing
    near = dilate(outline, reach)
    near[_foot(outline) :] = False
    parts = parts | _rims(pale & ~outline & ~ground, near)
    # Between a pale product and its shadow the strongest edge may be any, and SAM knows better.
    is_solid_near = cv2.GaussianBlur(backdrop.solid.astype(np.float32), (0, 0), reach) > 0.2
    is_murky = ~is_solid_near & ~dilate(bare | holes, 3)

    inside = dilate(outline, -reach) & ~dilate(holes, reach)
    inside |= dilate(outline & (pale | is_murky), -1) | dilate(outline & ~ground & (contrast > RIPPLES / 2), -1.5)
    inside |= outline & backdrop.solid & _is_ridge(contrast)
    outside = ~dilate(outline | parts, reach) | ~outline & (bare | is_murky & ~backdrop.solid)
    outside |= backdrop.floor & ~dilate(outline | parts, reach / 3)
    mask = _watershed(image, (inside | parts) & ~holes, (outside | holes) & ~parts)
    nicks = dilate(dilate(mask, reach), -reach) & outline & ~dilate(holes | bare, 1.5) & (contrast > RIPPLES)
    return mask | nicks


def _shaded(floor: Mask, holes: Mask) -> Mask:
    """The holes, with the shadow into which they pass with no edge between. A crack in an edge is no way in."""
    shaded = np.zeros_like(holes)
    for window, patch in pieces(dilate(floor, -2)):
        if holes[window][patch].mean() > 0.3:
            shaded[window] |= patch
    return dilate(shaded, 2)


def _parts(backdrop: Backdrop, outline: Mask, in_box: Mask, reach: float) -> Mask:
    """What SAM missed: thin or unlike parts, which have edges all round as no shadow has."""
    contrast = backdrop.contrast.astype(np.float32)
    width = 2 * round(reach) + 1
    thin = cv2.morphologyEx(contrast, cv2.MORPH_TOPHAT, np.ones((width, width), np.uint8)) > CLEAR_CONTRAST / 2
    distinct = (backdrop.solid | thin & dilate(backdrop.edges, 1)) & _is_ridge(contrast)
    parts, foot = np.zeros_like(outline), _foot(outline)
    for window, part in pieces(distinct & ~outline, min_area=reach**2 / 4):
        free_edge = part & ~dilate(part, -1) & ~dilate(outline[window], 4)
        is_soft = (free_edge & ~dilate(backdrop.edges[window], 2)).sum() > SOFTEST_PART * free_edge.sum()
        protrudes = (part & ~dilate(outline[window], reach)).any()
        is_solid = backdrop.solid[window][part].mean() > 0.5
        is_at_foot = window[0].start + part.any(axis=1).argmax() > foot
        is_part = (protrudes and is_solid) if is_at_foot else (protrudes or is_solid)
        if is_part and not is_soft and in_box[window][part].mean() > 0.9:
            parts[window] |= part
    return parts


def _rims(enclosed: Mask, near: Mask) -> Mask:
    """The `enclosed` patches that lie `near` SAM's outline, which is rough on white."""
    rims = np.zeros_like(near)
    for window, patch in pieces(enclosed, min_area=8):
        if near[window][patch].mean() > 0.9:
            rims[window] |= patch
    return rims


def _foot(outline: Mask) -> int:
    """The row below which a faint patch beside the product is its shadow."""
    _, top, _, bottom = bounding_rect(outline)
    return round(bottom - FOOT * (bottom - top))


def _is_ridge(contrast: Array) -> Mask:
    """Marks what is more product than backdrop, which the blurred outer half of an edge is not."""
    return contrast >= 0.5 * cv2.dilate(contrast, np.ones((5, 5), np.uint8))


def _watershed(image: Frame, inside: Mask, outside: Mask) -> Mask:
    """Grows both regions until they meet at the strongest edge between them."""
    markers = np.pad(np.where(inside, 2, outside.astype(np.int32)), 1).astype(np.int32)
    labels = cv2.watershed(np.pad(image, ((1, 1), (1, 1), (0, 0)), "edge"), markers)[1:-1, 1:-1]
    votes = cv2.GaussianBlur(np.select([labels == 2, labels == 1], [1.0, -1.0]), (0, 0), 1)
    return inside | (votes > 0) & ~outside


def matte(image: Frame, backdrop: Backdrop, mask: Mask) -> Array:
    """(H, W, 4) RGBA. Pixels on the outline are unmixed from the backdrop, which would show as a pale fringe."""
    contrast = backdrop.contrast
    own = cv2.dilate(contrast * mask, np.ones((5, 5), np.uint8))
    is_mixed = ~dilate(mask, -2) & (own > CLEAR_CONTRAST)
    cover = np.where(is_mixed, np.minimum(contrast / np.maximum(0.85 * own, 1), 1), 1)
    colours = backdrop.colour + (image - backdrop.colour) / np.maximum(cover, 0.1)[..., None]
    soft = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 0.7)
    alpha = np.minimum(cover, np.where(is_mixed, 2 * soft, 1.5 * soft - 0.5))
    return np.rint(np.dstack([colours, 255 * alpha])).clip(0, 255).astype(np.uint8)
