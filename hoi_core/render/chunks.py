"""The CPU's part of an order: paste back or draft, check and encode a chunk; then join the chunks, with the sound."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel
from upath import UPath

from hoi_core.arrays import Frame
from hoi_core.errors import InputError
from hoi_core.listing import remembered_digest
from hoi_core.media.mp4 import join_mp4, write_mp4
from hoi_core.media.sound import Sound
from hoi_core.metrics.checks import Checker
from hoi_core.metrics.extractors import optional_dino
from hoi_core.metrics.scores import Scores, find_dropouts
from hoi_core.render.draft import DraftRenderer
from hoi_core.render.finish import finish
from hoi_core.render.patches import RenderedCrops
from hoi_core.render.plan import VERSION, RenderPlan
from hoi_core.reports.thumbnail import write_preview
from hoi_core.store import atomic_write, locate, read_json, write_json


class ChunkNote(BaseModel):
    seconds: float
    gpu_seconds: float  # of the steps that begin in it
    scores: Scores | None


class Outcome(BaseModel):
    frames: int
    seconds: float  # of all workers, without tracking
    gpu_seconds: float  # the DiTs' part of that, on whatever they ran on
    scores: Scores | None  # each check's worst over the chunks
    worst_at: float  # seconds into the result
    size: int  # bytes


def encode_chunk(tasks: RenderPlan, chunk: range, with_checks: bool = True) -> None:
    """Its steps must be stored."""
    if tasks.chunk_path(chunk).exists() and tasks.chunk_path(chunk, "clip").exists():
        return
    began, video, step_seconds = time.monotonic(), tasks.video, list[float]()
    frames, checker = video.frames(span=chunk), None
    if tasks.is_edited(chunk) and with_checks:
        dinov2 = optional_dino(tasks.recipe.judges.dinov2)
        checker = Checker(tasks.layout, tasks.summary.boxes.cover, tasks.masks(tasks.order.video.track), dinov2)
        frames = _checked(tasks, chunk, edited(tasks, chunk, step_seconds), checker)
    elif tasks.is_edited(chunk):
        frames = (result for _, result in edited(tasks, chunk, step_seconds))
    path, crf = tasks.chunk_path(chunk, "clip"), tasks.recipe.rendering.crf
    write_mp4(path, frames, video.timeline, video.colour, crf=crf, threads=1, span=chunk)
    note = ChunkNote(
        seconds=time.monotonic() - began, gpu_seconds=sum(step_seconds), scores=checker.scores if checker else None
    )
    write_json(tasks.chunk_path(chunk), {"version": VERSION, **note.model_dump()})


def edited(tasks: RenderPlan, frames: range, step_seconds: list[float]) -> Iterator[tuple[Frame, Frame]]:
    """Each source frame with its result. Adds the time of the steps that begin in `frames` to `step_seconds`."""
    keys, layout, sources = tasks.order.video, tasks.layout, tasks.video.frames(span=frames)
    if tasks.order.renderer == "draft":
        assert keys.fingers
        draft = DraftRenderer(
            tasks.masks(keys.track), tasks.masks(keys.fingers), tasks.summary.boxes, tasks.recipe.hole
        )
        yield from ((source, draft.draw(source, index, layout)) for index, source in zip(frames, sources, strict=True))
    for step in tasks.steps_of_chunk(frames):
        patches = RenderedCrops(tasks.step_path(step))
        step_seconds.append(patches.seconds * (step.made.start in frames))
        for index in range(max(step.made.start, frames.start), min(step.made.stop, frames.stop)):
            source = next(sources)
            yield source, finish(source, patches[index - step.made.start], step.view, layout, index, tasks.recipe.paste)


def _checked(
    tasks: RenderPlan, chunk: range, pairs: Iterator[tuple[Frame, Frame]], checker: Checker
) -> Iterator[Frame]:
    for index, (source, result) in zip(chunk, pairs, strict=True):
        checker.see(index, source, result)
        if index == _middle(chunk):
            checker.look_closely(index, result)
            write_preview(tasks.chunk_path(chunk, "jpg"), source, result, tasks.layout, index)
        yield result


def _middle(chunk: range) -> int:
    return chunk[len(chunk) // 2]


@contextmanager
def joined(tasks: RenderPlan, out: UPath, sound: Sound | None) -> Iterator[tuple[Outcome, UPath]]:
    """Yields the outcome and the preview of the worst chunk. `out` appears when the block ends."""
    began, order, video, chunks = time.monotonic(), tasks.order, tasks.video, tasks.all_chunks
    if remembered_digest(video.path, "video", locate(order.cache)) != order.video.content:
        tasks.discard()
        raise InputError(f"video {video.path} changed while it was rendered")
    notes = {chunk: ChunkNote(**read_json(tasks.chunk_path(chunk), "chunk", VERSION)) for chunk in chunks}
    scored = {chunk: note.scores for chunk, note in notes.items() if note.scores}
    worst = max(scored, key=lambda chunk: scored[chunk].risk, default=chunks[0])
    dropouts, edited_share = find_dropouts(tasks.summary.boxes, video.timeline.fps), sum(map(len, scored)) / len(video)
    look_at = _middle(dropouts[0] if dropouts else worst)
    with atomic_write(out) as partial:
        join_mp4(partial, [tasks.chunk_path(chunk, "clip") for chunk in chunks], video.timeline, sound, order.notice)
        gpu_seconds = sum(note.gpu_seconds for note in notes.values())
        outcome = Outcome(
            frames=len(video),
            seconds=gpu_seconds + sum(note.seconds for note in notes.values()) + time.monotonic() - began,
            gpu_seconds=gpu_seconds,
            scores=Scores.worst(list(scored.values()), edited_share, len(dropouts)) if scored else None,
            worst_at=float(video.timeline.stamps[look_at] * video.timeline.time_base),
            size=partial.stat().st_size,
        )
        yield outcome, tasks.chunk_path(worst, "jpg")
