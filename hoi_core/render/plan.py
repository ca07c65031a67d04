r"""The render plan: one video with one product, as tasks with their dependencies. Every command walks it.

    key frame -> window -> window -> window      GPU, in `worker.py`; each continues from the last frame before it
                    \          \         \
                     chunk      chunk     chunk  CPU, in `chunks.py`; each needs the windows that made its frames
                          \       |      /
                                join             in `chunks.py`

Each task stores its result in the plan's folder, so any worker can take the next one, and a rerun resumes.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial

from pydantic import BaseModel, ConfigDict
from upath import UPath

from hoi_core.arrays import Frame
from hoi_core.inputs.cache import InputCache, ProductKeys, VideoKeys
from hoi_core.inputs.keyframe import GivenKeyframe
from hoi_core.inputs.prompts import load_prompt
from hoi_core.layout.adjustment import Adjustment
from hoi_core.layout.hole import Keep
from hoi_core.layout.placement import plan_swap
from hoi_core.listing import files_under
from hoi_core.metrics.checks import changed_outside
from hoi_core.metrics.layout_checks import Peak
from hoi_core.render.finish import finish_frame
from hoi_core.render.generator import FrameGenerator, RendererKind, SwapInputs
from hoi_core.render.renderer import Renderer
from hoi_core.render.tasks import ChunkTask, RenderedCrops, Task, WindowTask, chunks_of, segments_of, windows_of
from hoi_core.store import fingerprint, locate

VERSION = 1


class RenderSpec(BaseModel):
    """All that a worker needs, besides the renderer, to rebuild a plan. Its inputs are in the cache already."""

    model_config = ConfigDict(frozen=True)

    video: VideoKeys
    product: ProductKeys
    adjustment: Adjustment
    description: str | None = None
    keyframe: GivenKeyframe | None = None
    seed: int
    renderer: RendererKind
    model: str  # the renderer's digest
    cache: str
    work: str  # the parent of the plan's folder

    @classmethod
    def of(
        cls,
        renderer: Renderer,
        keys: tuple[VideoKeys, ProductKeys],
        adjustment: Adjustment,
        seed: int,
        cache: UPath,
        work: UPath,
        description: str | None = None,
        keyframe: GivenKeyframe | None = None,
    ) -> "RenderSpec":
        swap = {"video": keys[0], "product": keys[1], "adjustment": adjustment, "seed": seed}
        given = {"description": renderer.description_used(description), "keyframe": keyframe}
        places = {"cache": str(cache), "work": str(work)}
        return cls.model_validate(swap | given | places | {"renderer": renderer.kind, "model": renderer.digest})

    @property
    def key(self) -> str:
        """Names the plan's folder, so that work for anything else is never taken up."""
        fields = self.model_dump(include={"video", "product", "seed", "renderer", "model"}, exclude={"video": {"url"}})
        optional = dict(self.adjustment) | {"description": self.description, "keyframe": self.keyframe_digest}
        return fingerprint(VERSION, fields | {name: value for name, value in optional.items() if value is not None})

    @property
    def keyframe_digest(self) -> str | None:
        return self.keyframe.content if self.keyframe else None

    @property
    def folder(self) -> UPath:
        return locate(self.work) / self.key


