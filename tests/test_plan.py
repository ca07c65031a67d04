"""Training steps of the full-size DiTs, on tensors that hold no data."""

import re

import pyarrow.parquet as pq
import pytest

from hoi_core.models.families import family_of
from hoi_core.recipe import STAGES
from hoi_core.training.checkpoint import Checkpoint
from hoi_core.training.engine import step_flops
from hoi_core.training.estimate import COMFORTABLE_GIB, GIB, trace_memory
from hoi_jobs.cli import main
from ranks import job_for, losses_of
from support import QUICK, as_flags, prepare_here, recipe_of

# Counted from the configurations that the makers publish.
PARAMETERS = {
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": 16_394_878_784,
    "weizhou03/Wan2.1-Fun-1.3B-InP-Diffusers": 1_564_428_608,
    "black-forest-labs/FLUX.1-dev": 11_901_408_320,
    "black-forest-labs/FLUX.1-Fill-dev": 11_902_391_360,
    "black-forest-labs/FLUX.1-schnell": 11_891_178_560,
    "black-forest-labs/FLUX.2-klein-base-4B": 3_875_544_576,
}


@pytest.mark.full
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ["paper", "wan14b", "wan14b-apache", "wan1.3b", "wan14b-klein", "wan14b-lora"])
def test_a_step_has_the_base_models_parameters_and_fits_an_h100(name, stage):
    recipe = recipe_of(name)
    family = family_of(recipe, stage)
    trace = trace_memory(family, family.config())
    print(f"{name} {stage}: {trace.peak_bytes / GIB:.1f} GiB")
    assert trace.parameters == PARAMETERS[recipe.model_of(stage).base.model]
    # Weights, gradients and Adam's two moments alone take 16 bytes a parameter.
    assert 16 * trace.trainable / recipe.cluster.workers < trace.peak_bytes <= COMFORTABLE_GIB * GIB


@pytest.mark.full
def test_the_flop_count_includes_attention():
    family = family_of(recipe_of("wan14b", "video.training.batch=1"), "video")
    tokens, width, layers = 21 * 30 * 52, 5120, 40
    per_token = 2 * width * (6 * width + 2 * 13824) + 4 * width * (tokens + 512 + 257)
    flops = step_flops(family, family.config(), (832, 480))
    assert flops == pytest.approx(3 * layers * tokens * per_token, rel=0.02)


def test_workers_beyond_the_batch_save_no_time(capsys):
    def hours(workers):
        flags = as_flags([f"cluster={{workers: {workers}, peak_tflops: 0.001}}", "video.training.batch=4"])
        assert main(["plan", "--recipe", "small", "--stage", "video", *flags]) == 0
        return float(re.search(r"([\d.]+) hours", capsys.readouterr().out)[1])

    assert hours(8) == hours(4) == pytest.approx(hours(2) / 2, abs=0.1)


def test_the_planned_sizes_are_those_of_a_real_run(clips, folder, capsys):
    recipe = recipe_of("small", *QUICK, "views.buckets=[[96, 96]]")
    dataset = prepare_here(clips, recipe, folder / "dataset")
    job = job_for("video", recipe, dataset, folder / "run")
    losses_of(job)
    assert main(["plan", str(dataset.root), "--stage", "video"]) == 0
    printed = capsys.readouterr().out
    assert "assuming 30% of 989 TFLOP/s" in printed
    shards = [pq.read_table(str(shard)).nbytes for shard in (dataset.root / "shards").iterdir()]
    saved = [file.stat().st_size for file in Checkpoint.latest(job.folder).folder.iterdir()]
    for label, sizes in (("dataset", shards), ("checkpoint", saved)):
        planned = float(re.search(rf"{label}.*?([\d.]+) MiB", printed)[1]) * 2**20
        assert sum(sizes) == pytest.approx(planned, rel=0.03)
