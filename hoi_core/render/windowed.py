"""What the renderers that denoise share: a view at a time, in windows that each open with the last one's end."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import torch

from hoi_core.arrays import Frame
from hoi_core.layout.paste import anchor_colour
from hoi_core.layout.placement import Layout
from hoi_core.models.autoencoder import GROUP
from hoi_core.models.conditioning import Tensors, Window, to_frames
from hoi_core.recipe import Recipe
from hoi_core.render.finish import finish
from hoi_core.render.steps import WindowTask, plan_steps
from hoi_core.store import seed_from


@dataclass(frozen=True)
class Posed:
    """A step with all that its model is told."""

    step: WindowTask
    given: Tensors
    seed: int
    crops: Frame  # (F, h, w, 3) of the source, padded to 1+4k frames
    hole: torch.Tensor  # (F, h, w)

    @property
    def shape(self) -> tuple[object, ...]:
        """Steps of one shape can share a batch."""
        return (self.step.stage, *self.crops.shape)


class WindowedRenderer(ABC):
    seed: int = 0  # of `render`

    @property
    @abstractmethod
    def recipe(self) -> Recipe: ...

    @property
    @abstractmethod
    def makes_keyframes(self) -> bool: ...

    @abstractmethod
    def tell(self, step: WindowTask, window: Window, opener: Frame | None, layout: Layout) -> Tensors:
        """`opener` (h, w, 3) is a chained window's first frame."""

    @abstractmethod
    def paint(self, batch: Sequence[Posed]) -> Iterator[torch.Tensor]:
        """For each, the pixels (1, 3, F, h, w) of its whole view."""

    def render(self, frames: Iterator[Frame], span: range, layout: Layout) -> Iterator[Frame]:
        shared: list[Frame] = []
        result = None
        for step in plan_steps(span, layout.holes, self.recipe.views, self.makes_keyframes):
            sources = list(islice(frames, len(step.made)))
            seen = self.look(step, chain(shared, sources), layout)
            (patches,) = self.fill([self.pose(step, seen, result, layout, self.seed)])
            for index, source, patch in zip(step.made, sources, patches, strict=True):
                yield (result := finish(source, patch, step.view, layout, index, self.recipe.paste))
            shared = sources[-1:]

    def look(self, step: WindowTask, sources: Iterator[Frame], layout: Layout) -> tuple[Frame, Window]:
        """The CPU's part of a step, which does not depend on the step before."""
        count, view = len(step.frames), step.view
        order = [*range(count), *[count - 1] * (-(count - 1) % GROUP)]  # padded to 1+4k
        crops = np.stack([view.crop(source) for source in sources])[order]
        return crops, Window.seen(crops, [step.frames[position] for position in order], layout, view, self.recipe.hole)

    def pose(
        self, step: WindowTask, seen: tuple[Frame, Window], opener: Frame | None, layout: Layout, seed: int
    ) -> Posed:
        """`opener` is a window's first frame, finished. It is encoded anew, since latents cannot be cropped."""
        crops, window = seen
        given = self.tell(step, window, None if opener is None else step.view.crop(opener), layout)
        return Posed(step, given, seed_from(seed, step.stage, step.frames.start), crops, window.hole[0, 0])

    def fill(self, batch: Sequence[Posed]) -> list[Frame]:
        """For each of one shape, the view (F, h, w, 3) of the frames that it makes."""
        results = []
        for posed, pixels in zip(batch, self.paint(batch), strict=True):
            step = posed.step
            if not pixels.isfinite().all():
                raise FloatingPointError(f"the {step.stage} DiT gave non-finite values at frame {step.frames.start}")
            patches = to_frames(pixels)
            if self.recipe.colour_anchor:
                patches = anchor_colour(patches, posed.crops, posed.hole.numpy())
            results.append(patches[step.is_chained : len(step.frames)])
        return results