class RenderPlan:
    def __init__(self, renderer: Renderer, inputs: SwapInputs, seed: int, folder: UPath) -> None:
        self.renderer, self.inputs, self.seed, self.folder = renderer, inputs, seed, folder
        self.recipe, self.layout, self.segments = renderer.recipe, inputs.layout, segments_of(inputs.boxes)
        self._windows: dict[range, list[WindowTask]] = {}

    def tasks(self, segment: range) -> list[Task]:
        """A segment's tasks in an order that meets their needs, with each chunk right after its last window."""
        chunks = [self.chunk(frames) for frames in chunks_of(segment, self.recipe.rendering.chunk)]
        tasks: list[Task] = [*chunks, *self._windows_of(segment)]
        return sorted(tasks, key=lambda task: task.outputs.start if isinstance(task, WindowTask) else task.frames.stop)

    def pending(self, segments: Iterable[range]) -> list[Task]:
        """The segments' tasks that are not stored yet."""
        stored, tasks = set(files_under(self.folder)), [task for one in segments for task in self.tasks(one)]
        return [task for task in tasks if not {f"{task.name}.{suffix}" for suffix in task.suffixes} <= stored]

    def chunk(self, frames: range) -> ChunkTask:
        return ChunkTask(frames, needs=tuple(task.name for task in self.windows_making(frames)))

    def windows_making(self, frames: range) -> list[WindowTask]:
        """The window tasks that output any of `frames`, as far as those lie in one segment."""
        windows = self._windows_of(self._segment_at(frames.start))
        first = bisect_right(windows, frames.start, key=lambda task: task.outputs.stop)
        return windows[first : bisect_left(windows, frames.stop, key=lambda task: task.outputs.start)]

    def path(self, task: Task, suffix: str = "parquet") -> UPath:
        return self.folder / f"{task.name}.{suffix}"

    def is_edited(self, frames: range) -> bool:
        return self.renderer.windows.edits and bool(self.inputs.boxes.present[frames.start])

    def compose(self, frames: range, sources: Iterable[Frame] | None = None) -> Iterator[tuple[int, Frame, Frame]]:
        """Yields the index, source and finished frame over a stretch of one segment. Its windows must be stored."""
        crops_of = lru_cache(maxsize=1)(lambda task: RenderedCrops(self.path(task)))
        for index, source in zip(frames, sources or self.inputs.read(frames), strict=True):
            is_first = index == self._segment_at(index).start
            generator = self.renderer.keyframes if is_first and self.renderer.keyframes else self.renderer.windows
            if not self.is_edited(frames):
                yield index, source, source
            elif self.inputs.keyframe and index == self.first_frame.start:
                yield index, source, self.inputs.keyframe()
            elif isinstance(generator, FrameGenerator):
                yield index, source, generator.draw(source, index, self.inputs)
            else:
                (task,) = self.windows_making(range(index, index + 1))
                crop = crops_of(task)[index - task.outputs.start]
                yield index, source, finish_frame(source, crop, task.view, self.layout, index, self.recipe.paste)

    @property
    def first_frame(self) -> range:
        """The first frame that shows the object."""
        return self.layout.appearances[0][:1]

    def check_keyframe(self) -> dict[str, Peak]:
        """Reads the given key frame, if there is one, and measures how far the picture jumps after it."""
        if not self.inputs.keyframe:
            return {}
        ((index, source, given),) = self.compose(self.first_frame)
        return {"keyframe_jump": Peak(changed_outside(self.layout, index, source, given), index)}

    def _segment_at(self, index: int) -> range:
        return self.segments[bisect_right(self.segments, index, key=lambda segment: segment.stop)]

    def _windows_of(self, segment: range) -> list[WindowTask]:
        if segment not in self._windows:
            renderer, windows = self.renderer, list[WindowTask]()
            if renderer.denoises and self.is_edited(segment):
                is_given = bool(self.inputs.keyframe) and segment.start == self.first_frame.start
                holes, has_keyframe = self.layout.holes, is_given or bool(renderer.keyframes)
                for task in windows_of(segment, holes, self.recipe.views, has_keyframe)[is_given:]:
                    if generator := renderer.diffusion.get(task.stage):  # a frame generator draws where it is needed
                        view = (
                            generator.view(task.view, holes, segment.start) if task.stage == "keyframe" else task.view
                        )
                        windows.append(replace(task, view=view, needs=(windows[-1].name,) if windows else ()))
            self._windows[segment] = windows
        return self._windows[segment]


class FilePlan(RenderPlan):
    """The plan for a video file, with its track and the product's cut-out read from the cache."""

    def __init__(self, renderer: Renderer, spec: RenderSpec) -> None:
        cache, keys, recipe = InputCache(locate(spec.cache)), spec.video, renderer.recipe
        self.spec, self.video, track = spec, cache.video(keys), cache.summary(keys)
        old, hands, kept = (cache.masks(key) if key else None for key in (keys.track, keys.fingers, keys.keep))
        keep, boxes = Keep(track.faces, kept.__getitem__ if kept else None), track.boxes(recipe.placement)
        layout = plan_swap(boxes, cache.product(spec.product), track.shape, recipe, spec.adjustment, keep, old, hands)
        keyframe = lru_cache(partial(spec.keyframe.read, *track.shape[1::-1])) if spec.keyframe else None
        embedded = lru_cache(partial(load_prompt, cache.root))
        inputs = SwapInputs(self._decode, boxes, layout, spec.description, embedded, keyframe)
        super().__init__(renderer, inputs, spec.seed, spec.folder)

    def _decode(self, frames: range) -> Iterator[Frame]:
        return self.video.frames(span=frames)


def plan_cache(*renderers: Renderer) -> Callable[[RenderSpec], FilePlan]:
    """An LRU cache of render plans, since a worker meets many tasks of the same few videos."""
    by_kind = {renderer.kind: renderer for renderer in renderers}
    return lru_cache(maxsize=8)(lambda spec: FilePlan(by_kind[spec.renderer], spec))
