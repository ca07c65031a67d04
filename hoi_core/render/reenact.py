"""One video and one product, from files to a file, in this process. Run again, it resumes."""

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from upath import UPath

from hoi_core.errors import InputError
from hoi_core.inputs.preparer import InputPreparer
from hoi_core.listing import remove_folder
from hoi_core.machine import best_device
from hoi_core.media.sound import Sound
from hoi_core.media.video import Video
from hoi_core.progress import progress
from hoi_core.render.chunks import encode_chunk, joined
from hoi_core.render.plan import RenderPlan, RenderSpec, in_order
from hoi_core.render.renderer import Renderer
from hoi_core.render.windows import WindowWorker
from hoi_core.store import fingerprint, locate, require_folder
from hoi_core.tables.rows import ProductRow, VideoRow

MOST_ENCODERS = 8  # threads; more would only wait for the interpreter


@dataclass(frozen=True)
class Swap:
    video: VideoRow
    product: ProductRow
    seed: int = 0
    audio: UPath | Literal["keep", "drop"] = "keep"


def reenact(swap: Swap, model: Renderer, cache: UPath, out: UPath) -> None:
    """Whatever can be checked quickly is checked first, since tracking takes minutes on a CPU."""
    _check_output(out, swap)
    device, renderer = best_device(), model.renderer
    inputs = InputPreparer(model.recipe.tracking, cache, device)
    video_keys, product_keys = (
        inputs.keys_of_video(swap.video, renderer == "draft"),
        inputs.keys_of_product(swap.product),
    )
    sound = _sound(swap, inputs.open_video(swap.video, video_keys))
    inputs.prepare_product(swap.product, product_keys)
    inputs.prepare_video(swap.video, video_keys, out.with_name(f"{out.stem}.candidates.png"))

    work = cache / "work" / fingerprint(str(out))
    order = RenderSpec(
        video=video_keys,
        product=product_keys,
        scale=swap.product.scale,
        rotate=swap.product.rotate,
        seed=swap.seed,
        renderer=renderer,
        model=model.digest,
        cache=str(cache),
        work=str(work),
    )
    tasks = RenderPlan(order, model.recipe)
    encoders = ThreadPoolExecutor(model.recipe.rendering.encoders or min(os.cpu_count() or 1, MOST_ENCODERS))
    try:
        started = list(_start_chunks(tasks, model, device, encoders))
        for chunk in progress(started, len(started), "encoding chunks"):
            chunk.result()
    finally:
        encoders.shutdown(cancel_futures=True)
    with joined(tasks, out, sound):
        pass
    remove_folder(work)


def _start_chunks(
    tasks: RenderPlan, model: Renderer, device: str, encoders: ThreadPoolExecutor
) -> Iterator[Future[None]]:
    """Runs the steps in this thread."""
    stored = tasks.stored()
    steps = [step for segment in tasks.segments for step in tasks.open_steps(segment, stored)]
    worker = WindowWorker(model, device) if steps else None
    todo = in_order(steps, tasks.open_chunks(tasks.all_chunks, stored))
    for task in progress(todo, len(todo), "rendering windows"):
        if isinstance(task, range):
            yield encoders.submit(encode_chunk, tasks, task, with_checks=False)
        elif worker:
            worker.render([(tasks, task)])


def _sound(swap: Swap, video: Video) -> Sound | None:
    if swap.audio == "drop":
        return None
    return Sound.of(video) if swap.audio == "keep" else Sound.from_file(swap.audio, video.timeline.end)


def _check_output(out: UPath, swap: Swap) -> None:
    if out.suffix.lower() != ".mp4" or out.is_dir():
        raise InputError(f"output {out} must be a file whose name ends in .mp4")
    inputs = [*swap.video.files, *swap.product.files, *([] if isinstance(swap.audio, str) else [str(swap.audio)])]
    if out.resolve() in [locate(path).resolve() for path in inputs]:
        raise InputError(f"output {out} would overwrite an input")
    require_folder(out.parent)
