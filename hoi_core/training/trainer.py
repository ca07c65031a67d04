"""The training loop, for either DiT under either sharding. Every rank of an open process group runs it."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from safetensors.torch import load

from hoi_core.arrays import Frame
from hoi_core.dataset.shards import Dataset
from hoi_core.models.architecture import config_of, token_count
from hoi_core.models.autoencoder import load_codec
from hoi_core.models.conditioning import Tensors, to_frames
from hoi_core.models.denoisers import make_denoiser
from hoi_core.models.flow import flow_loss, sample
from hoi_core.recipe import Training
from hoi_core.store import seed_from
from hoi_core.training.checkpoint import PROMPTS, Checkpoint, CheckpointMeta, CheckpointWriter
from hoi_core.training.cost import peak_flops, step_flops
from hoi_core.training.engine import Engine, build_trainable, compute_dtype
from hoi_core.training.fsdp2 import Fsdp2Engine
from hoi_core.training.job import TrainingJob, origin_of
from hoi_core.training.meter import Meter
from hoi_core.training.muon import Muon
from hoi_core.training.sampler import BucketSampler, MicroBatch, share_of
from hoi_core.training.state import TrainState
from hoi_core.training.zero3 import Zero3Engine


class Diverged(Exception):
    """Raised on every rank at the same step. Starting again from a checkpoint would only repeat it."""


@dataclass(frozen=True)
class Report:
    step: int
    metrics: dict[str, float] = field(default_factory=dict)
    sample: Frame | None = None  # (F, h, 3w, 3): condition, generated, true


def learning_rate(settings: Training, step: int) -> float:
    """For `step` counted from 1: a linear warm-up, a plateau, and a linear decay over the last `decay_share`."""
    rising = step / max(settings.warmup, 1)
    falling = (settings.steps - step + 1) / max(settings.decay_share * settings.steps, 1)
    return settings.learning_rate * min(rising, 1, falling)


def train(job: TrainingJob, device: torch.device, report: Callable[[Report], None]) -> None:
    """Trains to the last step, from the latest checkpoint if there is one. Only rank 0 reports."""
    _Trainer(job, device).run(report if dist.get_rank() == 0 else lambda _: None)


class _Trainer:
    def __init__(self, job: TrainingJob, device: torch.device) -> None:
        self.job, self.device = job, device
        stage, recipe, cluster = job.stage, job.recipe, job.recipe.cluster
        self.settings = recipe.model_of(stage).training
        self.dataset = Dataset(job.dataset, job.dataset_version)
        self.order = BucketSampler(self.dataset.samples("train"), self.settings.batch, seed_from(recipe.seed, stage))
        self.replica, self.replicas = dist.get_rank() // cluster.ulysses, dist.get_world_size() // cluster.ulysses

        checkpoint = Checkpoint.latest(job.folder)
        # A node that joins a full fine-tune midway need not download the base DiT.
        self.origin = origin_of(stage, recipe, job.init, with_dit=not checkpoint or bool(self.settings.lora))
        self.config = checkpoint.meta.config if checkpoint else config_of(stage, recipe, self.origin)
        transformer = build_trainable(stage, recipe, self.config)
        if cluster.compile:
            transformer.compile_repeated_blocks()  # before sharding, which renames their classes
        engine_class = Zero3Engine if cluster.sharding == "zero3" else Fsdp2Engine
        self.engine: Engine = engine_class(transformer, self.settings, cluster, device)
        self.state = TrainState(self.engine, stage, recipe)
        self.state.load(self.config, self.origin, checkpoint)
        self.muon = Muon(self.engine, self.settings) if self.settings.muon else None
        self.step, self.updates = (checkpoint.meta.step, checkpoint.meta.updates) if checkpoint else (0, 0)

        prompts = {name: both.to(device) for name, both in load((job.folder / PROMPTS).read_bytes()).items()}
        self.denoiser = make_denoiser(stage, recipe, transformer, prompts, compute_dtype(cluster))
        self.saver = CheckpointWriter(job.folder, recipe.upkeep.keep_checkpoints)

    def run(self, report: Callable[[Report], None]) -> None:
        stage, recipe, upkeep = self.job.stage, self.job.recipe, self.job.recipe.upkeep
        peak = peak_flops(recipe.cluster, self.device) * dist.get_world_size()
        buckets = {sample.bucket for sample in self.dataset.samples("train")}
        flops = {bucket: step_flops(stage, recipe, self.config, bucket) if peak else 0 for bucket in buckets}
        meter, last_saved, skipped_in_a_row = Meter(peak), time.monotonic(), 0
        with ThreadPoolExecutor(1) as reader:
            upcoming = reader.submit(self._read, self.step)
            while self.step < self.settings.steps:
                with meter.waiting_for_data():
                    passes = upcoming.result()
                self.step += 1
                upcoming = reader.submit(self._read, self.step)

                minutes = (time.monotonic() - last_saved) / 60
                loss, norm, save_is_due = self._learn(passes, minutes >= (upkeep.checkpoint_minutes or math.inf))
                bucket = passes[0][0].samples[0].bucket
                meter.add(
                    loss, norm, self.settings.batch * token_count(stage, recipe, self.config, bucket), flops[bucket]
                )
                skipped_in_a_row = 0 if math.isfinite(norm) else skipped_in_a_row + 1
                if skipped_in_a_row >= min(upkeep.max_skipped_steps, self.settings.steps):
                    self.saver.wait()
                    raise Diverged(
                        f"the {stage} DiT's gradients were not finite for {skipped_in_a_row} steps up to {self.step}"
                    )

                is_last = self.step == self.settings.steps
                if is_last or self.step % upkeep.log_every == 0:
                    counters = {
                        "learning_rate": learning_rate(self.settings, self.step),
                        "skipped_steps": self.step - self.updates,
                    }
                    report(Report(self.step, meter.read() | counters))
                self.saver.raise_if_failed()
                if is_last or save_is_due or self.step % upkeep.checkpoint_every == 0:
                    self._save()
                    last_saved = time.monotonic()
                if is_last or self.step % upkeep.validate_every == 0:
                    with meter.paused():
                        report(self._validate())
        self.saver.wait()

    def _read(self, step: int) -> list[tuple[MicroBatch, Tensors]]:
        passes = share_of(self.order.at(step), self.replica, self.replicas, self.settings.micro_batch)
        return [(micro, self.dataset.read(micro.samples, self.job.stage)) for micro in passes]

    def _learn(self, passes: list[tuple[MicroBatch, Tensors]], save_is_due: bool) -> tuple[float, float, bool]:
        """The global batch's loss, the gradient's norm, and whether any rank's clock calls for a checkpoint."""
        totals = torch.tensor([0.0, save_is_due], device=self.device)
        for micro, batch in passes:
            losses = flow_loss(self.denoiser, self._on_device(batch), micro.seeds)
            share = losses.sum() * micro.counts * self.replicas / self.settings.batch
            self.engine.backward(share)
            totals[0] += share.detach()
        rate = learning_rate(self.settings, self.step)
        norm = self.muon.step(rate, self.updates) if self.muon else self.engine.step(rate)
        if math.isfinite(norm):
            self.updates += 1
            self.state.update_average(self.updates)
        dist.all_reduce(totals)
        loss, due = totals.tolist()
        return loss / dist.get_world_size(), norm, due > 0

    def _save(self) -> None:
        job = self.job
        meta = CheckpointMeta(
            stage=job.stage,
            step=self.step,
            updates=self.updates,
            recipe=job.recipe.model_dump(mode="json"),
            config=self.config,
            dataset_version=job.dataset_version,
            init=str(job.init) if job.init else None,
            run_id=job.run_id,
        )
        self.saver.save(meta, self.state.to_save() if self.engine.holds_first_copy else {})

    @torch.no_grad()
    def _validate(self) -> Report:
        """The loss on held-out samples, with the same noise every time, and one sample generated."""
        stage, recipe = self.job.stage, self.job.recipe
        held_out = self.dataset.samples("validation")
        held_out = held_out[:: max(len(held_out) // recipe.upkeep.validation_samples, 1)][
            : recipe.upkeep.validation_samples
        ]
        metrics = {}
        if held_out:
            total = torch.zeros((), device=self.device)
            seeded = [(item, seed_from("validation", index)) for index, item in enumerate(held_out)]
            for micro in share_of(seeded, self.replica, self.replicas, 1):
                batch = self._on_device(self.dataset.read(micro.samples, stage))
                total += flow_loss(self.denoiser, batch, micro.seeds).sum() * micro.counts
            dist.all_reduce(total)
            metrics["validation_loss"] = float(total) / recipe.cluster.ulysses / len(held_out)

        given = self._on_device(self.dataset.read((held_out or self.dataset.samples("train"))[:1], stage))
        truth = given.pop("latents")
        generated = sample(self.denoiser, given, [0])  # on every rank, since each holds a part of the model
        if dist.get_rank() > 0:
            return Report(self.step)
        codec = load_codec(stage, recipe.model_of(stage), self.origin, self.device)
        panels = [codec.decode(latents) for latents in (given["condition"], generated, truth)]
        return Report(self.step, metrics, to_frames(torch.cat(panels, dim=-1)))

    def _on_device(self, batch: Tensors) -> Tensors:
        return {name: tensor.to(self.device) for name, tensor in batch.items()}
