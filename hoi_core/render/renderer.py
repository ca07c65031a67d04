"""A renderer: a key-frame generator and a window generator, with a digest of all that shapes their results."""

from hoi_core.bundle import Bundle
from hoi_core.effects import Affects
from hoi_core.models.text import Prompt
from hoi_core.recipe import Recipe, Stage
from hoi_core.render.dit import KeyframeGenerator, VideoGenerator
from hoi_core.render.draft import DraftGenerator
from hoi_core.render.generator import DiffusionGenerator, Generator
from hoi_core.render.klein import KleinGenerator
from hoi_core.render.vace import PretrainedVace, VaceGenerator
from hoi_core.store import fingerprint

# What `--model` can name besides a bundle: the built-in recipe that is its default, and its generators.
WITHOUT_A_BUNDLE: dict[str, tuple[str, tuple[type[Generator], ...]]] = {
    "draft": ("small", (DraftGenerator,)),
    "pretrained": ("pretrained", (PretrainedVace, KleinGenerator)),
    "vace": ("vace", (VaceGenerator,)),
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
        self.downloads = [wanted for one in generators.values() for wanted in one.downloads]
        self.pretrained = [*self.recipe.tracking.models, *(wanted.model for wanted in self.downloads)]
        self.pretrained += filter(None, [self.recipe.judges.dinov2])
        effects, file_digests = Affects(0), dict[str, str]()
        for generator in generators.values():
            effects |= generator.pixels
            file_digests |= generator.file_digests
        identities = dict.fromkeys(one.identity for one in generators.values())
        self.digest = fingerprint(*identities, self.recipe.dump(effects, sparse=True) | file_digests)

    @classmethod
    def of(cls, name: str, recipe: Recipe, bundle: Bundle | None = None) -> "Renderer":
        """The renderer that `--model` names: a bundle's DiTs, or one of `WITHOUT_A_BUNDLE`."""
        if not bundle:
            return cls(name, *(generator(recipe) for generator in WITHOUT_A_BUNDLE[name][1]))
        keyframes: Generator | None = None
        if recipe.use_keyframe:
            keyframes = KleinGenerator(recipe) if recipe.pretrained_keyframes else KeyframeGenerator(recipe, bundle)
        return cls(name, VideoGenerator(recipe, bundle), keyframes)

    @property
    def denoises(self) -> bool:
        """Whether it has window tasks, and so needs GPU workers."""
        return bool(self.diffusion)

    def prompts(self, description: str | None) -> list[Prompt]:
        return [prompt for generator in self.diffusion.values() for prompt in generator.prompts(description)]

    def description_used(self, description: str | None) -> str | None:
        """A product's description, if it changes any prompt."""
        return description if self.prompts(description) != self.prompts(None) else None

    def notice(self, seed: int) -> str:
        """The disclosure in a result's metadata."""
        model = f"model {self.digest}" if self.denoises else "no model"
        return f"{NOTICE} ({self.label}, {model}, seed {seed})" if self.windows.edits else ""
