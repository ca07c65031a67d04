"""`hoi train` on Ray Train. Workers send reports to the driver, which alone talks to MLflow."""

import logging
import threading
import uuid
from pathlib import Path

import ray
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.util.queue import Empty, Queue
from upath import UPath

from hoi_core.bundle import Bundle
from hoi_core.errors import InputError, RunFailed
from hoi_core.models.architecture import config_of
from hoi_core.recipe import Recipe, Stage
from hoi_core.training import loop
from hoi_core.training.checkpoint import PROMPTS, Checkpoint
from hoi_core.training.dataset import Dataset
from hoi_core.training.job import Job, check_pin, check_ulysses, prepare_origin, read_pin, write_pin
from hoi_pipelines.experiments import Run
from hoi_pipelines.rendezvous import OneMachineConfig
from hoi_pipelines.resources import is_on_one_machine, require, slots, worker_resources
from hoi_pipelines.runtime import ray_session

log = logging.getLogger(__name__)
LOST_NODE = (
    "a node was lost, leaving room for %d of %d workers: waiting for another (or rerun with fewer cluster.workers)"
)


def train(root: UPath, run: UPath, recipe: Recipe, stages: tuple[Stage, ...], init: Bundle | None = None) -> None:
    """Trains each stage in `run/<stage>`, or resumes it there."""
    if init:
        init.check_fits(recipe, stages, rendering=False)
    origin = init.folder if init else None
    datasets = {stage: _checked_dataset(root, run / stage, recipe, stage, origin) for stage in stages}
    unfinished = [stage for stage in stages if not _is_finished(run / stage, recipe, stage)]
    if not unfinished:
        return
    with ray_session():
        each = worker_resources(recipe.cluster)
        require(recipe.cluster.workers, each)
        jobs = [_start(stage, recipe, datasets[stage], run / stage, origin) for stage in unfinished]
        fit_together = slots(each) >= len(jobs) * recipe.cluster.workers
        for group in [jobs] if fit_together else [[job] for job in jobs]:
            _supervise(group)


def _checked_dataset(root: UPath, folder: UPath, recipe: Recipe, stage: Stage, init: UPath | None) -> Dataset:
    """The version that the stage is pinned to, or the latest for a new run."""
    if pin := read_pin(folder):
        check_pin(folder, pin, stage, recipe, init)
        if not (root / "versions" / f"{pin['dataset_version']}.json").exists():
            raise InputError(f"{folder} was started on dataset version {pin['dataset_version']}, which {root} lacks")
    dataset = Dataset(root, pin["dataset_version"] if pin else None)
    dataset.check_encoded_for(recipe)
    if not (samples := dataset.samples("train")):
        raise InputError(f"dataset {root} has no clip in the train split")
    buckets = {sample.bucket for sample in (*samples, *dataset.samples("validation"))}
    check_ulysses(stage, recipe, config_of(stage, recipe), buckets)
    if base := recipe.model_of(stage).base:
        log.info("%s: fine-tuning %s, licence: %s", stage, base.model, base.licence)
    return dataset


def _is_finished(folder: UPath, recipe: Recipe, stage: Stage) -> bool:
    checkpoint = Checkpoint.latest(folder)
    done, steps = checkpoint.progress.step if checkpoint else 0, recipe.model_of(stage).training.steps
    if checkpoint:
        log.info("%s: %d of %d steps are already done", stage, done, steps)
    return done == steps


def _start(stage: Stage, recipe: Recipe, dataset: Dataset, folder: UPath, init: UPath | None) -> Job:
    pin = read_pin(folder)
    if not (pin and (folder / PROMPTS).exists()):
        if recipe.model_of(stage).base:  # on a worker's node, which has the memory and keeps the download
            task = ray.remote(prepare_origin).options(num_gpus=int(recipe.cluster.gpu))
            try:
                ray.get(task.remote(stage, recipe, init, folder))
            except InputError as error:
                raise InputError(str(getattr(error, "cause", error))) from error
        else:
            prepare_origin(stage, recipe, init, folder)
    tags = {"dataset": str(dataset.root), "dataset_fingerprint": dataset.version, "folder": str(folder)}
    run_id = pin["run_id"] if pin else Run.create(f"{folder.parent.name}/{stage}", stage, recipe, tags).id
    job = Job(stage, recipe, dataset.root, dataset.version, folder, init, run_id)
    write_pin(job)
    return job


def _supervise(jobs: list[Job]) -> None:
    """Runs the jobs side by side, logging their reports until each has ended."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # it must outlive any worker's node
    queue = Queue(actor_options={"num_cpus": 0, "label_selector": here})
    running = {job.stage: (job, Run(job.run_id)) for job in jobs}
    cluster, failures, had_room = jobs[0].recipe.cluster, [], False
    try:
        for job, run in running.values():
            run.set_status("RUNNING")
            threading.Thread(target=_fit, args=(job, queue), daemon=True).start()
        while running:
            try:
                stage, message = queue.get(timeout=1)
            except Empty:
                room = slots(worker_resources(cluster))
                if had_room and room < cluster.workers:
                    log.warning(LOST_NODE, room, cluster.workers)
                had_room = room >= cluster.workers
                continue
            if stage not in running:
                continue
            job, run = running[stage]
            if isinstance(message, loop.Report):
                _log(job, run, message)
                continue
            run.set_status("FAILED" if message else "FINISHED")
            failures += [f"{stage}: {message}"] if message else []
            del running[stage]
    finally:
        for _, run in running.values():
            run.set_status("KILLED")
    if failures:
        raise RunFailed("\n".join(failures))


def _log(job: Job, run: Run, report: loop.Report) -> None:
    shown = ("loss", "validation_loss", "tokens_per_second", "mfu")
    if figures := [f"{name.replace('_', ' ')} {report.metrics[name]:.4g}" for name in shown if name in report.metrics]:
        log.info(
            "%s: step %d of %d, %s",
            job.stage,
            report.step,
            job.recipe.model_of(job.stage).training.steps,
            ", ".join(figures),
        )
    try:
        run.log(report)
    except Exception as error:  # a tracking server's outage must not end a week of training
        log.warning("MLflow did not take step %d: %s", report.step, error)


def _fit(job: Job, queue: Queue) -> None:
    """Ends by sending what went wrong, or an empty text."""
    cluster, is_local = job.recipe.cluster, isinstance(job.folder, Path)
    try:
        TorchTrainer(
            lambda: _work(job, queue),
            torch_config=OneMachineConfig() if is_on_one_machine() else TorchConfig(),
            scaling_config=ScalingConfig(
                num_workers=cluster.workers, use_gpu=cluster.gpu, resources_per_worker=worker_resources(cluster)
            ),
            run_config=RunConfig(
                name=f"{job.stage}-{uuid.uuid4().hex[:8]}",  # we resume from our own checkpoints, not from Ray's state
                storage_path=(job.folder / "ray").path,
                storage_filesystem=None if is_local else PyFileSystem(FSSpecHandler(job.folder.fs)),
                failure_config=FailureConfig(max_failures=cluster.restarts),
            ),
        ).fit()
        queue.put((job.stage, ""))
    except Exception as error:
        if ray.is_initialized():  # else the user interrupted us
            queue.put((job.stage, str(error) or repr(error)))


def _work(job: Job, queue: Queue) -> None:
    try:
        loop.train(job, get_device(), lambda report: queue.put((job.stage, report)))
    except loop.Diverged as error:  # returned, not raised, or Ray would start it again
        queue.put((job.stage, str(error)))
