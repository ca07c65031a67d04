"""Turns two stages' checkpoints into a bundle."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
from upath import UPath

from hoi_core.bundle import MARKER, VERSION, Bundle
from hoi_core.effects import Affects
from hoi_core.errors import InputError
from hoi_core.models.acceleration import compute_dtype
from hoi_core.models.families import family_of
from hoi_core.models.family import PROMPTS, Family
from hoi_core.models.loading import SAFE_FILES
from hoi_core.models.tensor_files import TensorFiles, TensorShard, write_tensor_files
from hoi_core.recipe import STAGES, Recipe, Stage, differences
from hoi_core.store import copy_file, locate, write_json
from hoi_core.training.checkpoint import Checkpoint
from hoi_core.training.job import origin_of
from hoi_core.training.lora import merged


def export_bundle(
    checkpoints: dict[Stage, Checkpoint], folder: UPath, adjust: Callable[[dict[str, Any]], Recipe] = Recipe.from_stored
) -> Bundle:
    """Joins two checkpoints, a tensor at a time. They may come from different runs, if those lay frames out alike.

    `adjust` turns their joint recipe into the one that the bundle renders with.
    """
    recipes = {stage: Recipe.from_stored(checkpoints[stage].meta.recipe) for stage in STAGES}
    shared = recipes["video"].dump(Affects.KEYFRAME_LATENTS)  # both DiTs see these
    ours, theirs = ({name: recipes[stage].dump(Affects.LAYOUT).get(name) for name in shared} for stage in STAGES)
    if changes := differences(ours, theirs):
        raise InputError(f"the checkpoints were trained for different layouts: in the video one, {'; '.join(changes)}")
    stages = {stage: _provenance(checkpoints[stage], recipes[stage]) for stage in STAGES}
    trained = recipes["video"].model_copy(update={"keyframe": recipes["keyframe"].keyframe})
    recipe = adjust(trained.dump())
    Bundle(folder, trained, stages).check_fits(recipe)
    if (folder / MARKER).exists():
        if (existing := Bundle.open(folder)).stages != stages or existing.recipe != recipe:
            raise InputError(f"{folder} already holds another bundle")
        return existing
    if folder.exists() and (not folder.is_dir() or any(_is_foreign(child) for child in folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder")
    for stage in STAGES:
        _export_stage(checkpoints[stage], family_of(recipes[stage], stage), folder / stage)
    write_json(folder / MARKER, {"version": VERSION, "stages": stages, "recipe": recipe.dump()})
    return Bundle.open(folder)


def _is_foreign(child: UPath) -> bool:
    """Whether a file is anything but what an interrupted export leaves."""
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


def _export_stage(checkpoint: Checkpoint, family: Family, folder: UPath) -> None:
    meta, model, transformer = checkpoint.meta, family.settings, folder / "transformer"
    origin = origin_of(family, locate(meta.init) if meta.init else None, bool(model.training.lora))
    frozen = TensorFiles.of_model(origin / "transformer") if origin and model.training.lora else None
    files = write_tensor_files(transformer, "diffusion_pytorch_model", _weights(checkpoint, family, frozen))
    if origin and model.base:
        for part, pattern in product(family.encoder_parts, SAFE_FILES):
            for file in (origin / part).glob(pattern):
                copy_file(file, folder / part / file.name)
    write_json(transformer / "diffusion_pytorch_model.safetensors.index.json", {"metadata": {}, "weight_map": files})
    write_json(transformer / "config.json", {"_class_name": family.transformer_class().__name__, **meta.config})
    copy_file(checkpoint.folder / PROMPTS, folder / PROMPTS)


def _weights(checkpoint: Checkpoint, family: Family, frozen: TensorFiles | None) -> Iterator[tuple[str, TensorShard]]:
    """The weights to render with: the EMA if there is one, with LoRA merged, in the compute dtype."""
    training = family.settings.training
    trained, prefix = checkpoint.tensors(), "ema/" if training.ema else "weights/"
    transformer = family.build_empty(checkpoint.meta.config)
    for name, parameter in transformer.named_parameters():
        if frozen and training.lora:
            weight = frozen.read(name, 0, parameter.numel()).view(parameter.shape)
            weight = merged(name, weight, training.lora, trained, prefix)
        else:
            weight = trained.read(prefix + name, 0, parameter.numel()).view(parameter.shape)
        stays_exact = any(part in (transformer._keep_in_fp32_modules or ()) for part in name.split("."))
        weight = weight.to(torch.float32 if stays_exact else compute_dtype(family.recipe.cluster))
        if not weight.isfinite().all():
            raise InputError(f"checkpoint {checkpoint.folder} has non-finite values in {name}")
        yield name, TensorShard(0, weight)
