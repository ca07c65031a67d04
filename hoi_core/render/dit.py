"""The paper's renderer: FLUX makes a key frame, and Wan carries it through chained windows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hoi_core.arrays import Frame
from hoi_core.layout.placement import Layout
from hoi_core.models.acceleration import onload
from hoi_core.models.conditioning import Conditioner, Tensors, Window
from hoi_core.models.denoisers import Denoiser
from hoi_core.models.flow import sample
from hoi_core.recipe import Recipe, Stage
from hoi_core.render.crew import SequenceParallelGroup
from hoi_core.render.steps import WindowTask
from hoi_core.render.windowed import Posed, WindowedRenderer


@dataclass
class DitRenderer(WindowedRenderer):
    conditioner: Conditioner
    denoisers: dict[Stage, Denoiser[Any]]
    seed: int = 0
    crew: SequenceParallelGroup | None = None

    @property
    def recipe(self) -> Recipe:
        return self.conditioner.recipe

    @property
    def makes_keyframes(self) -> bool:
        return self.recipe.use_keyframe

    def tell(self, step: WindowTask, window: Window, opener: Frame | None, layout: Layout) -> Tensors:
        if step.stage == "keyframe":
            return self.conditioner.keyframe(window, layout.product)
        return self.conditioner.video(window, opener)

    def paint(self, batch: Sequence[Posed]) -> Iterator[torch.Tensor]:
        given = {name: torch.cat([posed.given[name] for posed in batch]) for name in batch[0].given}
        stage, width = batch[0].step.stage, batch[0].step.view.size[0]
        for latents in self.generate(stage, given, [posed.seed for posed in batch]):
            pixels = self.conditioner.codecs[stage].decode(latents[None])[..., -width:]  # without a key frame's photo
            yield pixels.where(latents.isfinite().all(), torch.nan)  # a decoder's clamp would hide an infinity

    def generate(self, stage: Stage, given: Tensors, seeds: Sequence[int]) -> torch.Tensor:
        if stage == "video" and self.crew:
            return self.crew.sample(given, seeds)
        denoiser = self.denoisers[stage]
        with onload(denoiser.transformer, given["condition"].device):
            return sample(denoiser, given, seeds)
