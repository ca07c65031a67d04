"""Cuts a product out of its photo, or out of a tracked frame as a training pair's reference."""

import logging
import math

import cv2
import numpy as np
from PIL import Image

from hoi_core.arrays import Array, Boxes, Frame, Mask
from hoi_core.errors import InputError
from hoi_core.layout.geometry import BoxTrack, corners, side
from hoi_core.layout.product import Product
from hoi_core.media.mattes import image_levels, read_mask_image
from hoi_core.media.morphology import convex_hull, dilate, fill_holes, inpaint
from hoi_core.media.photo import full_size
from hoi_core.store import locate
from hoi_core.tables.rows import ProductRow
from hoi_core.tracking.alpha import has_clear_pixels, is_framed_photo, without_debris
from hoi_core.tracking.backdrop import Backdrop, fit_backdrop
from hoi_core.tracking.doubt import Doubts, backdrop_doubts, outline_doubts, scene_doubts
from hoi_core.tracking.gaps import RARE, colour_shares, continuation, foreign_gaps, surroundings
from hoi_core.tracking.packshot import matte, product_boxes, rough_outline, separate
from hoi_core.tracking.pieces import pieces
from hoi_core.tracking.sam import Prompt, Sam, bounding_rect, full_mask, stability, without_specks
from hoi_core.tracking.target import Box, check_box

log = logging.getLogger(__name__)

WORKING_SIDE = 1536  # larger photos are scaled down to this first
ADVICE = "give a product box, or a photo with transparency"
NO_OBJECT = f"found no object in the product photo: {ADVICE}"
FINGER_GAP = 0.4  # of the object's side: narrower notches in its mask are taken for fingers


def given_outline(photo: Image.Image, row: ProductRow) -> Product | None:
    """The product by the row's mask or the RGBA photo's own alpha; None if neither outlines it."""
    if row.box:
        check_box(row.box, full_size(photo), "product box", "photo")
    box, name = row.box and _reduced_box(row.box, photo), f"product photo {row.image}"
    if row.mask:
        photo, name = _masked(photo, row.mask), f"product mask {row.mask}"
    elif not has_clear_pixels(photo):
        return None
    elif is_framed_photo(photo) and not (box and _holds_all(box, photo)):
        if not box:
            advice = "if the whole picture is the product, give a product box around all of it"
            log.warning(
                "%s is transparent only around a picture, so the product is sought within that; %s", name, advice
            )
        return None
    photo = photo.crop(box) if box else photo
    if (cleaned := without_debris(photo)) is not photo:
        log.warning("%s has crumbs, haze or a shadow beside the product: they are left out", name)
    return Product(cleaned)


def _reduced_box(box: Box, photo: Image.Image) -> Box:
    x0, y0, x1, y1 = (edge * (photo.width / full_size(photo)[0]) for edge in box)
    return x0, y0, x1, y1


def _holds_all(box: Box, photo: Image.Image) -> bool:
    """Whether nearly all that is opaque lies within the box."""
    alpha = photo.getchannel("A")
    return sum(alpha.crop(box).histogram()[128:]) >= 0.98 * sum(alpha.histogram()[128:])


def _masked(photo: Image.Image, url: str) -> Image.Image:
    mask, name = read_mask_image(locate(url)), f"product mask {url}"
    if full_size(mask) != full_size(photo):
        raise InputError("{} is {}x{}, but its photo is {}x{}".format(name, *full_size(mask), *full_size(photo)))
    levels = image_levels(mask, name)
    if not levels.any():
        raise InputError(f"{name} is empty")
    masked = photo.copy()
    masked.putalpha(Image.fromarray(cv2.convertScaleAbs(levels, alpha=255 / int(levels.max()))))  # half bright too
    return masked


def cut_out(photo: Image.Image, sam: Sam, box: Box | None = None) -> Product:
    """Cuts out the object in `box`, or without one the main object, and warns if the result is doubtful."""
    image, box = _working_image(photo, box and _reduced_box(box, photo))
    backdrop = fit_backdrop(image)
    rgba, doubts = _cut_from_backdrop(image, backdrop, sam, box) if backdrop else _cut_from_scene(image, sam, box)
    doubt = round(math.hypot(*doubts.values()), 2)  # several small doubts add up
    if doubt > 1:
        log.warning("the product's cut-out is doubtful, since %s: %s", max(doubts, key=doubts.__getitem__), ADVICE)
    return Product(Image.fromarray(rgba), doubt)


def _cut_from_backdrop(image: Frame, backdrop: Backdrop, sam: Sam, box: Box | None) -> tuple[Array, Doubts]:
    if not (boxes := [box] if box else product_boxes(backdrop)):
        raise InputError(NO_OBJECT)
    outlines = [rough_outline(image, backdrop, sam, each) for each in boxes]
    best = int(np.argmax([fit for _, fit in outlines]))
    separation = separate(image, backdrop, outlines[best][0], boxes[0])
    if not dilate(mask := separation.mask, -1).any():
        raise InputError(NO_OBJECT)
    return matte(image, backdrop, mask), outline_doubts(image, mask, boxes[best]) | backdrop_doubts(separation)


