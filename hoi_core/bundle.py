"""A bundle: all that rendering needs, in one folder. `bundle.json` is its commit marker: it is written last.

Each stage's folder is in the hub's layout: `transformer/`, and `vae/` and so on if it has them.
"""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from upath import UPath

from hoi_core.effects import Affects
from hoi_core.errors import InputError, ModelError
from hoi_core.listing import sampled_digest, sizes_under
from hoi_core.models.acceleration import accelerate_sampling, attention_for, compute_dtype
from hoi_core.models.family import PROMPTS, Family
from hoi_core.models.flow import Denoiser
from hoi_core.models.loading import load_strictly
from hoi_core.recipe import STAGES, Recipe, Stage, differences
from hoi_core.store import cached_copy, download_folder, fingerprint, read_json

VERSION = 1
MARKER = "bundle.json"


@dataclass(frozen=True)
class Bundle:
    folder: UPath
    recipe: Recipe
    stages: dict[Stage, dict[str, Any]]  # where each DiT came from
    fetch: Callable[[], Path] | None = None  # if `folder` is a download: makes one on whichever machine calls it

    @classmethod
    def open(cls, folder: UPath) -> "Bundle":
        content = read_json(folder / MARKER, "bundle", VERSION)
        return cls(folder, Recipe.from_stored(content["recipe"]), content["stages"])

    def check_fits(self, recipe: Recipe, stages: tuple[Stage, ...] = STAGES, rendering: bool = True) -> None:
        """Refuses a recipe that these weights and embedded prompts were not made for."""
        for stage in stages:
            ours, theirs = (one.dump_stage(stage, Affects.ARCHITECTURE) for one in (self.recipe, recipe))
            if changes := differences(ours, theirs):
                raise InputError(f"bundle {self.folder} does not fit the recipe, in which {'; '.join(changes)}")
            if rendering and recipe.model_of(stage).sampling.guidance > 1 and not self.stages[stage]["prompt_dropout"]:
                raise InputError(
                    f"bundle {self.folder} was trained without prompt dropout, so {stage} guidance must be 1"
                )

    @cached_property
    def weights_digest(self) -> str:
        """A hash of the weights, the same for every copy. It samples large files, so as not to read 60 GB."""
        names = [name for name in sizes_under(self.folder) if name.split("/")[0] in STAGES and "/." not in name]
        return fingerprint({name: sampled_digest(self.folder / name) for name in names})

    @property
    def digest(self) -> str:
        return fingerprint(self.weights_digest, self.stages, self.recipe.dump(sparse=True))

    def on_this_machine(self) -> Path:
        """The bundle as a local folder, downloaded once if it is remote."""
        if self.fetch:
            return self.fetch()
        if isinstance(self.folder, Path):
            if not (self.folder / MARKER).exists():
                raise ModelError(f"bundle {self.folder} is not on {platform.node()}: every node must see it")
            return self.folder
        return cached_copy(self.digest, partial(download_folder, self.folder))


def load_denoiser(family: Family, folder: Path, device: torch.device) -> Denoiser:
    """Loads one DiT from its folder in a bundle, ready to sample."""
    dtype = compute_dtype(family.recipe.cluster) if device.type == "cuda" else torch.float32
    transformer = load_strictly(family.transformer_class(), folder / "transformer", dtype).to(device)
    accelerate_sampling(transformer, family, device)
    prompts = load_file(folder / PROMPTS, str(device))
    return Denoiser(family, transformer, prompts, dtype, attention_for(family, device, dtype))
