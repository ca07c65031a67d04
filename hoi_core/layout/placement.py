"""The layout of a swap: from the old object's boxes to the product's boxes and the holes."""

from dataclasses import dataclass, replace

import numpy as np

from hoi_core.arrays import Array, Boxes, MaskSequence
from hoi_core.layout.adjustment import Adjustment
from hoi_core.layout.body import FEATURES, MOUTH, clearance, face_discs, true_heights
from hoi_core.layout.geometry import BoxTrack, resized, rotate_points, side
from hoi_core.layout.hole import Holes, Keep, grow_to_aspect, plan_holes
from hoi_core.layout.product import Product
from hoi_core.recipe import Recipe

UNLIKE = 0.3  # log of a ratio of sides, from which the product counts as another shape than the old object
SHRINK, SHRINK_STEPS = 0.93, 9  # to about half
BRIEF = 0.03  # of an appearance's frames
UNADJUSTED = Adjustment()


@dataclass(frozen=True)
class Layout:
    product: Product
    boxes: Boxes  # (N, 5) where the product goes
    holes: Holes
    appearances: list[range]  # each is rendered by itself, from a key frame of its own
    old: MaskSequence | None = None  # the old object; without it, finishing keeps none of the source
    hands: MaskSequence | None = None  # those on the old object, which stay in front of the product
    mouths: Array | None = None  # (N, 3) x, y, radius


def with_aspect(boxes: Boxes, aspect: float) -> Boxes:
    """Boxes of the same area whose width over height is `aspect`."""
    return resized(boxes, side(boxes)[:, None] * np.array([aspect, 1]) / np.sqrt(aspect))


def centred_boxes(old: Boxes, aspect: float, recipe: Recipe, rotate: float = 0) -> Boxes:
    """The product's boxes, sized by the old object's and centred on them. `rotate` is in degrees, clockwise."""
    boxes = with_aspect(old, aspect)
    if recipe.placement.size == "hole":
        boxes = grow_to_aspect(old, boxes)  # the box inscribed in the paper's ellipse
    if not recipe.placement.turn:
        boxes[:, 4] *= 0  # frames without the object stay NaN
    boxes[:, 4] += np.radians(rotate)
    return boxes


def place(track: BoxTrack, faces: Array, aspect: float, recipe: Recipe, adjustment: Adjustment = UNADJUSTED) -> Boxes:
    """The product's boxes: sized, put in the grip, moved off the face, and then shifted as the user asks."""
    boxes = centred_boxes(track.smoothed, aspect, recipe, rotate=adjustment.rotate)
    grips = track.grips if recipe.placement.grip else None
    # The product may come as near to each as the old object did, so that a presenter can drink.
    discs = [face_discs(track.smoothed, faces, part) for part in (FEATURES, MOUTH) if recipe.placement.avoid_mouth]
    obstacles = [(disc, np.minimum(clearance(track.cover, disc), 1)) for disc in discs]

    def positioned(sizes: Array) -> Boxes:
        placed = resized(boxes, sizes)
        if grips is not None:
            placed[:, :2] = _in_the_grip(placed, track.smoothed, grips)
        for disc, wanted in obstacles:
            placed[:, :2] = _slid_off(placed, disc, wanted, grips)
        return placed

    if adjustment.height_cm:
        sizes = true_heights(track, faces, adjustment.height_cm, adjustment.object_height_cm)[:, None] * (aspect, 1)
    else:  # its size is only a guess, so it gives way where sliding is not enough
        sizes = boxes[:, 2:4].copy()
        for _ in range(SHRINK_STEPS):
            placed = positioned(sizes)
            is_on_face = np.zeros(len(sizes), bool)
            for disc, wanted in obstacles:
                is_on_face |= clearance(placed, disc) < 0.9 * wanted
            if not (too_large := [frames for frames in track.appearances if is_on_face[frames].mean() > BRIEF]):
                break
            sizes[np.concatenate(too_large)] *= SHRINK
    boxes = positioned(adjustment.scale * sizes)
    if adjustment.shift:
        boxes[:, :2] += rotate_points(boxes[:, 2:4] * adjustment.shift, boxes[:, 4])
    return boxes


def _in_the_grip(boxes: Boxes, old: Boxes, grips: Array) -> Array:
    """(N, 2) centres at which the hand holds the product as it held the old object: by its foot, say, or its side."""
    held_at = rotate_points(
        rotate_points(grips[:, :2] - old[:, :2], -old[:, 4]) / (old[:, 2:4] / 2), old[:, 4] - boxes[:, 4]
    )
    # Another shape may have nothing in its box's corners, so it is held within its ellipse.
    unlike = (np.abs(np.log(boxes[:, 2:4] / old[:, 2:4])).max(axis=1, keepdims=True) / UNLIKE).clip(0, 1)
    held_at += unlike * (held_at / np.maximum(np.linalg.norm(held_at, axis=1, keepdims=True), 1) - held_at)
    centres = grips[:, :2] - rotate_points(held_at * boxes[:, 2:4] / 2, boxes[:, 4])
    return np.where(np.isnan(centres), boxes[:, :2], centres)


def _slid_off(boxes: Boxes, discs: Array, wanted: Array, grips: Array | None) -> Array:
    """(N, 2) centres slid straight away from the discs to the `wanted` clearance, as far as the hand still holds on."""
    now = np.maximum(clearance(boxes, discs), 0.05)
    slide = rotate_points((boxes[:, :2] - discs[:, :2]) * np.maximum(wanted / now - 1, 0)[:, None], -boxes[:, 4])
    if grips is not None:
        held_at, reach = np.nan_to_num(rotate_points(grips[:, :2] - boxes[:, :2], -boxes[:, 4])), 0.4 * boxes[:, 2:4]
        slide = slide.clip(np.minimum(held_at - reach, 0), np.maximum(held_at + reach, 0))
    return boxes[:, :2] + np.nan_to_num(rotate_points(slide, boxes[:, 4]))


def plan_swap(
    track: BoxTrack,
    product: Product,
    shape: tuple[int, ...],
    recipe: Recipe,
    adjustment: Adjustment = UNADJUSTED,
    keep: Keep | None = None,
    old: MaskSequence | None = None,
    hands: MaskSequence | None = None,
) -> Layout:
    """`keep` has every face, whether or not the recipe's hole leaves them alone."""
    keep = keep or Keep(np.zeros((len(track.smoothed), 0, 4)))
    boxes = place(track, keep.faces, product.aspect, recipe, adjustment)
    kept = replace(keep, faces=keep.faces if recipe.hole.keep_faces else keep.faces[:, :0], hands=hands, held=old)
    holes = plan_holes(track.cover, boxes, shape, recipe.hole, kept)
    return Layout(product, boxes, holes, track.appearances, old, hands, face_discs(boxes, keep.faces, MOUTH))
