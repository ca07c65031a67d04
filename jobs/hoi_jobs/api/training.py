"""From recordings to a bundle. Each job imports only what it needs, and checks what it can before Ray starts."""

import logging
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, PositiveInt
from upath import UPath

from hoi_core.dataset.manifest import latest_version, read_manifest
from hoi_core.errors import InputError
from hoi_core.recipe import STAGES, Recipe, Stage
from hoi_core.store import is_file, locate
from hoi_jobs.api.arguments import Url, job, output_folder
from hoi_jobs.api.results import Planned, Prepared, Trained
from hoi_jobs.resolve import Overrides, open_dataset_recipe, open_recipe

if TYPE_CHECKING:
    from hoi_core.training.checkpoint import Checkpoint

log = logging.getLogger(__name__)


@job
def prepare(
    clips: Url, *, out: Url, recipe: Url | None = None, overrides: Overrides = (), cache: Url | None = None
) -> Prepared:
    """Turns recordings into a training set, or brings one up to date."""
    from hoi_core.tables.sources import list_videos

    root = output_folder(out)
    stored = read_manifest(root, latest_version(root)).recipe if is_file(root / "dataset.json") else None
    chosen = open_dataset_recipe(recipe or "small", overrides, stored)
    tracks, rows = output_folder(cache or root / "cache"), list_videos(locate(clips))
    from hoi_pipelines.prepare import prepare

    dataset = prepare(rows, chosen, root, tracks, locate(clips))
    manifest = dataset.manifest
    return Prepared(
        str(root), dataset.version, len(manifest.clips), manifest.pairs, len(manifest.rejected), len(manifest.failures)
    )


@job
def train(
    dataset: Url,
    *,
    out: Url,
    stage: Literal[Stage, "both"] = "both",
    init: Url | None = None,
    register: str | None = None,
    recipe: Url | None = None,
    overrides: Overrides = (),
) -> Trained:
    """Trains the DiTs, or resumes their training. With both stages it also exports `out/bundle`."""
    from hoi_core.bundle import Bundle

    root, run = locate(dataset), output_folder(out)
    chosen = open_recipe(recipe, overrides, read_manifest(root, latest_version(root)).recipe)
    if register and stage != "both":
        raise InputError("--register needs a bundle: train both stages, or give it to hoi export")
    _check_registration(register)
    origin = Bundle.open(locate(init)) if init else None
    from hoi_pipelines.train import train

    train(root, run, chosen, _stages(chosen, stage), origin)
    if stage != "both":
        return Trained(str(run / stage))
    return export(
        keyframe=run if "keyframe" in chosen.stages else None, video=run, out=run / "bundle", register=register
    )


@job
def export(
    *,
    video: Url,
    out: Url,
    keyframe: Url | None = None,
    register: str | None = None,
    recipe: Url | None = None,
    overrides: Overrides = (),
) -> Trained:
    """Joins two checkpoints, or two runs' latest, into a bundle. Without `keyframe`, klein makes the key frames."""
    from hoi_core.training.checkpoint import Checkpoint
    from hoi_core.training.export import export_bundle

    _check_registration(register)
    places = {stage: locate(url) for stage, url in zip(STAGES, (keyframe, video), strict=True) if url}
    folder = output_folder(out)
    checkpoints = {stage: Checkpoint.find(place, stage) for stage, place in places.items()}
    for stage, checkpoint in checkpoints.items():
        _check_finished(checkpoint, places[stage], folder, register)
    bundle = export_bundle(checkpoints, folder, lambda fields: open_recipe(recipe, overrides, fields))
    if not register:
        return Trained(str(bundle.folder))
    from hoi_pipelines.registry import register_bundle

    return Trained(str(bundle.folder), *register_bundle(bundle, register))


@job
def plan(
    dataset: Url | None = None,
    *,
    stage: Literal[Stage, "both"] = "both",
    pairs: PositiveInt = 38_000,
    mfu: Annotated[float, Field(ge=0.01, le=1)] = 0.3,
    recipe: Url | None = None,
    overrides: Overrides = (),
) -> Planned:
    """Memory, sizes and hours of a training run, without a GPU."""
    from hoi_core.dataset.shards import Dataset
    from hoi_core.training.estimate import TrainingEstimate

    prepared = Dataset(locate(dataset)) if dataset else None
    chosen = (
        open_recipe(recipe, overrides, prepared.manifest.recipe)
        if prepared
        else open_recipe(recipe or "wan14b", overrides)
    )
    estimate = TrainingEstimate(chosen, _stages(chosen, stage), prepared, pairs, mfu)
    stages = {str(name): asdict(needs) for name, needs in estimate.stages.items()}
    return Planned(estimate.buckets.total(), estimate.dataset_bytes, stages, "\n".join(estimate.in_words()))


def _stages(recipe: Recipe, asked: Literal[Stage, "both"]) -> tuple[Stage, ...]:
    if asked == "both":
        return recipe.stages
    if asked not in recipe.stages:
        raise InputError(f"with pretrained_keyframes there is no {asked} DiT to train")
    return (asked,)


def _check_finished(checkpoint: "Checkpoint", named: UPath, out: UPath, register: str | None) -> None:
    """Keeps an unfinished run from passing for its result: in the registry, or where `train` will put that."""
    meta = checkpoint.meta
    if meta.step >= (steps := Recipe.from_stored(meta.recipe).model_of(meta.stage).training.steps):
        return
    state = f"the {meta.stage} DiT has done only {meta.step} of its {steps} steps"
    is_the_runs_own = out.resolve() == (checkpoint.folder.parent.parent.parent / "bundle").resolve()
    if named != checkpoint.folder and (register or is_the_runs_own):
        raise InputError(f"{state}: finish the run, or take it as it is with --{meta.stage} {checkpoint.folder}")
    log.warning("%s", state)


def _check_registration(register: str | None) -> None:
    if register:
        from hoi_pipelines.registry import split_model_name

        split_model_name(register)
