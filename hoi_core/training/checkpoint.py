"""Sharded checkpoints in safetensors, on any store. `checkpoint.json` is the commit marker: it is written last."""

import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from pydantic import BaseModel
from upath import UPath

from hoi_core.dataset.footage import FOOTAGE
from hoi_core.errors import FormatError, InputError
from hoi_core.listing import files_under, remove_folder
from hoi_core.models.family import PROMPTS, Config, Family, Tensors
from hoi_core.models.tensor_files import TensorFiles, TensorShard, header_digest, write_tensor_files
from hoi_core.recipe import Stage
from hoi_core.store import content_digest, copy_file, is_file, read_json, remove_file, seed_from, write_json
from hoi_core.training.engine import Engine, whole_shapes
from hoi_core.training.lora import base_name, initial_adapter
from hoi_core.training.origin import OriginPin

VERSION = 1
MARKER = "checkpoint.json"
SIDE_FILES = (PROMPTS, FOOTAGE)  # which go from the run into each checkpoint, and from there into a bundle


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
    validation_loss: float | None = None  # if it was measured at this step, and was the lowest so far
    # Both are empty in the checkpoints of earlier releases.
    origin: OriginPin = OriginPin()
    checksums: dict[str, str] = {}  # the `header_digest` of each of `files`, and the SHA-256 of each side file


@dataclass(frozen=True)
class Checkpoint:
    folder: UPath
    meta: CheckpointMeta

    @classmethod
    def open(cls, folder: UPath) -> "Checkpoint":
        return cls(folder, CheckpointMeta(**read_json(folder / MARKER, "checkpoint", VERSION)))

    @classmethod
    def latest(cls, stage_folder: UPath) -> "Checkpoint | None":
        complete = [folder for folder, is_complete in _step_folders(stage_folder) if is_complete]
        return cls.open(complete[-1]) if complete else None

    @classmethod
    def best(cls, stage_folder: UPath) -> "Checkpoint | None":
        """The one with the lowest validation loss."""
        stored = []
        for folder, is_complete in _step_folders(stage_folder):
            with suppress(FormatError):  # a damaged earlier one must not end the training
                stored += [cls.open(folder)] if is_complete else []
        losses = {one.meta.validation_loss: one for one in stored if one.meta.validation_loss is not None}
        return losses[min(losses)] if losses else None

    @classmethod
    def find(cls, path: UPath, stage: Stage) -> "Checkpoint":
        """Opens the checkpoint at `path`, or the latest of the run or stage there."""
        checkpoint = cls.latest(path) or cls.latest(path / stage) or cls.open(path)
        if checkpoint.meta.stage != stage:
            raise InputError(f"{checkpoint.folder} is a {checkpoint.meta.stage} checkpoint, not a {stage} one")
        return checkpoint

    def tensors(self) -> TensorFiles:
        return TensorFiles((self.folder / name for name in self.meta.files), self.meta.checksums)

    def side_file(self, name: str) -> UPath | None:
        """One of `SIDE_FILES`, checked; None for a record of footage that an earlier release did not keep."""
        path, expected = self.folder / name, self.meta.checksums.get(name)
        if expected and not (is_file(path) and content_digest(path) == expected):
            raise FormatError(f"{path} is damaged: it fails its checksum")
        return path if expected or name == PROMPTS else None

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Adds the remedy to an error about one of this checkpoint's files."""
        try:
            yield
        except InputError as error:
            if f"{self.folder}/" not in str(error):
                raise
            remedy = f"Restore it, or delete {self.folder}, so that `hoi train` resumes from the checkpoint before"
            raise FormatError(f"{error}. {remedy}") from error


class CheckpointWriter:
    """Saves asynchronously: every rank copies its shards to host memory, and writes them while training goes on."""

    def __init__(self, stage_folder: UPath, keep: int, group: Any) -> None:
        """The loop must not use `group`, since a save runs beside its collectives."""
        self._folder, self._keep, self._group = stage_folder, keep, group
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
        mine: dict[str, str] | None = None
        everyone: list[Any] = [None] * dist.get_world_size()
        try:
            if not all(part.values.isfinite().all() for part in state.values()):
                raise FloatingPointError(f"step {meta.step} has non-finite weights, so it was not saved")
            mine = write_tensor_files(folder, f"rank{dist.get_rank():04}", state.items(), header_digest).digests
        finally:
            state.clear()
            dist.all_gather_object(everyone, mine, group=self._group)
        if None in everyone:
            raise OSError(f"rank {everyone.index(None)} could not save step {meta.step}")
        if dist.get_rank() == 0:
            checksums = {name: digest for digests in everyone for name, digest in digests.items()}
            files = list(checksums)
            for name in SIDE_FILES:
                copy_file(self._folder / name, folder / name)
                checksums[name] = content_digest(self._folder / name)
            write_json(
                folder / MARKER, {"version": VERSION, **meta.model_dump(), "files": files, "checksums": checksums}
            )
            self._prune(newest=folder)

    def _prune(self, newest: UPath) -> None:
        steps = [
            (folder, is_complete) for folder, is_complete in _step_folders(self._folder) if folder.name <= newest.name
        ]
        kept = [folder for folder, is_complete in steps if is_complete][-self._keep :]
        kept += [best.folder] if (best := Checkpoint.best(self._folder)) else []
        for folder, is_complete in steps:
            if folder not in kept:
                if is_complete:  # the marker goes first, so that a half-deleted one never counts
                    remove_file(folder / MARKER)
                remove_folder(folder)


def _step_folders(stage_folder: UPath) -> list[tuple[UPath, bool]]:
    """Each checkpoint's folder, oldest first, and whether it is complete."""
    parent = stage_folder / "checkpoints"
    files = set(files_under(parent, depth=2))
    names = {name.partition("/")[0] for name in files if re.match(r"step-\d+/", name)}
    return [(parent / name, f"{name}/{MARKER}" in files) for name in sorted(names)]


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
            with checkpoint.reading():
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
        for name in weights.keys() & {"proj_out.weight", "proj_out.bias"}:  # DiT's own start: predict nothing
            weights[name].zero_()
        self._family.init_from_scratch(weights, config)
        return weights
