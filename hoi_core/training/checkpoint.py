"""Sharded checkpoints in safetensors, on any store. `checkpoint.json` is written last, and makes one count."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from pydantic import BaseModel
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.models.tensor_files import TensorFiles, TensorShard, write_tensor_files
from hoi_core.recipe import Stage
from hoi_core.store import copy_file, read_json, write_json

VERSION = 1
MARKER = "checkpoint.json"
PROMPTS = "prompts.safetensors"


class CheckpointMeta(BaseModel):
    stage: Stage
    step: int
    updates: int  # steps that were not skipped
    recipe: dict[str, Any]
    config: dict[str, Any]
    dataset_version: str
    init: str | None
    run_id: str
    files: list[str] = []


@dataclass(frozen=True)
class Checkpoint:
    folder: UPath
    meta: CheckpointMeta

    @classmethod
    def open(cls, folder: UPath) -> "Checkpoint":
        return cls(folder, CheckpointMeta(**read_json(folder / MARKER, "checkpoint", VERSION)))

    @classmethod
    def latest(cls, stage_folder: UPath) -> "Checkpoint | None":
        complete = [folder for folder in _step_folders(stage_folder) if (folder / MARKER).exists()]
        return cls.open(complete[-1]) if complete else None

    @classmethod
    def find(cls, path: UPath, stage: Stage) -> "Checkpoint":
        """`path` is a checkpoint, or a run or one of its stages, of which the latest is meant."""
        checkpoint = cls.latest(path) or cls.latest(path / stage) or cls.open(path)
        if checkpoint.meta.stage != stage:
            raise InputError(f"{checkpoint.folder} is a {checkpoint.meta.stage} checkpoint, not a {stage} one")
        return checkpoint

    def tensors(self) -> TensorFiles:
        return TensorFiles(self.folder / name for name in self.meta.files)


class CheckpointWriter:
    """Every rank copies its part to host memory and writes it in the background while training goes on."""

    def __init__(self, stage_folder: UPath, keep: int) -> None:
        self._folder, self._keep = stage_folder, keep
        # Its own group, since it runs beside the loop's collectives. Idle ranks wait out the whole write.
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(hours=12))
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def save(self, meta: CheckpointMeta, state: dict[str, TensorShard]) -> None:
        self.wait()
        copies = {name: TensorShard(part.start, part.values.to("cpu", copy=True)) for name, part in state.items()}
        self._saving = self._thread.submit(self._write, meta, copies)

    def wait(self) -> None:
        if self._saving:
            self._saving.result()

    def raise_if_failed(self) -> None:
        if self._saving and self._saving.done():
            self.wait()

    def _write(self, meta: CheckpointMeta, state: dict[str, TensorShard]) -> None:
        folder = self._folder / "checkpoints" / f"step-{meta.step:08}"
        mine: list[str] | None = None
        everyone: list[Any] = [None] * dist.get_world_size()
        try:
            if not all(part.values.isfinite().all() for part in state.values()):
                raise FloatingPointError(f"step {meta.step} has non-finite weights, so it was not saved")
            mine = sorted(set(write_tensor_files(folder, f"rank{dist.get_rank():04}", state.items()).values()))
        finally:
            state.clear()
            dist.all_gather_object(everyone, mine, group=self._group)
        if None in everyone:
            raise OSError(f"rank {everyone.index(None)} could not save step {meta.step}")
        if dist.get_rank() == 0:
            copy_file(self._folder / PROMPTS, folder / PROMPTS)
            files = [name for names in everyone for name in names]
            write_json(folder / MARKER, {"version": VERSION, **meta.model_dump(), "files": files})
            self._prune(newest=folder)

    def _prune(self, newest: UPath) -> None:
        folders = [folder for folder in _step_folders(self._folder) if folder.name <= newest.name]
        kept = [folder for folder in folders if (folder / MARKER).exists()][-self._keep :]
        for folder in folders:
            if folder not in kept:
                (folder / MARKER).unlink(missing_ok=True)  # first, so that a half-deleted one never counts
                folder.fs.rm(folder.path, recursive=True)


def _step_folders(stage_folder: UPath) -> list[UPath]:
    parent = stage_folder / "checkpoints"
    parent.fs.invalidate_cache()  # other processes write here
    children = parent.iterdir() if parent.is_dir() else ()
    return sorted((child for child in children if child.name.startswith("step-")), key=lambda child: child.name)
