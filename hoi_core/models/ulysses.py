"""Ulysses sequence parallelism, for training and for rendering."""

from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


def split_sequences(transformer: Any, degree: int, device: torch.device) -> None:
    """Neighbouring ranks share each sample's tokens."""
    from diffusers import ContextParallelConfig

    shape = (dist.get_world_size() // degree, 1, degree)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replica", "ring", "ulysses"))
    # diffusers takes the rank modulo the number of accelerators, which a CPU has none of.
    with patch("torch.accelerator.device_count", lambda: 1) if device.type == "cpu" else nullcontext():
        transformer.enable_parallelism(
            config=ContextParallelConfig(ulysses_degree=degree, mesh=mesh["ring", "ulysses"])
        )
