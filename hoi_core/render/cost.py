"""The FLOPs that the DiTs spend on a swap, from its own windows and views."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from hoi_core.arrays import Array
from hoi_core.inputs.cache import TrackSummary
from hoi_core.layout.hole import plan_holes
from hoi_core.layout.placement import place
from hoi_core.layout.view import chain_windows, plan_buckets
from hoi_core.models.architecture import Config, blank_prompts, build_empty, config_of, sample_shapes, token_count
from hoi_core.models.autoencoder import GROUP
from hoi_core.models.denoisers import make_denoiser
from hoi_core.recipe import STAGES, Recipe, Sampling, Stage, Vace
from hoi_core.render.renderer import Renderer
from hoi_core.render.vace import vace_flops, vace_tokens

Size = tuple[int, int]
TRACED = ((64, 64), (256, 256), (512, 512))  # a DiT's cost is quadratic in its tokens, so three sizes give all others


class Flops:
    def __init__(self, model: Renderer) -> None:
        recipe, self._with_keyframe = model.recipe, model.makes_keyframes
        self._recipe = recipe
        self._tokens: dict[Stage, dict[tuple[int, int], int]] = {}
        self._curves: dict[Stage, Array] = {}
        if not model.bundle:
            self._fit("video", recipe.vace, partial(vace_tokens, recipe), partial(vace_flops, recipe))
            return
        for stage in STAGES:
            known = (stage, recipe, config_of(stage, recipe, model.bundle.folder / stage))
            self._fit(
                stage, recipe.model_of(stage).sampling, partial(token_count, *known), partial(forward_flops, *known)
            )

    def _fit(
        self, stage: Stage, sampling: Sampling | Vace, tokens: Callable[[Size], int], flops: Callable[[Size], float]
    ) -> None:
        passes = sampling.steps * (2 if sampling.guidance > 1 else 1)
        self._tokens[stage] = {size: tokens(size) for size in self._recipe.views.buckets}
        self._curves[stage] = np.polyfit([*map(tokens, TRACED)], [passes * flops(size) for size in TRACED], 2)

    def of_swap(self, summary: TrackSummary, aspect: float, scale: float, rotate: float) -> float:
        boxes, views, total = summary.boxes, self._recipe.views, 0.0
        placed = place(boxes.smoothed, aspect, self._recipe, scale, rotate)
        bounds = plan_holes(boxes.cover, placed, summary.shape, self._recipe.hole).bounds
        for frames in boxes.appearances:
            windows = chain_windows(frames, views.window)
            total += self._of_windows(windows, plan_buckets(bounds, windows, summary.shape, views).tolist())
        return total

    def at_most(self, frames: int) -> float:
        """One appearance from the first frame to the last, in the largest bucket."""
        windows = chain_windows(range(frames), self._recipe.views.window)
        largest = max(self._recipe.views.buckets, key=self._tokens["video"].__getitem__)
        return self._of_windows(windows, [list(largest)] * len(windows))

    def _of_windows(self, windows: list[range], buckets: list[list[int]]) -> float:
        tokens = np.array([self._tokens["video"][width, height] for width, height in buckets], float)
        tokens[-1] *= (1 + -(-(len(windows[-1]) - 1) // GROUP)) / (1 + self._recipe.views.window // GROUP)
        video = float(np.polyval(self._curves["video"], tokens).sum())
        if not self._with_keyframe:
            return video
        keyframe = np.polyval(self._curves["keyframe"], self._tokens["keyframe"][buckets[0][0], buckets[0][1]])
        return video * (len(windows[0]) > 1) + float(keyframe)


def forward_flops(stage: Stage, recipe: Recipe, config: Config, bucket: tuple[int, int]) -> float:
    """One pass over a whole window, on the meta device."""
    transformer = build_empty(stage, config).to("meta").float()
    denoiser = make_denoiser(stage, recipe, transformer, blank_prompts(stage, recipe, config), torch.float32)
    shapes = sample_shapes(stage, recipe, config, bucket)
    given = {name: torch.zeros(1, *shape, device="meta") for name, shape in shapes.items()}
    one = torch.ones(1, device="meta")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        denoiser(given.pop("latents"), one, given, negative=one < 0)
    return float(counter.get_total_flops())
