"""FSDP2, applied to a DiT from outside: sharded within groups, replicated across them, with optional Ulysses."""

import math
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from hoi_core.models.acceleration import compute_dtype
from hoi_core.models.parallel import split_sequences
from hoi_core.models.tensor_files import TensorShard
from hoi_core.recipe import Cluster, Training
from hoi_core.training.engine import MOMENTS, blocks_of, make_optimizer, start_moments

# It warns against changing a module's output in place, which neither DiT nor the loss does.
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")


class Fsdp2Engine:
    def __init__(self, transformer: Any, training: Training, cluster: Cluster, device: torch.device) -> None:
        self.transformer, self._clip, self._ulysses = transformer, training.clip, cluster.ulysses
        self._shards = cluster.shard_size or dist.get_world_size()
        copies = dist.get_world_size() // self._shards
        self.holds_first_copy = dist.get_rank() < self._shards
        with unset_fake_temporarily():  # a mesh needs real rank numbers, even while memory is being traced
            if cluster.ulysses > 1:
                split_sequences(transformer, cluster.ulysses, device)
            grid = init_device_mesh(device.type, (copies, self._shards), mesh_dim_names=("copy", "shard"))
            mesh = grid if copies > 1 else grid["shard"]
        # Casting the inputs would round timesteps and rotary tables to bf16; the denoiser casts the rest.
        policy = MixedPrecisionPolicy(compute_dtype(cluster), reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (*blocks_of(transformer), transformer):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        buffers = dict(transformer.named_buffers())
        transformer.to_empty(device=device)
        for name, buffer in transformer.named_buffers():
            buffer.copy_(buffers[name])

        self._parameters = dict(transformer.named_parameters())
        self._trainable = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}
        self.optimizer = make_optimizer(transformer, training)
        for parameter in self._trainable.values():
            start_moments(self.optimizer, parameter)

    def weights(self) -> dict[str, TensorShard]:
        return {name: self._shard(parameter) for name, parameter in self._parameters.items()}

    def moments(self) -> dict[str, TensorShard]:
        return {
            f"{moment}/{name}": self._shard(self.optimizer.state[parameter][moment])
            for name, parameter in self._trainable.items()
            for moment in MOMENTS
        }

    def loaded(self, updates: int) -> None:
        for state in self.optimizer.state.values():
            state["step"].fill_(updates)

    def backward(self, loss: Tensor) -> None:
        # Each Ulysses peer holds a part of one gradient, and FSDP averages where these must add up.
        (loss * self._ulysses).backward()

    def step(self, learning_rate: float) -> float:
        total: Any = torch.nn.utils.clip_grad_norm_(self._trainable.values(), self._clip, foreach=True)
        norm = float(total.full_tensor())
        if math.isfinite(norm):
            self.optimizer.param_groups[0]["lr"] = learning_rate
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _shard(self, sharded: Any) -> TensorShard:
        """This rank's shard. FSDP2 gives each an equal run of rows; the last ranks may get fewer or none."""
        rows = -(-sharded.shape[0] // self._shards)
        start = dist.get_rank() % self._shards * rows * sharded.shape[1:].numel()
        return TensorShard(start, sharded.detach().to_local().view(-1))
