"""The interface of a model family. `wan.py`, `flux.py` and `klein.py` implement it, and `families.py` picks one."""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import torch
from einops import rearrange
from torch import Tensor
from upath import UPath

from hoi_core.arrays import Frame
from hoi_core.errors import InputError, ModelError
from hoi_core.listing import local_folder
from hoi_core.models.autoencoder import Autoencoder, CosineAutoencoder
from hoi_core.models.loading import fetch
from hoi_core.recipe import Dit, Recipe, Stage
from hoi_core.store import locate

# Named tensors. A DiT's conditioning has condition (B, C, T, h, w) and hole (B, M, T, h, w), where 1 = generate;
# with an image encoder also image (B, L, D), and with references photo (B, C, 1, h, w).
# Training adds its target, latents (B, C, T, h, w). A key frame has T = 1.
Tensors: TypeAlias = dict[str, Tensor]
Config: TypeAlias = dict[str, Any]  # the arguments of a transformer's class
Bucket: TypeAlias = tuple[int, int]  # width, height
PROMPTS = "prompts.safetensors"


class Family(ABC):
    """All that is particular to one kind of DiT, with a recipe's settings for it. It holds no weights."""

    stage: ClassVar[Stage]
    transformer_name: ClassVar[str]  # its class in diffusers, which is slow to import
    published: ClassVar[dict[str, Config]]  # base models' departures from the class's defaults, for planning offline
    encoder_parts: ClassVar[tuple[str, ...]]  # a checkpoint's folders that the latents depend on
    text_parts: ClassVar[tuple[str, ...]]
    unused_weights: ClassVar[tuple[str, ...]] = ()  # in published files, but not in the model
    text_joins_the_sequence: ClassVar[bool] = False  # joint attention, so Ulysses splits the text tokens too
    takes_references: ClassVar[bool] = False  # the photo is a picture of its own, not a panel beside the view
    vae_stride: ClassVar[int] = 8
    patch: ClassVar[int] = 2  # latent cells along each side of a token

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.settings: Dit = recipe.model_of(self.stage)
        self.stride = CosineAutoencoder.stride if self.settings.codec.kind == "cosine" else self.vae_stride

    @abstractmethod
    def load_vae(self, folder: Path, device: torch.device) -> Autoencoder: ...

    def load_image_encoder(self, folder: Path, device: torch.device) -> Callable[[Frame], Tensor] | None:
        return None

    @abstractmethod
    def embed_prompts(self, folder: Path) -> Tensors:
        """The prompt and the negative prompt, (2, ...) each, as the base model's own pipeline embeds them."""

    @abstractmethod
    def blank_prompts(self, config: Config) -> Tensors:
        """Zeros in the shapes of the embedded prompts, for tracing and for a DiT that has no text encoder."""

    @abstractmethod
    def mask_channels(self, hole: Tensor) -> Tensor:
        """The hole (B, 1, F, H, W) as the DiT takes it, (B, M, T, h, w)."""

    @abstractmethod
    def channels(self) -> tuple[int, int, str]:
        """The DiT's input and output channels that the recipe needs, and what decides them."""

    @abstractmethod
    def sample_shapes(self, config: Config, bucket: Bucket) -> dict[str, tuple[int, ...]]:
        """The shapes of one training sample's tensors, without the batch."""

    @abstractmethod
    def predict(self, transformer: Any, noisy: Tensor, sigma: Tensor, cond: Tensors) -> Tensor:
        """One forward pass, shaped like `noisy`. `cond` holds the conditioning and the embedded prompt."""

    @abstractmethod
    def scheduler(self, shape: torch.Size) -> Any:
        """A diffusers scheduler for latents of this shape, with its timesteps (1000 sigma) set."""

    @abstractmethod
    def init_from_scratch(self, weights: Tensors, config: Config) -> None:
        """Adjusts the class's random initial weights in place, for a DiT that has no base model."""

    def transformer_class(self) -> Any:
        return getattr(import_module("diffusers"), self.transformer_name)

    def token_count(self, config: Config, bucket: Bucket) -> int:
        """Image tokens that one sample puts through the DiT."""
        _, frames, height, width = self.sample_shapes(config, bucket)["latents"]
        return frames * height * width // self.patch**2

    def blank_batch(self, config: Config, bucket: Bucket, size: int, device: str) -> Tensors:
        shapes = self.sample_shapes(config, bucket)
        return {name: torch.zeros(size, *shape, device=device) for name, shape in shapes.items()}

    def config(self, folder: UPath | None = None) -> Config:
        """Every argument of the DiT, checked against the recipe: from `folder/transformer`, else from the recipe."""
        base, model_class = self.settings.base, self.transformer_class()
        if folder is None and base and base.model not in self.published:
            folder = locate(fetch(base, "transformer", files=("config.json",)))
        if folder:
            stored = json.loads((folder / "transformer" / "config.json").read_bytes())
            given = {name: value for name, value in stored.items() if not name.startswith("_")}
        else:
            given = self.published[base.model] if base else self.settings.transformer or {}
        defaults = {name: argument.default for name, argument in inspect.signature(model_class).parameters.items()}
        if unknown := sorted(set(given) - set(defaults)):
            raise InputError(f"{self.stage}: {model_class.__name__} has no setting {', '.join(unknown)}")
        config: Config = json.loads(json.dumps(defaults | given))
        *needed, reason = self.channels()
        found = [config["in_channels"], config["out_channels"] or config["in_channels"]]
        if found != needed:
            raise InputError(
                f"{self.stage}: {reason} with {self.settings.codec.channels} latent channels needs in_channels "
                f"{needed[0]} and out_channels {needed[1]}, but the DiT has {found[0]} and {found[1]}"
            )
        return config

    def build_empty(self, config: Config) -> Any:
        """The DiT with parameters on the meta device. Buffers are real: nothing would restore rotary tables later."""
        from accelerate import init_empty_weights

        with init_empty_weights(include_buffers=False):
            return self.transformer_class()(**config)

    def fetch_encoders(self) -> Path | None:
        """A local folder with the base model's `encoder_parts`; None without a base model."""
        return fetch(self.settings.base, *self.encoder_parts) if self.settings.base else None

    def load_autoencoder(self, folder: UPath | None, device: torch.device) -> Autoencoder:
        """The recipe's `codec`. `folder` holds `vae/`, as a base checkpoint and a bundle's stage do."""
        channels = self.settings.codec.channels
        if self.settings.codec.kind == "cosine":
            return CosineAutoencoder(channels, moving=self.stage == "video")
        assert folder is not None
        with local_folder(folder / "vae") as local:
            vae = self.load_vae(local, device)
        if vae.channels != channels:
            raise ModelError(f"{self.stage}.codec.channels is {channels}, but {folder / 'vae'} has {vae.channels}")
        return vae


def tokenize(prompts: Sequence[str], folder: Path, length: int) -> Any:
    from transformers import AutoTokenizer

    texts, tokenizer = [" ".join(text.split()) for text in prompts], AutoTokenizer.from_pretrained(folder)
    return tokenizer(texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")


def pack(latents: Tensor) -> Tensor:
    """An image's latents as tokens of 2x2 cells, (B, h w / 4, 4 C)."""
    return rearrange(latents, "b c 1 (h y) (w x) -> b (h w) (c y x)", y=2, x=2)


def unpack(tokens: Tensor, shape: torch.Size) -> Tensor:
    """Latents of `shape` from the first tokens. Those after them were references."""
    rows, columns = shape[-2] // 2, shape[-1] // 2
    return rearrange(tokens[:, : rows * columns], "b (h w) (c y x) -> b c 1 (h y) (w x)", h=rows, y=2, x=2)


def euler_scheduler(steps: int, shift: float) -> Any:
    from diffusers import FlowMatchEulerDiscreteScheduler

    scheduler = FlowMatchEulerDiscreteScheduler(shift=shift)
    scheduler.set_timesteps(sigmas=torch.linspace(1, 1 / steps, steps, dtype=torch.float64).tolist())
    return scheduler
