"""One video with one product, as tasks that any worker can do, and that leave their results in a folder.

The frames fall into pieces: each appearance of the object, and each gap between two. Pieces are independent. The DiTs
take an appearance in steps (`windows.py`); each piece is then encoded in chunks, and those are joined (`chunks.py`).
"""

import math
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Literal, TypeAlias

from pydantic import BaseModel, ConfigDict
from upath import UPath

from hoi_core.inputs.cache import InputCache, ProductKeys, VideoKeys
from hoi_core.layout.geometry import BoxTrack
from hoi_core.layout.hole import Keep
from hoi_core.layout.placement import Layout, plan_swap
from hoi_core.listing import files_under, remove_folder
from hoi_core.media.video import Video
from hoi_core.recipe import Recipe
from hoi_core.render.steps import WindowTask, plan_steps
from hoi_core.store import fingerprint, locate
from hoi_core.tracking.track import StoredMasks

VERSION = 1
RendererKind: TypeAlias = Literal["dits", "vace", "draft", "source"]  # the last only makes a file that browsers play


class RenderSpec(BaseModel):
    """All that a worker needs besides the recipe. The inputs are in the cache already."""

    model_config = ConfigDict(frozen=True)

    video: VideoKeys
    product: ProductKeys
    scale: float
    rotate: float
    seed: int
    renderer: RendererKind
    model: str  # its digest
    cache: str
    work: str  # the folder under which orders keep their unfinished work

    @property
    def key(self) -> str:
        return fingerprint(VERSION, self.model_dump(exclude={"video": {"url"}, "cache": True, "work": True}))

    @property
    def folder(self) -> UPath:
        return locate(self.work) / self.key

    @property
    def notice(self) -> str:
        """For a file's metadata."""
        names = {
            "dits": f"both DiTs, model {self.model}",
            "vace": f"VACE, model {self.model}",
            "draft": "draft, no model",
        }
        made_by = names.get(self.renderer)
        return f"Synthetically edited by idit-hoi ({made_by}, seed {self.seed})" if made_by else ""


def segments_of(boxes: BoxTrack) -> list[range]:
    edges = {0, len(boxes.smoothed), *(edge for frames in boxes.appearances for edge in (frames.start, frames.stop))}
    return [range(start, stop) for start, stop in pairwise(sorted(edges))]


def chunks_of(segment: range, recipe: Recipe) -> list[range]:
    count = math.ceil(len(segment) / recipe.rendering.chunk)
    edges = [segment.start + len(segment) * number // count for number in range(count + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def in_order(steps: list[WindowTask], chunks: list[range]) -> list[WindowTask | range]:
    """Each chunk right after the last step that it needs, so that encoding goes on beside the DiTs."""
    return sorted([*chunks, *steps], key=lambda task: task.made.start if isinstance(task, WindowTask) else task.stop)


class RenderPlan:
    """An order's steps and chunks, and which of them are stored."""

    def __init__(self, order: RenderSpec, recipe: Recipe) -> None:
        self.order, self.recipe, self.folder = order, recipe, order.folder
        self.prepared = InputCache(locate(order.cache))
        self.summary = self.prepared.summary(order.video)
        self.segments = segments_of(self.summary.boxes)
        self._steps: dict[range, list[WindowTask]] = {}

    @cached_property
    def video(self) -> Video:
        keys = self.order.video
        return Video(locate(keys.url), keys.start, keys.end, index=self.prepared.index(keys), limit=keys.limit)

    @cached_property
    def layout(self) -> Layout:
        order, summary, kept = self.order, self.summary, self.order.video.keep
        faces = summary.faces if self.recipe.hole.keep_faces else summary.faces[:, :0]
        keep = Keep(faces, self.masks(kept).__getitem__ if kept else None)
        product = self.prepared.product(order.product)
        old = self.masks(order.video.track)
        return plan_swap(summary.boxes, product, summary.shape, self.recipe, order.scale, order.rotate, keep, old)

    def masks(self, key: str) -> StoredMasks:
        return StoredMasks(self.prepared.cache, key)

    def is_edited(self, frames: range) -> bool:
        return self.order.renderer != "source" and bool(self.summary.boxes.present[frames.start])

    def steps(self, segment: range) -> list[WindowTask]:
        if segment not in self._steps:
            renderer, recipe = self.order.renderer, self.recipe
            has_any = renderer != "draft" and self.is_edited(segment)
            with_keyframe = renderer == "dits" and recipe.use_keyframe
            self._steps[segment] = (
                plan_steps(segment, self.layout.holes, recipe.views, with_keyframe) if has_any else []
            )
        return self._steps[segment]

    @cached_property
    def all_chunks(self) -> list[range]:
        return [chunk for segment in self.segments for chunk in chunks_of(segment, self.recipe)]

    def steps_of_chunk(self, chunk: range) -> list[WindowTask]:
        steps = self.steps(next(segment for segment in self.segments if chunk.start in segment))
        return [step for step in steps if step.made.start < chunk.stop and chunk.start < step.made.stop]

    def step_after(self, step: WindowTask) -> list[WindowTask]:
        """The one that it opens, if there is any."""
        stop = step.made.stop
        return [then for then in self.steps_of_chunk(range(stop - 1, stop + 1)) if then.made.start == stop]

    def step_path(self, step: WindowTask) -> UPath:
        view = fingerprint(step.view.x, step.view.y, step.view.width, step.view.height, step.view.size)[:8]
        return self.folder / f"window-{step.made.start:08}-{step.made.stop:08}-{view}.parquet"

    def chunk_path(self, chunk: range, suffix: str = "json") -> UPath:
        """The JSON file is written last, and makes a chunk count."""
        return self.folder / f"chunk-{chunk.start:08}-{chunk.stop:08}.{suffix}"

    def stored(self) -> set[str]:
        return set(files_under(self.folder))

    def open_steps(self, segment: range, stored: set[str]) -> list[WindowTask]:
        return [step for step in self.steps(segment) if self.step_path(step).name not in stored]

    def open_chunks(self, chunks: list[range], stored: set[str]) -> list[range]:
        return [chunk for chunk in chunks if not {self.chunk_path(chunk, s).name for s in ("json", "clip")} <= stored]

    def discard(self) -> None:
        remove_folder(self.folder)


class PlanCache:
    """A worker's tasks of the orders that it met last."""

    def __init__(self, recipe: Recipe) -> None:
        self.tasks = lru_cache(maxsize=8)(lambda order: RenderPlan(order, recipe))
