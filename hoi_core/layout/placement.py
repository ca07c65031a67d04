"""The layout of a swap: from the old object's boxes to the product's boxes and the holes."""

from dataclasses import dataclass

import numpy as np

from hoi_core.arrays import Boxes, MaskSequence
from hoi_core.layout.geometry import BoxTrack, resized, side
from hoi_core.layout.hole import Holes, Keep, grow_to_aspect, plan_holes
from hoi_core.layout.product import Product
from hoi_core.recipe import Recipe


@dataclass(frozen=True)
class Layout:
    product: Product
    boxes: Boxes  # (N, 5) where the product goes
    holes: Holes
    appearances: list[range]  # each is rendered by itself, from a key frame of its own
    old: MaskSequence | None = None  # the old object; without it, finishing keeps none of the source


def with_aspect(boxes: Boxes, aspect: float) -> Boxes:
    """Boxes of the same area whose width over height is `aspect`."""
    return resized(boxes, side(boxes)[:, None] * np.array([aspect, 1]) / np.sqrt(aspect))


def place(smoothed: Boxes, aspect: float, recipe: Recipe, scale: float = 1, rotate: float = 0) -> Boxes:
    """The product's boxes. `rotate` is in degrees, clockwise."""
    boxes = with_aspect(smoothed, aspect)
    if recipe.placement.size == "hole":
        boxes = grow_to_aspect(smoothed, boxes)  # the box inscribed in the paper's ellipse
    boxes[:, 2:4] *= scale
    if not recipe.placement.turn:
        boxes[:, 4] *= 0  # frames without the object stay NaN
    boxes[:, 4] += np.radians(rotate)
    return boxes


def plan_swap(
    track: BoxTrack,
    product: Product,
    shape: tuple[int, ...],
    recipe: Recipe,
    scale: float = 1,
    rotate: float = 0,
    keep: Keep | None = None,
    old: MaskSequence | None = None,
) -> Layout:
    boxes = place(track.smoothed, product.aspect, recipe, scale, rotate)
    return Layout(product, boxes, plan_holes(track.cover, boxes, shape, recipe.hole, keep), track.appearances, old)
