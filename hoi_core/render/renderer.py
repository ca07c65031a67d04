"""A renderer: a key-frame generator and a window generator, with a digest of all that shapes their results."""

from hoi_core.bundle import Bundle
from hoi_core.effects import Affects
from hoi_core.recipe import Recipe, Stage
from hoi_core.render.dit import KeyframeGenerator, VideoGenerator
from hoi_core.render.draft import DraftGenerator
from hoi_core.render.generator import DiffusionGenerator, Generator
from hoi_core.render.vace import VaceGenerator
from hoi_core.store import fingerprint

# What `--model` can name besides a bundle: the window generator, and the built-in recipe that is its default.
WITHOUT_A_BUNDLE: dict[str, tuple[type[Generator], str]] = {
    "draft": (DraftGenerator, "small"),
    "vace": (VaceGenerator, "vace"),
}

NOTICE = "Synthetically edited by idit-hoi"


class Renderer:
    """Any two generators combine. Without `keyframes`, `windows` makes an appearance's first frame too."""

    def __init__(self, name: str, windows: Generator, keyframes: Generator | None = None) -> None:
        self.name, self.recipe, self.kind = name, windows.recipe, windows.kind  # the name is as the user gave it
        self.windows, self.keyframes = windows, keyframes
        generators: dict[Stage, Generator] = {"keyframe": keyframes} if keyframes else {}
        generators["video"] = windows
        self.diffusion = {stage: one for stage, one in generators.items() if isinstance(one, DiffusionGenerator)}
        self.needs_hands = windows.edits and (
            self.recipe.uses_hands or any(one.needs_hands for one in generators.values())
        )
        self.label = " and ".join(dict.fromkeys(one.label for one in generators.values()))
        self.files = [url for one in generators.values() for url in one.files]
        self.pretrained = [*self.recipe.tracking.models, *filter(None, [self.recipe.judges.dinov2])]
        effects, file_digests = Affects(0), dict[str, str]()
        for generator in generators.values():
            self.pretrained += generator.pretrained
            effects |= generator.pixels
            file_digests |= generator.file_digests
        identities = dict.fromkeys(one.identity for one in generators.values())
        self.digest = fingerprint(*identities, self.recipe.dump(effects, sparse=True) | file_digests)

    @classmethod
    def of(cls, name: str, recipe: Recipe, bundle: Bundle | None = None) -> "Renderer":
        """The renderer that `--model` names: a bundle's DiTs, or one of `WITHOUT_A_BUNDLE`."""
        if not bundle:
            return cls(name, WITHOUT_A_BUNDLE[name][0](recipe))
        keyframes = KeyframeGenerator(recipe, bundle) if recipe.use_keyframe else None
        return cls(name, VideoGenerator(recipe, bundle), keyframes)

    @property
    def denoises(self) -> bool:
        """Whether it has window tasks, and so needs GPU workers."""
        return bool(self.diffusion)

    def notice(self, seed: int) -> str:
        """The disclosure in a result's metadata."""
        model = f"model {self.digest}" if self.denoises else "no model"
        return f"{NOTICE} ({self.label}, {model}, seed {seed})" if self.windows.edits else ""
