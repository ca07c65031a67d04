"""A bundle: all that rendering needs, in one folder. `bundle.json` is written last, and makes one count.

Each stage's folder is in the hub's layout: `transformer/`, and `vae/` and so on if it has them.
"""

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from upath import UPath

from hoi_core.errors import InputError, ModelError
from hoi_core.listing import sampled_digest, sizes_under
from hoi_core.models.acceleration import accelerate_sampling, attention_for
from hoi_core.models.architecture import build_empty, transformer_class
from hoi_core.models.conditioning import Conditioner
from hoi_core.models.denoisers import Denoiser, make_denoiser
from hoi_core.models.loading import SAFE_FILES, load_strictly
from hoi_core.models.prompts import ENCODER_PARTS
from hoi_core.models.tensor_files import TensorFiles, TensorShard, write_tensor_files
from hoi_core.recipe import STAGES, Recipe, Stage, differences
from hoi_core.store import copy_file, download_folder, fingerprint, kept_copy, locate, read_json, write_json
from hoi_core.training.checkpoint import PROMPTS, Checkpoint
from hoi_core.training.engine import compute_dtype
from hoi_core.training.job import origin_of
from hoi_core.training.lora import merged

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
        return cls(folder, Recipe.model_validate(content["recipe"]), content["stages"])

    def check_fits(self, recipe: Recipe, stages: tuple[Stage, ...] = STAGES, rendering: bool = True) -> None:
        """Refuses a recipe that these weights and embedded prompts were not made for."""
        free = {"training", "sampling", "panel", "embedded_guidance"}
        ours, theirs = ({s: r.model_of(s).model_dump(exclude=free) for s in stages} for r in (self.recipe, recipe))
        if changes := differences(ours, theirs):
            raise InputError(f"bundle {self.folder} does not fit the recipe, in which {'; '.join(changes)}")
        for stage in stages if rendering else ():
            if recipe.model_of(stage).sampling.guidance > 1 and not self.stages[stage]["prompt_dropout"]:
                raise InputError(
                    f"bundle {self.folder} was trained without prompt dropout, so {stage} guidance must be 1"
                )

    def load(self, recipe: Recipe, device: torch.device) -> tuple[Conditioner, dict[Stage, Denoiser[Any]]]:
        self.check_fits(recipe)
        folder = self.on_this_machine()
        denoisers = {stage: load_denoiser(stage, recipe, folder, device) for stage in STAGES}
        encoders = {stage: folder / stage if recipe.model_of(stage).base else None for stage in STAGES}
        return Conditioner(recipe, encoders, device), denoisers

    @cached_property
    def weights_digest(self) -> str:
        """The same for every copy. It samples large files, so that a plan need not read 60 GB."""
        names = [name for name in sizes_under(self.folder) if name.split("/")[0] in STAGES and "/." not in name]
        return fingerprint({name: sampled_digest(self.folder / name) for name in names})

    @property
    def digest(self) -> str:
        return fingerprint(self.weights_digest, self.stages, self.recipe.model_dump(mode="json", exclude_defaults=True))

    def on_this_machine(self) -> Path:
        if self.fetch:
            return self.fetch()
        if isinstance(self.folder, Path):
            if not (self.folder / MARKER).exists():
                raise ModelError(f"bundle {self.folder} is not on {platform.node()}: every node must see it")
            return self.folder
        return kept_copy(self.digest, partial(download_folder, self.folder))


def load_denoiser(stage: Stage, recipe: Recipe, folder: Path, device: torch.device) -> Denoiser[Any]:
    """From a bundle's folder, ready to sample. An offloaded key-frame DiT is left on the host."""
    dtype = compute_dtype(recipe.cluster) if device.type == "cuda" else torch.float32
    transformer = load_strictly(transformer_class(stage), folder / stage / "transformer", dtype).to(device)
    accelerate_sampling(transformer, recipe.model_of(stage), recipe.rendering, device)
    if stage == "keyframe" and recipe.rendering.offload:
        transformer.to("cpu")
    denoiser = make_denoiser(stage, recipe, transformer, load_file(folder / stage / PROMPTS, str(device)), dtype)
    denoiser.attention = attention_for(recipe.model_of(stage), recipe.rendering, device, dtype)
    return denoiser


