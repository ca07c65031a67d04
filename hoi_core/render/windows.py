"""Runs the DiTs a step at a time. Each step's views are stored without loss, so any worker can take the next."""

import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import torch

from hoi_core.media.cursors import Cursors
from hoi_core.render.dit import DitRenderer
from hoi_core.render.finish import finish
from hoi_core.render.model import Model
from hoi_core.render.order import Tasks
from hoi_core.render.patches import Patches, write_patches
from hoi_core.render.steps import Step
from hoi_core.render.vace import VaceRenderer
from hoi_core.render.windowed import Posed, WindowedRenderer


def load_renderer(model: Model, device: torch.device) -> WindowedRenderer:
    return DitRenderer(*model.bundle.load(model.recipe, device)) if model.bundle else VaceRenderer(model.recipe, device)


class WindowWorker:
    def __init__(self, model: Model, device: str) -> None:
        self._renderer, self._cursors = load_renderer(model, torch.device(device)), Cursors()

    def render(self, wanted: Sequence[tuple[Tasks, Step]]) -> None:
        """Steps whose shapes agree share a batch. The step before each must be stored."""
        began, batches = time.monotonic(), defaultdict(list)
        for tasks, step in wanted:
            if not (path := tasks.step_path(step)).exists():
                posed = self._pose(tasks, step)
                batches[posed.shape].append((path, posed))
        posing = (time.monotonic() - began) / len(wanted)
        for batch in batches.values():
            began = time.monotonic()
            filled = self._renderer.fill([posed for _, posed in batch])
            seconds = posing + (time.monotonic() - began) / len(batch)
            for (path, _), patches in zip(batch, filled, strict=True):
                write_patches(path, patches, seconds)

    def _pose(self, tasks: Tasks, step: Step) -> Posed:
        sources, opener = self._cursors.frames(tasks.order.video.index, tasks.video, step.frames), None
        if step.is_chained:
            (before,), first = tasks.steps_of_chunk(step.frames[:1]), next(sources)
            patch = Patches(tasks.step_path(before))[-1]
            opener = finish(first, patch, before.view, tasks.layout, step.frames.start, tasks.recipe.paste)
            sources = chain([first], sources)
        return self._renderer.pose(step, sources, opener, tasks.layout, tasks.order.seed)
