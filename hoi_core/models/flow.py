"""Flow matching: the training loss and the sampling loop, for either DiT."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
    if delta := settings.huber:
        cost = 2 * delta * ((cost + delta**2).sqrt() - delta)
    loss: Tensor = (weight * cost).sum(dim=(1, 2, 3)) / weight.sum(dim=(1, 2, 3)).clamp(min=1)
    return loss


@torch.no_grad()
def sample(denoiser: Denoiser[Any], given: Tensors, seeds: Sequence[int]) -> Tensor:
    """Latents shaped like the condition. A sample's noise depends on its seed alone."""
    from diffusers.models.attention_dispatch import attention_backend

    sampling, device, count = denoiser.settings.sampling, given["condition"].device, len(seeds)
    if sampling.reuse_below and count > 1:  # that cache decides for a whole batch at once
        alone = [({name: tensor[[row]] for name, tensor in given.items()}, [seed]) for row, seed in enumerate(seeds)]
        return torch.cat([sample(denoiser, *one) for one in alone])
    shape = given["condition"].shape
    sigmas, weights = (tensor.to(device) for tensor in _unrolled(denoiser.scheduler(shape)))
    terms = torch.empty(1 + len(sigmas), *shape, device=device)  # the noise, then each step's velocity
    terms[0] = torch.stack([torch.randn(shape[1:], generator=torch.Generator().manual_seed(seed)) for seed in seeds])

    branches = 2 if sampling.guidance > 1 else 1
    given = {name: torch.cat([tensor] * branches) for name, tensor in given.items()}
    negative, latents = torch.arange(branches * count, device=device) >= count, terms[0]
    with attention_backend(denoiser.attention), _fresh_cache(denoiser.transformer):
        for step, sigma in enumerate(sigmas):
            velocity = denoiser(torch.cat([latents] * branches), sigma.expand(branches * count), given, negative)
            terms[step + 1] = velocity if branches == 1 else velocity[count:].lerp(velocity[:count], sampling.guidance)
            latents = torch.tensordot(weights[step, : step + 2], terms[: step + 2], dims=1)
    return latents


def _unrolled(scheduler: Any) -> tuple[Tensor, Tensor]:
    """Each step's sigma (S,), and its result as weights (S, 1+S) of the noise and the velocities.

    The schedulers are linear, so a run on unit vectors gives these. On a GPU their steps would wait for the host.
    """
    units = torch.eye(1 + len(scheduler.timesteps))[:, None]
    results = [units[0]]
    for velocity, timestep in zip(units[1:], scheduler.timesteps, strict=True):
        results.append(scheduler.step(velocity, timestep, results[-1], return_dict=False)[0])
    return scheduler.timesteps / 1000, torch.cat(results[1:])


@contextmanager
def _fresh_cache(transformer: Any) -> Iterator[None]:
    if not transformer.is_cache_enabled:
        yield
        return
    try:
        with transformer.cache_context("sample"):
            yield
    finally:
        transformer._reset_stateful_cache()
