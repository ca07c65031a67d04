"""Runs window tasks: from source frames through a generator's DiT to stored crops."""

import time
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from upath import UPath

from hoi_core.arrays import Frame
from hoi_core.layout.hole import anchor_colour
from hoi_core.models.autoencoder import GROUP
from hoi_core.models.conditioning import Window, to_frames
from hoi_core.recipe import STAGES, Stage
from hoi_core.render.plan import RenderPlan
from hoi_core.render.renderer import Renderer
from hoi_core.render.tasks import WindowTask, write_crops
from hoi_core.store import exists, seed_from

MOST_OPEN_VIDEOS = 4


class Preprocessed(NamedTuple):
    """The CPU's part of a task, which does not depend on the task before."""

    first_source: Frame  # at the source's size
    crops: Frame  # (F, h, w, 3) of the source, padded to 1+4k frames
    window: Window


class ModelInputs(NamedTuple):
    plan: RenderPlan
    task: WindowTask
    source: Preprocessed
    cond: Any  # as the task's generator builds it


class WindowWorker:
    """Holds a renderer's weights. While a window is denoised, a thread preprocesses the next."""

    def __init__(self, renderer: Renderer, device: str, stages: Container[Stage] = STAGES) -> None:
        """It runs the tasks of `stages` only, and loads no other weights."""
        self.renderer, self._reader = renderer, ThreadPoolExecutor(1)
        self._prefetched: dict[UPath, Future[Preprocessed]] = {}
        self._open_videos: dict[tuple[UPath, int], Iterator[Frame]] = {}
        # Copies, so that the weights are freed with this worker and not kept by the renderer.
        self.generators = {stage: copy(one) for stage, one in renderer.diffusion.items() if stage in stages}
        for generator in self.generators.values():
            generator.load(torch.device(device))

    def run(self, todo: Sequence[tuple[RenderPlan, WindowTask]]) -> None:
        """Stores each task's crops, unless they are there. What it needs must be stored. Equal shapes share a batch."""
        began, batches = time.monotonic(), defaultdict(list)
        todo = [(plan, task) for plan, task in todo if not exists(plan.path(task))]
        for plan, task in todo:
            source = self._prefetched.pop(plan.path(task), None) or self._reader.submit(self._preprocess, plan, task)
            inputs = self._condition(plan, task, source.result())
            batches[task.stage, inputs.source.crops.shape].append(inputs)
        self._prefetch_successors(todo)
        shared_seconds = time.monotonic() - began
        for (stage, _), batch in batches.items():
            began = time.monotonic()
            seeds = [seed_from(one.plan.seed, stage, one.task.frames.start) for one in batch]
            generated = self.generators[stage].generate([one.cond for one in batch], seeds)
            results = [self._postprocess(one, pixels) for one, pixels in zip(batch, generated, strict=True)]
            seconds = shared_seconds / len(todo) + (time.monotonic() - began) / len(batch)
            for one, crops in zip(batch, results, strict=True):
                write_crops(one.plan.path(one.task), crops, seconds)

    def pictures(self, plan: RenderPlan, task: WindowTask) -> list[Image.Image]:
        """What the task's model is given. What the task needs must be stored."""
        return self.generators[task.stage].pictures(self._condition(plan, task, self._preprocess(plan, task)).cond)

    def _preprocess(self, plan: RenderPlan, task: WindowTask) -> Preprocessed:
        """Decodes the frames, crops them to the view, and draws the hole and the placed product."""
        count, first = len(task.frames), next(sources := self._read(plan, task.frames))
        padded = [*range(count), *[count - 1] * (-(count - 1) % GROUP)]  # to 1+4k, with the last frame
        scene, shown = self.generators[task.stage].scene, enumerate(chain([first], sources), task.frames.start)
        crops = np.stack([task.view.crop(scene(source, index, plan.inputs)) for index, source in shown])[padded]
        indices = [task.frames[position] for position in padded]
        return Preprocessed(first, crops, Window.from_crops(crops, indices, plan.layout, task.view, plan.recipe.hole))

    def _condition(self, plan: RenderPlan, task: WindowTask, source: Preprocessed) -> ModelInputs:
        """Builds the model's inputs. A known first frame is composed and encoded anew: latents cannot be cropped."""
        first_frame = None
        if task.knows_first_frame:
            ((_, _, finished),) = plan.compose(task.frames[:1], [source.first_source])
            first_frame = task.view.crop(finished)
        cond = self.generators[task.stage].condition(source.window, first_frame, plan.inputs, task)
        return ModelInputs(plan, task, source, cond)

    def _postprocess(self, inputs: ModelInputs, pixels: torch.Tensor) -> Frame:
        """Turns generated pixels into the crops (F, h, w, 3) of the task's outputs."""
        task, source = inputs.task, inputs.source
        if not pixels.isfinite().all():
            raise FloatingPointError(f"the {task.stage} DiT gave non-finite values at frame {task.frames.start}")
        crops = to_frames(pixels[..., -task.view.size[0] :])  # a generator may paint on a wider canvas
        if inputs.plan.recipe.colour_anchor:
            crops = anchor_colour(crops, source.crops, source.window.hole[0, 0].numpy())
        return crops[task.outputs.start - task.frames.start : len(task.frames)]

    def _prefetch_successors(self, todo: Sequence[tuple[RenderPlan, WindowTask]]) -> None:
        self._prefetched = {
            plan.path(then): self._reader.submit(self._preprocess, plan, then)
            for plan, task in todo
            for then in plan.windows_making(range(task.frames.stop - 1, task.frames.stop + 1))
            if task.name in then.needs and then.stage in self.generators
        }

    def _read(self, plan: RenderPlan, frames: range) -> Iterator[Frame]:
        """Decodes `frames`, and leaves the video open at the last, where the next window begins: seeking is slow."""
        video = self._open_videos.pop((plan.folder, frames.start), None)
        video = video or plan.inputs.read(range(frames.start, plan.segments[-1].stop))
        for frame in islice(video, len(frames)):
            yield frame
        self._open_videos[plan.folder, frames[-1]] = chain([frame], video)
        if len(self._open_videos) > MOST_OPEN_VIDEOS:
            del self._open_videos[next(iter(self._open_videos))]
