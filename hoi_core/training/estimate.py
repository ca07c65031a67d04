"""`hoi plan`: the memory, disk and hours that a training run will need, before any GPU is booked."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from hoi_core.dataset.shards import Dataset
from hoi_core.models.acceleration import compute_dtype
from hoi_core.models.families import family_of
from hoi_core.models.family import Bucket, Config, Family
from hoi_core.models.flops import PEAK_TFLOPS
from hoi_core.models.flow import Denoiser, flow_loss
from hoi_core.recipe import Recipe, Stage
from hoi_core.training.engine import build_trainable, step_flops
from hoi_core.training.fsdp2 import Fsdp2Engine
from hoi_core.training.job import check_ulysses
from hoi_core.training.sampler import busy_share

log = logging.getLogger(__name__)
GIB = 1 << 30
COMFORTABLE_GIB = 70  # of an H100's 79: the rest goes to the CUDA context, NCCL and fragmentation


class Trace(NamedTuple):
    parameters: int
    trainable: int
    peak_bytes: int  # on one worker


@dataclass(frozen=True)
class Needs:
    parameters: int
    trained_parameters: int
    memory_bytes: int  # on each worker
    checkpoint_bytes: int
    hours: float
    gpu_hours: float


class TrainingEstimate:
    def __init__(
        self, recipe: Recipe, stages: tuple[Stage, ...], dataset: Dataset | None, pairs: int, mfu: float
    ) -> None:
        """Without a dataset, all `pairs` are taken to be in the largest bucket."""
        self._recipe, self._mfu, self._is_assumed = recipe, mfu, not dataset
        self._peak = recipe.cluster.peak_tflops or PEAK_TFLOPS["H100"]
        self._families = {stage: family_of(recipe, stage) for stage in recipe.stages}
        self._configs = {stage: family.config() for stage, family in self._families.items()}
        if dataset:
            self.buckets = Counter(one.bucket for split in ("train", "validation") for one in dataset.samples(split))
        else:
            self.buckets = Counter({largest_bucket(self._families["video"], self._configs["video"]): pairs})
        self.dataset_bytes = sum(
            2 * count * math.prod(shape)  # fp16
            for bucket, count in self.buckets.items()
            for stage, family in self._families.items()
            for shape in family.sample_shapes(self._configs[stage], bucket).values()
        )
        for stage in stages:
            check_ulysses(self._families[stage], self._configs[stage], set(self.buckets))
        self.stages = {stage: self._needs(stage) for stage in stages}

    def _needs(self, stage: Stage) -> Needs:
        log.info("tracing the %s DiT", stage)
        recipe, config, training = self._recipe, self._configs[stage], self._recipe.model_of(stage).training
        trace = trace_memory(self._families[stage], config)
        copies = 4 if training.ema else 3  # weights and Adam's two moments, in fp32
        flops = sum(count * step_flops(self._families[stage], config, size) for size, count in self.buckets.items())
        rate = busy_share(training.batch, recipe.cluster) * self._mfu * self._peak * 1e12
        gpu_hours = training.steps * flops / self.buckets.total() / rate / 3600
        return Needs(*trace, 4 * copies * trace.trainable, gpu_hours / recipe.cluster.workers, gpu_hours)

    def in_words(self) -> Iterator[str]:
        recipe, assumed = self._recipe, " (assumed, all in the largest bucket)" if self._is_assumed else ""
        yield f"dataset: {self.buckets.total():,} pairs{assumed}, {_size(self.dataset_bytes)} before compression"
        best = " and the best" if recipe.upkeep.keep_best else ""
        for stage, needs in self.stages.items():
            family, config = self._families[stage], self._configs[stage]
            base, training, bucket = family.settings.base, family.settings.training, largest_bucket(family, config)
            height, width = (family.stride * cells for cells in family.sample_shapes(config, bucket)["latents"][2:])
            yield f"\n{stage}: " + (f"{base.model} (licence: {base.licence})" if base else "from scratch")
            yield f"  parameters  {needs.parameters:,}, with {needs.trained_parameters:,} trained"
            yield (
                f"  memory      {_size(needs.memory_bytes)} on each of {recipe.cluster.workers} workers, traced under "
                f"FSDP2 at {width}x{height} ({family.token_count(config, bucket):,} tokens)"
            )
            if needs.memory_bytes > COMFORTABLE_GIB * GIB:
                yield f"{'':14}too much for 80 GB: raise cluster.shard_size or cluster.ulysses, or shrink the buckets"
            yield f"  checkpoint  {_size(needs.checkpoint_bytes)} each, {recipe.upkeep.keep_checkpoints}{best} kept"
            yield (
                f"  time        {needs.hours:.1f} hours ({needs.gpu_hours:,.0f} GPU hours) for {training.steps:,} "
                f"steps of {training.batch}, assuming {self._mfu:.0%} of {self._peak:g} TFLOP/s on each GPU"
            )
            yield f"  epochs      {training.steps * training.batch / self.buckets.total():.1f}"
            if (busy := busy_share(training.batch, recipe.cluster)) < 1:
                yield f"{'':14}{1 - busy:.0%} of that is idle, since the batch does not divide among the workers"


def largest_bucket(family: Family, config: Config) -> Bucket:
    return max(family.recipe.views.buckets, key=lambda bucket: family.token_count(config, bucket))


def trace_memory(family: Family, config: Config) -> Trace:
    """Traces two steps of rank 0 under FSDP2 on the largest bucket, on fake tensors in a fake process group."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
    from torch.testing._internal.distributed.fake_pg import FakeStore

    recipe, training = family.recipe, family.settings.training
    transformer = build_trainable(family, config)
    parameters = sum(parameter.numel() for name, parameter in transformer.named_parameters() if ".lora_" not in name)
    trainable = sum(parameter.numel() for parameter in transformer.parameters() if parameter.requires_grad)
    dist.init_process_group("fake", rank=0, world_size=recipe.cluster.workers, store=FakeStore())
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            engine = Fsdp2Engine(transformer, training, recipe.cluster, torch.device("cpu"))
            denoiser = Denoiser(family, transformer, family.blank_prompts(config), compute_dtype(recipe.cluster))
            batch = family.blank_batch(config, largest_bucket(family, config), training.micro_batch, "cpu")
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
    ema = 4 * trainable // (recipe.cluster.shard_size or recipe.cluster.workers) if training.ema else 0
    return Trace(parameters, trainable, peak + ema)


def _size(count: int) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:.1f} MiB"
