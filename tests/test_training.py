"""What a week of training depends on: short windows, the best checkpoint, klein, and one training for two stages."""

import pytest
import torch

from factories import pixels_of, write_photo, write_source
from hoi_core.dataset.shards import Dataset
from hoi_core.errors import InputError
from hoi_core.machine import ON_LOOPBACK
from hoi_core.models.families import family_of
from hoi_core.store import locate
from hoi_core.training import trainer
from hoi_core.training.checkpoint import Checkpoint
from hoi_core.training.sampler import shortened
from hoi_jobs import api
from hoi_pipelines.train import _announce
from ranks import job_for, losses_of, run_ranks, saved
from scenes import square_shot, write_row, write_table
from support import QUICK, on_tiny_hub, prepare_here, recipe_of
from tiny_hub import pretrained_on


@pytest.fixture
def table(folder):
    return write_table(folder / "clips.csv", [write_row(folder, f"{n}", *square_shot(n, 10)) for n in range(2)])


@pytest.mark.parametrize("name", ["small", "wan14b"])
def test_a_shortened_batch_is_what_its_first_frames_encode_to(hub, name):
    family = family_of(recipe_of(name, *(on_tiny_hub(name, hub) if name != "small" else ())), "video")
    encoders = family.fetch_encoders()
    codec = family.load_autoencoder(encoders and locate(encoders), torch.device("cpu"))
    pixels = torch.rand(1, 3, 17, 16, 16, generator=torch.Generator().manual_seed(0))
    batch = {"latents": codec.encode(pixels), "image": torch.zeros(1, 7, 8)}
    cut = {one["latents"].shape[2]: one for one in (shortened(batch, 0.5, seed) for seed in range(60))}
    assert sorted(cut) == [2, 3, 4, 5]
    for length, one in cut.items():
        assert torch.allclose(one["latents"], codec.encode(pixels[:, :, : 4 * length - 3]), atol=1e-5)
        assert one["image"].shape == (1, 7, 8)


def test_the_best_checkpoint_outlives_later_ones_and_a_resume(table, folder, monkeypatch):
    settings = ["video.training={steps: 6, short_windows: 0.5}", "views.window=9"]
    upkeep = "upkeep={validate_every: 1, checkpoint_every: 100, keep_checkpoints: 1}"
    recipe = recipe_of("small", *QUICK, *settings, upkeep)
    job = job_for("video", recipe, prepare_here(table, recipe, folder / "dataset"), folder / "run")
    losses, reports = {1: 5.0, 2: 2.0, 3: 4.0, 5: 3.0, 6: 2.5}, []
    monkeypatch.setattr(trainer._Trainer, "_validation_loss", lambda self: losses[self.step])
    for name, value in ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), world_size=1, rank=0)
    try:
        with pytest.raises(KeyError):  # at step 4
            trainer.train(job, torch.device("cpu"), reports.append)
        losses[4] = 6.0
        trainer.train(job, torch.device("cpu"), reports.append)
    finally:
        torch.distributed.destroy_process_group()
    assert sorted(path.name for path in (job.folder / "checkpoints").iterdir()) == ["step-00000002", "step-00000006"]
    assert Checkpoint.best(job.folder).meta.validation_loss == 2
    epochs = [report.metrics["epoch"] for report in reports if "epoch" in report.metrics]
    assert epochs[-1] == pytest.approx(6 * epochs[0])


def test_epochs_and_a_missing_validation_split_are_announced(table, folder, caplog):
    recipe = recipe_of("small", *QUICK, "pairs.validation_share=0", "video.training={steps: 12, batch: 1}")
    dataset = prepare_here(table, recipe, folder / "dataset")
    with caplog.at_level("INFO"):
        _announce("video", recipe, dataset)
    assert f"12 steps are {12 / dataset.manifest.pairs:.1f} epochs" in caplog.text
    assert "has no validation clip" in caplog.text


def test_a_video_dit_alone_makes_a_bundle_with_kleins_key_frames(table, hub, folder):
    recipe = recipe_of("small", *QUICK, *pretrained_on(hub), "pretrained_keyframes=true")
    dataset = prepare_here(table, recipe, folder / "dataset")
    losses_of(job_for("video", recipe, dataset, folder / "run"))
    swap = write_source(folder, "clip", 6) | {"product": write_photo(folder / "tea.png"), "out": folder / "out.mp4"}
    bundle = api.export(video=folder / "run", out=folder / "bundle").path
    api.reenact(**swap, model=bundle, description="a hand")
    assert len(pixels_of(folder / "out.mp4")) == 6 and not (folder / "bundle" / "keyframe").exists()
    with pytest.raises(InputError, match="has no keyframe DiT"):
        api.reenact(**swap, model=bundle, overrides=["pretrained_keyframes=false"])
    with pytest.raises(InputError, match="no keyframe DiT to train"):
        api.train(dataset.root, out=folder / "run", stage="keyframe")

    both = recipe_of("small", *QUICK)
    with pytest.raises(InputError, match="has no keyframe latents"):
        dataset.check_encoded_for(both, "keyframe")
    later = prepare_here(table, both, folder / "dataset")
    assert later.samples("train") == Dataset(dataset.root, dataset.version).samples("train")  # the same video latents
    assert later.read(later.samples("train")[:1], "keyframe")["latents"].shape[2] == 1


@pytest.mark.full
@pytest.mark.parametrize("name", ["wan14b-klein", "wan14b-lora"])
def test_klein_resumes_to_the_same_weights_on_more_workers(name, hub, table, folder):
    def recipe_on(workers):
        upkeep = "upkeep={checkpoint_every: 1, keep_checkpoints: 9}"
        return recipe_of(name, *on_tiny_hub(name, hub), upkeep, f"cluster={{workers: {workers}, precision: fp32}}")

    dataset = prepare_here(table, recipe_on(1), folder / "dataset")
    losses_of(job := job_for("keyframe", recipe_on(1), dataset, folder / "run"))
    undisturbed, last = saved(job.folder), Checkpoint.latest(job.folder)
    (last.folder / "checkpoint.json").unlink()
    codes, metrics = run_ranks(job_for("keyframe", recipe_on(2), dataset, folder / "run"))
    assert (codes, list(metrics)) == ([0, 0], [last.meta.step])
    assert torch.allclose(saved(job.folder), undisturbed, atol=1e-5)
