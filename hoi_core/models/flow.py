"""Flow matching for any family: the denoiser, the training loss and the sampling loop.

Latents are (B, C, T, h, w). At noise level sigma they are (1 - sigma) data + sigma noise; the velocity is noise - data.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hoi_core.models.family import Family, Tensors


@dataclass
class Denoiser:
    """A DiT with its embedded prompts: noisy latents, noise level and conditioning in, velocity out."""

    family: Family
    transformer: Any
    prompts: Tensors  # (2, ...) each: the prompt, then the negative prompt
    dtype: torch.dtype = torch.float32
    attention: str = "native"  # diffusers' backend, for sampling

    def __call__(self, noisy: Tensor, sigma: Tensor, cond: Tensors, negative: Tensor) -> Tensor:
        """Predicts the velocity. `sigma` (B,) is fp32. `negative` (B,) bool picks the negative prompt."""
        prompt = {name: both.to(noisy.device)[negative.long()] for name, both in self.prompts.items()}
        cast = {name: tensor.to(self.dtype) for name, tensor in (cond | prompt).items()}
        if self.family.settings.prediction == "velocity":
            return self.family.predict(self.transformer, noisy.to(self.dtype), sigma, cast).float()
        # The DiT predicts a correction to the condition from the residual, which is scaled down where it is noisy.
        level = sigma.view(-1, 1, 1, 1, 1)
        residual = (1 - level) * (noisy - (1 - level) * cond["condition"])
        correction = self.family.predict(self.transformer, residual.to(self.dtype), sigma, cast).float()
        return (noisy - (cond["condition"] + correction)) / level


def without_product(cond: Tensors, dropped: Tensor) -> Tensors:
    """Takes the placed product out of the samples that are `dropped` (B,) bool, and their reference `photo`.

    The hole gets the mean of the latents around it, so that any stored dataset serves.
    """
    gone = dropped.view(-1, 1, 1, 1, 1)
    hole, condition = cond["hole"].mean(dim=1, keepdim=True), cond["condition"]
    known, known_cells = ((values * (1 - hole)).sum(dim=(3, 4), keepdim=True) for values in (condition, 1))
    emptied = torch.lerp(condition, known / known_cells.clamp(min=1), hole * gone)
    return cond | {"condition": emptied} | ({"photo": cond["photo"] * ~gone} if "photo" in cond else {})


def flow_loss(denoiser: Denoiser, batch: Tensors, seeds: Sequence[int]) -> Tensor:
    """The flow-matching loss of each sample, (B,). Its noise, noise level and dropout depend on its seed alone."""
    settings, data = denoiser.family.settings.training, batch["latents"]
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    noise = torch.stack([torch.randn(data.shape[1:], generator=g) for g in generators]).to(data.device)
    uniform, chance = torch.stack([torch.rand(2, generator=g) for g in generators]).to(data.device).T
    sigma = (settings.shift * uniform / (1 + (settings.shift - 1) * uniform)).clamp(min=1e-3)
    level = sigma.view(-1, 1, 1, 1, 1)

    cond = {name: tensor for name, tensor in batch.items() if name != "latents"}
    if settings.product_dropout:
        draws = torch.stack([torch.rand((), generator=g) for g in generators]).to(data.device)
        cond = without_product(cond, draws < settings.product_dropout)
    velocity = denoiser(torch.lerp(data, noise, level), sigma, cond, negative=chance < settings.prompt_dropout)
    error = velocity - (noise - data)
    if denoiser.family.settings.prediction == "correction":
        error = error * level  # the error of the predicted data, which stays bounded as sigma nears 0
    weight = settings.outside_weight + (1 - settings.outside_weight) * batch["hole"].mean(dim=1)  # (B, T, h, w)
    cost = error.square().mean(dim=1)
    if delta := settings.huber:
        cost = 2 * delta * ((cost + delta**2).sqrt() - delta)
    loss: Tensor = (weight * cost).sum(dim=(1, 2, 3)) / weight.sum(dim=(1, 2, 3)).clamp(min=1)
    return loss


@torch.no_grad()
def sample(denoiser: Denoiser, cond: Tensors, seeds: Sequence[int]) -> Tensor:
    """Denoises from pure noise to latents shaped like the condition. A sample's noise depends on its seed alone."""
    from diffusers.models.attention_dispatch import attention_backend

    sampling, count = denoiser.family.settings.sampling, len(seeds)
    if sampling.reuse_below and count > 1:  # that cache decides for a whole batch at once
        alone = [({name: tensor[[row]] for name, tensor in cond.items()}, [seed]) for row, seed in enumerate(seeds)]
        return torch.cat([sample(denoiser, *one) for one in alone])
    shape, device = cond["condition"].shape, cond["condition"].device
    noise = [torch.randn(shape[1:], generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    latents, scheduler = torch.stack(noise).to(device), denoiser.family.scheduler(shape)

    # Classifier-free guidance, in one batch: after the plain branch, one with the negative prompt, one without product.
    scales, branches = (
        [scale for scale in (sampling.guidance, sampling.product_guidance) if scale > 1],
        sampling.branches,
    )
    branch = torch.arange(branches * count, device=device) // count
    cond = {name: torch.cat([tensor] * branches) for name, tensor in cond.items()}
    negative = (branch == 1) & (sampling.guidance > 1)
    if sampling.product_guidance > 1:
        cond = without_product(cond, branch == branches - 1)
    with attention_backend(denoiser.attention), _fresh_cache(denoiser.transformer):
        for timestep in scheduler.timesteps:
            sigma = torch.full((branches * count,), float(timestep) / 1000, device=device)
            velocity = denoiser(torch.cat([latents] * branches), sigma, cond, negative)
            plain, *lacking = velocity.chunk(branches)
            velocity = plain + sum((scale - 1) * (plain - other) for scale, other in zip(scales, lacking, strict=True))
            latents = scheduler.step(velocity, timestep, latents, return_dict=False)[0]
    return latents


@contextmanager
def _fresh_cache(transformer: Any) -> Iterator[None]:
    """Keeps a step cache from carrying anything over from one sample to the next."""
    if not transformer.is_cache_enabled:
        yield
        return
    try:
        with transformer.cache_context("sample"):
            yield
    finally:
        transformer._reset_stateful_cache()
