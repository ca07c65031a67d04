"""What a training step costs, found by running it on tensors that hold no data."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from hoi_core.models.architecture import Config, blank_prompts, sample_shapes, token_count
from hoi_core.models.conditioning import Tensors
from hoi_core.models.denoisers import make_denoiser
from hoi_core.models.flow import flow_loss
from hoi_core.recipe import Cluster, Recipe, Stage
from hoi_core.training.engine import build_trainable, compute_dtype
from hoi_core.training.fsdp2 import Fsdp2Engine

# Dense bf16, from the makers' data sheets. The first name found in the device's name counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}


@dataclass(frozen=True)
class Trace:
    parameters: int
    trainable: int
    peak_bytes: int  # on one worker


def peak_flops(cluster: Cluster, device: torch.device) -> float:
    """Of one worker; 0 if unknown."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return 1e12 * (cluster.peak_tflops or next((peak for gpu, peak in PEAK_TFLOPS.items() if gpu in name), 0))


def largest_bucket(stage: Stage, recipe: Recipe, config: Config) -> tuple[int, int]:
    return max(recipe.views.buckets, key=lambda bucket: token_count(stage, recipe, config, bucket))


def step_flops(stage: Stage, recipe: Recipe, config: Config, bucket: tuple[int, int]) -> float:
    """Forward and backward over a global batch. Recomputed activations are overhead, so they do not count."""
    transformer = build_trainable(stage, recipe, config).to("meta").float()
    transformer.disable_gradient_checkpointing()
    denoiser = make_denoiser(stage, recipe, transformer, blank_prompts(stage, recipe, config), torch.float32)
    # On the meta device attention is counted; on fake CPU tensors it would be left out.
    with FlopCounterMode(display=False) as counter:
        flow_loss(denoiser, _blank_batch(stage, recipe, config, bucket, 1, "meta"), [0]).sum().backward()
    return float(counter.get_total_flops() * recipe.model_of(stage).training.batch)


def trace_memory(stage: Stage, recipe: Recipe, config: Config) -> Trace:
    """Two steps of rank 0 under FSDP2 on the largest bucket, in a pretend process group."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
    from torch.testing._internal.distributed.fake_pg import FakeStore

    training = recipe.model_of(stage).training
    transformer = build_trainable(stage, recipe, config)
    parameters = sum(parameter.numel() for name, parameter in transformer.named_parameters() if ".lora_" not in name)
    trainable = sum(parameter.numel() for parameter in transformer.parameters() if parameter.requires_grad)
    dist.init_process_group("fake", rank=0, world_size=recipe.cluster.workers, store=FakeStore())
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            engine = Fsdp2Engine(transformer, training, recipe.cluster, torch.device("cpu"))
            prompts = blank_prompts(stage, recipe, config)
            denoiser = make_denoiser(stage, recipe, transformer, prompts, compute_dtype(recipe.cluster))
            batch = _blank_batch(
                stage, recipe, config, largest_bucket(stage, recipe, config), training.micro_batch, "cpu"
            )
            tracker = FSDPMemTracker(transformer, engine.optimizer)
            tracker.track_inputs(tuple(batch.values()))
            with tracker:
                for _ in range(2):  # the second pass meets the first one's gradients
                    engine.backward(flow_loss(denoiser, batch, range(training.micro_batch)).sum())
                    tracker.reset_mod_stats()
            # Fused Adam works in place. The tracker would count the whole-size stand-ins that DTensor plans it with.
            engine.optimizer.step()
            peak = max(device["Total"] for device in tracker.get_tracker_snapshot("peak").values())
    finally:
        dist.destroy_process_group()
    average = 4 * trainable // (recipe.cluster.shard_size or recipe.cluster.workers) if training.ema else 0
    return Trace(parameters, trainable, peak + average)


def _blank_batch(
    stage: Stage, recipe: Recipe, config: Config, bucket: tuple[int, int], size: int, device: str
) -> Tensors:
    shapes = sample_shapes(stage, recipe, config, bucket)
    return {name: torch.zeros(size, *shape, device=device) for name, shape in shapes.items()}
