"""The data sampler. A step's batch is a function of the seed and the step, whatever the number of workers."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from hoi_core.dataset.shards import Sample
from hoi_core.models.family import Tensors
from hoi_core.recipe import Cluster
from hoi_core.store import seed_from


@dataclass(frozen=True)
class MicroBatch:
    samples: list[Sample]
    seeds: list[int]
    counts: bool  # false for filler, which keeps a rank in step with the others and adds nothing to the loss


class BucketSampler:
    """Shuffles by epoch. Each step's samples share a bucket, so every rank has the same amount of work."""

    def __init__(self, samples: list[Sample], batch: int, seed: int) -> None:
        self.batch, self.seed = batch, seed
        self._buckets: dict[tuple[int, int], list[Sample]] = defaultdict(list)
        for sample in samples:
            self._buckets[sample.bucket].append(sample)
        self.steps_per_epoch = sum(-(-len(bucket) // batch) for bucket in self._buckets.values())
        self._epoch: tuple[int, list[list[Sample]]] = (-1, [])

    def at(self, step: int) -> list[tuple[Sample, int]]:
        """The global batch of `step` (from 0), each sample with the seed of its noise."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._epoch[0] != epoch:
            self._epoch = epoch, self._shuffle(epoch)
        return [(sample, seed_from(self.seed, step, slot)) for slot, sample in enumerate(self._epoch[1][position])]

    def _shuffle(self, epoch: int) -> list[list[Sample]]:
        rng = np.random.default_rng(seed_from(self.seed, "epoch", epoch))
        batches = []
        for _, bucket in sorted(self._buckets.items()):
            # A bucket's last batch is filled from its start, so that no sample is left out.
            rows = np.resize(rng.permutation(len(bucket)), (-(-len(bucket) // self.batch), self.batch))
            batches += [[bucket[index] for index in row] for row in rows]
        return [batches[index] for index in rng.permutation(len(batches))]


def shortened(batch: Tensors, share: float, seed: int) -> Tensors:
    """For `share` of the seeds, the windows cut short, as an appearance's last is when it is rendered.

    The video autoencoders are causal, so a window's first latents are those of its first frames.
    """
    rng, length = np.random.default_rng(seed), batch["latents"].shape[2]
    if length < 3 or rng.random() >= share:
        return batch
    kept = int(rng.integers(2, length))
    return {name: tensor[:, :, :kept] if tensor.ndim == 5 else tensor for name, tensor in batch.items()}


def busy_share(batch: int, cluster: Cluster) -> float:
    """The replicas' utilisation: below 1 where the batch does not divide among them, so that some run filler."""
    replicas = cluster.workers // cluster.ulysses
    return batch / (replicas * -(-batch // replicas))


def share_of(batch: list[tuple[Sample, int]], replica: int, replicas: int, micro_batch: int) -> list[MicroBatch]:
    """One replica's part of a global batch. All get the same number of passes, even if it does not divide."""
    mine, largest_share = batch[replica::replicas], -(-len(batch) // replicas)
    passes = []
    for first in range(0, largest_share, micro_batch):
        real = mine[first : first + micro_batch]
        samples, seeds = zip(*(real or batch[:1]), strict=True)
        passes.append(MicroBatch(list(samples), list(seeds), counts=bool(real)))
    return passes
