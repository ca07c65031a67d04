"""Makes a loaded DiT cheaper to sample. `Sampling`'s savings change its output, and `Rendering`'s do not."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from shutil import which
from typing import Any

import torch

from hoi_core.errors import ModelError
from hoi_core.models.family import Family
from hoi_core.models.lora_merge import merge_lora
from hoi_core.recipe import Cluster, Rendering

HOPPER, FP8_HARDWARE = (9, 0), (8, 9)


def compute_dtype(cluster: Cluster) -> torch.dtype:
    return torch.bfloat16 if cluster.precision == "bf16" else torch.float32


def published_dtype(device: torch.device) -> torch.dtype:
    """The precision in which published weights run as they are."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def accelerate_sampling(transformer: Any, family: Family, device: torch.device) -> None:
    """Applies the recipe's LoRA, fp8, step cache and `torch.compile`, in place."""
    from diffusers import FirstBlockCacheConfig, TaylorSeerCacheConfig

    model, sampling, rendering = family.settings, family.settings.sampling, family.recipe.rendering
    if sampling.lora:
        merge_lora(transformer, sampling.lora)
    if sampling.fp8:
        _quantise(transformer, device)
    if sampling.reuse_below:
        transformer.enable_cache(FirstBlockCacheConfig(sampling.reuse_below))
    if sampling.compute_every > 1:
        # Its lite mode forecasts the output alone. The other keeps two tensors a block, and finds none of Wan's.
        dtype = transformer.proj_out.weight.dtype
        config = TaylorSeerCacheConfig(sampling.compute_every, taylor_factors_dtype=dtype, use_lite_mode=True)
        transformer.enable_cache(config)
    # Triton needs a C compiler, and a cache's hooks branch on values, which would break each block's graph.
    pays = device.type == "cuda" and model.base and not sampling.is_cached and which(os.environ.get("CC", "gcc"))
    if pays if rendering.compile is None else rendering.compile:
        transformer.compile_repeated_blocks()


def attention_for(rendering: Rendering, device: torch.device, dtype: torch.dtype, has_text: bool = True) -> str:
    """Picks diffusers' attention backend: the recipe's, else the fastest exact one that is installed."""
    from diffusers.models.attention_dispatch import attention_backend

    name = rendering.attention or "native"
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == HOPPER
    if not rendering.attention and is_hopper and dtype == torch.bfloat16 and has_text:  # cuDNN refuses one text token
        name = "_flash_3" if find_spec("flash_attn_interface") and rendering.ulysses == 1 else "_native_cudnn"
    try:
        with attention_backend(name):
            return name
    except (ValueError, RuntimeError, ImportError) as error:
        raise ModelError(f"rendering.attention {name} cannot be used: {error}") from error


@contextmanager
def onload(transformer: Any, device: torch.device) -> Iterator[None]:
    """Moves an offloaded model to `device` for the block, and back to the host afterwards."""
    if transformer.device.type == device.type:
        yield
        return
    try:
        transformer.to(device)
        yield
    finally:
        transformer.to("cpu")


def _quantise(transformer: Any, device: torch.device) -> None:
    """Quantises the blocks' linear layers to fp8, with a scale for each row, so that a batch changes nothing."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < FP8_HARDWARE:
        raise ModelError("sampling.fp8 needs a GPU with fp8 units, such as an H100")
    if transformer.proj_out.weight.dtype != torch.bfloat16:
        raise ModelError("sampling.fp8 needs cluster.precision bf16")
    if not find_spec("torchao"):
        raise ModelError("sampling.fp8 needs torchao: install idit-hoi[fp8]")
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    def is_large(layer: torch.nn.Module, name: str) -> bool:
        return isinstance(layer, torch.nn.Linear) and "blocks." in name and "norm" not in name

    quantize_(transformer, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()), is_large)