def export_bundle(
    checkpoints: dict[Stage, Checkpoint],
    folder: UPath,
    adjust: Callable[[dict[str, Any]], Recipe] = Recipe.model_validate,
) -> Bundle:
    """Joins two checkpoints, a tensor at a time. They may come from different runs, if those lay frames out alike.

    `adjust` turns their joint recipe into the one that the bundle renders with.
    """
    recipes = {stage: Recipe.model_validate(checkpoints[stage].meta.recipe) for stage in STAGES}
    layouts = [recipes[stage].model_dump(include={"hole": {"kind", "fill"}, "placement": True}) for stage in STAGES]
    if changes := differences(layouts[0], layouts[1]):
        raise InputError(f"the checkpoints were trained for different layouts: in the video one, {'; '.join(changes)}")
    stages = {stage: _provenance(checkpoints[stage], recipes[stage]) for stage in STAGES}
    trained = recipes["video"].model_copy(update={"keyframe": recipes["keyframe"].keyframe})
    recipe = adjust(trained.model_dump())
    Bundle(folder, trained, stages).check_fits(recipe)
    if (folder / MARKER).exists():
        if (existing := Bundle.open(folder)).stages != stages or existing.recipe != recipe:
            raise InputError(f"{folder} already holds another bundle")
        return existing
    if folder.exists() and (not folder.is_dir() or any(_is_foreign(child) for child in folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder")
    for stage in STAGES:
        _export_stage(checkpoints[stage], recipes[stage], folder / stage)
    write_json(folder / MARKER, {"version": VERSION, "stages": stages, "recipe": recipe.model_dump(mode="json")})
    return Bundle.open(folder)


def _is_foreign(child: UPath) -> bool:
    """Anything but what an interrupted export leaves."""
    return not child.name.startswith(".") and (child.name not in STAGES or (child / "run.json").exists())


def _provenance(checkpoint: Checkpoint, recipe: Recipe) -> dict[str, Any]:
    model = recipe.model_of(checkpoint.meta.stage)
    base = model.base
    kept = checkpoint.meta.model_dump(include={"step", "run_id", "dataset_version"})
    return kept | {
        "base": base and base.model,
        "licence": base and base.licence,
        "prompt_dropout": model.training.prompt_dropout,
    }


def _export_stage(checkpoint: Checkpoint, recipe: Recipe, folder: UPath) -> None:
    meta, stage = checkpoint.meta, checkpoint.meta.stage
    model = recipe.model_of(stage)
    origin = origin_of(stage, recipe, locate(meta.init) if meta.init else None, bool(model.training.lora))
    frozen = TensorFiles.of_model(origin / "transformer") if origin and model.training.lora else None
    files = write_tensor_files(folder / "transformer", "diffusion_pytorch_model", _weights(checkpoint, recipe, frozen))
    if origin and model.base:
        for part, pattern in product(ENCODER_PARTS[stage], SAFE_FILES):
            for file in (origin / part).glob(pattern):
                copy_file(file, folder / part / file.name)
    write_json(
        folder / "transformer" / "diffusion_pytorch_model.safetensors.index.json", {"metadata": {}, "weight_map": files}
    )
    write_json(
        folder / "transformer" / "config.json", {"_class_name": transformer_class(stage).__name__, **meta.config}
    )
    copy_file(checkpoint.folder / PROMPTS, folder / PROMPTS)


def _weights(checkpoint: Checkpoint, recipe: Recipe, frozen: TensorFiles | None) -> Iterator[tuple[str, TensorShard]]:
    training = recipe.model_of(checkpoint.meta.stage).training
    trained, prefix = checkpoint.tensors(), "ema/" if training.ema else "weights/"
    transformer = build_empty(checkpoint.meta.stage, checkpoint.meta.config)
    for name, parameter in transformer.named_parameters():
        if frozen and training.lora:
            weight = frozen.read(name, 0, parameter.numel()).view(parameter.shape)
            weight = merged(name, weight, training.lora, trained, prefix)
        else:
            weight = trained.read(prefix + name, 0, parameter.numel()).view(parameter.shape)
        stays_exact = any(part in (transformer._keep_in_fp32_modules or ()) for part in name.split("."))
        weight = weight.to(torch.float32 if stays_exact else compute_dtype(recipe.cluster))
        if not weight.isfinite().all():
            raise InputError(f"checkpoint {checkpoint.folder} has non-finite values in {name}")
        yield name, TensorShard(0, weight)
