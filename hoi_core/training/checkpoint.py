"""Sharded checkpoints in safetensors, on any store. `checkpoint.json` is the commit marker: it is written last."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from pydantic import BaseModel
from upath import UPath

from hoi_core.errors import InputError
from hoi_core.models.family import PROMPTS, Config, Family, Tensors
from hoi_core.models.tensor_files import TensorFiles, TensorShard, write_tensor_files
from hoi_core.recipe import Stage
from hoi_core.store import copy_file, read_json, seed_from, write_json
from hoi_core.training.engine import Engine, whole_shapes
from hoi_core.training.lora import base_name, initial_adapter

VERSION = 1
MARKER = "checkpoint.json"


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
        """Opens the checkpoint at `path`, or the latest of the run or stage there."""
        checkpoint = cls.latest(path) or cls.latest(path / stage) or cls.open(path)
        if checkpoint.meta.stage != stage:
            raise InputError(f"{checkpoint.folder} is a {checkpoint.meta.stage} checkpoint, not a {stage} one")
        return checkpoint

    def tensors(self) -> TensorFiles:
        return TensorFiles(self.folder / name for name in self.meta.files)


class CheckpointWriter:
    """Saves asynchronously: every rank copies its shards to host memory, and writes them while training goes on."""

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


class TrainState:
    def __init__(self, engine: Engine, family: Family) -> None:
        self._engine, self._family, self._decay = engine, family, family.settings.training.ema
        parameters = dict(engine.transformer.named_parameters())
        self._shapes = whole_shapes(engine.transformer)
        self._trained = {name: part for name, part in engine.weights().items() if parameters[name].requires_grad}
        self._ema = {
            name: TensorShard(part.start, torch.empty_like(part.values))
            for name, part in self._trained.items()
            if self._decay
        }

    def to_save(self) -> dict[str, TensorShard]:
        """The shards that a checkpoint holds. Frozen weights are left out: they are the base model's."""
        groups = (("weights", self._trained), ("ema", self._ema))
        return {
            f"{kind}/{name}": part for kind, parts in groups for name, part in parts.items()
        } | self._engine.moments()

    def load(self, config: Config, origin: UPath | None, checkpoint: Checkpoint | None) -> None:
        """Loads from `checkpoint`, else from `origin` (a base model or a bundle's stage), else from the seed."""
        untouched = {
            name: part for name, part in self._engine.weights().items() if not (checkpoint and name in self._trained)
        }
        if untouched:
            self._load_initial(untouched, config, origin)
        if checkpoint:
            stored = checkpoint.tensors()
            for name, part in self.to_save().items():
                part.values.copy_(stored.read(name, part.start, len(part.values)))
        else:
            for name, part in self._ema.items():
                part.values.copy_(self._trained[name].values)
        self._engine.loaded(checkpoint.meta.updates if checkpoint else 0)

    def update_ema(self, updates: int) -> None:
        if self._decay:
            decay = min(self._decay, updates / (updates + 9))  # a young EMA would be mostly the initial weights
            for name, part in self._ema.items():
                part.values.lerp_(self._trained[name].values, 1 - decay)

    def _load_initial(self, parts: dict[str, TensorShard], config: Config, origin: UPath | None) -> None:
        files = TensorFiles.of_model(origin / "transformer") if origin else None
        fresh = {} if files else self._fresh_weights(config)
        for name, part in parts.items():
            stored_as, count = base_name(name), len(part.values)
            if stored_as and files:
                part.values.copy_(files.read(stored_as, part.start, count))
                continue
            seed = seed_from(self._family.recipe.seed, name)
            whole = fresh[stored_as] if stored_as else initial_adapter(name, self._shapes[name], seed)
            part.values.copy_(whole.flatten()[part.start :][:count])

    def _fresh_weights(self, config: Config) -> Tensors:
        """The seeded initial weights of a DiT that has no base model."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed_from(self._family.recipe.seed, self._family.stage))
            weights: Tensors = self._family.transformer_class()(**config).state_dict()
        for name in ("proj_out.weight", "proj_out.bias"):  # DiT's own start: predict nothing
            weights[name].zero_()
        self._family.init_from_scratch(weights, config)
        return weights
