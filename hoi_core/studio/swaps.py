"""Held-out studio swaps, and what they show about a bundle."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from torch import Tensor

from hoi_core.arrays import Array, Frame
from hoi_core.layout.placement import Layout, plan_swap
from hoi_core.layout.product import Product
from hoi_core.metrics.pixels import psnr
from hoi_core.models.conditioning import Tensors
from hoi_core.recipe import Recipe, Stage
from hoi_core.render.dit import DitRenderer
from hoi_core.render.swap import FrameRenderer, swap_frames
from hoi_core.studio.products import make_product
from hoi_core.studio.scene import FPS, Scene
from hoi_core.tracking.boxes import fit_boxes

HELD_OUT = 1_000_000  # seeds of scenes and products from here on are never trained on


class StudioSwap:
    """One scene, filmed with the old product and with the new."""

    def __init__(self, number: int, frames: int, width: int = 384, height: int = 288) -> None:
        self.scene = Scene(HELD_OUT + number, frames, width, height)
        self.old, self.product, self.other = (Product(make_product(HELD_OUT + 3 * number + k)) for k in range(3))
        self.source, self.truth = list(self.scene.film(self.old)), list(self.scene.film(self.product))

    def layout(self, recipe: Recipe) -> Layout:
        """From the source's masks alone, as for any video."""
        masks = [shot.product for shot in self.source]
        return plan_swap(fit_boxes(masks, FPS), self.product, self.source[0].frame.shape, recipe, old=masks)

    def holes(self, layout: Layout) -> Array:
        """(F, H, W)"""
        return np.stack([layout.holes.weights(index, self.scene.view) for index in range(len(self.source))])

    def render(self, layout: Layout, renderer: FrameRenderer) -> Frame:
        return np.stack(list(swap_frames((shot.frame for shot in self.source), layout, renderer)))


@dataclass(frozen=True)
class SwapScores:
    """PSNR in dB against the true video: means over the swaps."""

    swaps: int
    frames: int
    hole: float
    hole_from_condition: float
    product: float
    product_from_other_photo: float


class _DecodedCondition(DitRenderer):
    """What the DiTs are given with a grey fill, passed off as their answer: the floor that they must clear."""

    def generate(self, stage: Stage, given: Tensors, seeds: Sequence[int]) -> Tensor:
        return given["condition"]


def score(renderer: DitRenderer, swaps: int = 16, frames: int = 17) -> SwapScores:
    floor = _DecodedCondition(copy(renderer.conditioner), renderer.denoisers, renderer.seed)
    on_grey = renderer.recipe.hole.model_copy(update={"fill": "grey"})
    floor.conditioner.recipe = renderer.recipe.model_copy(update={"hole": on_grey})
    figures = []
    for number in range(swaps):
        swap = StudioSwap(number, frames)
        layout = swap.layout(renderer.recipe)
        truth, on_product = (
            np.stack([shot.frame for shot in swap.truth]),
            np.stack([shot.product for shot in swap.truth]),
        )
        in_hole, result = swap.holes(layout) > 0.5, swap.render(layout, renderer)
        misled = swap.render(
            replace(layout, product=swap.other), renderer
        )  # same boxes and hole: only the photo differs
        comparisons = (
            (result, in_hole),
            (swap.render(layout, floor), in_hole),
            (result, on_product),
            (misled, on_product),
        )
        figures.append([psnr(video, truth, where) for video, where in comparisons])
    return SwapScores(swaps, frames, *map(fmean, zip(*figures, strict=True)))
