"""Starts torch's process group through a file. Its usual TCP store listens on every interface, with no token."""

import os
import tempfile
import uuid
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist
from ray.train.torch import TorchConfig


@dataclass
class OneMachineConfig(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, config: TorchConfig) -> None:
        self._folder = tempfile.TemporaryDirectory()
        store = Path(self._folder.name, uuid.uuid4().hex).as_uri()
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        worker_group.execute(_join, backend, store, config.timeout_s)


def _join(backend: str, store: str, timeout_seconds: int) -> None:
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(context.get_local_rank()), WORLD_SIZE=str(size))  # for DeepSpeed
    dist.init_process_group(backend, store, timedelta(seconds=timeout_seconds), size, rank)
