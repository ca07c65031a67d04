"""`hoi evaluate`: track and cut out, render each model as a catalog, score, and report."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from upath import UPath

from hoi_core.catalog.folder import Folder
from hoi_core.catalog.plan import Request
from hoi_core.dataset.footage import Footage
from hoi_core.errors import MOST_REASONS_PRINTED, InputError, reading_input
from hoi_core.evaluation.cases import STATE, Case, find_results
from hoi_core.evaluation.folder import check_folder, publish_photos
from hoi_core.evaluation.leakage import TrainingIndex
from hoi_core.evaluation.report import Findings
from hoi_core.evaluation.scoring import VideoMetrics
from hoi_core.evaluation.stages import EvalInputItem, EvalInputStage, ScoreItem, ScoreStage, write_true_keyframe
from hoi_core.evaluation.summary import ScoredCase, rank_products, summarise
from hoi_core.inputs.preparer import InputPreparer
from hoi_core.lease import lease
from hoi_core.progress import progress
from hoi_core.recipe import Recipe
from hoi_core.render.dit import BundleDit
from hoi_core.render.renderer import Renderer
from hoi_core.tables.rows import VideoRow
from hoi_pipelines.catalog import catalog, on_the_tracking_pool
from hoi_pipelines.executor import Executor, open_executor
from hoi_pipelines.mlflow_runs import EvaluationRun
from hoi_pipelines.registry import trained_on

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    cases: list[Case]
    methods: dict[str, Renderer | UPath]  # `model` and perhaps `baseline`: a renderer, or a folder of videos
    recipe: Recipe  # for tracking, judges and workers
    out: UPath
    cache: UPath
    frames: int | None
    true_keyframe: bool = False


def evaluate(job: Evaluation) -> Findings:
    names = {role: method.name if isinstance(method, Renderer) else str(method) for role, method in job.methods.items()}
    renderers = {role: method for role, method in job.methods.items() if isinstance(method, Renderer)}
    check_folder(job.out, list(renderers))
    footage = {role: _footage_of(renderer) for role, renderer in renderers.items()}
    with lease(job.out / STATE / "lease", f"another evaluation is writing to {job.out}") as held:
        mlflow_run, findings = EvaluationRun(job.methods, job.recipe, job.out, job.frames), None
        try:
            with open_executor(job.recipe) as executor:
                _check_paths(executor, job)
                every, left_out = _prepare_inputs(executor, job, footage)
                ready = [one for one in every if not one.errors]
                publish_photos(job.out, [one.case for one in ready])
                if job.true_keyframe:
                    ready = _with_true_keyframes(job, ready)
                for role, method in job.methods.items():
                    if ready:
                        _collect_videos(job, role, method, ready)
                missing = _score(executor, job, [one for one in ready if one.videos])
            photos = rank_products(every)
            unchecked = [role for role, known in footage.items() if known.unrecorded]
            found = Findings(names, every, list(summarise(every, list(names), missing)), photos, left_out, unchecked)
            held.check()
            check_folder(job.out, list(renderers))
            found.write(job.out)
            findings = found
        finally:
            mlflow_run.finish(findings)
    if not renderers:  # or their catalogs have logged these
        for line in findings.warnings[:MOST_REASONS_PRINTED]:
            log.warning("%s", line)
    for reason in missing.values():
        log.warning("missing: %s", reason)
    for reason, count in Counter(reason for _, _, reason in findings.errors).most_common(MOST_REASONS_PRINTED):
        log.warning("%d not scored: %s", count, reason)
    return findings


def _check_paths(executor: Executor, job: Evaluation) -> None:
    rows = [row for case in job.cases for row in (case.pair.video, case.pair.product, case.truth) if row]
    files, models = [url for row in rows for url in row.files], [*job.recipe.tracking.models, *job.recipe.judges.models]
    for method in job.methods.values():
        if isinstance(method, Renderer):
            files += method.files
            models += method.pretrained
        else:
            files += find_results(method, job.cases).values()
    executor.require_shared([job.out, job.cache], files, models)


def _footage_of(renderer: Renderer) -> Footage:
    footage = Footage()
    for stage, generator in renderer.diffusion.items():
        if isinstance(generator, BundleDit):
            footage |= trained_on(generator.bundle, stage)
    return footage


def _prepare_inputs(
    executor: Executor, job: Evaluation, footage: dict[str, Footage]
) -> tuple[list[ScoredCase], dict[str, str]]:
    """Tracks the clips and cuts out the products. Returns the cases to score, and the clips that were trained on."""
    items = {case.pair.video.label: EvalInputItem(case.pair.video) for case in job.cases}
    for case in job.cases:
        video, product = case.pair.video, case.pair.product
        item = EvalInputItem(video, own_photo=product) if case.task == "self" else EvalInputItem(product)
        items[item.name] = item
    log.info("tracking and cutting out %d inputs, unless the cache has them", len(items))
    indices = {role: TrainingIndex(known) for role, known in footage.items()}
    sources = frozenset(source for index in indices.values() for source in index.sources)
    stage = partial(EvalInputStage, job.recipe, job.cache, job.out, sources)
    results = executor.run(items.values(), partial(on_the_tracking_pool, executor, job.recipe, stage))
    errors, left_out = {}, {}
    for ((item, error),) in progress(results, len(items), "tracking and cutting out"):
        errors[item.name] = error
        if reason := _leak_in(item, indices):
            left_out[item.row.id] = reason
    scored = [ScoredCase(case) for case in job.cases if case.pair.video.id not in left_out]
    if not scored:
        clip, reason = min(left_out.items())
        raise InputError(f"all {len(left_out)} clips were trained on, such as {clip} ({reason}): give held-out ones")
    for one in scored:
        if error := errors[one.case.pair.video.label] or errors.get(one.case.pair.product.label):
            one.errors = dict.fromkeys(job.methods, error.reason)
    return scored, dict(sorted(left_out.items()))


def _leak_in(item: EvalInputItem, indices: dict[str, TrainingIndex]) -> str | None:
    """Why a clip would flatter the model or the baseline, if it would."""
    if not isinstance(item.row, VideoRow):
        return None
    for role, index in indices.items():
        if clip := index.sources.get(item.source) or index.sources.get(item.row.video):
            return f"the {role} was trained on this video, as {clip}"
    if item.signatures:
        with item.signatures.open("rb") as file:
            stored = dict(np.load(file, allow_pickle=False))
        for role, index in indices.items():
            if clip := index.original_of(stored["frames"], float(stored["fps"])):
                return f"the {role} was trained on a copy of this footage, {clip}"
    return None


def _with_true_keyframes(job: Evaluation, scored: list[ScoredCase]) -> list[ScoredCase]:
    """Gives each case its true first frame. Returns those whose truth could be read."""
    inputs = InputPreparer(job.recipe.tracking, job.cache)
    for one in progress(scored, len(scored), "taking the true first frames"):
        try:
            with reading_input():
                path = write_true_keyframe(one.case, inputs, job.recipe, job.frames, job.out)
        except InputError as error:
            one.errors = dict.fromkeys(job.methods, str(error))
        else:
            one.case = one.case.model_copy(update={"pair": replace(one.case.pair, keyframe=str(path))})
    return [one for one in scored if not one.errors]


def _collect_videos(job: Evaluation, role: str, method: Renderer | UPath, scored: list[ScoredCase]) -> None:
    """Renders a model's videos as a catalog, or finds a method's in its folder."""
    if isinstance(method, Renderer):
        pairs, folder = [one.case.pair for one in scored], Folder(job.out / role)
        _, rows = catalog(Request(pairs, method, folder, job.cache, refresh=True, frames=job.frames))
        for one, row in zip(scored, rows, strict=False):  # rows of removed pairs come last
            if row["status"] == "done":
                one.videos[role] = str(folder.result(one.case.name))
            else:
                one.errors[role] = row["reason"]
        return
    found = find_results(method, job.cases)
    for one in scored:
        if one.case.name in found:
            one.videos[role] = found[one.case.name]
        else:
            one.errors[role] = f"{method} has no video of it"


def _score(executor: Executor, job: Evaluation, scored: list[ScoredCase]) -> dict[str, str]:
    """Fills in each case's metrics. Returns why each feature extractor that a worker lacked is missing."""
    log.info("scoring %d videos", sum(len(one.videos) for one in scored))
    by_name, missing = {one.case.name: one for one in scored}, dict[str, str]()
    stage = partial(ScoreStage, job.recipe, job.cache, job.out, job.frames)
    recipes = {role: one.recipe if isinstance(one, Renderer) else job.recipe for role, one in job.methods.items()}
    placements = {role: recipe.placement for role, recipe in recipes.items()}
    with_hands = any(recipe.uses_hands for recipe in recipes.values())
    items = [ScoreItem(one.case, one.videos, placements, with_hands) for one in scored]
    results = executor.run(items, partial(on_the_tracking_pool, executor, job.recipe, stage))
    for ((item, error),) in progress(results, len(items), "scoring"):
        one = by_name[item.name]
        one.errors |= dict.fromkeys(one.videos, error.reason) if error else item.errors
        one.cards = {role: VideoMetrics.load(path) for role, path in item.cards.items()}
        one.comparison, one.warnings, missing = item.comparison, item.warnings, missing | item.missing
    return missing
