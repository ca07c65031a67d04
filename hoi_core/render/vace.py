"""VACE, which needs no training: as the paper's baseline, and in four steps from a key frame for `pretrained`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from einops import rearrange
from PIL import Image

from hoi_core.arrays import Frame
from hoi_core.effects import Affects
from hoi_core.errors import InputError
from hoi_core.models.autoencoder import GROUP
from hoi_core.models.conditioning import Window, to_frames, to_pixels
from hoi_core.models.family import Bucket, Config
from hoi_core.models.loading import ModelRef, fetch_file, load_strictly, revision_of, weights_identity
from hoi_core.models.lora_merge import merge_lora
from hoi_core.models.wan import TEXT_TOKENS, Umt5Encoder, Wan, unipc_scheduler
from hoi_core.recipe import Recipe, Vace
from hoi_core.render.generator import RendererKind, SwapInputs
from hoi_core.render.published import PACK_SHOT_MARGIN, PipelineGenerator, flops_of_pass, on_white
from hoi_core.render.tasks import WindowTask
from hoi_core.store import fingerprint

DISTILLED = {"steps": 4, "shift": 5, "guidance": 1}  # the noise levels 1, 0.9375, 0.8333 and 0.625


class VaceGenerator(PipelineGenerator):
    kind: ClassVar[RendererKind] = "vace"
    label, pixels, encoder = "VACE", Affects.VACE_PIXELS, Umt5Encoder
    configs: ClassVar[dict[str, Config]] = {"Wan-AI/Wan2.1-VACE-14B-diffusers": {}}
    paste: float = 0  # the placed photo's opacity in the hole
    margin: float = 0  # around the reference

    def __init__(self, recipe: Recipe, settings: Vace | None = None) -> None:
        self.settings = settings = settings or recipe.vace
        is_guided = settings.guidance > 1
        super().__init__(recipe, settings.base, [settings.prompt, settings.negative_prompt][: 2 if is_guided else 1])
        if recipe.rendering.ulysses > 1:
            raise InputError(f"rendering.ulysses is not for {self.kind}, since diffusers cannot split VACE")

    def build_pipeline(self, folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
        import diffusers

        return diffusers.WanVACEPipeline(
            tokenizer=None,
            text_encoder=None,
            vae=load_strictly(diffusers.AutoencoderKLWan, folder / "vae").to(device),
            transformer=load_strictly(diffusers.WanVACETransformer3DModel, folder / "transformer", dtype).to(device),
            scheduler=unipc_scheduler(self.settings.shift),
        )

    def condition(
        self, window: Window, first_frame: Frame | None, inputs: SwapInputs, task: WindowTask
    ) -> dict[str, Any]:
        """The pipeline's arguments. VACE encodes the pixels under its mask too, so those are made grey."""
        mask = (window.hole > 0).float()
        video = torch.lerp(window.source, self.paste * window.product, mask)
        if first_frame is not None:
            video[:, :, :1], mask[:, :, :1] = to_pixels(first_frame[None]), 0
        count, height, width = video.shape[2:]
        return self.embeddings(inputs) | {
            "video": _as_images(video),
            "mask": _as_images(2 * mask.expand(-1, 3, -1, -1, -1) - 1),
            "reference_images": [on_white(inputs.layout.product, (width, height), self.margin)],
            "height": height,
            "width": width,
            "num_frames": count,
            "num_inference_steps": self.settings.steps,
            "guidance_scale": self.settings.guidance,
        }

    def pictures(self, cond: dict[str, Any]) -> list[Image.Image]:
        return [cond[name][at] for at in (0, -1) for name in ("video", "mask")] + [cond["reference_images"][0]]

    def generate(self, conds: Sequence[dict[str, Any]], seeds: Sequence[int]) -> Iterator[torch.Tensor]:
        for cond, seed in zip(conds, seeds, strict=True):  # the pipeline takes one video a call
            yield 2 * rearrange(self.run_pipeline(cond, seed).frames, "1 f c h w -> 1 c f h w") - 1

    def tokens(self, bucket: Bucket) -> int:
        return self._grid(bucket).numel() // Wan.patch**2

    def flops(self, bucket: Bucket) -> float:
        from diffusers import WanVACETransformer3DModel

        config = (transformer := self.meta_transformer(WanVACETransformer3DModel)).config
        one_pass = flops_of_pass(
            transformer,
            hidden_states=(1, config.in_channels, *self._grid(bucket)),
            timestep=(1,),
            encoder_hidden_states=(1, TEXT_TOKENS, config.text_dim),
            control_hidden_states=(1, config.vace_in_channels, *self._grid(bucket)),
        )
        return self.settings.steps * (2 if self.settings.guidance > 1 else 1) * one_pass

    def _grid(self, bucket: Bucket) -> torch.Size:
        """A window's latent frames, rows and columns. The photo is one more frame."""
        frames = 2 + self.recipe.views.window // GROUP
        return torch.Size([frames, bucket[1] // Wan.vae_stride, bucket[0] // Wan.vae_stride])


class PretrainedVace(VaceGenerator):
    """VACE with a published LoRA that distils its steps and its guidance, unless the recipe turns that off."""

    kind, pixels, margin = "pretrained", Affects.PRETRAINED_VIDEO_PIXELS, PACK_SHOT_MARGIN

    def __init__(self, recipe: Recipe) -> None:
        settings = recipe.pretrained.video
        super().__init__(recipe, settings.model_copy(update=DISTILLED) if settings.distilled else settings)
        self.paste, self._lora = settings.paste, settings.lora if settings.distilled else None
        self.identity = fingerprint(self.kind, self._weights, self._lora and weights_identity(self._lora))
        if self._lora:
            self.downloads.append(ModelRef(self._lora.model, revision_of(self._lora), self._lora.file))

    def build_pipeline(self, folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
        if not self._lora:
            return super().build_pipeline(folder, dtype, device)
        lora = fetch_file(self._lora)  # first, since it is small and the DiT takes minutes to load
        pipeline = super().build_pipeline(folder, dtype, device)
        merge_lora(pipeline.transformer, str(lora), "pretrained.video.lora")
        # Euler steps. The pipeline would give Euler's own scheduler other noise levels than the LoRA was made for.
        steps = list(range(self.settings.steps))
        pipeline.scheduler = unipc_scheduler(self.settings.shift, solver_order=1, disable_corrector=steps)
        return pipeline


def _as_images(pixels: torch.Tensor) -> list[Image.Image]:
    """The pipeline misreads the size of arrays."""
    return [Image.fromarray(frame) for frame in to_frames(pixels)]
