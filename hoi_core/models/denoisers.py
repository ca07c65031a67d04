"""The two DiTs behind one call: noisy latents, noise level and conditioning in, velocity out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from hoi_core.models.conditioning import Tensors
from hoi_core.recipe import Dit, KeyframeDit, Recipe, Stage

Settings = TypeVar("Settings", bound=Dit)


@dataclass
class Denoiser(ABC, Generic[Settings]):
    """Latents are (B, C, T, h, w); x = (1 - sigma) data + sigma noise, and the velocity is noise - data."""

    transformer: Any
    settings: Settings
    prompts: Tensors  # text (2, L, D) and, for FLUX, pooled (2, P): the prompt, then the negative prompt
    dtype: torch.dtype
    attention: str = "native"  # diffusers' backend, for sampling

    def __call__(self, noisy: Tensor, sigma: Tensor, given: Tensors, negative: Tensor) -> Tensor:
        """`sigma` (B,) is fp32. `negative` (B,) bool picks the negative prompt."""
        prompt = {name: both.to(noisy.device)[negative.long()].to(self.dtype) for name, both in self.prompts.items()}
        cast = {name: tensor.to(self.dtype) for name, tensor in given.items()}
        if self.settings.prediction == "velocity":
            return self.predict(noisy.to(self.dtype), sigma, cast | prompt).float()
        # It sees only what the latents add to the condition, and less of that the noisier they are.
        level = sigma.view(-1, 1, 1, 1, 1)
        news = (1 - level) * (noisy - (1 - level) * given["condition"])
        return (noisy - (given["condition"] + self.predict(news.to(self.dtype), sigma, cast | prompt).float())) / level

    @abstractmethod
    def predict(self, noisy: Tensor, sigma: Tensor, given: Tensors) -> Tensor: ...

    @abstractmethod
    def scheduler(self, shape: torch.Size) -> Any:
        """A diffusers scheduler with its timesteps (1000 sigma) set."""


class WanDenoiser(Denoiser[Dit]):
    """Wan 2.1's image-to-video layout: channels are noisy latents, mask (1 = known), condition."""

    def predict(self, noisy: Tensor, sigma: Tensor, given: Tensors) -> Tensor:
        output: Tensor = self.transformer(
            hidden_states=torch.cat([noisy, 1 - given["hole"], given["condition"]], dim=1),
            timestep=1000 * sigma,
            encoder_hidden_states=given["text"],
            encoder_hidden_states_image=given.get("image"),
            return_dict=False,
        )[0]
        return output

    def scheduler(self, shape: torch.Size) -> Any:
        from diffusers import UniPCMultistepScheduler

        sampling = self.settings.sampling
        if sampling.euler:
            return _euler(sampling.steps, sampling.shift or 3.0)
        scheduler = UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=sampling.shift or 3.0
        )
        scheduler.set_timesteps(sampling.steps)
        return scheduler


class FluxDenoiser(Denoiser[KeyframeDit]):
    """FLUX.1: Fill takes condition and mask (1 = generate) as channels; dev and schnell, the condition as tokens."""

    def predict(self, noisy: Tensor, sigma: Tensor, given: Tensors) -> Tensor:
        rows, columns = noisy.shape[-2] // 2, noisy.shape[-1] // 2
        axes = (torch.arange(count, device=noisy.device, dtype=torch.float32) for count in (2, rows, columns))
        ids = torch.cartesian_prod(*axes)  # (2 rows columns, 3); the first coordinate is 1 on condition tokens
        if self.settings.conditioning == "channels":
            tokens = _pack(torch.cat([noisy, given["condition"], given["hole"]], dim=1))
        else:
            tokens = torch.cat([_pack(noisy), _pack(given["condition"])], dim=1)
        has_guidance = self.transformer.config.guidance_embeds
        output = self.transformer(
            hidden_states=tokens,
            timestep=sigma,
            guidance=torch.full_like(sigma, self.settings.embedded_guidance) if has_guidance else None,
            encoder_hidden_states=given["text"],
            pooled_projections=given["pooled"],
            img_ids=ids[: tokens.shape[1]],
            txt_ids=ids.new_zeros(given["text"].shape[1], 3),
            return_dict=False,
        )[0]
        unpacked: Tensor = rearrange(
            output[:, : rows * columns], "b (h w) (c y x) -> b c 1 (h y) (w x)", h=rows, y=2, x=2
        )
        return unpacked

    def scheduler(self, shape: torch.Size) -> Any:
        sampling = self.settings.sampling
        # FLUX's own rule: the shift's logarithm is 0.5 at 256 image tokens and 1.15 at 4096.
        tokens = shape[-2] * shape[-1] / 4
        shift = sampling.shift or float(np.exp(0.5 + 0.65 * (tokens - 256) / (4096 - 256)))
        return _euler(sampling.steps, shift)


def _euler(steps: int, shift: float) -> Any:
    from diffusers import FlowMatchEulerDiscreteScheduler

    scheduler = FlowMatchEulerDiscreteScheduler(shift=shift)
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps))
    return scheduler


def _pack(latents: Tensor) -> Tensor:
    return rearrange(latents, "b c 1 (h y) (w x) -> b (h w) (c y x)", y=2, x=2)


def make_denoiser(
    stage: Stage, recipe: Recipe, transformer: Any, prompts: Tensors, dtype: torch.dtype
) -> Denoiser[Any]:
    if stage == "keyframe":
        return FluxDenoiser(transformer, recipe.keyframe, prompts, dtype)
    return WanDenoiser(transformer, recipe.video, prompts, dtype)
