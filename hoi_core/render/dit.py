"""The paper's renderer: FLUX makes a key frame, and Wan carries it through chained windows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from hoi_core.arrays import Frame
from hoi_core.layout.paste import anchor_colour, paste_back
from hoi_core.layout.plan import Layout
from hoi_core.models.codecs import GROUP
from hoi_core.models.conditioning import Conditioner, Tensors, Window, to_frames
from hoi_core.models.denoisers import Denoiser
from hoi_core.models.flow import sample
from hoi_core.recipe import Stage
from hoi_core.render.steps import Step, plan_steps
from hoi_core.store import seed_from


@dataclass(frozen=True)
class Posed:
    """A step with all that its DiT is told."""

    step: Step
    given: Tensors
    seed: int
    crops: Frame  # (F, h, w, 3) of the source, padded to 1+4k frames
    hole: torch.Tensor  # (F, h, w)

    @property
    def shape(self) -> tuple[object, ...]:
        """Steps of one shape can share a batch."""
        return (self.step.stage, *self.crops.shape)


@dataclass
class DitRenderer:
    conditioner: Conditioner
    denoisers: dict[Stage, Denoiser[Any]]
    seed: int = 0  # of `render`

    def render(self, frames: Iterator[Frame], span: range, layout: Layout) -> Iterator[Frame]:
        shared: list[Frame] = []
        result = None
        for step in plan_steps(span, layout.holes, self.conditioner.recipe.views):
            sources = list(islice(frames, len(step.made)))
            (patches,) = self.fill([self.pose(step, chain(shared, sources), result, layout, self.seed)])
            for index, source, patch in zip(step.made, sources, patches, strict=True):
                yield (result := paste_back(source, patch, step.view, layout.holes, index))
            shared = sources[-1:]

    def pose(self, step: Step, sources: Iterator[Frame], opener: Frame | None, layout: Layout, seed: int) -> Posed:
        """`opener` is a window's first frame, finished. It is encoded anew, since latents cannot be cropped."""
        count, view = len(step.frames), step.view
        order = [*range(count), *[count - 1] * (-(count - 1) % GROUP)]  # padded to 1+4k
        crops = np.stack([view.crop(source) for source in sources])[order]
        window = Window.seen(crops, [step.frames[position] for position in order], layout, view)
        if opener is None:
            given = self.conditioner.keyframe(window, layout.product)
        else:
            given = self.conditioner.video(window, view.crop(opener))
        return Posed(step, given, seed_from(seed, step.stage, step.frames.start), crops, window.hole[0, 0])

    def fill(self, batch: Sequence[Posed]) -> list[Frame]:
        """For each of one shape, the view (F, h, w, 3) of the frames that it makes."""
        given = {name: torch.cat([posed.given[name] for posed in batch]) for name in batch[0].given}
        stage, results = batch[0].step.stage, []
        for posed, latents in zip(batch, self.generate(stage, given, [posed.seed for posed in batch]), strict=True):
            step = posed.step
            if not latents.isfinite().all():
                raise FloatingPointError(f"the {stage} DiT gave non-finite latents at frame {step.frames.start}")
            canvas = to_frames(self.conditioner.codecs[stage].decode(latents[None]))
            patches = canvas[:, :, -step.view.size[0] :]  # a key frame has the photo on its left
            if self.conditioner.recipe.colour_anchor:
                patches = anchor_colour(patches, posed.crops, posed.hole.numpy())
            results.append(patches[step.made.start - step.frames.start : len(step.frames)])
        return results

    def generate(self, stage: Stage, given: Tensors, seeds: Sequence[int]) -> torch.Tensor:
        return sample(self.denoisers[stage], given, seeds)
