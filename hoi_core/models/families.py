"""The model families that a recipe can name."""

from hoi_core.errors import InputError
from hoi_core.models.family import Family
from hoi_core.models.flux import Flux
from hoi_core.models.klein import Klein
from hoi_core.models.wan import Wan
from hoi_core.recipe import Recipe, Stage

FAMILIES: dict[str, type[Family]] = {"flux": Flux, "klein": Klein, "wan": Wan}


def family_of(recipe: Recipe, stage: Stage) -> Family:
    fitting = [name for name, family in FAMILIES.items() if family.stage == stage]
    if (name := recipe.model_of(stage).family) not in fitting:
        raise InputError(f"recipe: {stage}.family must be {' or '.join(fitting)}, not {name!r}")
    return FAMILIES[name](recipe)
