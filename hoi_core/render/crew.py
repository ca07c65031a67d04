"""Spreads each window's tokens over several GPUs of one machine. This process leads, and starts one for each other."""

import atexit
import logging
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from safetensors.torch import load, save

from hoi_core.bundle import load_denoiser
from hoi_core.errors import ModelError
from hoi_core.machine import ON_LOOPBACK
from hoi_core.models.autoencoder import stride_of
from hoi_core.models.conditioning import Tensors
from hoi_core.models.denoisers import Denoiser
from hoi_core.models.flow import sample
from hoi_core.models.ulysses import split_sequences
from hoi_core.recipe import Recipe

log = logging.getLogger(__name__)


class SequenceParallelGroup:
    def __init__(self, denoiser: Denoiser[Any], recipe: Recipe, folder: Path, device: torch.device) -> None:
        """`folder` is the bundle's, and `denoiser` its video DiT."""
        self._denoiser, size = denoiser, recipe.rendering.ulysses
        _check_divides(denoiser, recipe, device)
        os.environ.update(ON_LOOPBACK)
        self._scratch, self._is_over = tempfile.TemporaryDirectory(), threading.Event()
        store, spawn = Path(self._scratch.name, "store").as_uri(), multiprocessing.get_context("spawn")
        self._lines, followers = [], []
        for rank in range(1, size):
            theirs, ours = spawn.Pipe(duplex=False)
            given = (theirs, recipe, Path(str(folder)), device.type, store, rank)
            followers.append(spawn.Process(target=_follow, args=given, daemon=True))
            followers[-1].start()
            self._lines.append(ours)
        atexit.register(self._disband)
        threading.Thread(target=self._watch, args=(followers,), daemon=True).start()
        _join(denoiser, size, device, store, rank=0)

    def sample(self, given: Tensors, seeds: Sequence[int]) -> torch.Tensor:
        packed = save({name: tensor.cpu().contiguous() for name, tensor in given.items()})
        try:
            for line in self._lines:
                line.send((packed, list(seeds)))
            return sample(self._denoiser, given, seeds)
        except Exception as error:
            _give_up(f"the leader failed: {error}")

    def _disband(self) -> None:
        self._is_over.set()
        if dist.is_initialized() and dist.get_backend() == "gloo":  # its threads can abort an exiting interpreter
            dist.destroy_process_group()

    def _watch(self, followers: list[Any]) -> None:
        wait([follower.sentinel for follower in followers])
        if not self._is_over.is_set():
            _give_up("one of its processes died")


def _give_up(reason: str) -> NoReturn:
    """Ranks that are out of step would wait for each other for ever. Ray replaces a worker, and a rerun resumes."""
    log.error("rendering.ulysses: %s", reason)
    os._exit(1)


def _check_divides(denoiser: Denoiser[Any], recipe: Recipe, device: torch.device) -> None:
    size, cell = recipe.rendering.ulysses, (2 * stride_of(recipe.video)) ** 2
    if device.type == "cuda" and torch.cuda.device_count() < size:
        raise ModelError(f"rendering.ulysses is {size}, but this machine shows {torch.cuda.device_count()} GPUs")
    counts = {"attention heads": denoiser.transformer.config.num_attention_heads}
    counts |= {f"tokens a frame in bucket {w}x{h}": w * h // cell for w, h in recipe.views.buckets}
    for what, count in counts.items():
        if count % size:
            raise ModelError(f"rendering.ulysses {size} does not divide the video DiT's {count} {what}")


def _join(denoiser: Denoiser[Any], size: int, device: torch.device, store: str, rank: int) -> None:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store, world_size=size, rank=rank)
    split_sequences(denoiser.transformer, size, device)


def _follow(line: Connection, recipe: Recipe, folder: Path, kind: str, store: str, rank: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches all; the leader ends them
    device = torch.device(kind, rank) if kind == "cuda" else torch.device(kind)
    if kind == "cuda":
        torch.cuda.set_device(device)
    denoiser = load_denoiser("video", recipe, folder, device)
    _join(denoiser, recipe.rendering.ulysses, device, store, rank)
    with suppress(EOFError):  # the leader has ended
        while True:
            packed, seeds = line.recv()
            sample(denoiser, {name: tensor.to(device) for name, tensor in load(packed).items()}, seeds)
