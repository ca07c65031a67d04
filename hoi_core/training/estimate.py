"""What a training run will need, before any GPU is booked."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from hoi_core.dataset.shards import Dataset
from hoi_core.models.architecture import config_of, sample_shapes, token_count
from hoi_core.recipe import STAGES, Recipe, Stage
from hoi_core.training.cost import PEAK_TFLOPS, largest_bucket, step_flops, trace_memory
from hoi_core.training.job import check_ulysses
from hoi_core.training.sampler import busy_share

log = logging.getLogger(__name__)
GIB = 1 << 30
COMFORTABLE_GIB = 70  # of an H100's 79: the rest goes to the CUDA context, NCCL and fragmentation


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
        self._configs = {stage: config_of(stage, recipe) for stage in STAGES}
        if dataset:
            self.buckets = Counter(one.bucket for split in ("train", "validation") for one in dataset.samples(split))
        else:
            self.buckets = Counter({largest_bucket("video", recipe, self._configs["video"]): pairs})
        self.dataset_bytes = sum(
            2 * count * math.prod(shape)  # fp16
            for bucket, count in self.buckets.items()
            for stage in STAGES
            for shape in sample_shapes(stage, recipe, self._configs[stage], bucket).values()
        )
        for stage in stages:
            check_ulysses(stage, recipe, self._configs[stage], set(self.buckets))
        self.stages = {stage: self._needs(stage) for stage in stages}

    def _needs(self, stage: Stage) -> Needs:
        log.info("tracing the %s DiT", stage)
        recipe, config, training = self._recipe, self._configs[stage], self._recipe.model_of(stage).training
        trace = trace_memory(stage, recipe, config)
        copies = 4 if training.ema else 3  # weights and Adam's two moments, in fp32
        flops = sum(count * step_flops(stage, recipe, config, size) for size, count in self.buckets.items())
        rate = busy_share(training.batch, recipe.cluster) * self._mfu * self._peak * 1e12
        gpu_hours = training.steps * flops / self.buckets.total() / rate / 3600
        sizes = (trace.parameters, trace.trainable, trace.peak_bytes, 4 * copies * trace.trainable)
        return Needs(*sizes, gpu_hours / recipe.cluster.workers, gpu_hours)

    def in_words(self) -> Iterator[str]:
        recipe, assumed = self._recipe, " (assumed, all in the largest bucket)" * self._is_assumed
        yield f"dataset: {self.buckets.total():,} pairs{assumed}, {_size(self.dataset_bytes)} before compression"
        for stage, needs in self.stages.items():
            model, config = recipe.model_of(stage), self._configs[stage]
            base, training, bucket = model.base, model.training, largest_bucket(stage, recipe, config)
            yield f"\n{stage}: " + (f"{base.model} (licence: {base.licence})" if base else "from scratch")
            yield f"  parameters  {needs.parameters:,}, with {needs.trained_parameters:,} trained"
            yield (
                f"  memory      {_size(needs.memory_bytes)} on each of {recipe.cluster.workers} workers, traced under "
                f"FSDP2 at {bucket[0]}x{bucket[1]} ({token_count(stage, recipe, config, bucket):,} tokens)"
            )
            if needs.memory_bytes > COMFORTABLE_GIB * GIB:
                yield f"{'':14}too much for 80 GB: raise cluster.shard_size or cluster.ulysses, or shrink the buckets"
            yield f"  checkpoint  {_size(needs.checkpoint_bytes)} each, {recipe.upkeep.keep_checkpoints} kept"
            yield (
                f"  time        {needs.hours:.1f} hours ({needs.gpu_hours:,.0f} GPU hours) for {training.steps:,} "
                f"steps of {training.batch}, assuming {self._mfu:.0%} of {self._peak:g} TFLOP/s on each GPU"
            )
            if (busy := busy_share(training.batch, recipe.cluster)) < 1:
                yield f"{'':14}{1 - busy:.0%} of that is idle, since the batch does not divide among the workers"


def _size(count: int) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:.1f} MiB"
