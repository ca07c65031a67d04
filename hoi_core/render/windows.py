"""Runs the DiTs a step at a time. Each step's views are stored without loss, so any worker can take the next."""

import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import torch

from hoi_core.layout.paste import paste_back
from hoi_core.media.cursors import Cursors
from hoi_core.render.dit import DitRenderer, Posed
from hoi_core.render.model import Model
from hoi_core.render.order import Tasks
from hoi_core.render.patches import Patches, write_patches
from hoi_core.render.steps import Step


class WindowWorker:
    def __init__(self, model: Model, device: str) -> None:
        assert model.bundle
        self.dits, self._cursors = DitRenderer(*model.bundle.load(model.recipe, torch.device(device))), Cursors()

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
            filled = self.dits.fill([posed for _, posed in batch])
            seconds = posing + (time.monotonic() - began) / len(batch)
            for (path, _), patches in zip(batch, filled, strict=True):
                write_patches(path, patches, seconds)

    def _pose(self, tasks: Tasks, step: Step) -> Posed:
        sources, opener = self._cursors.frames(tasks.order.video.index, tasks.video, step.frames), None
        if step.stage == "video":
            (before,), first = tasks.steps_of_chunk(step.frames[:1]), next(sources)
            patch = Patches(tasks.step_path(before))[-1]
            opener = paste_back(first, patch, before.view, tasks.layout.holes, step.frames.start)
            sources = chain([first], sources)
        return self.dits.pose(step, sources, opener, tasks.layout, tasks.order.seed)
