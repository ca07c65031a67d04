"""What a training run will need, in words, before any GPU is booked."""

import math
from collections import Counter
from collections.abc import Iterator

from hoi_core.models.architecture import config_of, sample_shapes, token_count
from hoi_core.recipe import STAGES, Recipe, Stage
from hoi_core.training.cost import PEAK_TFLOPS, largest_bucket, step_flops, trace_memory
from hoi_core.training.dataset import Dataset
from hoi_core.training.job import check_ulysses
from hoi_core.training.order import busy_share

GIB = 1 << 30
COMFORTABLE_GIB = 70  # of an H100's 79: the rest goes to the CUDA context, NCCL and fragmentation


def describe_plan(
    recipe: Recipe, stages: tuple[Stage, ...], dataset: Dataset | None, pairs: int, mfu: float
) -> Iterator[str]:
    """Without a dataset, all `pairs` are taken to be in the largest bucket."""
    configs = {stage: config_of(stage, recipe) for stage in STAGES}
    if dataset:
        buckets = Counter(sample.bucket for split in ("train", "validation") for sample in dataset.samples(split))
    else:
        buckets = Counter({largest_bucket("video", recipe, configs["video"]): pairs})
    values = sum(
        count * math.prod(shape)
        for bucket, count in buckets.items()
        for stage in STAGES
        for shape in sample_shapes(stage, recipe, configs[stage], bucket).values()
    )
    assumed = "" if dataset else " (assumed, all in the largest bucket)"
    yield f"dataset: {buckets.total():,} pairs{assumed}, {_size(2 * values)} before compression"

    cluster = recipe.cluster
    peak = cluster.peak_tflops or PEAK_TFLOPS["H100"]
    for stage in stages:
        model, config = recipe.model_of(stage), configs[stage]
        check_ulysses(stage, recipe, config, set(buckets))
        yield f"\n{stage}: " + (f"{model.base.model} (licence: {model.base.licence})" if model.base else "from scratch")
        trace, bucket = trace_memory(stage, recipe, config), largest_bucket(stage, recipe, config)
        yield f"  parameters  {trace.parameters:,}, with {trace.trainable:,} trained"
        yield (
            f"  memory      {_size(trace.peak_bytes)} on each of {cluster.workers} workers, traced under FSDP2 at "
            f"{bucket[0]}x{bucket[1]} ({token_count(stage, recipe, config, bucket):,} tokens)"
        )
        if trace.peak_bytes > COMFORTABLE_GIB * GIB:
            yield "              too much for 80 GB: raise cluster.shard_size or cluster.ulysses, or shrink the buckets"
        copies = 4 if model.training.ema else 3  # weights and Adam's two moments, in fp32
        yield f"  checkpoint  {_size(4 * copies * trace.trainable)} each, {recipe.upkeep.keep_checkpoints} kept"
        flops = (
            sum(count * step_flops(stage, recipe, config, size) for size, count in buckets.items()) / buckets.total()
        )
        busy = busy_share(model.training.batch, cluster)
        hours = model.training.steps * flops / (busy * mfu * peak * 1e12 * cluster.workers) / 3600
        yield (
            f"  time        {hours:.1f} hours ({hours * cluster.workers:,.0f} GPU hours) for {model.training.steps:,} "
            f"steps of {model.training.batch}, assuming {mfu:.0%} of {peak:g} TFLOP/s on each GPU"
        )
        if busy < 1:
            yield f"              {1 - busy:.0%} of that is idle, since the batch does not divide among the workers"


def _size(count: int) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:.1f} MiB"
