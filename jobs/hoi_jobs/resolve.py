"""What the names of recipes and models stand for."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from upath import UPath

from hoi_core.errors import InputError
from hoi_core.recipe import Recipe, build_recipe, differences, read_recipe
from hoi_core.store import locate

if TYPE_CHECKING:
    from hoi_core.render.renderer import Renderer

log = logging.getLogger(__name__)
Name = str | os.PathLike[str] | UPath
Overrides = Mapping[str, Any] | Sequence[str]  # {"a.b": c} or ["a.b=c"]
BUILT_IN = {path.stem: path for path in (locate(__file__).parent / "recipes").glob("*.yaml")}
WITHOUT_A_BUNDLE = {"draft": "small", "vace": "vace"}  # and the recipe of each
LEARNT: dict[str, Any] = {"fusion": True, "use_keyframe": True, "hole": {"fill"}}


def open_recipe(chosen: Name | dict[str, Any], overrides: Overrides = ()) -> Recipe:
    fields = chosen if isinstance(chosen, dict) else read_recipe(str(chosen), BUILT_IN)
    return build_recipe(fields, _as_settings(overrides))


def open_model(chosen: Name, recipe: Name | None = None, overrides: Overrides = ()) -> "Renderer":
    from hoi_core.bundle import Bundle
    from hoi_core.render.renderer import Renderer

    if (name := str(chosen)) in WITHOUT_A_BUNDLE:
        return Renderer.of(name, open_recipe(recipe or WITHOUT_A_BUNDLE[name], overrides))
    if name.startswith("models:"):
        from hoi_pipelines.registry import registered_bundle

        bundle = registered_bundle(name)
    else:
        bundle = Bundle.open(locate(name))
    model = Renderer.of(name, open_recipe(recipe or bundle.recipe.model_dump(), overrides), bundle)
    if changes := differences(bundle.recipe.model_dump(include=LEARNT), model.recipe.model_dump(include=LEARNT)):
        log.warning("%s was not trained for this setting, in which %s", name, "; ".join(changes))
    return model


def open_baseline(name: Name | None, model_recipe: Recipe, overrides: Overrides) -> "Renderer | UPath | None":
    """An evaluation's baseline, which shares the model's tracks, judges and workers."""
    from hoi_core.bundle import MARKER

    if name and (str(name) in WITHOUT_A_BUNDLE or str(name).startswith("models:") or (locate(name) / MARKER).exists()):
        shared = model_recipe.model_dump(mode="json", include={"tracking", "judges", "rendering", "vace"})
        return open_model(name, None, [*_as_settings(shared), *_as_settings(overrides)])
    if overrides:
        raise InputError("--baseline-set needs a --baseline that is a model")
    return open_results(name) if name else None


def open_results(name: Name) -> UPath:
    if not (folder := locate(name)).is_dir():
        raise InputError(f"{folder} is not a folder of videos")
    return folder


def _as_settings(overrides: Overrides) -> Sequence[str]:
    if isinstance(overrides, Mapping):
        return [f"{field}={json.dumps(value, ensure_ascii=False, default=str)}" for field, value in overrides.items()]
    return overrides
