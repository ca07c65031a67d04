"""The paper's renderer: FLUX makes a key frame, and Wan carries it through chained windows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from hoi_core.arrays import Frame
from hoi_core.layout.paste import anchor_colour, paste_back
from hoi_core.layout.plan import Layout
from hoi_core.layout.view import View, chain_windows, plan_views
from hoi_core.models.codecs import GROUP
from hoi_core.models.conditioning import Conditioner, Tensors, Window, to_frames
from hoi_core.models.denoisers import Denoiser
from hoi_core.models.flow import sample
from hoi_core.recipe import Stage
from hoi_core.store import seed_from


@dataclass
class DitRenderer:
    conditioner: Conditioner
    denoisers: dict[Stage, Denoiser[Any]]
    seed: int

    def render(self, frames: Iterator[Frame], span: range, layout: Layout) -> Iterator[Frame]:
        settings = self.conditioner.recipe.views
        windows = chain_windows(span, settings.window)
        views = plan_views(layout.holes.bounds(), windows, layout.holes.shape, settings)
        source = next(frames)
        result = self._key_frame(source, span.start, layout, views[0])
        yield result
        for window, view in zip(windows, views, strict=True):
            if len(window) == 1:
                return
            sources = [source, *islice(frames, len(window) - 1)]
            patches = self._window(sources, result, window, layout, view)
            for index, source, patch in zip(window[1:], sources[1:], patches[1:], strict=False):
                result = paste_back(source, patch, view, layout.holes, index)
                yield result

    def generate(self, stage: Stage, given: Tensors, first_frame: int) -> Frame:
        latents = sample(self.denoisers[stage], given, seed_from(self.seed, stage, first_frame))
        if not latents.isfinite().all():
            raise FloatingPointError(f"the {stage} DiT gave non-finite latents at frame {first_frame}")
        return to_frames(self.conditioner.codecs[stage].decode(latents))

    def _key_frame(self, source: Frame, index: int, layout: Layout, view: View) -> Frame:
        crops = view.crop(source)[None]
        window = Window.seen(crops, [index], layout, view)
        canvas = self.generate("keyframe", self.conditioner.keyframe(window, layout.product), index)
        patch = self._anchored(canvas[:, :, -view.size[0] :], crops, window)[0]
        return paste_back(source, patch, view, layout.holes, index)

    def _window(self, sources: list[Frame], known: Frame, frames: range, layout: Layout, view: View) -> Frame:
        """(F, h, w, 3). `known` is the finished first frame; it is encoded anew, since latents cannot be cropped."""
        order = [*range(len(frames)), *[len(frames) - 1] * (-(len(frames) - 1) % GROUP)]  # padded to 1+4k
        crops = np.stack([view.crop(source) for source in sources])[order]
        window = Window.seen(crops, [frames[position] for position in order], layout, view)
        patches = self.generate("video", self.conditioner.video(window, view.crop(known)), frames.start)
        return self._anchored(patches, crops, window)

    def _anchored(self, patches: Frame, crops: Frame, window: Window) -> Frame:
        if not self.conditioner.recipe.colour_anchor:
            return patches
        return anchor_colour(patches, crops, window.hole[0, 0].numpy())
