"""`hoi train`: the checks before a GPU is booked, and each stage's run config and MLflow run."""

import logging
from contextlib import ExitStack

import ray
from upath import UPath

from hoi_core.bundle import MARKER, Bundle
from hoi_core.dataset.manifest import latest_version, manifest_path
from hoi_core.dataset.shards import Dataset
from hoi_core.errors import InputError
from hoi_core.lease import lease
from hoi_core.models.families import family_of
from hoi_core.models.family import PROMPTS
from hoi_core.recipe import Recipe, Stage
from hoi_core.store import is_file
from hoi_core.training.checkpoint import Checkpoint
from hoi_core.training.job import (
    TrainingJob,
    check_run_config,
    check_ulysses,
    pin_in,
    prepare_origin,
    read_run_config,
    write_run_config,
)
from hoi_core.training.sampler import BucketSampler, busy_share
from hoi_pipelines.cluster.nodes import require, slots, worker_resources
from hoi_pipelines.cluster.session import ray_session
from hoi_pipelines.cluster.shared_paths import require_shared
from hoi_pipelines.mlflow_runs import Run
from hoi_pipelines.ray_train import supervise

log = logging.getLogger(__name__)


def train(root: UPath, run: UPath, recipe: Recipe, stages: tuple[Stage, ...], init: Bundle | None = None) -> None:
    """Trains each stage in `run/<stage>`, or resumes it there."""
    if init:
        init.check_fits(recipe, stages, rendering=False)
    origin = init.folder if init else None
    datasets = {stage: _checked_dataset(root, run / stage, recipe, stage, origin) for stage in stages}
    unfinished = [stage for stage in stages if not _is_finished(run / stage, recipe, stage)]
    if not unfinished:
        return
    with ray_session(), ExitStack() as leases:
        each = worker_resources(recipe.cluster)
        bases = [] if origin else [base.model for base in recipe.bases(unfinished)]
        manifests = [manifest_path(root, dataset.version) for dataset in datasets.values()]
        require_shared([run], map(str, [*manifests, *([origin / MARKER] if origin else [])]), bases, each)
        require(recipe.cluster.workers, each)
        held = []
        for stage in unfinished:
            held.append(leases.enter_context(lease(run / stage / "lease", f"another job is training in {run / stage}")))
            _announce(stage, recipe, datasets[stage])
        jobs = [_start(stage, recipe, datasets[stage], run / stage, origin) for stage in unfinished]
        fit_together = slots(each) >= len(jobs) * recipe.cluster.workers
        for group in [jobs] if fit_together else [[job] for job in jobs]:
            supervise(group, held)
    for stage in unfinished:
        if (best := Checkpoint.best(run / stage)) and best.meta.step < recipe.model_of(stage).training.steps:
            log.warning(
                "%s: validation was best at step %d; export takes --%s %s", stage, best.meta.step, stage, best.folder
            )


def _checked_dataset(root: UPath, folder: UPath, recipe: Recipe, stage: Stage, init: UPath | None) -> Dataset:
    """Opens the version that the stage is pinned to, or the latest for a new run, and checks it against the recipe."""
    if pinned := read_run_config(folder):
        check_run_config(folder, pinned, stage, recipe, init)
        if not is_file(manifest_path(root, pinned["dataset_version"])):
            raise InputError(f"{folder} was started on dataset version {pinned['dataset_version']}, which {root} lacks")
    dataset = Dataset(root, pinned["dataset_version"] if pinned else None)
    if pinned and dataset.version != latest_version(root):
        log.warning("%s: the dataset has changed, but this run keeps the old one; another --out takes the new", stage)
    dataset.check_encoded_for(recipe, stage)
    if not (samples := dataset.samples("train")):
        raise InputError(f"dataset {root} has no clip in the train split")
    buckets = {sample.bucket for sample in (*samples, *dataset.samples("validation"))}
    family = family_of(recipe, stage)
    check_ulysses(family, family.config(), buckets)
    return dataset


def _is_finished(folder: UPath, recipe: Recipe, stage: Stage) -> bool:
    checkpoint = Checkpoint.latest(folder)
    done, steps = checkpoint.meta.step if checkpoint else 0, recipe.model_of(stage).training.steps
    if checkpoint:
        log.info("%s: %d of %d steps are already done", stage, done, steps)
    return done == steps


def _announce(stage: Stage, recipe: Recipe, dataset: Dataset) -> None:
    """Logs what a user should know before the hours are spent."""
    if rejected := len(dataset.manifest.rejected):
        log.warning("%s: the dataset has %d clips, and left out %d", stage, len(dataset.manifest.clips), rejected)
    training, samples = recipe.model_of(stage).training, dataset.samples("train")
    epochs = training.steps / BucketSampler(samples, training.batch, 0).steps_per_epoch
    log.info("%s: %d steps are %.1f epochs of %d pairs", stage, training.steps, epochs, len(samples))
    if not dataset.samples("validation"):
        remedy = "give some clips the split validation, or raise pairs.validation_share"
        log.warning("%s: the dataset has no validation clip, so overfitting would not show: %s", stage, remedy)
    if (busy := busy_share(training.batch, recipe.cluster)) < 1:
        log.warning("%s: workers idle %.0f%% of the time: the batch does not divide", stage, 100 - 100 * busy)
    if base := recipe.model_of(stage).base:
        log.info("%s: fine-tuning %s, licence: %s", stage, base.model, base.licence)


def _start(
    stage: Stage, recipe: Recipe, dataset: Dataset, folder: UPath, init: UPath | None
) -> tuple[TrainingJob, Run]:
    pinned = read_run_config(folder)
    pin = pin_in(pinned or {})
    if not (pinned and is_file(folder / PROMPTS)):
        if recipe.model_of(stage).base:  # on a worker's node, which has the memory and keeps the download
            task = ray.remote(prepare_origin).options(num_gpus=int(recipe.cluster.gpu))
            try:
                found = ray.get(task.remote(stage, recipe, init, folder))
            except InputError as error:
                raise InputError(str(getattr(error, "cause", error))) from error
        else:
            found = prepare_origin(stage, recipe, init, folder)
        pin = pin if pin.digests else found
    tags = {"dataset": str(dataset.root), "dataset_fingerprint": dataset.version, "folder": str(folder)}
    run = Run.find(pinned["run_id"]) if pinned else None
    if pinned and not run:
        log.warning("%s: this MLflow has no run %s, so a new one continues it", stage, pinned["run_id"])
        tags["continues"] = pinned["run_id"]
    run = run or Run.create(f"{folder.parent.name}/{stage}", stage, recipe, tags)
    job = TrainingJob(stage, recipe, dataset.root, dataset.version, folder, init, run.id, pin)
    write_run_config(job)
    return job, run
