"""Tries a renderer on one held-out studio swap, whose truth is known: the proof that `hoi doctor --model` gives."""

import io
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from PIL import Image, ImageOps
from upath import UPath

from hoi_core.arrays import Frame
from hoi_core.inputs.prompts import PromptEmbedder, load_prompt
from hoi_core.metrics.checks import Checker
from hoi_core.metrics.extractors import optional_dino
from hoi_core.metrics.quality import psnr
from hoi_core.metrics.scores import Scores
from hoi_core.render.plan import RenderPlan
from hoi_core.render.renderer import Renderer
from hoi_core.render.tasks import WindowTask
from hoi_core.render.worker import WindowWorker
from hoi_core.reports.pictures import product_panel, write_side_by_side
from hoi_core.stages import WorkItem
from hoi_core.store import home, locate
from hoi_core.studio.scene import FPS
from hoi_core.studio.swaps import StudioSwap

LEAST_FRAMES, PANEL = 17, 320
VIDEO = "swap.mp4"


@dataclass(frozen=True)
class Trial(WorkItem):
    """Empty until `TrialStage` fills it in. The pictures travel with it, so no storage need be shared."""

    frames: int = 0
    load_seconds: float = 0  # with downloads and the prompts
    seconds: float = 0
    peak_bytes: int = 0  # that torch took from the GPU; on a CPU, the process's
    device: str = ""
    psnr: float = 0  # against the truth, in the hole
    unedited_psnr: float = 0  # the source's
    scores: Scores | None = None
    files: dict[str, bytes] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return "a studio swap"


class TrialStage:
    def __init__(self, renderer: Renderer, device: str) -> None:
        self._renderer, self._device = renderer, device

    def __call__(self, _: Trial) -> Iterator[Trial]:
        renderer, recipe = self._renderer, self._renderer.recipe
        height = max(288, 48 * (max(max(bucket) for bucket in recipe.views.buckets) // 64))  # fills the largest view
        swap = StudioSwap(0, max(recipe.views.window, LEAST_FRAMES), height * 4 // 3, height)
        began, cache = time.monotonic(), home() / "cache"
        PromptEmbedder(cache, self._device).embed(renderer.prompts(None))
        worker = WindowWorker(renderer, self._device)
        loaded, inputs = time.monotonic(), replace(swap.inputs(recipe), embedded=partial(load_prompt, cache))
        with tempfile.TemporaryDirectory() as folder:
            plan, started = RenderPlan(renderer, inputs, 0, locate(folder)), time.monotonic()
            windows = [task for task in plan.pending(plan.segments) if isinstance(task, WindowTask)]
            for task in windows:
                worker.run([(plan, task)])
            result = np.stack([frame for segment in plan.segments for _, _, frame in plan.compose(segment)])
            seconds = time.monotonic() - started
            source, truth = (np.stack([one.frame for one in film]) for film in (swap.source, swap.truth))
            panels = {"source": source, "photo": product_panel(swap.product, source), "result": result, "truth": truth}
            files = _side_by_side(panels, locate(folder)) | given_pictures(worker, plan, windows)
        in_hole, device = swap.holes(inputs.layout) > 0.5, torch.device(self._device)
        yield Trial(
            frames=len(result),
            load_seconds=loaded - began,
            seconds=seconds,
            peak_bytes=_peak_bytes(device),
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU",
            psnr=psnr(result, truth, in_hole),
            unedited_psnr=psnr(source, truth, in_hole),
            scores=_checked(plan, source, result),
            files=files,
        )


def given_pictures(worker: WindowWorker, plan: RenderPlan, windows: list[WindowTask]) -> dict[str, bytes]:
    """A PNG for each stage, of what its model was given in its first task."""
    files = {}
    for stage, task in {task.stage: task for task in reversed(windows)}.items():
        if pictures := [
            ImageOps.contain(one.convert("RGB"), (4 * PANEL, PANEL)) for one in worker.pictures(plan, task)
        ]:
            Image.fromarray(np.hstack([np.asarray(one) for one in pictures])).save(png := io.BytesIO(), "PNG")
            files[f"given-{stage}.png"] = png.getvalue()
    return files


def _side_by_side(panels: dict[str, Frame], folder: UPath) -> dict[str, bytes]:
    write_side_by_side(panels, folder / VIDEO, FPS)
    return {path.name: path.read_bytes() for path in (folder / VIDEO, (folder / VIDEO).with_suffix(".png"))}


def _checked(plan: RenderPlan, source: Frame, result: Frame) -> Scores:
    assert plan.layout.old is not None
    checker = Checker(plan.layout, plan.inputs.boxes.cover, plan.layout.old, optional_dino(plan.recipe.judges.dinov2))
    for index in range(len(result)):
        checker.update(index, source[index], result[index])
    checker.embed(len(result) // 2, result[len(result) // 2])
    return checker.scores


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
