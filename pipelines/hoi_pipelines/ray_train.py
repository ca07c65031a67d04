"""Runs training jobs on Ray Train. Workers report through a queue, since only the driver talks to MLflow."""

import logging
import os
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray
import torch
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.exceptions import RayError
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.util.queue import Empty, Queue

from hoi_core.errors import InputError, RunFailed, is_systemic, last_line
from hoi_core.lease import BEAT_SECONDS, Lease
from hoi_core.progress import bar
from hoi_core.training import trainer
from hoi_core.training.job import TrainingJob
from hoi_pipelines.cluster.nodes import is_on_one_machine, slots, worker_resources
from hoi_pipelines.cluster.ray_internals import file_rendezvous

if TYPE_CHECKING:  # every worker imports this file, and none needs MLflow
    from hoi_pipelines.mlflow_runs import Run


def fit(job: TrainingJob, queue: Queue) -> None:
    """Runs one job on Ray Train. Its last message to the queue is what went wrong, or an empty text."""
    cluster, is_local = job.recipe.cluster, isinstance(job.folder, Path)
    try:
        TorchTrainer(
            lambda: _work(job, queue),
            torch_config=file_rendezvous() if is_on_one_machine() else TorchConfig(),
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
        queue.put((job.stage, str(error) or repr(error)))


def _work(job: TrainingJob, queue: Queue) -> None:
    # Checkpoints are agreed over gloo, which would go by the host's name; on Debian that resolves to loopback.
    node_address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if node_address in [each.address for each in addresses]:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    device = get_device() if job.recipe.cluster.gpu else torch.device("cpu")
    try:
        trainer.train(job, device, lambda report: queue.put((job.stage, report)))
    except trainer.Diverged as error:  # returned, not raised, or Ray would start it again
        queue.put((job.stage, str(error)))
    except trainer.Refused as error:
        queue.put((job.stage, InputError(str(error))))


log = logging.getLogger(__name__)
STOP_SECONDS = 20
LOST_NODE = (
    "a node was lost, leaving room for %d of %d workers: waiting for another (or rerun with fewer cluster.workers)"
)


def supervise(jobs: list[tuple[TrainingJob, "Run"]], leases: Sequence[Lease]) -> None:
    """Runs the jobs side by side, logging their reports until each has ended. A lost lease stops them all."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # it must outlive any worker's node
    queue = Queue(actor_options={"num_cpus": 0, "label_selector": here})
    running = {job.stage: (job, run) for job, run in jobs}
    cluster, failures, had_room = jobs[0][0].recipe.cluster, [], False
    bars: dict[str, Any] = {}
    is_refused, next_check = False, 0.0
    # Tasks, since a thread cannot be stopped: its workers would go on, and its next call to Ray would end the process.
    task = ray.remote(num_cpus=0, label_selector=here, max_calls=1, max_retries=0)(fit)
    tasks = [task.remote(job, queue) for job, _ in jobs]
    try:
        for _, run in running.values():
            run.set_status("RUNNING")
        while running:
            if time.monotonic() >= next_check:
                _check_leases(leases)
                next_check = time.monotonic() + BEAT_SECONDS
            try:
                stage, message = queue.get(timeout=1)
            except Empty:
                ray.get(ray.wait(tasks, num_returns=len(tasks), timeout=0)[0])  # raises if one was killed
                room = slots(worker_resources(cluster))
                if had_room and room < cluster.workers:
                    log.warning(LOST_NODE, room, cluster.workers)
                had_room = room >= cluster.workers
                continue
            if stage not in running:
                continue
            job, run = running[stage]
            if isinstance(message, trainer.Report):
                if stage not in bars:  # only now is it known where a resumed run stands
                    bars[stage] = bar(job.recipe.model_of(stage).training.steps, f"training {stage}", message.step)
                bars[stage].update(message.step - bars[stage].n)
                _log(job, run, message)
                continue
            run.set_status("FAILED" if message else "FINISHED")
            if message:
                failures.append(f"{stage}: {message}")
            is_refused |= isinstance(message, InputError)
            del running[stage]
    except RayError as error:
        raise RunFailed(
            f"training lost a process on the driver's node (a rerun resumes): {last_line(error)}"
        ) from error
    finally:
        _stop(tasks)
        for drawn in bars.values():
            drawn.close()
        for _, run in running.values():
            run.set_status("KILLED")
    if failures:
        raise (InputError if is_refused else RunFailed)("\n".join(failures))


def _check_leases(leases: Sequence[Lease]) -> None:
    """Raises if one is lost. A store that does not answer has not taken it, and must not end a week of training."""
    for held in leases:
        try:
            held.check()
        except Exception as error:
            if not is_systemic(error):
                raise
            log.warning("cannot tell whether this job still holds its lease: %s", error)


def _stop(tasks: list[Any]) -> None:
    """Cancels the jobs: gently first, since only then does Ray Train give the workers' resources back."""
    for task in tasks:
        ray.cancel(task, recursive=False)
    for task in ray.wait(tasks, num_returns=len(tasks), timeout=STOP_SECONDS)[1]:
        ray.cancel(task, force=True)


def _log(job: TrainingJob, run: "Run", report: trainer.Report) -> None:
    shown = ("epoch", "loss", "validation_loss", "tokens_per_second", "mfu")
    if figures := [f"{name.replace('_', ' ')} {report.metrics[name]:.4g}" for name in shown if name in report.metrics]:
        steps = job.recipe.model_of(job.stage).training.steps
        log.info("%s: step %d of %d, %s", job.stage, report.step, steps, ", ".join(figures))
    run.log(report)
