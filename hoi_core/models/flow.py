"""Flow matching: the training loss and the sampling loop, for either DiT."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hoi_core.models.conditioning import Tensors
from hoi_core.models.denoisers import Denoiser


def flow_loss(denoiser: Denoiser[Any], batch: Tensors, seeds: Sequence[int]) -> Tensor:
    """(B,) losses. A sample's noise, noise level and dropout depend on its seed alone, on any device."""
    settings, data = denoiser.settings.training, batch["latents"]
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    noise = torch.stack([torch.randn(data.shape[1:], generator=g) for g in generators]).to(data.device)
    uniform, chance = torch.stack([torch.rand(2, generator=g) for g in generators]).to(data.device).T
    sigma = (settings.shift * uniform / (1 + (settings.shift - 1) * uniform)).clamp(min=1e-3)
    level = sigma.view(-1, 1, 1, 1, 1)

    given = {name: tensor for name, tensor in batch.items() if name != "latents"}
    velocity = denoiser(torch.lerp(data, noise, level), sigma, given, negative=chance < settings.prompt_dropout)
    error = velocity - (noise - data)
    if denoiser.settings.prediction == "correction":
        error = error * level  # the error of the predicted data, which stays bounded as sigma nears 0
    weight = settings.outside_weight + (1 - settings.outside_weight) * batch["hole"].mean(dim=1)  # (B, T, h, w)
    cost = error.square().mean(dim=1)
    if knee := settings.huber:
        cost = 2 * knee * ((cost + knee**2).sqrt() - knee)
    loss: Tensor = (weight * cost).sum(dim=(1, 2, 3)) / weight.sum(dim=(1, 2, 3)).clamp(min=1)
    return loss


@torch.no_grad()
def sample(denoiser: Denoiser[Any], given: Tensors, seeds: Sequence[int]) -> Tensor:
    """Latents shaped like the condition. A sample's noise depends on its seed alone."""
    condition, guidance = given["condition"], denoiser.settings.sampling.guidance
    noise = [torch.randn(condition.shape[1:], generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    latents = torch.stack(noise).to(condition.device)
    scheduler = denoiser.scheduler(latents.shape, latents.device)
    no = torch.zeros(len(latents), dtype=torch.bool, device=latents.device)
    for timestep in scheduler.timesteps:
        sigma = (timestep / 1000).expand(len(latents))
        velocity = denoiser(latents, sigma, given, negative=no)
        if guidance > 1:
            velocity = torch.lerp(denoiser(latents, sigma, given, negative=~no), velocity, guidance)
        latents = scheduler.step(velocity, timestep, latents, return_dict=False)[0]
    return latents
