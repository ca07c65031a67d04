"""Runs the training loop in real processes joined by gloo, with faults to order."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from hoi_core.dataset.shards import Dataset
from hoi_core.training import checkpoint, trainer
from hoi_core.training.checkpoint import Checkpoint
from hoi_core.training.job import TrainingJob, prepare_origin

PROCESSES = multiprocessing.get_context("forkserver")


def start_fork_server():
    """Before Python 3.12.8 the server does not get `sys.path`, and skips in silence what it cannot import."""
    PROCESSES.set_forkserver_preload(["rank_imports"])
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()


def job_for(stage, recipe, dataset, run, init=None):
    pin = prepare_origin(stage, recipe, init, run / stage)
    return TrainingJob(stage, recipe, dataset.root, dataset.version, run / stage, init, run.name, pin)


def run_ranks(job, fault=None):
    """Returns each rank's exit code, and the metrics reported at each step."""
    start_fork_server()
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            PROCESSES.Process(target=_rank, args=(job, rank, Path(scratch), fault))
            for rank in range(job.recipe.cluster.workers)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + 600
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
            if process.is_alive():
                process.terminate()
                process.join()
        metrics = {}
        for line in Path(scratch, "reports").read_text().splitlines():
            step, reported = json.loads(line)
            metrics.setdefault(step, {}).update(reported)
    return [process.exitcode for process in ranks], metrics


def losses_of(job):
    codes, metrics = run_ranks(job)
    assert set(codes) == {0}
    return {step: reported["loss"] for step, reported in metrics.items()}


def saved(folder, prefix="weights/"):
    """The latest checkpoint's tensors under `prefix`, end to end."""
    files = Checkpoint.latest(folder).tensors()
    sizes = {name: sum(part.shape.numel() for part in parts) for name, parts in files._stored.items()}
    return torch.cat([files.read(name, 0, sizes[name]) for name in sorted(sizes) if name.startswith(prefix)])


def _rank(job, rank, scratch, fault):
    size = job.recipe.cluster.workers
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    (scratch / "reports").touch()
    dist.init_process_group("gloo", (scratch / "store").as_uri(), world_size=size, rank=rank)
    after_report = fault(job, rank) if fault else None

    def report(message):
        with (scratch / "reports").open("a") as reports:
            print(json.dumps([message.step, message.metrics]), file=reports)
        if after_report:
            after_report(message.step)

    try:
        trainer.train(job, torch.device("cpu"), report)
    except trainer.Diverged:
        os._exit(DIVERGED)
    except trainer.Refused:
        os._exit(REFUSED)
    dist.destroy_process_group()


DIVERGED, REFUSED = 42, 43


def killed_after_step_four(job, rank):
    def after_report(step):
        if step == 4:
            while not Checkpoint.latest(job.folder):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)

    return after_report


def killed_while_saving_step_six(job, rank):
    write = checkpoint.write_tensor_files

    def write_half(folder, *arguments):
        files = write(folder, *arguments)
        if folder.name.endswith("6") and rank == job.recipe.cluster.workers - 1:
            os.truncate(str(folder / next(iter(files.digests))), 1000)
            os.kill(os.getpid(), signal.SIGKILL)
        return files

    checkpoint.write_tensor_files = write_half


def nan_on_the_last_rank(steps, job, rank):
    """With a batch of one sample a rank, so that each read is one step."""
    read, reads = Dataset.read, iter(range(1, 1000))

    def poisoned(self, samples, stage):
        batch = read(self, samples, stage)
        if next(reads) in steps and rank == job.recipe.cluster.workers - 1:
            batch["condition"].view(-1)[0] = torch.nan
        return batch

    Dataset.read = poisoned
