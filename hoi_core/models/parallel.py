"""Ulysses sequence parallelism, for training and for rendering."""

import atexit
import logging
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from hoi_core.errors import ModelError
from hoi_core.machine import ON_LOOPBACK
from hoi_core.models.family import Family, Tensors
from hoi_core.models.flow import Denoiser, sample

log = logging.getLogger(__name__)
Load = Callable[[torch.device], Denoiser]


def require_divisible(field: str, degree: int, family: Family, counts: dict[str, int]) -> None:
    for what, count in counts.items():
        if count % degree:
            raise ModelError(f"{field} {degree} does not divide the {family.stage} DiT's {count} {what}")


def split_sequences(transformer: Any, degree: int, device: torch.device) -> None:
    """Shards each sample's tokens over `degree` neighbouring ranks."""
    from diffusers import ContextParallelConfig

    shape = (dist.get_world_size() // degree, 1, degree)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replica", "ring", "ulysses"))
    # diffusers takes the rank modulo the number of accelerators, which a CPU has none of.
    with patch("torch.accelerator.device_count", lambda: 1) if device.type == "cpu" else nullcontext():
        transformer.enable_parallelism(
            config=ContextParallelConfig(ulysses_degree=degree, mesh=mesh["ring", "ulysses"])
        )


class SequenceParallelGroup:
    """Samples on several GPUs of one machine. This process is rank 0, and spawns the others, which `load` the DiT."""

    def __init__(self, denoiser: Denoiser, load: Load, device: torch.device) -> None:
        self._denoiser, family, size = denoiser, denoiser.family, denoiser.family.recipe.rendering.ulysses
        if device.type == "cuda" and torch.cuda.device_count() < size:
            raise ModelError(f"rendering.ulysses is {size}, but this machine shows {torch.cuda.device_count()} GPUs")
        cell, buckets = (family.patch * family.stride) ** 2, family.recipe.views.buckets
        counts = {"attention heads": denoiser.transformer.config.num_attention_heads}
        counts |= {f"tokens a frame in bucket {w}x{h}": w * h // cell for w, h in buckets}
        require_divisible("rendering.ulysses", size, family, counts)
        os.environ.update(ON_LOOPBACK)
        self._scratch, self._is_over = tempfile.TemporaryDirectory(), threading.Event()
        store, spawn = Path(self._scratch.name, "store").as_uri(), multiprocessing.get_context("spawn")
        self._pipes, followers = [], []
        for rank in range(1, size):
            theirs, ours = spawn.Pipe(duplex=False)
            given = (theirs, load, device.type, store, rank)
            followers.append(spawn.Process(target=_follow, args=given, daemon=True))
            followers[-1].start()
            self._pipes.append(ours)
        atexit.register(self._shutdown)
        threading.Thread(target=self._watch, args=(followers,), daemon=True).start()
        _join(denoiser, device, store, rank=0)

    def sample(self, cond: Tensors, seeds: Sequence[int]) -> torch.Tensor:
        packed = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in cond.items()})
        try:
            for pipe in self._pipes:
                pipe.send((packed, list(seeds)))
            return sample(self._denoiser, cond, seeds)
        except Exception as error:
            _abort(f"the leader failed: {error}")

    def _shutdown(self) -> None:
        self._is_over.set()
        if dist.is_initialized() and dist.get_backend() == "gloo":  # its threads can abort an exiting interpreter
            dist.destroy_process_group()

    def _watch(self, followers: list[Any]) -> None:
        wait([follower.sentinel for follower in followers])
        if not self._is_over.is_set():
            _abort("one of its processes died")


def _abort(reason: str) -> NoReturn:
    """Ends the process, since ranks that are out of step would deadlock. Ray replaces it, and a rerun resumes."""
    log.error("rendering.ulysses: %s", reason)
    os._exit(1)


def _join(denoiser: Denoiser, device: torch.device, store: str, rank: int) -> None:
    size = denoiser.family.recipe.rendering.ulysses
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store, world_size=size, rank=rank)
    split_sequences(denoiser.transformer, size, device)


def _follow(pipe: Connection, load: Load, kind: str, store: str, rank: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches all; the leader ends them
    device = torch.device(kind, rank) if kind == "cuda" else torch.device(kind)
    if kind == "cuda":
        torch.cuda.set_device(device)
    denoiser = load(device)
    _join(denoiser, device, store, rank)
    with suppress(EOFError):  # the leader has ended
        while True:
            packed, seeds = pipe.recv()
            cond = safetensors.torch.load(packed)
            sample(denoiser, {name: tensor.to(device) for name, tensor in cond.items()}, seeds)
