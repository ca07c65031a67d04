"""FLUX.2 klein: a key-frame DiT that takes pictures as reference tokens, its VAE and its text encoder."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import avg_pool3d, pixel_shuffle, pixel_unshuffle

from hoi_core.models.family import Bucket, Config, Family, Tensors, euler_scheduler, pack, unpack
from hoi_core.models.loading import load_strictly
from hoi_core.models.text import TextEncoder
from hoi_core.recipe import KeyframeDit

TEXT_TOKENS, TEXT_LAYERS = 512, (9, 18, 27)
REFERENCE_STEP = 10  # between the first position coordinates of two pictures
TOKEN_SIDE = 16  # pixels
KLEIN_4B: Config = {  # its departures from the class's defaults
    "num_layers": 5,
    "num_single_layers": 20,
    "num_attention_heads": 24,
    "joint_attention_dim": 7680,
    "guidance_embeds": False,
}


class Klein(Family):
    """Inp-TPU's latents are its first reference, and the photo its second. It takes no mask."""

    stage = "keyframe"
    transformer_name = "Flux2Transformer2DModel"
    published: ClassVar[dict[str, Config]] = {"black-forest-labs/FLUX.2-klein-base-4B": KLEIN_4B}
    encoder_parts = ("vae",)
    text_parts = TextEncoder.parts
    text_joins_the_sequence = takes_references = True
    settings: KeyframeDit

    def load_vae(self, folder: Path, device: torch.device) -> "KleinAutoencoder":
        from diffusers import AutoencoderKLFlux2

        return KleinAutoencoder(load_strictly(AutoencoderKLFlux2, folder).to(device))

    def embed_prompts(self, folder: Path) -> Tensors:
        return {"text": Qwen3Encoder(folder)((self.settings.prompt, self.settings.negative_prompt))}

    def blank_prompts(self, config: Config) -> Tensors:
        return {"text": torch.zeros(2, TEXT_TOKENS if self.settings.base else 1, config["joint_attention_dim"])}

    def mask_channels(self, hole: Tensor) -> Tensor:
        return avg_pool3d(hole, (1, self.stride, self.stride))

    def channels(self) -> tuple[int, int, str]:
        channels = self.patch**2 * self.settings.codec.channels
        return channels, channels, "klein"

    def sample_shapes(self, config: Config, bucket: Bucket) -> dict[str, tuple[int, ...]]:
        (width, height), channels = self.settings.view_size(bucket), self.settings.codec.channels
        grid, photo_width = (1, height // self.stride, width // self.stride), self.settings.panel_width(width)
        photo = {"photo": (channels, *grid[:2], photo_width // self.stride)} if photo_width else {}
        return {"latents": (channels, *grid), "condition": (channels, *grid), "hole": (1, *grid), **photo}

    def token_count(self, config: Config, bucket: Bucket) -> int:
        shapes = self.sample_shapes(config, bucket)
        return sum(math.prod(shape[1:]) for name, shape in shapes.items() if name != "hole") // self.patch**2

    def predict(self, transformer: Any, noisy: Tensor, sigma: Tensor, cond: Tensors) -> Tensor:
        pictures = [noisy, *(cond[name] for name in ("condition", "photo") if name in cond)]

        def ids(first: int, rows: int = 1, columns: int = 1, words: int = 1) -> Tensor:
            """(B, rows columns words, 4) positions."""
            axes = (torch.arange(count, device=noisy.device) for count in (rows, columns, words))
            return torch.cartesian_prod(torch.full((1,), first, device=noisy.device), *axes).expand(len(noisy), -1, -1)

        placed = [ids(REFERENCE_STEP * n, one.shape[-2] // 2, one.shape[-1] // 2) for n, one in enumerate(pictures)]
        output = transformer(
            hidden_states=torch.cat([pack(picture) for picture in pictures], dim=1),
            timestep=sigma,
            encoder_hidden_states=cond["text"],
            img_ids=torch.cat(placed, dim=1),
            txt_ids=ids(0, words=cond["text"].shape[1]),
            return_dict=False,
        )[0]
        return unpack(output, noisy.shape)

    def scheduler(self, shape: torch.Size) -> Any:
        from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

        sampling = self.settings.sampling
        own_shift = math.exp(compute_empirical_mu(shape[-2] * shape[-1] // self.patch**2, sampling.steps))
        return euler_scheduler(sampling.steps, sampling.shift or own_shift)

    def init_from_scratch(self, weights: Tensors, config: Config) -> None:
        weights["x_embedder.weight"] *= 4  # most channels of cosine latents are far below unit variance


class KleinAutoencoder:
    """FLUX.2's image VAE. Its latents are normalised by statistics for each place in a token's 2x2 cells."""

    def __init__(self, vae: Any) -> None:
        self.vae, self.channels = vae, vae.config.latent_channels
        self.mean, self.std = vae.bn.running_mean[:, None, None], vae.bn.running_var[:, None, None]
        self.std = (self.std + vae.config.batch_norm_eps).sqrt()

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        latents = self.vae.encode(pixels[:, :, 0].to(self.vae.device)).latent_dist.mode()
        return pixel_shuffle((pixel_unshuffle(latents, 2) - self.mean) / self.std, 2)[:, :, None]

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        unscaled = pixel_shuffle(pixel_unshuffle(latents[:, :, 0], 2) * self.std + self.mean, 2)
        pixels: Tensor = self.vae.decode(unscaled).sample
        return pixels[:, :, None].clamp(-1, 1)


class Qwen3Encoder(TextEncoder):
    """Three of Qwen3's hidden layers side by side, for a prompt that is written as a chat's first turn."""

    def __init__(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        from transformers import AutoTokenizer, Qwen3ForCausalLM

        self._tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
        self.model = load_strictly(Qwen3ForCausalLM, folder / "text_encoder", dtype).model

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        turns = [[{"role": "user", "content": text}] for text in texts]
        chats = self._tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        tokens = self._tokenizer(
            chats, padding="max_length", max_length=TEXT_TOKENS, truncation=True, return_tensors="pt"
        ).to(self.model.device)
        output = self.model(tokens.input_ids, tokens.attention_mask, output_hidden_states=True, use_cache=False)
        return torch.cat([output.hidden_states[layer] for layer in TEXT_LAYERS], dim=-1)
