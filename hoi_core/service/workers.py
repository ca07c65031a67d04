"""What the service's workers do: the same tasks as a catalog's. Each may be done twice without harm."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import ParamSpec, TypeVar

from PIL import Image

from hoi_core.errors import RunFailed, is_systemic, reading_input, reason_of
from hoi_core.inputs.preparer import InputPreparer
from hoi_core.media.sound import Sound
from hoi_core.progress import interruptible
from hoi_core.render.chunks import Outcome, edited, encode_chunk, joined
from hoi_core.render.plan import VERSION, PlanCache, RendererKind, RenderPlan, RenderSpec, chunks_of
from hoi_core.render.renderer import Renderer
from hoi_core.render.steps import WindowTask
from hoi_core.render.windows import WindowWorker
from hoi_core.service.jobs import JobFiles, StoredJob
from hoi_core.service.settings import Settings
from hoi_core.store import atomic_write, copy_file, read_json, write_json

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Trouble:
    """An error as a value, since its class may not survive the way between processes."""

    reason: str
    may_pass: bool


@dataclass(frozen=True)
class Todo:
    order: RenderSpec
    segments: list[tuple[list[WindowTask], list[range]]]  # the steps and chunks of each that are not stored yet
    tasks: int  # with the stored ones


def _reporting(task: Callable[Arguments, Result]) -> Callable[Arguments, Result | Trouble]:
    @wraps(task)
    def reported(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result | Trouble:
        try:
            return task(*arguments, **named)
        except Exception as error:
            return Trouble(reason_of(error), is_systemic(error))

    return reported


class TrackWorker:
    def __init__(self, model: Renderer, settings: Settings, device: str) -> None:
        self._model, self._settings = model, settings
        self._inputs = InputPreparer(model.recipe.tracking, settings.cache, device)

    @_reporting
    def prepare(self, job: StoredJob) -> Todo:
        inputs, kind, recipe = self._inputs, job.request.kind, self._model.recipe
        model = Renderer.of("draft", recipe) if kind in ("draft", "source") else self._model
        renderer: RendererKind = "source" if kind == "source" else model.renderer
        with reading_input():
            video, product = inputs.keys_of_video(job.video, renderer == "draft"), inputs.keys_of_product(job.product)
        inputs.prepare_product(job.product, product)
        with interruptible(partial(self._stop_if_ended, job.id)):
            inputs.prepare_video(job.video, video, self._settings.picture(job.id))
        order = RenderSpec(
            video=video,
            product=product,
            scale=job.product.scale,
            rotate=job.product.rotate,
            seed=job.request.seed,
            renderer=renderer,
            model=model.digest,
            cache=str(inputs.cache),
            work=str(self._settings.work(job.id)),
        )
        tasks = RenderPlan(order, recipe)
        if kind == "keyframe":
            return Todo(order, [(tasks.steps(tasks.layout.appearances[0])[:1], [])], 1)
        stored = tasks.stored()
        segments = [
            (tasks.open_steps(segment, stored), tasks.open_chunks(chunks_of(segment, recipe), stored))
            for segment in tasks.segments
        ]
        return Todo(
            order, segments, sum(len(tasks.steps(segment)) for segment in tasks.segments) + len(tasks.all_chunks)
        )

    def _stop_if_ended(self, job_id: str) -> None:
        if not JobFiles(self._settings.store).is_open(job_id):
            raise RunFailed("the job was cancelled")


class RenderWorker:
    def __init__(self, model: Renderer, device: str) -> None:
        self._worker, self._desk = WindowWorker(model, device), PlanCache(model.recipe)

    def render(self, batch: list[tuple[RenderSpec, WindowTask]]) -> list[Trouble | None]:
        """One job's trouble is kept from the others in its batch."""
        if (trouble := self._render(batch)) and len(batch) > 1:
            return [self._render([one]) for one in batch]
        return [trouble] * len(batch)

    @_reporting
    def _render(self, batch: list[tuple[RenderSpec, WindowTask]]) -> None:
        self._worker.render([(self._desk.tasks(order), step) for order, step in batch])


class EncodeWorker:
    def __init__(self, model: Renderer, settings: Settings) -> None:
        self._settings, self._desk = settings, PlanCache(model.recipe)

    @_reporting
    def encode(self, order: RenderSpec, chunk: range) -> None:
        encode_chunk(self._desk.tasks(order), chunk)

    @_reporting
    def finish(self, job: StoredJob, order: RenderSpec) -> Outcome | None:
        """None for a key frame. A result that is there already, from before a crash, is not written again."""
        tasks, result, picture = self._desk.tasks(order), self._settings.result(job.id), self._settings.picture(job.id)
        if job.request.kind == "keyframe":
            ((_, frame),) = edited(tasks, tasks.layout.appearances[0][:1], [])
            with atomic_write(picture) as file:
                Image.fromarray(frame).save(file, "JPEG", quality=95, comment=order.notice)
            return None
        if (note := tasks.folder / "outcome.json").exists() and result.exists():
            return Outcome(**read_json(note, "outcome", VERSION))
        with joined(tasks, result, Sound.of(tasks.video)) as (outcome, preview):
            if outcome.scores:
                copy_file(preview, picture)
            write_json(note, {"version": VERSION, **outcome.model_dump()})
        return outcome
