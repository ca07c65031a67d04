"""LoRA through peft: on while training, merged into the weights on export."""

from typing import Any

import torch
from torch import Tensor

from hoi_core.models.tensor_files import TensorFiles
from hoi_core.recipe import Lora


def add_lora(transformer: Any, blocks: list[Any], lora: Lora, frozen_dtype: torch.dtype) -> None:
    """Adapts the attention and feed-forward layers of every block, and freezes all else."""
    from peft import LoraConfig

    in_blocks = {module for block in blocks for module in block.modules()}
    targets = [
        name
        for name, module in transformer.named_modules()
        if module in in_blocks and isinstance(module, torch.nn.Linear) and "norm" not in name
    ]
    transformer.add_adapter(LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets))
    for parameter in transformer.parameters():
        if not parameter.requires_grad:  # never updated, so it needs no fp32 master
            parameter.data = parameter.data.to(frozen_dtype)


def base_name(name: str) -> str | None:
    """A parameter's name without LoRA's wrapping, or None for an adapter's own."""
    return None if ".lora_" in name else name.replace(".base_layer.", ".")


def initial_adapter(name: str, shape: torch.Size, seed: int) -> Tensor:
    """An adapter's initial weights: as peft's, but seeded, so that every rank cuts its part from the same tensor."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    return (2 * torch.rand(shape, generator=torch.Generator().manual_seed(seed)) - 1) / shape[1] ** 0.5


def merged(name: str, weight: Tensor, lora: Lora, trained: TensorFiles, prefix: str) -> Tensor:
    """The base `weight` with its trained adapter added, if it has one."""
    down, up = (f"{prefix}{name.removesuffix('.weight')}.lora_{half}.default.weight" for half in "AB")
    if down not in trained:
        return weight
    outputs, inputs = weight.shape
    a = trained.read(down, 0, lora.rank * inputs).view(lora.rank, inputs)
    b = trained.read(up, 0, outputs * lora.rank).view(outputs, lora.rank)
    return weight + lora.alpha / lora.rank * b @ a
