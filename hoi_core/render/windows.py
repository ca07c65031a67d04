"""Runs the DiTs a step at a time. Each step's views are stored without loss, so any worker can take the next."""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

import torch

from hoi_core.arrays import Frame
from hoi_core.media.cursors import Cursors
from hoi_core.models.conditioning import Window
from hoi_core.render.crew import SequenceParallelGroup
from hoi_core.render.dit import DitRenderer
from hoi_core.render.finish import finish
from hoi_core.render.patches import RenderedCrops, write_crops
from hoi_core.render.plan import RenderPlan
from hoi_core.render.renderer import Renderer
from hoi_core.render.steps import WindowTask
from hoi_core.render.vace import VaceRenderer
from hoi_core.render.windowed import Posed, WindowedRenderer

Look = tuple[Frame, tuple[Frame, Window]]  # a step's first source frame, and what its renderer sees


def load_renderer(model: Renderer, device: torch.device) -> WindowedRenderer:
    if not model.bundle:
        return VaceRenderer(model.recipe, device)
    dits = DitRenderer(*model.bundle.load(model.recipe, device))
    if model.recipe.rendering.ulysses > 1:
        dits.crew = SequenceParallelGroup(dits.denoisers["video"], model.recipe, model.bundle.on_this_machine(), device)
    return dits


class WindowWorker:
    """While a window is denoised, a thread decodes and lays out the next."""

    def __init__(self, model: Renderer, device: str) -> None:
        self._renderer, self._cursors = load_renderer(model, torch.device(device)), Cursors()
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[str, Future[Look]] = {}

    def render(self, wanted: Sequence[tuple[RenderPlan, WindowTask]]) -> None:
        """Steps whose shapes agree share a batch. The step before each must be stored."""
        began, batches, following = time.monotonic(), defaultdict(list), []
        for tasks, step in wanted:
            if not (path := tasks.step_path(step)).exists():
                look = self._ahead.pop(str(path), None) or self._reader.submit(self._look, tasks, step)
                posed = self._pose(tasks, step, look.result())
                batches[posed.shape].append((path, posed))
                following += [(tasks, then) for then in tasks.step_after(step)]
        self._ahead = {
            str(tasks.step_path(step)): self._reader.submit(self._look, tasks, step) for tasks, step in following
        }
        posing = (time.monotonic() - began) / len(wanted)
        for batch in batches.values():
            began = time.monotonic()
            filled = self._renderer.fill([posed for _, posed in batch])
            seconds = posing + (time.monotonic() - began) / len(batch)
            for (path, _), patches in zip(batch, filled, strict=True):
                write_crops(path, patches, seconds)

    def _look(self, tasks: RenderPlan, step: WindowTask) -> Look:
        first = next(sources := self._cursors.frames(tasks.order.video.index, tasks.video, step.frames))
        return first, self._renderer.look(step, chain([first], sources), tasks.layout)

    def _pose(self, tasks: RenderPlan, step: WindowTask, look: Look) -> Posed:
        (first, seen), opener = look, None
        if step.is_chained:
            (before,) = tasks.steps_of_chunk(step.frames[:1])
            patch = RenderedCrops(tasks.step_path(before))[-1]
            opener = finish(first, patch, before.view, tasks.layout, step.frames.start, tasks.recipe.paste)
        return self._renderer.pose(step, seen, opener, tasks.layout, tasks.order.seed)
