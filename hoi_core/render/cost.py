"""The FLOPs that the DiTs spend on a swap, from its own windows and views."""

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from hoi_core.arrays import Array
from hoi_core.layout.hole import plan_holes
from hoi_core.layout.plan import place
from hoi_core.layout.view import chain_windows, plan_buckets
from hoi_core.models.architecture import Config, blank_prompts, build_empty, config_of, sample_shapes, token_count
from hoi_core.models.codecs import GROUP
from hoi_core.models.denoisers import make_denoiser
from hoi_core.recipe import STAGES, Recipe, Stage
from hoi_core.render.model import Model
from hoi_core.render.prepared import Survey

TRACED = ((64, 64), (256, 256), (512, 512))  # a DiT's cost is quadratic in its tokens, so three sizes give all others


class Flops:
    def __init__(self, model: Model) -> None:
        assert model.bundle
        recipe = self._recipe = model.recipe
        self._tokens: dict[Stage, dict[tuple[int, int], int]] = {}
        self._curves: dict[Stage, Array] = {}
        for stage in STAGES:
            config, sampling = config_of(stage, recipe, model.bundle.folder / stage), recipe.model_of(stage).sampling
            sizes = {size: token_count(stage, recipe, config, size) for size in (*TRACED, *recipe.views.buckets)}
            passes = sampling.steps * (2 if sampling.guidance > 1 else 1)
            traced = [passes * forward_flops(stage, recipe, config, size) for size in TRACED]
            self._tokens[stage], self._curves[stage] = sizes, np.polyfit([sizes[size] for size in TRACED], traced, 2)

    def of_swap(self, survey: Survey, aspect: float, scale: float, rotate: float) -> float:
        boxes, views, total = survey.boxes, self._recipe.views, 0.0
        placed = place(boxes.steady, aspect, self._recipe, scale, rotate)
        bounds = plan_holes(boxes.cover, placed, survey.shape, self._recipe.hole).bounds
        for frames in boxes.appearances:
            windows = chain_windows(frames, views.window)
            total += self._of_windows(windows, plan_buckets(bounds, windows, survey.shape, views).tolist())
        return total

    def at_most(self, frames: int) -> float:
        """One appearance from the first frame to the last, in the largest bucket."""
        windows = chain_windows(range(frames), self._recipe.views.window)
        largest = max(self._recipe.views.buckets, key=self._tokens["video"].__getitem__)
        return self._of_windows(windows, [list(largest)] * len(windows))

    def _of_windows(self, windows: list[range], buckets: list[list[int]]) -> float:
        tokens = np.array([self._tokens["video"][width, height] for width, height in buckets], float)
        tokens[-1] *= (1 + -(-(len(windows[-1]) - 1) // GROUP)) / (1 + self._recipe.views.window // GROUP)
        video = np.polyval(self._curves["video"], tokens).sum() if len(windows[0]) > 1 else 0
        return float(
            video + np.polyval(self._curves["keyframe"], self._tokens["keyframe"][buckets[0][0], buckets[0][1]])
        )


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
