"""What the names of recipes and models on a command line stand for."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from upath import UPath

from hoi_core.errors import InputError
from hoi_core.recipe import Recipe, build_recipe, differences, read_recipe
from hoi_core.store import locate

if TYPE_CHECKING:
    from hoi_core.render.model import Model

log = logging.getLogger(__name__)
BUILT_IN = {path.stem: path for path in (locate(__file__).parent / "recipes").glob("*.yaml")}
WITHOUT_A_BUNDLE = {"draft": "small", "vace": "vace"}  # and the recipe of each
LEARNT: dict[str, Any] = {"fusion": True, "use_keyframe": True, "hole": {"fill"}}


def open_recipe(chosen: str | dict[str, Any], settings: Sequence[str]) -> Recipe:
    return build_recipe(read_recipe(chosen, BUILT_IN) if isinstance(chosen, str) else chosen, settings)


def open_model(name: str, recipe: str | None, settings: Sequence[str]) -> "Model":
    from hoi_core.bundle import Bundle
    from hoi_core.render.model import Model

    if name in WITHOUT_A_BUNDLE:
        return Model.of(name, open_recipe(recipe or WITHOUT_A_BUNDLE[name], settings))
    if name.startswith("models:"):
        from hoi_pipelines.registry import registered_bundle

        bundle = registered_bundle(name)
    else:
        bundle = Bundle.open(locate(name))
    model = Model.of(name, open_recipe(recipe or bundle.recipe.model_dump(), settings), bundle)
    if changes := differences(bundle.recipe.model_dump(include=LEARNT), model.recipe.model_dump(include=LEARNT)):
        log.warning("%s was not trained for this setting, in which %s", name, "; ".join(changes))
    return model


def open_methods(arguments: Namespace) -> tuple[dict[str, "Model | UPath"], Recipe]:
    """An evaluation's `model` and `baseline`, and the recipe whose tracks, judges and workers they share."""
    from hoi_core.bundle import MARKER

    methods: dict[str, Model | UPath] = {}
    if arguments.model:
        methods["model"] = model = open_model(arguments.model, arguments.recipe, arguments.set)
        recipe = model.recipe
    else:
        methods["model"], recipe = _folder(arguments.results), open_recipe(arguments.recipe or "small", arguments.set)

    name = arguments.baseline
    if name and (name in WITHOUT_A_BUNDLE or name.startswith("models:") or (locate(name) / MARKER).exists()):
        shared = [
            f"{part}={getattr(recipe, part).model_dump_json()}" for part in ("tracking", "judges", "rendering", "vace")
        ]
        methods["baseline"] = open_model(name, None, [*shared, *arguments.baseline_set])
    elif arguments.baseline_set:
        raise InputError("--baseline-set needs a --baseline that is a model")
    elif name:
        methods["baseline"] = _folder(name)
    return methods, recipe


def _folder(name: str) -> UPath:
    if not (folder := locate(name)).is_dir():
        raise InputError(f"{folder} is not a folder of videos")
    return folder
