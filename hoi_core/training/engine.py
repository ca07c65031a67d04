"""What the training loop needs of a sharded model. `fsdp2.py` and `zero3.py` provide it."""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from hoi_core.models.acceleration import compute_dtype
from hoi_core.models.family import Bucket, Config, Family
from hoi_core.models.flops import count_flops
from hoi_core.models.tensor_files import TensorShard
from hoi_core.recipe import Training
from hoi_core.training.lora import add_lora

MOMENTS = ("exp_avg", "exp_avg_sq")


class Engine(Protocol):
    """A sharded DiT with its optimizer. A rank has one run of each flattened tensor, so checkpoints fit any engine."""

    transformer: Any
    holds_first_copy: bool  # where shards are replicated, only one copy is saved

    def weights(self) -> dict[str, TensorShard]:
        """This rank's shard of every parameter, as live views; trainable ones in fp32."""
        ...

    def moments(self) -> dict[str, TensorShard]:
        """Adam's state, as live views named `exp_avg/<parameter>` and `exp_avg_sq/<parameter>`."""
        ...

    def loaded(self, updates: int) -> None:
        """Call after writing to those views. `updates` is the number of optimizer steps behind them."""
        ...

    def backward(self, loss: Tensor) -> None:
        """Accumulates gradients, which are averaged over all ranks."""
        ...

    def step(self, learning_rate: float) -> float:
        """Clips, updates and returns the gradient's norm. If that is not finite, no rank updates."""
        ...


def make_optimizer(transformer: Any, training: Training) -> torch.optim.AdamW:
    trainable = [parameter for parameter in transformer.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(
        trainable, training.learning_rate, betas=(0.9, 0.95), weight_decay=training.weight_decay, fused=True
    )


def start_moments(optimizer: torch.optim.Optimizer, parameter: Tensor) -> None:
    """Allocates Adam's state, which it would make only on its first step, so that a checkpoint can be loaded."""
    step = torch.zeros((), device=parameter.device)
    optimizer.state[parameter] = {"step": step} | {moment: torch.zeros_like(parameter) for moment in MOMENTS}


def blocks_of(transformer: Any) -> list[Any]:
    return [module for module in transformer.modules() if type(module).__name__ in transformer._repeated_blocks]


def whole_shapes(transformer: Any) -> dict[str, torch.Size]:
    """Each parameter's unsharded shape. ZeRO-3 leaves its parameters empty, and notes their shapes."""
    return {name: getattr(p, "ds_shape", p.shape) for name, p in transformer.named_parameters()}


def build_trainable(family: Family, config: Config) -> Any:
    """Builds the DiT with no weights yet, ready to be sharded."""
    transformer, cluster = family.build_empty(config), family.recipe.cluster
    if lora := family.settings.training.lora:
        add_lora(transformer, blocks_of(transformer), lora, frozen_dtype=compute_dtype(cluster))
    if kind := cluster.activation_checkpointing:
        transformer.enable_gradient_checkpointing(_all_but_attention if kind == "selective" else None)
    return transformer.train()


def step_flops(family: Family, config: Config, bucket: Bucket) -> float:
    """Counts forward and backward over a global batch. Recomputed activations are overhead, so they do not count."""
    transformer = build_trainable(family, config)
    transformer.disable_gradient_checkpointing()
    return count_flops(family, config, bucket, transformer) * family.settings.training.batch


def _all_but_attention(block: Any, *inputs: Any) -> Any:
    """Selective activation checkpointing: keeps self-attention's output, which at 480p is half of a block's work."""

    def policy(context: Any, operation: Any, *arguments: Any, **named: Any) -> CheckpointPolicy:
        is_kept = "scaled_dot_product" in operation.name() and arguments[0].shape == arguments[1].shape
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return checkpoint(
        block, *inputs, use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, policy)
    )
