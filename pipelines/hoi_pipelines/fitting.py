"""One stage on Ray Train. Workers send their reports to a queue, since the driver alone talks to MLflow."""

import os
import uuid
from pathlib import Path

import psutil
import ray
import torch
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.util.queue import Queue

from hoi_core.training import loop
from hoi_core.training.job import TrainingJob
from hoi_pipelines.rendezvous import OneMachineConfig
from hoi_pipelines.resources import is_on_one_machine, worker_resources


def fit(job: TrainingJob, queue: Queue) -> None:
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
        queue.put((job.stage, str(error) or repr(error)))


def _work(job: TrainingJob, queue: Queue) -> None:
    # Checkpoints are agreed over gloo, which would go by the host's name; on Debian that resolves to loopback.
    node_address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if node_address in [each.address for each in addresses]:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    device = get_device() if job.recipe.cluster.gpu else torch.device("cpu")
    try:
        loop.train(job, device, lambda report: queue.put((job.stage, report)))
    except loop.Diverged as error:  # returned, not raised, or Ray would start it again
        queue.put((job.stage, str(error)))
