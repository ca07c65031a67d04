"""A bundle's DiTs as generators: the paper's method."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import torch

from hoi_core.arrays import Frame
from hoi_core.bundle import MARKER, Bundle, load_denoiser
from hoi_core.effects import Affects
from hoi_core.errors import ModelError
from hoi_core.layout.hole import Holes
from hoi_core.layout.view import View, keyframe_view
from hoi_core.listing import sampled_digest
from hoi_core.models.acceleration import onload
from hoi_core.models.conditioning import Conditioner, Window
from hoi_core.models.families import family_of
from hoi_core.models.family import Bucket, Config, Tensors
from hoi_core.models.flops import count_flops
from hoi_core.models.flow import sample
from hoi_core.models.parallel import SequenceParallelGroup
from hoi_core.recipe import STAGES, Recipe, Stage
from hoi_core.render.generator import DiffusionGenerator, SwapInputs
from hoi_core.render.tasks import WindowTask
from hoi_core.store import locate, require_file


class BundleDit(DiffusionGenerator):
    """What a bundle's two DiTs share: loading, sampling and decoding."""

    kind, label, pixels = "dits", "both DiTs", Affects.DIT_PIXELS
    stage: Stage

    def __init__(self, recipe: Recipe, bundle: Bundle) -> None:
        super().__init__(recipe)
        bundle.check_fits(recipe, (self.stage,))
        self.bundle, self.family, self.identity = bundle, family_of(recipe, self.stage), bundle.weights_digest
        for url in filter(None, (recipe.model_of(stage).sampling.lora for stage in STAGES)):
            require_file(locate(url), "sampling.lora")
            self.file_digests[url] = sampled_digest(locate(url))
        self.files = list(self.file_digests) if bundle.fetch else [*self.file_digests, str(bundle.folder / MARKER)]

    def load(self, device: torch.device) -> None:
        with self.bundle.loading(self.stage) as folder:
            self.load_from(folder, device)
        if (url := self.family.settings.sampling.lora) and sampled_digest(locate(url)) != self.file_digests[url]:
            raise ModelError(f"sampling.lora {url} has changed since this job began: put it back, or start again")

    def load_from(self, folder: Path, device: torch.device) -> None:
        self.denoiser = load_denoiser(self.family, folder, device)
        encoders = folder if self.family.settings.base else None
        self.conditioner = Conditioner(self.recipe, {self.stage: encoders}, device)

    def denoise(self, cond: Tensors, seeds: Sequence[int]) -> torch.Tensor:
        with onload(self.denoiser.transformer, self.conditioner.device):
            return sample(self.denoiser, cond, seeds)

    def generate(self, conds: Sequence[Tensors], seeds: Sequence[int]) -> Iterator[torch.Tensor]:
        batch = {name: torch.cat([cond[name] for cond in conds]) for name in conds[0]}
        for latents in self.denoise(batch, seeds):
            pixels = self.conditioner.autoencoders[self.stage].decode(latents[None])
            yield pixels.where(latents.isfinite().all(), torch.nan)  # a decoder's clamp would hide an infinity

    def tokens(self, bucket: Bucket) -> int:
        return self.family.token_count(self._config, bucket)

    def flops(self, bucket: Bucket) -> float:
        sampling = self.family.settings.sampling
        return sampling.steps * sampling.branches * count_flops(self.family, self._config, bucket)

    @cached_property
    def _config(self) -> Config:
        return self.family.config(self.bundle.folder / self.stage)


class KeyframeGenerator(BundleDit):
    """The image DiT. The view is at the right of its canvas."""

    stage = "keyframe"

    def load_from(self, folder: Path, device: torch.device) -> None:
        super().load_from(folder, device)
        if self.recipe.rendering.offload:
            self.denoiser.transformer.to("cpu")

    def condition(self, window: Window, first_frame: Frame | None, inputs: SwapInputs, task: WindowTask) -> Tensors:
        return self.conditioner.keyframe(window, inputs.layout.product)

    def view(self, usual: View, holes: Holes, index: int) -> View:
        settings = self.recipe.keyframe
        return keyframe_view(holes.bounds[index], holes.shape, settings.side) if settings.own_view else usual


class VideoGenerator(BundleDit):
    """The video DiT, on one GPU or on several with Ulysses."""

    stage = "video"
    _group: SequenceParallelGroup | None = None

    def load_from(self, folder: Path, device: torch.device) -> None:
        super().load_from(folder, device)
        if self.recipe.rendering.ulysses > 1:
            self._group = SequenceParallelGroup(self.denoiser, partial(load_denoiser, self.family, folder), device)

    def condition(self, window: Window, first_frame: Frame | None, inputs: SwapInputs, task: WindowTask) -> Tensors:
        return self.conditioner.video(window, first_frame)

    def denoise(self, cond: Tensors, seeds: Sequence[int]) -> torch.Tensor:
        return self._group.sample(cond, seeds) if self._group else super().denoise(cond, seeds)
