"""What `--model` and the recipe come to: the renderer, and one digest for all that shapes its results."""

from dataclasses import dataclass
from typing import Any

from hoi_core.bundle import Bundle
from hoi_core.recipe import STAGES, Recipe
from hoi_core.render.order import Renderer
from hoi_core.store import fingerprint

OF_A_DRAFT: dict[str, Any] = {"tracking": True, "hole": True, "placement": True, "rendering": {"crf"}}
OF_THE_DITS: dict[str, Any] = {"views": True, "fusion": True, "colour_anchor": True} | {
    stage: {"sampling", "panel", "embedded_guidance"} for stage in STAGES
}


@dataclass(frozen=True)
class Model:
    name: str  # as the user gave it
    recipe: Recipe
    bundle: Bundle | None  # None for the draft
    digest: str

    @classmethod
    def of(cls, name: str, recipe: Recipe, bundle: Bundle | None = None) -> "Model":
        if bundle:
            bundle.check_fits(recipe)
        # Defaults are left out, so that a field that a later release adds makes no result stale.
        fields = recipe.model_dump(
            mode="json", include=OF_A_DRAFT | OF_THE_DITS if bundle else OF_A_DRAFT, exclude_defaults=True
        )
        settings = {field: value for field, value in fields.items() if value != {}}
        return cls(name, recipe, bundle, fingerprint(bundle and bundle.weights_digest, settings))

    @property
    def renderer(self) -> Renderer:
        return "dits" if self.bundle else "draft"
