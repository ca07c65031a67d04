"""Held-out studio swaps, and what they show about a bundle."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import ClassVar

import numpy as np
from torch import Tensor

from hoi_core.arrays import Array, Frame
from hoi_core.bundle import Bundle
from hoi_core.inputs.prompts import PromptEmbedder, load_prompt
from hoi_core.layout.hole import plan_holes
from hoi_core.layout.placement import Layout, plan_swap
from hoi_core.layout.product import Product
from hoi_core.metrics.quality import psnr
from hoi_core.models.family import Tensors
from hoi_core.recipe import Paste, Recipe
from hoi_core.render.dit import KeyframeGenerator, VideoGenerator
from hoi_core.render.generator import SwapInputs
from hoi_core.render.plan import RenderPlan
from hoi_core.render.renderer import Renderer
from hoi_core.render.tasks import WindowTask
from hoi_core.render.worker import WindowWorker
from hoi_core.store import locate
from hoi_core.studio.products import make_object, make_product
from hoi_core.studio.scene import FPS, FilmedFrame, Scene
from hoi_core.tracking.boxes import fit_boxes
from hoi_core.tracking.grip import with_grips
from hoi_core.tracking.motion import texture_motion

HELD_OUT = 1_000_000  # seeds of scenes and products from here on are never trained on


class StudioSwap:
    """One scene, filmed with the old product and with the new."""

    def __init__(
        self, number: int, frames: int, width: int = 384, height: int = 288, turn: float | None = None
    ) -> None:
        self.scene = Scene(HELD_OUT + number, frames, width, height, turn=turn)
        self.old = Product(make_object(HELD_OUT + 3 * number))
        self.product, self.other = (Product(make_product(HELD_OUT + 3 * number + k)) for k in (1, 2))
        self.source, self.truth = list(self.scene.film(self.old)), list(self.scene.film(self.product))

    def inputs(self, recipe: Recipe) -> SwapInputs:
        return inputs_of(self.source, self.product, recipe)

    def truly_placed(self, inputs: SwapInputs, recipe: Recipe) -> SwapInputs:
        """`inputs` with the product's boxes taken from the truth, and the holes around those."""
        boxes, before = self.scene.outlines(self.product), inputs.layout.holes
        holes = plan_holes(inputs.boxes.cover, boxes, before.shape, recipe.hole, before.keep)
        return replace(inputs, layout=replace(inputs.layout, boxes=boxes, holes=holes))

    def holes(self, layout: Layout) -> Array:
        """The hole's weights on every frame, (F, H, W)."""
        return np.stack([layout.holes.weights(index, self.scene.view) for index in range(len(self.source))])


def inputs_of(film: list[FilmedFrame], product: Product, recipe: Recipe, cuts: Sequence[int] = ()) -> SwapInputs:
    """Lays out a swap from the film's masks alone, as for any video."""
    masks, hands = [filmed.product for filmed in film], [filmed.hand for filmed in film]
    motion = texture_motion((filmed.frame for filmed in film), masks) if recipe.placement.rigid else None
    boxes = with_grips(fit_boxes(masks, FPS, cuts, motion), masks, hands, FPS)
    layout = plan_swap(boxes, product, masks[0].shape, recipe, old=masks, hands=hands)
    return SwapInputs(lambda frames: (film[index].frame for index in frames), boxes, layout)


def render_frames(worker: WindowWorker, inputs: SwapInputs, seed: int = 0) -> Frame:
    """Walks a render plan, and returns its finished frames (F, H, W, 3) without encoding them."""
    results = []
    with tempfile.TemporaryDirectory() as folder:
        PromptEmbedder(cache := locate(folder), "cpu").embed(worker.renderer.prompts(inputs.description))
        plan = RenderPlan(worker.renderer, replace(inputs, embedded=partial(load_prompt, cache)), seed, cache)
        for task in plan.pending(plan.segments):
            if isinstance(task, WindowTask):
                worker.run([(plan, task)])
            else:
                results += [result for _, _, result in plan.compose(task.frames)]
    return np.stack(results)


@dataclass(frozen=True)
class SwapScores:
    """PSNR in dB against the true video: means over the swaps."""

    swaps: int
    frames: int
    hole: float
    hole_from_draft: float
    hole_without_dits: float  # the conditioning, finished in the same way
    product: float
    product_from_other_photo: float
    placed: float  # in the hole, with the product placed as in the truth: the layout's errors outweigh the DiTs'
    placed_on_grey: float  # the same for the decoded conditioning with a grey fill, unfinished


class _Undenoised:
    """Returns the conditioning in place of the DiT's answer."""

    label: ClassVar[str] = "the conditioning alone"

    def denoise(self, cond: Tensors, seeds: Sequence[int]) -> Tensor:
        return cond["condition"]


class _UndenoisedKeyframe(_Undenoised, KeyframeGenerator): ...


class _UndenoisedVideo(_Undenoised, VideoGenerator): ...


def without_dits(bundle: Bundle, recipe: Recipe) -> Renderer:
    """A renderer that does all that the bundle's does but denoise, to show what the DiTs add."""
    keyframes = _UndenoisedKeyframe(recipe, bundle) if recipe.use_keyframe else None
    return Renderer("no DiTs", _UndenoisedVideo(recipe, bundle), keyframes)


def score(bundle: Bundle, recipe: Recipe, device: str, swaps: int, frames: int = 17) -> SwapScores:
    """Scores a bundle on held-out swaps: against a draft, its own conditioning, and being shown another photo."""
    bare = recipe.model_copy(update={"hole": recipe.hole.model_copy(update={"fill": "grey"}), "paste": Paste()})
    renderers = (
        Renderer.of("bundle", recipe, bundle),
        Renderer.of("draft", recipe),
        without_dits(bundle, recipe),
        without_dits(bundle, bare),
    )
    dits, draft, no_dits, on_grey = (WindowWorker(renderer, device) for renderer in renderers)
    figures = []
    for number in range(swaps):
        swap = StudioSwap(number, frames)
        inputs, truth = swap.inputs(recipe), np.stack([filmed.frame for filmed in swap.truth])
        misled, placed = (
            replace(inputs, layout=replace(inputs.layout, product=swap.other)),
            swap.truly_placed(inputs, recipe),
        )
        in_hole, in_true_hole = (swap.holes(one.layout) > 0.5 for one in (inputs, placed))
        result, on_product = render_frames(dits, inputs), np.stack([filmed.product for filmed in swap.truth])
        comparisons = (
            (result, in_hole),
            (render_frames(draft, inputs), in_hole),
            (render_frames(no_dits, inputs), in_hole),
            (result, on_product),
            (render_frames(dits, misled), on_product),
            (render_frames(dits, placed), in_true_hole),
            (render_frames(on_grey, placed), in_true_hole),
        )
        figures.append([psnr(video, truth, where) for video, where in comparisons])
    return SwapScores(swaps, frames, *map(fmean, zip(*figures, strict=True)))
