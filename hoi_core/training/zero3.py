"""DeepSpeed ZeRO-3, applied to a DiT from outside."""

import math
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hoi_core.models.acceleration import compute_dtype
from hoi_core.models.tensor_files import TensorShard
from hoi_core.recipe import Cluster, Training
from hoi_core.training.engine import MOMENTS, blocks_of, make_optimizer, start_moments


class Zero3Engine:
    holds_first_copy = True

    def __init__(self, transformer: Any, training: Training, cluster: Cluster, device: torch.device) -> None:
        os.environ["DS_ACCELERATOR"] = device.type  # or it would take any GPU that it sees
        import deepspeed

        # On a CPU it would compile a shared-memory collective first, which needs a compiler and minutes.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)
        config = {
            "train_micro_batch_size_per_gpu": training.micro_batch,
            "managed_gradient_accumulation": False,  # the loop decides when a step ends
            "gradient_clipping": training.clip,
            "bf16": {"enabled": cluster.precision == "bf16"},
            "communication_data_type": "fp32",
            "data_types": {"grad_accum_dtype": "fp32"},
            "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
        }
        # A block at a time, so that the whole model never stands on one device.
        for module in (*blocks_of(transformer), transformer):
            _allocate(module, compute_dtype(cluster), device)
            deepspeed.zero.Init(module=module, config_dict_or_path=config, mem_efficient_linear=False)
        self.transformer = transformer.to(device)
        self._optimizer = make_optimizer(transformer, training)
        self._engine, self._zero, _, _ = deepspeed.initialize(
            model=transformer, optimizer=self._optimizer, config=config
        )
        self._parameters = dict(transformer.named_parameters())
        self._trainable = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}
        for flat in self._zero.fp32_partitioned_groups_flat:
            start_moments(self._optimizer, flat)

    def weights(self) -> dict[str, TensorShard]:
        return {
            name: _shard(p, self._zero.get_local_fp32_param(p) if p.requires_grad else p.ds_tensor)
            for name, p in self._parameters.items()
        }

    def moments(self) -> dict[str, TensorShard]:
        return {
            f"{moment}/{name}": _shard(parameter, self._zero.get_local_fp32_param(parameter, moment))
            for name, parameter in self._trainable.items()
            for moment in MOMENTS
        }

    def loaded(self, updates: int) -> None:
        for parameter in self._trainable.values():
            parameter.ds_tensor.data.copy_(self._zero.get_local_fp32_param(parameter).detach())
        for state in self._optimizer.state.values():
            state["step"].fill_(updates)

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)

    def step(self, learning_rate: float) -> float:
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.nan


def _allocate(module: Any, dtype: torch.dtype, device: torch.device) -> None:
    for owner in module.modules():
        for name, parameter in owner.named_parameters(recurse=False):
            if parameter.is_meta:
                zeros = torch.zeros_like(parameter, dtype=dtype, device=device)
                owner.register_parameter(name, torch.nn.Parameter(zeros, parameter.requires_grad))


def _shard(parameter: Any, partition: Tensor) -> TensorShard:
    """This rank's shard. ZeRO-3 gives each an equal run of the flattened tensor, padded at the end."""
    start = dist.get_rank() * len(partition)
    return TensorShard(start, partition.detach()[: max(parameter.ds_numel - start, 0)])
