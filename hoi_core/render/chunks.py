"""Runs chunk tasks: compose, check and encode a stretch of frames. Then joins the chunks, with the sound."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel
from upath import UPath

from hoi_core.arrays import Frame
from hoi_core.errors import InputError
from hoi_core.listing import cached_digest, remove_folder
from hoi_core.media.mp4 import join_mp4, write_mp4
from hoi_core.media.sound import Sound
from hoi_core.metrics.checks import Checker
from hoi_core.metrics.extractors import optional_dino
from hoi_core.metrics.layout_checks import check_layout
from hoi_core.metrics.scores import Scores, find_dropouts, scores_with
from hoi_core.render.plan import VERSION, FilePlan
from hoi_core.render.tasks import ChunkTask, chunks_of, seconds_spent_on
from hoi_core.reports.pictures import write_preview
from hoi_core.store import atomic_write, exists, locate, read_json, write_json


class ChunkMeta(BaseModel):
    """A chunk's JSON file, which is its commit marker."""

    seconds: float
    gpu_seconds: float  # of the windows that begin in it
    scores: Scores | None
    worst_frame: int | None = None  # which its preview shows


class Outcome(BaseModel):
    """What a finished video cost, and how it scored."""

    frames: int
    seconds: float  # of all workers, without tracking
    gpu_seconds: float  # the DiTs' part of that, on whatever they ran on
    scores: Scores | None  # each check's worst over the chunks
    worst_at: float  # seconds into the result
    size: int  # bytes


def encode_chunk(plan: FilePlan, chunk: ChunkTask, with_checks: bool = True) -> None:
    """Stores a chunk's finished frames as H.264, unless they are there. The windows that it needs must be stored."""
    if all(exists(plan.path(chunk, suffix)) for suffix in chunk.suffixes):
        return
    began, video, frames, checker = time.monotonic(), plan.video, chunk.frames, None
    if with_checks and plan.is_edited(frames) and (old := plan.layout.old) is not None:
        checker = Checker(plan.layout, plan.inputs.boxes.cover, old, optional_dino(plan.recipe.judges.dinov2))
    results, crf = _finished_frames(plan, chunk, checker), plan.recipe.rendering.crf
    write_mp4(plan.path(chunk, "clip"), results, video.timeline, video.colour, crf=crf, threads=1, span=frames)
    windows = [task for task in plan.windows_making(frames) if task.outputs.start in frames]
    gpu_seconds = sum(seconds_spent_on(plan.path(task)) for task in windows)
    scores, worst_frame = _assess(plan, chunk, checker) if checker else (None, None)
    meta = ChunkMeta(seconds=time.monotonic() - began, gpu_seconds=gpu_seconds, scores=scores, worst_frame=worst_frame)
    write_json(plan.path(chunk, "json"), {"version": VERSION, **meta.model_dump()})


def _finished_frames(plan: FilePlan, chunk: ChunkTask, checker: Checker | None) -> Iterator[Frame]:
    for index, source, result in plan.compose(chunk.frames):
        if checker:
            checker.update(index, source, result)
        if checker and index == _middle(chunk.frames):
            checker.embed(index, result)
        yield result


def _assess(plan: FilePlan, chunk: ChunkTask, checker: Checker) -> tuple[Scores, int]:
    """A chunk's scores, and the worst frame by its worst check. Stores that frame's preview."""
    peaks = check_layout(plan.layout, plan.inputs.boxes, chunk.frames, plan.video.timeline.fps)
    peaks |= plan.check_keyframe() if plan.layout.appearances[0].start == chunk.frames.start else {}
    measured = {name: peak.value for name, peak in peaks.items()} | {"cutout_doubt": plan.layout.product.doubt}
    scores = checker.scores.model_copy(update=measured)
    frames = checker.worst_frames | {name: peak.frame for name, peak in peaks.items()}
    index = frames[max(frames, key=lambda name: scores_with(name, getattr(scores, name)).risk)]
    ((_, source, result),) = plan.compose(range(index, index + 1))
    write_preview(plan.path(chunk, "jpg"), source, result, plan.layout, index)
    return scores, index


def is_encoded(plan: FilePlan) -> bool:
    """Whether every chunk is stored, so that they can be joined."""
    if not exists(plan.path(_all_chunks(plan)[-1], "json")):  # spares most calls a listing
        return False
    return not any(isinstance(task, ChunkTask) for task in plan.pending(plan.segments))


@contextmanager
def join_chunks(plan: FilePlan, out: UPath, sound: Sound | None) -> Iterator[tuple[Outcome, UPath]]:
    """Muxes the chunks into `out`, which appears when the block ends. Yields the outcome and a preview."""
    began, video, chunks = time.monotonic(), plan.video, _all_chunks(plan)
    if cached_digest(video.path, "video", locate(plan.spec.cache)) != plan.spec.video.content:
        remove_folder(plan.folder)
        raise InputError(f"video {video.path} changed while it was rendered")
    metas = {chunk: ChunkMeta(**read_json(plan.path(chunk, "json"), "chunk", VERSION)) for chunk in chunks}
    scored = {chunk: meta.scores for chunk, meta in metas.items() if meta.scores}
    worst = max(scored, key=lambda chunk: _own_risk(scored[chunk]), default=chunks[0])
    dropouts = find_dropouts(plan.inputs.boxes, video.timeline.fps)
    edited_share = sum(len(chunk.frames) for chunk in scored) / len(video)
    if dropouts:  # the old product itself shows there
        look_at = _middle(dropouts[0])
    elif (frame := metas[worst].worst_frame) is not None:
        look_at = frame
    else:
        look_at = _middle(worst.frames)
    with atomic_write(out) as partial:
        clips = [plan.path(chunk, "clip") for chunk in chunks]
        join_mp4(partial, clips, video.timeline, sound, plan.renderer.notice(plan.seed))
        gpu_seconds = sum(meta.gpu_seconds for meta in metas.values())
        outcome = Outcome(
            frames=len(video),
            seconds=gpu_seconds + sum(meta.seconds for meta in metas.values()) + time.monotonic() - began,
            gpu_seconds=gpu_seconds,
            scores=Scores.worst(list(scored.values()), edited_share, len(dropouts)) if scored else None,
            worst_at=float(video.timeline.stamps[look_at] * video.timeline.time_base),
            size=partial.stat().st_size,
        )
        yield outcome, plan.path(worst, "jpg")


def _own_risk(scores: Scores) -> float:
    """The risk without the cut-out's, which is the same in every chunk."""
    return scores.model_copy(update={"cutout_doubt": None}).risk


def _all_chunks(plan: FilePlan) -> list[ChunkTask]:
    longest = plan.recipe.rendering.chunk
    return [ChunkTask(frames) for segment in plan.segments for frames in chunks_of(segment, longest)]


def _middle(frames: range) -> int:
    return frames[len(frames) // 2]