def _cut_from_scene(image: Frame, sam: Sam, box: Box | None) -> tuple[Array, Doubts]:
    rough = None
    if not box:
        rough = _main_object(image, sam)
        box = bounding_rect(rough := rough | continuation(rough, image))
    mask = _clean_mask(sam.segment_rated(image, box, context=1.1)[0], image)  # a close crop shows small holes
    if not mask.any():
        raise InputError(NO_OBJECT)
    mask |= foreign_gaps(mask, image)
    fringe = 0.004 * np.sqrt(mask.sum())  # edge pixels are part background
    alpha = cv2.GaussianBlur(255 * dilate(mask, -1.5 * fringe).astype(np.uint8), (0, 0), max(fringe, 0.5))
    doubts = outline_doubts(image, mask, box) | scene_doubts(image, mask, mask if rough is None else rough)
    return np.dstack([image, alpha]), doubts


def _working_image(photo: Image.Image, box: Box | None) -> tuple[Frame, Box | None]:
    """The photo as SAM gets it, and `box` in that. A clear frame is cut off, since any colour may lie under it."""
    left, top, is_framed = 0, 0, has_clear_pixels(photo)
    if is_framed and (picture := photo.getchannel("A").point(lambda alpha: 255 if alpha >= 128 else 0).getbbox()):
        (left, top), photo = picture[:2], photo.crop(picture)
    scale = min(WORKING_SIDE / max(photo.size), 1)
    size = (max(round(photo.width * scale), 1), max(round(photo.height * scale), 1))
    image = np.asarray(photo.convert("RGB").resize(size, Image.Resampling.LANCZOS))
    if is_framed:
        image = inpaint(image, dilate(np.asarray(photo.getchannel("A").resize(size)) >= 128, -3))
    if not box:
        return image, None
    x0, y0, x1, y1 = (scale * (edge - origin) for edge, origin in zip(box, (left, top) * 2, strict=True))
    return image, (x0, y0, x1, y1)


def _main_object(image: Frame, sam: Sam) -> Mask:
    """The largest stable mask near the middle. Ground, sky and walls are known by touching the photo's border."""
    height, width = image.shape[:2]
    grid = np.linspace(0.2, 0.8, 6)
    points = [Prompt.point(x * width, y * height) for x in grid for y in grid]
    # A point finds a part of a many-coloured product more surely than the whole, and a box finds the whole.
    insets = (0.05, 0.15, 0.28)
    boxes = [Prompt.box(x * width, y * height, (1 - x) * width, (1 - y) * height) for x in insets for y in insets]
    found = [sam.propose(image, (0, 0, width, height), prompts) for prompts in (points, boxes)]
    logits = np.concatenate([np.concatenate(candidates) for candidates, _ in found])
    ious = np.concatenate([ious.ravel() for _, ious in found])
    masks = logits > 0  # (K, h, w)
    on_border = np.concatenate([masks[:, 0], masks[:, -1], masks[:, :, 0], masks[:, :, -1]], axis=1).mean(axis=1)
    offsets = np.linspace(-1, 1, masks.shape[1]) ** 2
    central_area = (masks * np.exp(-2 * (offsets[:, None] + offsets))).mean(axis=(1, 2))
    scores = ious**2 * stability(logits) * central_area * np.exp(-((on_border / 0.05) ** 2))
    mask = without_specks(full_mask(logits[scores.argmax()], (0, 0, width, height), image.shape), 0.1)
    if mask.mean() < 0.002:
        raise InputError(NO_OBJECT)
    return mask


def _clean_mask(mask: Mask, image: Frame) -> Mask:
    """Removes specks and fills small holes (labels and highlights), unless they have the colours of the scene."""
    mask = without_specks(mask)
    area, is_scene = mask.sum(), colour_shares(image, surroundings(mask)) > 10 * RARE
    for window, hole in pieces(fill_holes(mask) & ~mask):
        if hole.sum() < (0.001 if is_scene[window][hole].mean() > 0.7 else 0.015) * area:
            mask[window] |= hole
    return mask


def least_occluded_frame(boxes: BoxTrack, window: range) -> int:
    """The least occluded frame, from outside `window` unless those show much less of the object.

    It is of the same appearance, since what comes back may be another product.
    """
    frames = next(frames for frames in boxes.appearances if window.start in frames)
    ranks = boxes.visibility.copy()
    ranks[window.start : window.stop] *= 0.5
    return frames[int(ranks[frames].argmax())]


def cut_reference(frame: Frame, mask: Mask, box: Boxes) -> Product:
    """Cuts the object out upright, and inpaints finger-shaped gaps, which would leak where the fingers go."""
    radius = FINGER_GAP * float(side(box))
    pad = int(radius) + 2
    width, height = np.maximum(np.rint(box[2:4]), 2).astype(int).tolist()
    upright = np.array([(0, 0), (width, 0), (width, height)]) + pad
    warp = cv2.getAffineTransform((corners(box)[:3] - 0.5).astype(np.float32), (upright - 0.5).astype(np.float32))
    size = (width + 2 * pad, height + 2 * pad)
    colours = cv2.warpAffine(frame, warp, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    coverage = cv2.warpAffine(mask.astype(np.float32), warp, size)
    visible = coverage > 0.5 * coverage.max()
    outline = dilate(dilate(visible, radius), -radius) & convex_hull(visible) | visible
    if cv2.connectedComponents(dilate(visible, -0.05 * float(side(box))).astype(np.uint8))[0] > 2:
        outline = convex_hull(visible) | visible  # a whole hand parts it, and would leave a waist
    core = dilate(visible, -max(0.012 * float(side(box)), 1))  # edge pixels are part skin or background
    alpha = cv2.GaussianBlur(255 * outline.astype(np.uint8), (0, 0), 0.5)
    return Product(Image.fromarray(np.dstack([inpaint(colours, core if core.any() else visible), alpha])))
