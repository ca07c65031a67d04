"""Recipes, datasets and commands for the tests."""

import re
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from hoi_core.dataset.encoding import encoding_of
from hoi_core.dataset.shards import Dataset
from hoi_core.layout.geometry import rotate_points
from hoi_core.preparation.items import Item, Workspace, has_all_parts, rejoined
from hoi_core.preparation.selection import select
from hoi_core.preparation.stages import CutStage, LatentStage
from hoi_core.preparation.tracks import TrackStage
from hoi_core.recipe import STAGES
from hoi_core.tables.sources import list_videos
from hoi_jobs import api
from hoi_jobs.api.arguments import validated
from hoi_jobs.parser import build_parser
from hoi_jobs.resolve import open_recipe
from hoi_pipelines.cluster.pools import Pool
from hoi_pipelines.executor import Executor, JobStage

ROOT = Path(__file__).parents[1]


def for_both(*settings):
    return [f"{stage}.{setting}" for stage in STAGES for setting in settings]


# Few tokens and few steps, on top of any recipe.
QUICK = [
    "views.window=5",
    "views.buckets=[[32, 32], [32, 64]]",
    "pairs.variants=2",
    "judges={dinov2: null, dino: null, inception: null, amt: null}",
    "upkeep.log_every=1",
    "upkeep.checkpoint_every=3",
    *for_both(
        "training.steps=6", "training.batch=3", "training.micro_batch=1", "training.warmup=2", "sampling.steps=2"
    ),
]
ONE_WORKER = ["--set", "rendering.workers=1", "--set", "rendering.encoders=1"]


@contextmanager
def executor(kind):
    """For the block, jobs run on `ray`, or `local` in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOI_EXECUTOR", kind)
        yield


def recipe_of(name="small", *overrides):
    return open_recipe(name, overrides)


def on_tiny_hub(name, hub):
    """Overrides that run a full-size recipe on a CPU, with tiny checkpoints of the same kinds."""
    bases = [f"{stage}.base.model={hub[recipe_of(name).model_of(stage).base.model]}" for stage in STAGES]
    return [*QUICK, *bases, "keyframe.side=64", "cluster={workers: 1, gpu: false, cpus: 1, shard_size: null}"]


def as_flags(overrides):
    return [word for override in overrides for word in ("--set", override)]


def run_stages(rows, workspace):
    """An item for each row, through `hoi prepare`'s stages in this process."""
    stages = [JobStage(partial(stage, workspace), Pool(1, 1)) for stage in (CutStage, TrackStage, LatentStage)]
    results = Executor(restarts=0).run([Item(row=row) for row in rows], lambda _: stages, has_all_parts)
    return [rejoined(parts) for parts in results]


def prepare_here(source, recipe, root):
    workspace = Workspace(recipe, encoding_of(recipe), root, root / "cache")
    return Dataset.commit(root, select(run_stages(list_videos(source), workspace), workspace))


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[1]


def command_line(*arguments):
    return [sys.executable, "-m", "hoi_jobs", *map(str, arguments)]


def hoi(*arguments, status=0, timeout=1500, **process):
    finished = subprocess.run(command_line(*arguments), capture_output=True, text=True, timeout=timeout, **process)
    assert finished.returncode == status, finished.stderr
    return finished


def recipe_in(words):
    """Of a `hoi` command line, once the real parser and the job's own checks of its arguments have taken it."""
    given = vars(build_parser().parse_args(words))
    given.pop("json", None)
    arguments = validated(getattr(api, given.pop("command")), given)
    return open_recipe(arguments.get("recipe", "wan14b-klein"), arguments.get("overrides", ()))


def box_mask(box, shape):
    """The pixels whose centres lie in an oriented box."""
    centres = np.dstack(np.indices(shape)[::-1]) + 0.5
    return (np.abs(rotate_points(centres - box[:2], -box[4])) <= np.array(box[2:4]) / 2).all(axis=-1)
