"""The paper's strongest baseline, VACE, through diffusers' own pipeline. It needs no training."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from einops import rearrange
from PIL import Image, ImageOps
from torch.utils.flop_counter import FlopCounterMode

from hoi_core.arrays import Frame
from hoi_core.effects import Affects
from hoi_core.errors import InputError
from hoi_core.layout.placement import Layout
from hoi_core.models.autoencoder import GROUP
from hoi_core.models.conditioning import Window, to_frames, to_pixels
from hoi_core.models.family import Bucket
from hoi_core.models.loading import fetch, load_strictly
from hoi_core.models.wan import TEXT_TOKENS, Wan, embed_with_umt5, unipc_scheduler
from hoi_core.recipe import Recipe
from hoi_core.render.generator import DiffusionGenerator


class VaceGenerator(DiffusionGenerator):
    kind, label, pixels = "vace", "VACE", Affects.VACE_PIXELS

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        if recipe.rendering.ulysses > 1:
            raise InputError("rendering.ulysses is not for vace, which diffusers cannot split")
        self.settings, self.pretrained = recipe.vace, [recipe.vace.base.model]

    def load(self, device: torch.device) -> None:
        import diffusers

        folder = fetch(self.settings.base, "transformer", "vae", *Wan.text_parts)
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self._prompts = embed_with_umt5((self.settings.prompt, self.settings.negative_prompt), folder).to(device)
        self._pipeline = diffusers.WanVACEPipeline(
            tokenizer=None,
            text_encoder=None,
            vae=load_strictly(diffusers.AutoencoderKLWan, folder / "vae").to(device),
            transformer=load_strictly(diffusers.WanVACETransformer3DModel, folder / "transformer", dtype).to(device),
            scheduler=unipc_scheduler(self.settings.shift),
        )
        self._pipeline.set_progress_bar_config(disable=True)

    def condition(self, window: Window, first_frame: Frame | None, layout: Layout) -> dict[str, Any]:
        """The pipeline's arguments. VACE encodes the pixels under its mask too, so those are made grey."""
        mask = (window.hole > 0).float()
        video = window.source * (1 - mask)
        if first_frame is not None:
            video[:, :, :1], mask[:, :, :1] = to_pixels(first_frame[None]), 0
        count, height, width = video.shape[2:]
        photo = ImageOps.pad(layout.product.image, (width, height))
        return {
            "video": _as_images(video),
            "mask": _as_images(2 * mask.expand(-1, 3, -1, -1, -1) - 1),
            "reference_images": [Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo).convert("RGB")],
            "height": height,
            "width": width,
            "num_frames": count,
        }

    def generate(self, conds: Sequence[dict[str, Any]], seeds: Sequence[int]) -> Iterator[torch.Tensor]:
        for cond, seed in zip(conds, seeds, strict=True):  # the pipeline takes one video a call
            result = self._pipeline(
                **cond,
                prompt_embeds=self._prompts[:1],
                negative_prompt_embeds=self._prompts[1:],
                num_inference_steps=self.settings.steps,
                guidance_scale=self.settings.guidance,
                generator=torch.Generator().manual_seed(seed),
                output_type="pt",
            ).frames
            yield 2 * rearrange(result, "1 f c h w -> 1 c f h w") - 1

    def tokens(self, bucket: Bucket) -> int:
        return self._grid(bucket).numel() // Wan.patch**2

    def flops(self, bucket: Bucket) -> float:
        from diffusers import WanVACETransformer3DModel

        folder = fetch(self.settings.base, "transformer", files=("config.json",)) / "transformer"
        config, grid = WanVACETransformer3DModel.load_config(folder), self._grid(bucket)
        with torch.device("meta"), torch.no_grad():
            transformer = WanVACETransformer3DModel.from_config(config)
            with FlopCounterMode(display=False) as counter:
                transformer(
                    hidden_states=torch.zeros(1, transformer.config.in_channels, *grid),
                    timestep=torch.zeros(1),
                    encoder_hidden_states=torch.zeros(1, TEXT_TOKENS, transformer.config.text_dim),
                    control_hidden_states=torch.zeros(1, transformer.config.vace_in_channels, *grid),
                )
        return self.settings.steps * (2 if self.settings.guidance > 1 else 1) * float(counter.get_total_flops())

    def _grid(self, bucket: Bucket) -> torch.Size:
        """A window's latent frames, rows and columns. The photo is one more frame."""
        frames = 2 + self.recipe.views.window // GROUP
        return torch.Size([frames, bucket[1] // Wan.vae_stride, bucket[0] // Wan.vae_stride])


def _as_images(pixels: torch.Tensor) -> list[Image.Image]:
    """The pipeline misreads the size of arrays."""
    return [Image.fromarray(frame) for frame in to_frames(pixels)]
