"""FLUX.1: the key-frame DiT, its VAE and its text encoders."""

import math
from pathlib import Path
from typing import Any, ClassVar

import torch
from einops import rearrange
from torch import Tensor

from hoi_core.models.family import Bucket, Config, Family, Tensors, euler_scheduler, pack, tokenize, unpack
from hoi_core.models.loading import load_strictly
from hoi_core.recipe import KeyframeDit


class Flux(Family):
    """Fill checkpoints take condition and mask (1 = generate) as channels; dev and schnell, the condition as tokens."""

    stage = "keyframe"
    transformer_name = "FluxTransformer2DModel"
    published: ClassVar[dict[str, Config]] = {
        "black-forest-labs/FLUX.1-dev": {"guidance_embeds": True},
        "black-forest-labs/FLUX.1-Fill-dev": {"guidance_embeds": True, "in_channels": 384, "out_channels": 64},
        "black-forest-labs/FLUX.1-schnell": {},
    }
    encoder_parts = ("vae",)
    text_parts = ("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2")
    text_joins_the_sequence = True
    settings: KeyframeDit

    def load_vae(self, folder: Path, device: torch.device) -> "FluxAutoencoder":
        from diffusers import AutoencoderKL

        return FluxAutoencoder(load_strictly(AutoencoderKL, folder).to(device))

    @torch.no_grad()
    def embed_prompts(self, folder: Path) -> Tensors:
        from transformers import CLIPTextModel, T5EncoderModel

        prompts = (self.settings.prompt, self.settings.negative_prompt)
        clip = load_strictly(CLIPTextModel, folder / "text_encoder")
        pooled = clip(tokenize(prompts, folder / "tokenizer", clip.config.max_position_embeddings).input_ids)
        t5 = load_strictly(T5EncoderModel, folder / "text_encoder_2")
        text = t5(tokenize(prompts, folder / "tokenizer_2", self.settings.text_tokens).input_ids)
        return {"text": text[0], "pooled": pooled.pooler_output}

    def blank_prompts(self, config: Config) -> Tensors:
        text = torch.zeros(2, self.settings.text_tokens if self.settings.base else 1, config["joint_attention_dim"])
        return {"text": text, "pooled": torch.zeros(2, config["pooled_projection_dim"])}

    def mask_channels(self, hole: Tensor) -> Tensor:
        """The mask at full resolution, with a channel for each pixel of a latent cell."""
        return rearrange(hole, "b 1 t (h y) (w x) -> b (y x) t h w", y=self.stride, x=self.stride)

    def channels(self) -> tuple[int, int, str]:
        channels, conditioning = self.settings.codec.channels, self.settings.conditioning
        inputs = 2 * channels + self.stride**2 if conditioning == "channels" else channels
        return self.patch**2 * inputs, self.patch**2 * channels, f"conditioning: {conditioning}"

    def sample_shapes(self, config: Config, bucket: Bucket) -> dict[str, tuple[int, ...]]:
        width, height = self.settings.view_size(bucket)
        grid = (1, height // self.stride, (self.settings.panel_width(width) + width) // self.stride)
        latents = (self.settings.codec.channels, *grid)
        return {"latents": latents, "condition": latents, "hole": (self.stride**2, *grid)}

    def token_count(self, config: Config, bucket: Bucket) -> int:
        copies = 2 if self.settings.conditioning == "tokens" else 1
        return copies * super().token_count(config, bucket)

    def predict(self, transformer: Any, noisy: Tensor, sigma: Tensor, cond: Tensors) -> Tensor:
        rows, columns = noisy.shape[-2] // 2, noisy.shape[-1] // 2
        axes = (torch.arange(count, device=noisy.device, dtype=torch.float32) for count in (2, rows, columns))
        ids = torch.cartesian_prod(*axes)  # (2 rows columns, 3); the first coordinate is 1 on condition tokens
        if self.settings.conditioning == "channels":
            tokens = pack(torch.cat([noisy, cond["condition"], cond["hole"]], dim=1))
        else:
            tokens = torch.cat([pack(noisy), pack(cond["condition"])], dim=1)
        has_guidance = transformer.config.guidance_embeds
        output = transformer(
            hidden_states=tokens,
            timestep=sigma,
            guidance=torch.full_like(sigma, self.settings.embedded_guidance) if has_guidance else None,
            encoder_hidden_states=cond["text"],
            pooled_projections=cond["pooled"],
            img_ids=ids[: tokens.shape[1]],
            txt_ids=ids.new_zeros(cond["text"].shape[1], 3),
            return_dict=False,
        )[0]
        return unpack(output, noisy.shape)

    def scheduler(self, shape: torch.Size) -> Any:
        sampling = self.settings.sampling
        # FLUX's own rule: the shift's logarithm is 0.5 at 256 image tokens and 1.15 at 4096.
        tokens = shape[-2] * shape[-1] / 4
        shift = sampling.shift or math.exp(0.5 + 0.65 * (tokens - 256) / (4096 - 256))
        return euler_scheduler(sampling.steps, shift)

    def init_from_scratch(self, weights: Tensors, config: Config) -> None:
        weights["x_embedder.weight"] *= 4  # most channels of cosine latents are far below unit variance


class FluxAutoencoder:
    """FLUX's image VAE, with its latents normalised. An image is a video of one frame."""

    def __init__(self, vae: Any) -> None:
        self.vae, self.channels = vae, vae.config.latent_channels

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        image = rearrange(pixels, "b c 1 h w -> b c h w").to(self.vae.device)
        latents: Tensor = self.vae.encode(image).latent_dist.mode()
        return (latents[:, :, None] - self.vae.config.shift_factor) * self.vae.config.scaling_factor

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        unscaled = latents[:, :, 0] / self.vae.config.scaling_factor + self.vae.config.shift_factor
        pixels: Tensor = self.vae.decode(unscaled).sample
        return pixels[:, :, None].clamp(-1, 1)
