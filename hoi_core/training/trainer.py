"""The training loop, for any DiT under either sharding. Every rank of an open process group runs it."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load

from hoi_core.arrays import Frame
from hoi_core.bundle import Bundle
from hoi_core.dataset.footage import FOOTAGE, Footage
from hoi_core.dataset.shards import Dataset
from hoi_core.errors import InputError
from hoi_core.models.acceleration import compute_dtype
from hoi_core.models.conditioning import to_frames
from hoi_core.models.families import family_of
from hoi_core.models.family import PROMPTS, Tensors
from hoi_core.models.flops import peak_flops
from hoi_core.models.flow import Denoiser, flow_loss, sample
from hoi_core.recipe import Training
from hoi_core.store import copy_file, is_file, seed_from
from hoi_core.training.checkpoint import SIDE_FILES, Checkpoint, CheckpointMeta, CheckpointWriter, TrainState
from hoi_core.training.engine import Engine, build_trainable, step_flops
from hoi_core.training.fsdp2 import Fsdp2Engine
from hoi_core.training.job import TrainingJob
from hoi_core.training.muon import Muon
from hoi_core.training.origin import origin_of
from hoi_core.training.sampler import BucketSampler, MicroBatch, share_of, shortened
from hoi_core.training.zero3 import Zero3Engine


class Diverged(Exception):
    """Raised on every rank at the same step. Starting again from a checkpoint would only repeat it."""


class Refused(InputError):
    """Raised on every rank: the checkpoint is damaged, or the starting weights have changed. It is not retryable."""


@dataclass(frozen=True)
class Report:
    step: int
    metrics: dict[str, float] = field(default_factory=dict)
    sample: Frame | None = None  # (F, h, 3w, 3): condition, generated, true


def learning_rate(settings: Training, step: int) -> float:
    """The rate at `step`, from 1: a linear warm-up, a plateau, and a linear decay over the last `decay_share`."""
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
        self.family = family = family_of(recipe, stage)
        self.settings = family.settings.training
        self.dataset = Dataset(job.dataset, job.dataset_version)
        self.sampler = BucketSampler(self.dataset.samples("train"), self.settings.batch, seed_from(recipe.seed, stage))
        self.replica, self.replicas = dist.get_rank() // cluster.ulysses, dist.get_world_size() // cluster.ulysses

        checkpoint = Checkpoint.latest(job.folder)
        hosts = dist.new_group(backend="gloo", timeout=timedelta(hours=12))  # idle ranks wait out downloads and saves
        # A node that joins a full fine-tune midway need not download the base DiT.
        with_dit = not checkpoint or bool(self.settings.lora)
        pin = checkpoint.meta.origin if checkpoint and checkpoint.meta.origin.digests else job.pin
        self.origin = origin_of(family, job.init, with_dit, pin)
        with _refusing_together(hosts):
            self.pin = pin.checked(family, self.origin, with_dit)
            if dist.get_rank() == 0:
                self._write_side_files(checkpoint)
        self.config = checkpoint.meta.config if checkpoint else family.config(self.origin)
        transformer = build_trainable(family, self.config)
        if cluster.compile:
            transformer.compile_repeated_blocks()  # before sharding, which renames their classes
        engine_class = Zero3Engine if cluster.sharding == "zero3" else Fsdp2Engine
        self.engine: Engine = engine_class(transformer, self.settings, cluster, device)
        self.state = TrainState(self.engine, family)
        with _refusing_together(hosts):
            self.state.load(self.config, self.origin, checkpoint)
        with _refusing_together(hosts):
            if dist.get_rank() == 0:  # it may have been replaced while the ranks read it
                self.pin.checked(family, self.origin, with_dit)
        self.muon = Muon(self.engine, self.settings) if self.settings.muon else None
        self.step, self.updates = (checkpoint.meta.step, checkpoint.meta.updates) if checkpoint else (0, 0)

        prompts = {name: both.to(device) for name, both in load((job.folder / PROMPTS).read_bytes()).items()}
        self.denoiser = Denoiser(family, transformer, prompts, compute_dtype(cluster))
        self.writer = CheckpointWriter(job.folder, recipe.upkeep.keep_checkpoints, hosts)

    def _write_side_files(self, checkpoint: Checkpoint | None) -> None:
        """Gives the run its checkpoint's checked prompts and record of footage; a new run makes that record."""
        job = self.job
        if checkpoint:
            with checkpoint.reading():
                for path in filter(None, map(checkpoint.side_file, SIDE_FILES)):
                    copy_file(path, job.folder / path.name)
        if not (checkpoint and is_file(job.folder / FOOTAGE)):
            inherited = Bundle.open(job.init).footage(job.stage) if job.init else Footage()
            (Footage.of_dataset(self.dataset) | inherited).save(job.folder)

    def run(self, report: Callable[[Report], None]) -> None:
        stage, recipe, upkeep = self.job.stage, self.job.recipe, self.job.recipe.upkeep
        peak = peak_flops(recipe.cluster, self.device) * dist.get_world_size()
        buckets = {sample.bucket for sample in self.dataset.samples("train")}
        flops = {bucket: step_flops(self.family, self.config, bucket) if peak else 0 for bucket in buckets}
        meter, last_saved, skipped_in_a_row = Meter(peak), time.monotonic(), 0
        best = Checkpoint.best(self.job.folder)
        lowest: Any = best.meta.validation_loss if best else math.inf
        with ThreadPoolExecutor(1) as reader:
            upcoming = reader.submit(self._read, self.step)
            while self.step < self.settings.steps:
                with meter.waiting_for_data():
                    passes = upcoming.result()
                self.step += 1
                upcoming = reader.submit(self._read, self.step)

                minutes = (time.monotonic() - last_saved) / 60
                loss, norm, save_is_due = self._train_step(passes, minutes >= (upkeep.checkpoint_minutes or math.inf))
                bucket = passes[0][0].samples[0].bucket
                kept = passes[0][1]["latents"].shape[2] / self.family.sample_shapes(self.config, bucket)["latents"][1]
                tokens = round(kept * self.settings.batch * self.family.token_count(self.config, bucket))
                meter.add(loss, norm, tokens, kept * flops[bucket])
                skipped_in_a_row = 0 if math.isfinite(norm) else skipped_in_a_row + 1
                if skipped_in_a_row >= min(upkeep.max_skipped_steps, self.settings.steps):
                    self.writer.wait()
                    raise Diverged(
                        f"the {stage} DiT's gradients were not finite for {skipped_in_a_row} steps up to {self.step}"
                    )

                is_last = self.step == self.settings.steps
                if is_last or self.step % upkeep.log_every == 0:
                    counters = {
                        "learning_rate": learning_rate(self.settings, self.step),
                        "skipped_steps": self.step - self.updates,
                        "epoch": self.step / self.sampler.steps_per_epoch,
                    }
                    report(Report(self.step, meter.read() | counters))
                self.writer.raise_if_failed()
                validates = is_last or self.step % upkeep.validate_every == 0
                with meter.paused():
                    held_out_loss = self._validation_loss() if validates else None
                is_best = upkeep.keep_best and held_out_loss is not None and held_out_loss < lowest
                if is_last or is_best or save_is_due or self.step % upkeep.checkpoint_every == 0:
                    self._save(held_out_loss if is_best else None)
                    last_saved, lowest = time.monotonic(), held_out_loss if is_best else lowest
                if validates:
                    with meter.paused():
                        metrics = {} if held_out_loss is None else {"validation_loss": held_out_loss}
                        report(Report(self.step, metrics, self._sample()))
        self.writer.wait()

    def _read(self, step: int) -> list[tuple[MicroBatch, Tensors]]:
        passes = share_of(self.sampler.at(step), self.replica, self.replicas, self.settings.micro_batch)
        cut = partial(shortened, share=self.settings.short_windows, seed=seed_from(self.sampler.seed, "length", step))
        return [(micro, cut(self.dataset.read(micro.samples, self.job.stage))) for micro in passes]

    def _train_step(self, passes: list[tuple[MicroBatch, Tensors]], save_is_due: bool) -> tuple[float, float, bool]:
        """One optimizer step. Returns the loss, the gradient's norm, and whether any rank's clock asks to save."""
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
            self.state.update_ema(self.updates)
        dist.all_reduce(totals)
        loss, due = totals.tolist()
        return loss / dist.get_world_size(), norm, due > 0

    def _save(self, validation_loss: float | None) -> None:
        job = self.job
        meta = CheckpointMeta(
            stage=job.stage,
            step=self.step,
            updates=self.updates,
            recipe=job.recipe.dump(),
            config=self.config,
            dataset_version=job.dataset_version,
            init=str(job.init) if job.init else None,
            run_id=job.run_id,
            origin=self.pin,
            validation_loss=validation_loss,
        )
        self.writer.save(meta, self.state.to_save() if self.engine.holds_first_copy else {})

    @torch.no_grad()
    def _validation_loss(self) -> float | None:
        """The loss on held-out samples, with the same noise every time; None without any."""
        held_out, most = self.dataset.samples("validation"), self.job.recipe.upkeep.validation_samples
        if not (held_out := held_out[:: max(len(held_out) // most, 1)][:most]):
            return None
        total = torch.zeros((), device=self.device)
        seeded = [(item, seed_from("validation", index)) for index, item in enumerate(held_out)]
        for micro in share_of(seeded, self.replica, self.replicas, 1):
            batch = self._on_device(self.dataset.read(micro.samples, self.job.stage))
            total += flow_loss(self.denoiser, batch, micro.seeds).sum() * micro.counts
        dist.all_reduce(total)
        return float(total) / self.job.recipe.cluster.ulysses / len(held_out)

    @torch.no_grad()
    def _sample(self) -> Frame | None:
        """Generates one sample, on every rank, since each holds a part of the model. Rank 0 decodes it."""
        samples = self.dataset.samples("validation") or self.dataset.samples("train")
        cond = self._on_device(self.dataset.read(samples[:1], self.job.stage))
        truth = cond.pop("latents")
        generated = sample(self.denoiser, cond, [0])
        if dist.get_rank() > 0:
            return None
        autoencoder = self.family.load_autoencoder(self.origin, self.device)
        panels = [autoencoder.decode(latents) for latents in (cond["condition"], generated, truth)]
        return to_frames(torch.cat(panels, dim=-1))

    def _on_device(self, batch: Tensors) -> Tensors:
        return {name: tensor.to(self.device) for name, tensor in batch.items()}


@contextmanager
def _refusing_together(group: Any) -> Iterator[None]:
    """Raises one rank's `InputError` on all, as `Refused`. The others would hang in their next collective."""
    mine: str | None = None
    everyone: list[str | None] = [None] * dist.get_world_size()
    try:
        yield
    except InputError as error:
        mine = str(error)
    dist.all_gather_object(everyone, mine, group=group)
    if reason := next(filter(None, everyone), None):
        raise Refused(reason)


class Meter:
    """Averages loss and speed between two log lines."""

    def __init__(self, peak_flops: float) -> None:
        """`peak_flops` is that of all workers together, or 0 if it is unknown."""
        self._peak_flops = peak_flops
        self._reset()

    def add(self, loss: float, norm: float, tokens: int, flops: float) -> None:
        if math.isfinite(norm):
            self._losses.append(loss)
            self._norms.append(norm)
        self._tokens += tokens
        self._flops += flops

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._waited += time.monotonic() - began

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._began += time.monotonic() - began

    def read(self) -> dict[str, float]:
        seconds = time.monotonic() - self._began
        metrics = {"tokens_per_second": self._tokens / seconds, "data_wait_share": self._waited / seconds}
        if self._losses:
            metrics |= {"loss": fmean(self._losses), "gradient_norm": fmean(self._norms)}
        if self._peak_flops:
            metrics["mfu"] = self._flops / seconds / self._peak_flops
        self._reset()
        return metrics

    def _reset(self) -> None:
        self._began, self._waited, self._tokens, self._flops = time.monotonic(), 0.0, 0, 0.0
        self._losses: list[float] = []
        self._norms: list[float] = []
