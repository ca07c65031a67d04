"""A rank's share of everything that training changes: where it starts from, and what a checkpoint holds."""

import torch
from upath import UPath

from hoi_core.models.architecture import Config
from hoi_core.models.tensor_files import TensorFiles, TensorShard
from hoi_core.recipe import Recipe, Stage
from hoi_core.store import seed_from
from hoi_core.training.checkpoint import Checkpoint
from hoi_core.training.engine import Engine, whole_shapes
from hoi_core.training.lora import base_name, initial_adapter
from hoi_core.training.scratch import fresh_weights


class TrainState:
    def __init__(self, engine: Engine, stage: Stage, recipe: Recipe) -> None:
        self._engine, self._stage, self._recipe = engine, stage, recipe
        self._decay = recipe.model_of(stage).training.ema
        parameters = dict(engine.transformer.named_parameters())
        self._shapes = whole_shapes(engine.transformer)
        self._trained = {name: part for name, part in engine.weights().items() if parameters[name].requires_grad}
        self._average = {
            name: TensorShard(part.start, torch.empty_like(part.values))
            for name, part in self._trained.items()
            if self._decay
        }

    def to_save(self) -> dict[str, TensorShard]:
        """Frozen weights are left out: they are the base model's."""
        groups = (("weights", self._trained), ("ema", self._average))
        return {
            f"{kind}/{name}": part for kind, parts in groups for name, part in parts.items()
        } | self._engine.moments()

    def load(self, config: Config, origin: UPath | None, checkpoint: Checkpoint | None) -> None:
        """From `checkpoint`, else from `origin` (a base model or a bundle's stage), else from the seed."""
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
            for name, part in self._average.items():
                part.values.copy_(self._trained[name].values)
        self._engine.loaded(checkpoint.meta.updates if checkpoint else 0)

    def update_average(self, updates: int) -> None:
        if self._decay:
            decay = min(self._decay, updates / (updates + 9))  # a young average would be mostly the initial weights
            for name, part in self._average.items():
                part.values.lerp_(self._trained[name].values, 1 - decay)

    def _load_initial(self, parts: dict[str, TensorShard], config: Config, origin: UPath | None) -> None:
        files = TensorFiles.of_model(origin / "transformer") if origin else None
        fresh = {} if files else fresh_weights(self._stage, config, seed_from(self._recipe.seed, self._stage))
        for name, part in parts.items():
            stored_as, count = base_name(name), len(part.values)
            if stored_as and files:
                part.values.copy_(files.read(stored_as, part.start, count))
                continue
            seed = seed_from(self._recipe.seed, name)
            whole = fresh[stored_as] if stored_as else initial_adapter(name, self._shapes[name], seed)
            part.values.copy_(whole.flatten()[part.start :][:count])
