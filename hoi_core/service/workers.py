"""The service's workers, which run the same render tasks as a catalog's. Every call is idempotent."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import ParamSpec, TypeVar

from PIL import Image

from hoi_core.errors import RunFailed, TaskError, reading_input
from hoi_core.inputs.keyframe import GivenKeyframe
from hoi_core.inputs.preparer import InputPreparer
from hoi_core.inputs.prompts import PromptEmbedder
from hoi_core.layout.adjustment import Adjustment
from hoi_core.media.sound import Sound
from hoi_core.progress import interruptible
from hoi_core.render.chunks import Outcome, encode_chunk, join_chunks
from hoi_core.render.draft import SourceGenerator
from hoi_core.render.plan import VERSION, FilePlan, RenderSpec, plan_cache
from hoi_core.render.renderer import Renderer
from hoi_core.render.tasks import ChunkTask, Task, WindowTask
from hoi_core.render.worker import WindowWorker
from hoi_core.service.jobs import JobFiles, JobKind, StoredJob
from hoi_core.service.settings import Settings
from hoi_core.store import atomic_write, copy_file, exists, read_json, write_json

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class JobPlan:
    """What is left of a job's render plan, for the scheduler."""

    spec: RenderSpec
    pending: list[Task]
    total: int  # with the stored tasks
    warnings: list[str]


def renderers_for(model: Renderer) -> dict[JobKind, Renderer]:
    draft, source = Renderer.of("draft", model.recipe), Renderer("source", SourceGenerator(model.recipe))
    return {"result": model, "keyframe": model, "draft": draft, "source": source}


def _returning_errors(method: Callable[Arguments, Result]) -> Callable[Arguments, Result | TaskError]:
    @wraps(method)
    def guarded(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result | TaskError:
        try:
            return method(*arguments, **named)
        except Exception as error:
            return TaskError.of(error)

    return guarded


class TrackWorker:
    """Tracks a job's video, cuts out its product, and plans its tasks."""

    def __init__(self, model: Renderer, settings: Settings, device: str) -> None:
        self._renderers, self._settings = renderers_for(model), settings
        self._inputs = InputPreparer(model.recipe.tracking, settings.cache, device)
        self._prompts = PromptEmbedder(settings.cache, device)
        self._prompts.load(model.prompts(None))

    @_returning_errors
    def prepare(self, job: StoredJob) -> JobPlan:
        inputs, settings, renderer = self._inputs, self._settings, self._renderers[job.request.kind]
        with reading_input():
            video = inputs.keys_of_video(job.video, renderer.needs_hands)
            product = inputs.keys_of_product(job.product)
            keyframe = GivenKeyframe.of(job.keyframe) if job.keyframe else None
        inputs.prepare_product(job.product, product)
        with interruptible(partial(self._stop_if_ended, job.id)):
            inputs.prepare_video(job.video, video, settings.picture(job.id))
        work, adjustment = settings.work(job.id), Adjustment.of(job.video, job.product)
        seed, description = job.request.seed, job.product.description
        spec = RenderSpec.of(renderer, (video, product), adjustment, seed, settings.cache, work, description, keyframe)
        plan, warnings = FilePlan(renderer, spec), [*inputs.cache.warnings(video), *inputs.cache.warnings(product)]
        plan.check_keyframe()  # which refuses an unfit one
        self._prompts.embed(renderer.prompts(description))
        if job.request.kind == "keyframe":
            return JobPlan(spec, [*plan.windows_making(plan.first_frame)], 1, warnings)
        total = sum(len(plan.tasks(segment)) for segment in plan.segments)
        return JobPlan(spec, plan.pending(plan.segments), total, warnings)

    def _stop_if_ended(self, job_id: str) -> None:
        if not JobFiles(self._settings.store).is_open(job_id):
            raise RunFailed("the job was cancelled")


class RenderWorker:
    """Runs window tasks, of several jobs in one batch."""

    def __init__(self, model: Renderer, device: str) -> None:
        self._worker, self._plan_of = WindowWorker(model, device), plan_cache(model)

    def render(self, batch: list[tuple[RenderSpec, WindowTask]]) -> list[TaskError | None]:
        """Returns each task's error. After one, each is run alone, so that a job cannot fail the others."""
        if (error := self._render(batch)) and len(batch) > 1:
            return [self._render([one]) for one in batch]
        return [error] * len(batch)

    @_returning_errors
    def _render(self, batch: list[tuple[RenderSpec, WindowTask]]) -> None:
        self._worker.run([(self._plan_of(spec), task) for spec, task in batch])


class EncodeWorker:
    """Runs chunk tasks, and writes a job's result."""

    def __init__(self, model: Renderer, settings: Settings) -> None:
        self._settings, self._plan_of = settings, plan_cache(*renderers_for(model).values())

    @_returning_errors
    def encode(self, spec: RenderSpec, chunk: ChunkTask) -> None:
        encode_chunk(self._plan_of(spec), chunk)

    @_returning_errors
    def finish(self, job: StoredJob, spec: RenderSpec) -> Outcome | None:
        """Joins the chunks, or stores a key frame's picture. A result from before a crash is not written again."""
        plan, result, picture = self._plan_of(spec), self._settings.result(job.id), self._settings.picture(job.id)
        if job.request.kind == "keyframe":
            ((_, _, frame),) = plan.compose(plan.first_frame)
            with atomic_write(picture) as file:
                Image.fromarray(frame).save(file, "JPEG", quality=95, comment=plan.renderer.notice(spec.seed))
            return None
        if exists(stored := plan.folder / "outcome.json") and exists(result):
            return Outcome(**read_json(stored, "outcome", VERSION))
        with join_chunks(plan, result, Sound.of(plan.video)) as (outcome, preview):
            if outcome.scores:
                copy_file(preview, picture)
            write_json(stored, {"version": VERSION, **outcome.model_dump()})
        return outcome
