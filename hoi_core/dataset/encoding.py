"""A dataset's encoding: all that its latents depend on. Each stage's is compared, and encoded, by itself."""

import json
from collections.abc import Iterable
from typing import Any, TypeAlias

from upath import UPath

from hoi_core.dataset.manifest import Manifest, read_manifest
from hoi_core.effects import Affects
from hoi_core.listing import files_under
from hoi_core.models.families import family_of
from hoi_core.recipe import STAGES, Recipe, Stage, differences
from hoi_core.store import content_digest, fingerprint, locate

Encoding: TypeAlias = dict[str, Any]
LATENTS_OF: dict[Stage, Affects] = {"keyframe": Affects.KEYFRAME_LATENTS, "video": Affects.VIDEO_LATENTS}


def encoding_of(recipe: Recipe, stages: Iterable[Stage] = STAGES) -> Encoding:
    """The recipe's fields, with a hash of each of `stages`' encoders: those count by content, not by origin."""
    encoding = recipe.dump(Affects.LATENTS)
    encoding = {name: value for name, value in encoding.items() if name in recipe.stages or name not in STAGES}
    for stage in set(stages) & set(recipe.stages):
        family = family_of(recipe, stage)
        if folder := family.fetch_encoders():
            for part in family.encoder_parts:
                files = [locate(folder / part / name) for name in sorted(files_under(locate(folder / part), depth=1))]
                weights = [file for file in files if file.name.endswith(".safetensors")]
                configs = [file for file in files if file.name.endswith("config.json")]
                encoding[stage][part] = fingerprint(*map(content_digest, weights), *map(_settings_in, configs))
    return encoding


def stage_encoding(stage: Stage, recipe: Recipe, encoding: Encoding) -> Encoding:
    """The part of `recipe`'s `encoding` that one stage's latents depend on."""
    return recipe.dump_stage(stage, LATENTS_OF[stage]) | {stage: encoding.get(stage)}


def changes_since(manifest: Manifest, stage: Stage, recipe: Recipe, encoding: Encoding) -> list[str]:
    """Why a manifest's latents of `stage` do not fit `recipe`; nothing if they do."""
    stored = stage_encoding(stage, Recipe.from_stored(manifest.recipe), manifest.encoding)
    return differences(stored, stage_encoding(stage, recipe, encoding))


def reusable_encodings(root: UPath, recipe: Recipe, encoding: Encoding) -> dict[Stage, list[Encoding]]:
    """For each stage, the encodings of the dataset's earlier versions whose shards hold the latents that it needs."""
    found: dict[Stage, list[Encoding]] = {stage: [] for stage in STAGES}
    for name in sorted(name for name in files_under(root / "versions") if name.endswith(".json")):
        manifest = read_manifest(root, name.removesuffix(".json"))
        for stage in recipe.stages:
            if manifest.encoding not in found[stage] and not changes_since(manifest, stage, recipe, encoding):
                found[stage].append(manifest.encoding)
    return found


def _settings_in(config: UPath) -> dict[str, Any]:
    """A config file's fields, without its notes on which library saved it."""
    fields = json.loads(config.read_bytes())
    return {name: value for name, value in fields.items() if not name.startswith("_") and not name.endswith("_version")}
