"""`hoi reenact`: walks one render plan in this process. Run again, it resumes."""

import logging
import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from upath import UPath

from hoi_core.errors import InputError
from hoi_core.inputs.keyframe import GivenKeyframe
from hoi_core.inputs.preparer import InputPreparer
from hoi_core.inputs.prompts import PromptEmbedder
from hoi_core.layout.adjustment import Adjustment
from hoi_core.listing import remove_folder
from hoi_core.machine import best_device
from hoi_core.media.sound import Sound
from hoi_core.media.video import Video
from hoi_core.metrics.layout_checks import check_layout
from hoi_core.metrics.scores import FAULTS, scores_with
from hoi_core.progress import progress
from hoi_core.render.chunks import encode_chunk, join_chunks
from hoi_core.render.plan import FilePlan, RenderSpec
from hoi_core.render.renderer import NOTICE, Renderer
from hoi_core.render.tasks import ChunkTask
from hoi_core.render.worker import WindowWorker
from hoi_core.reports.ownership import is_own_video
from hoi_core.store import exists, fingerprint, is_folder, locate, require_folder
from hoi_core.tables.rows import ProductRow, VideoRow

log = logging.getLogger(__name__)
MOST_ENCODERS = 8  # threads; more would only wait for the interpreter


@dataclass(frozen=True)
class Swap:
    video: VideoRow
    product: ProductRow
    seed: int = 0
    audio: UPath | Literal["keep", "drop"] = "keep"
    keyframe: str | None = None


def reenact(swap: Swap, renderer: Renderer, cache: UPath, out: UPath, overwrite: bool = False) -> None:
    """Renders one swap to `out`. The quick checks come first, since tracking takes minutes on a CPU."""
    _check_output(out, swap, overwrite)
    inputs = InputPreparer(renderer.recipe.tracking, cache, device := best_device())
    video, product = inputs.keys_of_video(swap.video, renderer.needs_hands), inputs.keys_of_product(swap.product)
    inputs.repeat_warnings(video, product)
    source, keyframe = inputs.open_video(swap.video, video), GivenKeyframe.of(swap.keyframe) if swap.keyframe else None
    sound = _sound(swap, source)
    if keyframe:
        keyframe.read(source.width, source.height)
    inputs.prepare_product(swap.product, product)
    inputs.prepare_video(swap.video, video, out.with_name(f"{out.stem}.candidates.png"))

    work = cache / "work" / fingerprint(str(out))
    adjustment, description = Adjustment.of(swap.video, swap.product), swap.product.description
    spec = RenderSpec.of(renderer, (video, product), adjustment, swap.seed, cache, work, description, keyframe)
    if description and not spec.description:
        log.warning("%s takes no description, so it has no effect", renderer.name)
    _warn_of_layout(plan := FilePlan(renderer, spec))
    PromptEmbedder(cache, device).embed(renderer.prompts(description))
    _run_tasks(plan, device)
    with join_chunks(plan, out, sound):
        _check_output(out, swap, overwrite)  # again, since a file may have been put there meanwhile
    remove_folder(work)


def _warn_of_layout(plan: FilePlan) -> None:
    """Says what a reviewer would object to in the product's place, before the time for rendering is spent."""
    video, peaks = plan.video, defaultdict(list, {name: [peak] for name, peak in plan.check_keyframe().items()})
    for frames in plan.layout.appearances:
        for name, peak in check_layout(plan.layout, plan.inputs.boxes, frames, video.timeline.fps).items():
            peaks[name].append(peak)
    for name, own in peaks.items():
        worst = max(own, key=lambda peak: peak.value)
        for flag in scores_with(name, worst.value).flags:
            log.warning("at %.1f s %s", video.time_of(worst.frame), FAULTS[flag])


def _run_tasks(plan: FilePlan, device: str) -> None:
    """Denoises the windows in this thread, while others encode each chunk whose windows are stored."""
    todo, worker, chunks = plan.pending(plan.segments), None, []
    encoders = ThreadPoolExecutor(plan.recipe.rendering.encoders or min(os.cpu_count() or 1, MOST_ENCODERS))
    try:
        for task in progress(todo, len(todo), "rendering windows"):
            if isinstance(task, ChunkTask):
                chunks.append(encoders.submit(encode_chunk, plan, task, with_checks=False))
            else:
                worker = worker or WindowWorker(plan.renderer, device)
                worker.run([(plan, task)])
        for chunk in progress(chunks, len(chunks), "encoding chunks"):
            chunk.result()
    finally:
        encoders.shutdown(cancel_futures=True)


def _sound(swap: Swap, video: Video) -> Sound | None:
    if swap.audio == "drop":
        return None
    return Sound.of(video) if swap.audio == "keep" else Sound.from_file(swap.audio, video.timeline.end)


def _check_output(out: UPath, swap: Swap, overwrite: bool) -> None:
    if out.suffix.lower() != ".mp4" or is_folder(out):
        raise InputError(f"output {out} must be a file whose name ends in .mp4")
    inputs = [*swap.video.files, *swap.product.files, *([] if isinstance(swap.audio, str) else [str(swap.audio)])]
    inputs += filter(None, [swap.keyframe])
    if out.resolve() in [locate(path).resolve() for path in inputs]:
        raise InputError(f"output {out} would overwrite an input")
    if not overwrite and exists(out) and not is_own_video(out, NOTICE):
        raise InputError(f"output {out} exists, and idit-hoi did not make it: choose another --out, or add --overwrite")
    require_folder(out.parent)
