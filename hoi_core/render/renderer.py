"""What `--model` and the recipe come to: the renderer, and one digest for all that shapes its results."""

from dataclasses import dataclass
from typing import Any

from hoi_core.bundle import MARKER, Bundle
from hoi_core.errors import InputError
from hoi_core.listing import sampled_digest
from hoi_core.recipe import STAGES, Recipe
from hoi_core.render.plan import RendererKind
from hoi_core.store import fingerprint, locate, require_file

OF_A_DRAFT: dict[str, Any] = {"tracking": True, "hole": True, "placement": True, "rendering": {"crf"}}
OF_WINDOWS = OF_A_DRAFT | {"views": True, "colour_anchor": True, "paste": True}
SHAPING: dict[RendererKind, dict[str, Any]] = {
    "draft": OF_A_DRAFT,
    "vace": OF_WINDOWS | {"vace": True},
    "dits": OF_WINDOWS
    | {"fusion": True, "use_keyframe": True}
    | {stage: {"sampling", "panel", "embedded_guidance"} for stage in STAGES},
}


@dataclass(frozen=True)
class Renderer:
    name: str  # as the user gave it
    recipe: Recipe
    renderer: RendererKind
    bundle: Bundle | None  # of the DiTs
    digest: str

    @classmethod
    def of(cls, name: str, recipe: Recipe, bundle: Bundle | None = None) -> "Renderer":
        """Without a bundle, `name` is `draft` or `vace`."""
        renderer: RendererKind = "dits" if bundle else "vace" if name == "vace" else "draft"
        if bundle:
            bundle.check_fits(recipe)
        # Defaults are left out, so that a field that a later release adds makes no result stale.
        fields = recipe.model_dump(mode="json", include=SHAPING[renderer], exclude_defaults=True)
        settings = {field: value for field, value in fields.items() if value != {}}
        for url in _loras(recipe) if bundle else ():
            require_file(locate(url), "sampling.lora")
            settings[url] = sampled_digest(locate(url))
        if recipe.rendering.ulysses > 1 and renderer == "vace":
            raise InputError("rendering.ulysses is not for vace, which diffusers cannot split")
        return cls(name, recipe, renderer, bundle, fingerprint(bundle.weights_digest if bundle else renderer, settings))

    @property
    def files(self) -> list[str]:
        """The user's own, which every worker must see."""
        if not self.bundle:
            return []
        return _loras(self.recipe) + ([] if self.bundle.fetch else [str(self.bundle.folder / MARKER)])

    @property
    def pretrained(self) -> list[str]:
        """Hub ids or folders."""
        others = (self.recipe.judges.dinov2, self.recipe.vace.base.model if self.renderer == "vace" else None)
        return [*self.recipe.tracking.models, *filter(None, others)]

    @property
    def denoises(self) -> bool:
        """Whether it works in windows, on GPUs."""
        return self.renderer != "draft"

    @property
    def makes_keyframes(self) -> bool:
        return self.renderer == "dits" and self.recipe.use_keyframe


def _loras(recipe: Recipe) -> list[str]:
    return [url for stage in STAGES if (url := recipe.model_of(stage).sampling.lora)]
