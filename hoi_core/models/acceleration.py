"""Makes a loaded DiT cheaper to sample. `Sampling`'s savings change its output, and `Rendering`'s do not."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from shutil import which
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from hoi_core.errors import ModelError
from hoi_core.recipe import Dit, Rendering
from hoi_core.store import locate, read_file

HOPPER, FP8_HARDWARE = (9, 0), (8, 9)


def accelerate_sampling(transformer: Any, model: Dit, rendering: Rendering, device: torch.device) -> None:
    from diffusers import FirstBlockCacheConfig, TaylorSeerCacheConfig

    sampling = model.sampling
    if sampling.lora:
        _merge_lora(transformer, sampling.lora)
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


def attention_for(model: Dit, rendering: Rendering, device: torch.device, dtype: torch.dtype) -> str:
    """diffusers' name for the backend: the recipe's, else the fastest exact one that is installed."""
    from diffusers.models.attention_dispatch import attention_backend

    name = rendering.attention or "native"
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == HOPPER
    if not rendering.attention and is_hopper and dtype == torch.bfloat16 and model.base:  # cuDNN refuses one text token
        name = "_flash_3" if find_spec("flash_attn_interface") and rendering.ulysses == 1 else "_native_cudnn"
    try:
        with attention_backend(name):
            return name
    except (ValueError, RuntimeError, ImportError) as error:
        raise ModelError(f"rendering.attention {name} cannot be used: {error}") from error


@contextmanager
def onload(transformer: Any, device: torch.device) -> Iterator[None]:
    """Brings a model that rests on the host to `device`, for the block."""
    if transformer.device.type == device.type:
        yield
        return
    try:
        transformer.to(device)
        yield
    finally:
        transformer.to("cpu")


def _merge_lora(transformer: Any, url: str) -> None:
    """In any naming that diffusers reads. It would pass over weights that fit no layer, so those are refused first."""
    from diffusers.loaders import FluxLoraLoaderMixin, WanLoraLoaderMixin

    reader = WanLoraLoaderMixin if "Wan" in type(transformer).__name__ else FluxLoraLoaderMixin
    try:
        weights = reader.lora_state_dict(load(read_file(locate(url), "sampling.lora")))
        layers = {f"transformer.{name}" for name, _ in transformer.named_modules()}
        if strays := sorted(name for name in weights if name.partition(".lora_")[0] not in layers):
            raise ValueError(f"{len(strays)} of its weights fit no layer, such as {strays[0]}")
        transformer.load_lora_adapter(weights)
        transformer.fuse_lora(safe_fusing=True)
    except (SafetensorError, ValueError, RuntimeError, KeyError) as error:
        raise ModelError(f"sampling.lora {url} cannot be merged: {' '.join(str(error).split())[:300]}") from error
    transformer.unload_lora()


def _quantise(transformer: Any, device: torch.device) -> None:
    """The blocks' large layers, with a scale for each row, so that a sample does not depend on its batch."""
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
