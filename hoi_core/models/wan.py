"""Wan 2.1 in its image-to-video layout: the video DiT, its VAE, and its text and image encoders."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from einops import reduce
from PIL import Image
from torch import Tensor

from hoi_core.arrays import Frame
from hoi_core.errors import InputError
from hoi_core.models.autoencoder import GROUP, group_frames
from hoi_core.models.family import Bucket, Config, Family, Tensors, euler_scheduler, tokenize
from hoi_core.models.loading import load_strictly
from hoi_core.models.text import TextEncoder

TEXT_TOKENS = 512  # Wan's cross-attention takes whatever precedes the last 512 tokens for the image
CLIP_TOKENS = 257
I2V = {"in_channels": 36, "image_dim": 1280}


class Wan(Family):
    stage = "video"
    transformer_name = "WanTransformer3DModel"
    published: ClassVar[dict[str, Config]] = {
        "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": I2V | {"added_kv_proj_dim": 5120},
        "weizhou03/Wan2.1-Fun-1.3B-InP-Diffusers": I2V
        | {"added_kv_proj_dim": 1536, "num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960},
    }
    encoder_parts = ("vae", "image_encoder", "image_processor")
    text_parts = TextEncoder.parts
    unused_weights = ("norm_added_q",)

    def load_vae(self, folder: Path, device: torch.device) -> "WanAutoencoder":
        from diffusers import AutoencoderKLWan

        return WanAutoencoder(load_strictly(AutoencoderKLWan, folder).to(device))

    def load_image_encoder(self, folder: Path, device: torch.device) -> "ClipImageEncoder":
        return ClipImageEncoder(folder, device)

    def embed_prompts(self, folder: Path) -> Tensors:
        return {"text": Umt5Encoder(folder)((self.settings.prompt, self.settings.negative_prompt))}

    def blank_prompts(self, config: Config) -> Tensors:
        return {"text": torch.zeros(2, TEXT_TOKENS if self.settings.base else 1, config["text_dim"])}

    def mask_channels(self, hole: Tensor) -> Tensor:
        """The mask at latent resolution, with a channel for each frame of a group. Time is never resampled."""
        return reduce(group_frames(hole), "b 1 t g (h y) (w x) -> b g t h w", "mean", y=self.stride, x=self.stride)

    def channels(self) -> tuple[int, int, str]:
        channels = self.settings.codec.channels
        return 2 * channels + GROUP, channels, "Wan's image-to-video layout"

    def sample_shapes(self, config: Config, bucket: Bucket) -> dict[str, tuple[int, ...]]:
        grid = (1 + self.recipe.views.window // GROUP, bucket[1] // self.stride, bucket[0] // self.stride)
        latents = (self.settings.codec.channels, *grid)
        image = {"image": (CLIP_TOKENS, config["image_dim"])} if config.get("image_dim") else {}
        return {"latents": latents, "condition": latents, "hole": (GROUP, *grid), **image}

    def predict(self, transformer: Any, noisy: Tensor, sigma: Tensor, cond: Tensors) -> Tensor:
        """The input channels are noisy latents, mask (1 = known) and condition."""
        output: Tensor = transformer(
            hidden_states=torch.cat([noisy, 1 - cond["hole"], cond["condition"]], dim=1),
            timestep=1000 * sigma,
            encoder_hidden_states=cond["text"],
            encoder_hidden_states_image=cond.get("image"),
            return_dict=False,
        )[0]
        return output

    def scheduler(self, shape: torch.Size) -> Any:
        sampling = self.settings.sampling
        if sampling.euler:
            return euler_scheduler(sampling.steps, sampling.shift or 3.0)
        scheduler = unipc_scheduler(sampling.shift or 3.0)
        scheduler.set_timesteps(sampling.steps)
        return scheduler

    def init_from_scratch(self, weights: Tensors, config: Config) -> None:
        """Half of the heads start by attending to their own spot in every frame.

        From a random start, a small model does not find the key frame in thousands of steps. Queries and keys that
        share a bias on the rotary channels of rows and columns, and none on those of time, agree most at the same spot.
        """
        weights["patch_embedding.weight"] *= 4  # most channels of cosine latents are far below unit variance
        heads, width = config["num_attention_heads"] // 2, config["attention_head_dim"]
        per_axis = 2 * (width // 6)  # a head's channels are time, rows, columns; in pairs, from the highest frequency
        bias = torch.zeros(width)
        if per_axis >= 4:
            for first in (width - 2 * per_axis, width - per_axis):
                bias[first], bias[first + 2] = 1, 2  # the highest alone would repeat every six tokens
        bias *= 0.6 * (width / 10) ** 0.5
        for block in range(config["num_layers"]):
            for side in "qk":
                weights[f"blocks.{block}.attn1.to_{side}.bias"][: heads * width] = bias.repeat(heads)
                weights[f"blocks.{block}.attn1.to_{side}.weight"][: heads * width] *= 0.3
                weights[f"blocks.{block}.attn1.norm_{side}.weight"][: heads * width] = 2.2


class WanAutoencoder:
    """Wan's causal video VAE, with its latents normalised."""

    def __init__(self, vae: Any) -> None:
        self.vae, self.channels = vae, vae.config.z_dim
        statistics = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=vae.device)
        self.mean, self.std = statistics[..., None, None, None]

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        if pixels.shape[2] % GROUP != 1:  # the VAE would drop the rest silently
            raise ValueError(f"a window has 1+4k frames, not {pixels.shape[2]}")
        latents: Tensor = self.vae.encode(pixels.to(self.vae.device)).latent_dist.mode()
        return (latents - self.mean) / self.std

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        pixels: Tensor = self.vae.decode(latents * self.std + self.mean).sample
        return pixels


class ClipImageEncoder:
    """Embeds a window's first frame for Wan's image cross-attention."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        import transformers

        # Checkpoints differ in whether they keep CLIP's projection, which Wan does not use.
        config = transformers.CLIPVisionConfig.from_pretrained(folder / "image_encoder")
        projects = "CLIPVisionModelWithProjection" in (config.architectures or ())
        model_class = transformers.CLIPVisionModelWithProjection if projects else transformers.CLIPVisionModel
        self.model = load_strictly(model_class, folder / "image_encoder").to(device)
        self.processor = transformers.CLIPImageProcessor.from_pretrained(folder / "image_processor")

    @torch.no_grad()
    def __call__(self, frame: Frame) -> Tensor:
        """Returns CLIP's last hidden layer but one, (1, 257, 1280) at full size."""
        pixels = self.processor(images=Image.fromarray(frame), return_tensors="pt").to(self.model.device)
        embedding: Tensor = self.model(**pixels, output_hidden_states=True).hidden_states[-2]
        return embedding


class Umt5Encoder(TextEncoder):
    def __init__(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        from transformers import UMT5EncoderModel

        self._tokenizer, self.model = (
            folder / "tokenizer",
            load_strictly(UMT5EncoderModel, folder / "text_encoder", dtype),
        )
        if not torch.equal(self.model.encoder.embed_tokens.weight, self.model.shared.weight):
            raise InputError(f"{folder / 'text_encoder'} loaded with untied token embeddings: upgrade transformers")

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        tokens = tokenize(texts, self._tokenizer, TEXT_TOKENS).to(self.model.device)
        # Wan takes no attention mask, and expects zeros in the padding.
        embedded: Tensor = self.model(tokens.input_ids, tokens.attention_mask)[0] * tokens.attention_mask[..., None]
        return embedded


def unipc_scheduler(shift: float, **options: Any) -> Any:
    from diffusers import UniPCMultistepScheduler

    return UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift, **options)
