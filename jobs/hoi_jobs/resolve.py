"""Resolves the names of recipes and models that users give."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from upath import UPath

from hoi_core.effects import Affects
from hoi_core.errors import InputError
from hoi_core.recipe import Recipe, build_recipe, differences, read_recipe
from hoi_core.store import exists, is_folder, locate

if TYPE_CHECKING:
    from hoi_core.render.renderer import Renderer

log = logging.getLogger(__name__)
Name = str | os.PathLike[str] | UPath
Overrides = Mapping[str, Any] | Sequence[str]  # {"a.b": c} or ["a.b=c"]
BUILT_IN = {path.stem: path for path in (locate(__file__).parent / "recipes").glob("*.yaml")}


def open_recipe(name: Name | None, overrides: Overrides = (), stored: dict[str, Any] | None = None) -> Recipe:
    """Opens the named recipe, else the one `stored` with the dataset or bundle at hand, whose behaviour it keeps."""
    fields, settings = read_recipe(str(name), BUILT_IN) if name else stored or {}, _as_settings(overrides)
    recipe = build_recipe(fields, settings, stored)
    if name and stored and (kept := differences(build_recipe(fields, settings).model_dump(), recipe.model_dump())):
        log.warning(
            "what is stored keeps the behaviour that it was made with, unless you --set it: %s", "; ".join(kept)
        )
    return recipe


def open_dataset_recipe(name: Name, overrides: Overrides, stored: dict[str, Any] | None) -> Recipe:
    """The recipe that brings a dataset up to date. If all is encoded anew anyway, it keeps no earlier behaviour."""
    if stored:
        kept = build_recipe(read_recipe(str(name), BUILT_IN), _as_settings(overrides), stored)
        before, after = (one.dump_stage("video", Affects.VIDEO_LATENTS) for one in (Recipe.from_stored(stored), kept))
        stored = stored if before == after else None
    return open_recipe(name, overrides, stored)


def open_model(chosen: Name, recipe: Name | None = None, overrides: Overrides = ()) -> "Renderer":
    """Opens the renderer that `--model` names."""
    from hoi_core.bundle import Bundle
    from hoi_core.render.renderer import WITHOUT_A_BUNDLE, Renderer

    if (name := str(chosen)) in WITHOUT_A_BUNDLE:
        return Renderer.of(name, open_recipe(recipe or WITHOUT_A_BUNDLE[name][0], overrides))
    if name.startswith("models:"):
        from hoi_pipelines.registry import registered_bundle

        bundle = registered_bundle(name)
    else:
        bundle = Bundle.open(locate(name))
    renderer = Renderer.of(name, open_recipe(recipe, overrides, bundle.recipe.dump()), bundle)
    if changes := differences(bundle.recipe.dump(Affects.LAYOUT), renderer.recipe.dump(Affects.LAYOUT)):
        log.warning("%s was not trained for this setting, in which %s", name, "; ".join(changes))
    return renderer


def open_baseline(name: Name | None, model_recipe: Recipe, overrides: Overrides) -> "Renderer | UPath | None":
    """Opens an evaluation's baseline, which shares the model's tracks, judges and workers."""
    from hoi_core.bundle import MARKER
    from hoi_core.render.renderer import WITHOUT_A_BUNDLE

    if name and (str(name) in WITHOUT_A_BUNDLE or str(name).startswith("models:") or exists(locate(name) / MARKER)):
        shared = model_recipe.model_dump(mode="json", include={"tracking", "judges", "rendering", "vace", "pretrained"})
        return open_model(name, None, [*_as_settings(shared), *_as_settings(overrides)])
    if overrides:
        raise InputError("--baseline-set needs a --baseline that is a model")
    return open_results(name) if name else None


def open_results(name: Name) -> UPath:
    if not is_folder(folder := locate(name)):
        raise InputError(f"{folder} is not a folder of videos")
    return folder


def _as_settings(overrides: Overrides) -> Sequence[str]:
    if isinstance(overrides, Mapping):
        return [f"{field}={json.dumps(value, ensure_ascii=False, default=str)}" for field, value in overrides.items()]
    return overrides
