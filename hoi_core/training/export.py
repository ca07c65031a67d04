"""Turns two stages' checkpoints into a bundle."""

import hashlib
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from typing import Any

import torch
from upath import UPath

from hoi_core.bundle import CHECKSUMS, MARKER, VERSION, Bundle
from hoi_core.effects import Affects
from hoi_core.errors import InputError
from hoi_core.listing import files_under
from hoi_core.models.acceleration import compute_dtype
from hoi_core.models.families import family_of
from hoi_core.models.family import Family
from hoi_core.models.loading import SAFE_FILES
from hoi_core.models.tensor_files import INDEX, TensorFiles, TensorShard, write_tensor_files
from hoi_core.recipe import STAGES, Recipe, Stage, differences
from hoi_core.store import content_digest, copy_file, is_file, locate, remove_file, write_json
from hoi_core.training.checkpoint import SIDE_FILES, Checkpoint
from hoi_core.training.lora import merged
from hoi_core.training.origin import origin_of

WEIGHTS = "diffusion_pytorch_model"


def export_bundle(
    checkpoints: dict[Stage, Checkpoint], folder: UPath, adjust: Callable[[dict[str, Any]], Recipe] = Recipe.from_stored
) -> Bundle:
    """Joins two checkpoints, a tensor at a time. They may come from different runs, if those lay frames out alike.

    Without a key-frame checkpoint, the bundle takes klein's key frames.
    `adjust` turns their joint recipe into the one that the bundle renders with.
    """
    recipes = {stage: Recipe.from_stored(checkpoint.meta.recipe) for stage, checkpoint in checkpoints.items()}
    stages = {stage: _provenance(checkpoints[stage], recipes[stage]) for stage in recipes}
    trained = _joint_recipe(recipes)
    recipe = adjust(trained.dump())
    Bundle(folder, trained, stages).check_fits(recipe, recipe.stages)
    if is_file(folder / MARKER):
        if (existing := Bundle.open(folder)).stages != stages or existing.recipe != recipe:
            raise InputError(f"{folder} already holds another bundle")
        return existing
    families = {stage: family_of(recipes[stage], stage) for stage in recipes}
    _clear_interrupted_export(folder, families)
    for stage in recipes:
        with checkpoints[stage].reading():
            _export_stage(checkpoints[stage], families[stage], folder / stage)
    write_json(folder / MARKER, {"version": VERSION, "stages": stages, "recipe": recipe.dump()})
    return Bundle.open(folder)


def _joint_recipe(recipes: dict[Stage, Recipe]) -> Recipe:
    if "keyframe" not in recipes:
        return recipes["video"].model_copy(update={"pretrained_keyframes": True})
    shared = recipes["video"].dump(Affects.KEYFRAME_LATENTS)  # both DiTs see these
    ours, theirs = ({name: recipes[stage].dump(Affects.LAYOUT).get(name) for name in shared} for stage in STAGES)
    if changes := differences(ours, theirs):
        raise InputError(f"the checkpoints were trained for different layouts: in the video one, {'; '.join(changes)}")
    return recipes["video"].model_copy(update={"keyframe": recipes["keyframe"].keyframe, "pretrained_keyframes": False})


def _clear_interrupted_export(folder: UPath, families: dict[Stage, Family]) -> None:
    """Deletes what an interrupted export left, which would count in the bundle's digest, and refuses all else."""
    names = [name for name in files_under(folder) if "/." not in f"/{name}"]
    begun = {stage for stage in STAGES if f"{stage}/transformer/{WEIGHTS}-00001.safetensors" in names}  # written first

    def is_ours(name: str) -> bool:
        stage, _, below = name.partition("/")
        if stage not in begun:
            return False
        part, _, file = below.partition("/")
        if part == "transformer":
            return file in (INDEX, "config.json") or bool(re.fullmatch(rf"{WEIGHTS}-\d+\.safetensors", file))
        return below in (*SIDE_FILES, CHECKSUMS) or any(part in family.encoder_parts for family in families.values())

    if is_file(folder) or not all(map(is_ours, names)):
        raise InputError(f"{folder} is not an empty folder")
    for name in sorted(names, key=lambda name: name.endswith(f"/{WEIGHTS}-00001.safetensors")):
        remove_file(folder / name)


def _provenance(checkpoint: Checkpoint, recipe: Recipe) -> dict[str, Any]:
    model = recipe.model_of(checkpoint.meta.stage)
    base = model.base
    kept = checkpoint.meta.model_dump(include={"step", "run_id", "dataset_version"})
    return kept | {
        "base": base and base.model,
        "licence": base and base.licence,
        "prompt_dropout": model.training.prompt_dropout,
        **({"product_dropout": model.training.product_dropout} if model.training.product_dropout else {}),
    }


def _export_stage(checkpoint: Checkpoint, family: Family, folder: UPath) -> None:
    meta, is_lora, transformer = checkpoint.meta, bool(family.settings.training.lora), folder / "transformer"
    origin = origin_of(family, locate(meta.init) if meta.init else None, is_lora, meta.origin)
    meta.origin.checked(family, origin, is_lora)
    frozen = TensorFiles.of_model(origin / "transformer") if origin and is_lora else None
    written = write_tensor_files(transformer, WEIGHTS, _weights(checkpoint, family, frozen), _sha256)
    write_json(transformer / INDEX, {"metadata": {}, "weight_map": written.weight_map})
    write_json(transformer / "config.json", {"_class_name": family.transformer_class().__name__, **meta.config})
    copies = {path.name: path for path in map(checkpoint.side_file, SIDE_FILES) if path}
    if origin and family.settings.base:
        copies |= _encoder_files(family, origin)
    for name, source in copies.items():
        copy_file(source, folder / name)
    others = [*copies, f"transformer/{INDEX}", "transformer/config.json"]
    checksums = {name: content_digest(copies.get(name, folder / name)) for name in others}
    checksums |= {f"transformer/{name}": digest for name, digest in written.digests.items()}
    meta.origin.checked(family, origin, is_lora)  # it may have been replaced meanwhile
    write_json(folder / CHECKSUMS, {"version": VERSION, "sha256": checksums})


def _encoder_files(family: Family, origin: UPath) -> dict[str, UPath]:
    names = [f"{part}/{name}" for part in family.encoder_parts for name in files_under(origin / part, depth=1)]
    safe = [name for name in names if "/." not in name and any(fnmatch(name, pattern) for pattern in SAFE_FILES)]
    return {name: origin / name for name in sorted(safe)}


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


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
