"""Prepare, train, export, register and reenact through the command, on one embedded Ray and a real MLflow."""

import json
import threading
from contextlib import suppress
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import ray
import torch
from safetensors.torch import load_file

from hoi_core.bundle import Bundle
from hoi_core.dataset.shards import Dataset
from hoi_core.lease import lease
from hoi_core.media.video import Video
from hoi_core.recipe import STAGES
from hoi_core.store import locate
from hoi_core.studio.products import make_product
from hoi_core.training.checkpoint import Checkpoint
from hoi_core.training.job import read_run_config
from hoi_jobs.cli import main
from hoi_pipelines.mlflow_runs import connect
from hoi_pipelines.registry import registered_bundle
from nodes import wait_for
from support import QUICK, as_flags, executor, for_both, on_tiny_hub, recipe_of

pytestmark = pytest.mark.usefixtures("one_ray")
SETTINGS = as_flags([*QUICK, "cluster.peak_tflops=0.1"])


def hoi(*arguments, status=0):
    assert main(list(map(str, arguments))) == status


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return locate(tmp_path_factory.mktemp("workflow"))


@pytest.fixture(scope="module")
def dataset(root, clips):
    with executor("local"):
        hoi("prepare", clips, "--out", root / "dataset", *SETTINGS)
    return root / "dataset"


@pytest.fixture(scope="module")
def run(root, dataset):
    hoi("train", dataset, "--out", root / "run", "--register", "hands")
    return root / "run"


def reenacted(clips, model, folder, *flags):
    make_product(99).save(str(folder / "product.png"))
    clip, out = clips.parent / "00005", folder / "out.mp4"
    hoi(
        "reenact",
        clip / "video.mp4",
        folder / "product.png",
        "--mask",
        clip / "mask.mp4",
        "--fingers",
        clip / "fingers.mp4",
        "--model",
        model,
        "--out",
        out,
        *flags,
    )
    frames = np.stack(list(Video(out).frames()))
    assert frames.shape == (12, 144, 192, 3)
    return frames


def history(folder, name="loss"):
    metrics = connect()[0].get_metric_history(read_run_config(folder)["run_id"], name)
    return sorted((metric.step, metric.value) for metric in metrics)


@pytest.mark.parametrize("stage", STAGES)
def test_mlflow_has_each_stages_run(run, dataset, stage):
    client, _ = connect()
    logged = client.get_run(read_run_config(run / stage)["run_id"])
    assert logged.info.status == "FINISHED"
    assert logged.data.params[f"{stage}.training.steps"] == "6"
    assert logged.data.tags["dataset_fingerprint"] == Dataset(dataset).version
    assert logged.data.tags["code_version"].startswith("0.")
    for name in ("loss", "gradient_norm", "tokens_per_second", "mfu", "data_wait_share", "validation_loss"):
        assert logged.data.metrics[name] > 0
    assert [file.path for file in client.list_artifacts(logged.info.run_id, "samples")] == ["samples/step-00000006.mp4"]


def test_the_registered_model_is_the_bundle(run, clips, folder):
    by_path, by_name = (reenacted(clips, model, folder) for model in (run / "bundle", "models:/hands@candidate"))
    assert np.array_equal(by_path, by_name)
    assert not np.array_equal(by_path, reenacted(clips, "models:/hands/1", folder, "--seed", 1))


def test_a_finished_run_is_neither_trained_nor_registered_again(run, dataset):
    before = history(run / "video")
    hoi("train", dataset, "--out", run, "--register", "hands")
    assert history(run / "video") == before
    assert len(connect()[0].search_model_versions("name='hands'")) == 1


def test_a_run_keeps_its_dataset_and_says_so(run, dataset, folder, capsys):
    dataset.copy(grown := folder / "dataset")
    hoi("train", grown, "--out", run)
    assert "the dataset has changed" not in capsys.readouterr().err
    manifest = Dataset(grown).manifest
    Dataset.commit(grown, manifest.model_copy(update={"clips": manifest.clips[1:]}))
    hoi("train", grown, "--out", run)
    assert "the dataset has changed" in capsys.readouterr().err
    assert read_run_config(run / "video")["dataset_version"] == Dataset(dataset).version


def test_exporting_a_runs_bundle_again_gives_its_version_another_alias(run):
    hoi("export", "--keyframe", run, "--video", run, "--out", run / "bundle", "--register", "hands@champion")
    aliases = connect()[0].get_registered_model("hands").aliases
    assert aliases["champion"] == aliases["candidate"]


def test_the_same_weights_with_other_settings_are_another_version(run, folder):
    for steps in (2, 3):
        flags = [
            "--out",
            folder / str(steps),
            "--set",
            f"video.sampling.steps={steps}",
            "--register",
            f"twins@in-{steps}",
        ]
        hoi("export", "--keyframe", run, "--video", run, *flags)
    assert [registered_bundle(f"models:/twins@in-{steps}").recipe.video.sampling.steps for steps in (2, 3)] == [2, 3]


def test_an_interrupt_stops_the_workers_though_ray_stays_connected(dataset, folder, monkeypatch):
    monkeypatch.setattr("hoi_pipelines.mlflow_runs.Run.log", Mock(side_effect=KeyboardInterrupt))
    hoi("train", dataset, "--out", folder, "--stage", "video", "--set", "video.training.steps=1000000", status=130)
    wait_for(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 120)
    assert connect()[0].get_run(read_run_config(folder / "video")["run_id"]).info.status == "KILLED"


@pytest.mark.full
def test_a_run_resumes_on_a_driver_with_another_mlflow_that_then_goes_down(run, dataset, folder, monkeypatch, capsys):
    run.copy(folder / "run")
    (folder / "run" / "video" / "checkpoints" / "step-00000006" / "checkpoint.json").unlink()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/other.db")
    client = connect()[0]
    monkeypatch.setattr(client, "set_terminated", Mock(side_effect=ConnectionError("it is down")))
    hoi("train", dataset, "--out", folder / "run", "--stage", "video")
    assert "MLflow missed an update: it is down" in capsys.readouterr().err
    assert [step for step, _ in history(folder / "run" / "video")] == [4, 5, 6]
    tags = client.get_run(read_run_config(folder / "run" / "video")["run_id"]).data.tags
    assert tags["continues"] == read_run_config(run / "video")["run_id"]


def modification_times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("out", "setting", "cause"),
    [
        ("run", "video.training.learning_rate=0.1", "video.training.learning_rate is 0.1, not 0.003"),
        ("new", "hole.kind=paper", "was encoded for another recipe; in this one, hole.kind is paper, not close"),
        ("new", "cluster.gpu=true", "asks Ray for 1 worker with 1 CPU and 1 GPU each, but it has room for 0"),
        ("new", "cluster={workers: 3, ulysses: 3}", "ulysses 3 does not divide"),
    ],
)
def test_train_refuses_at_once(run, dataset, root, capsys, out, setting, cause):
    if "gpu" in setting and torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    before = modification_times(root)
    hoi("train", dataset, "--out", root / out, "--set", setting, status=2)
    assert cause in capsys.readouterr().err
    assert modification_times(root) == before


def test_a_second_job_on_one_stages_folder_is_refused(dataset, folder, capsys):
    with lease(folder / "video" / "lease", ""):
        hoi("train", dataset, "--out", folder, "--stage", "video", status=2)
    assert "another job is training" in capsys.readouterr().err


def test_one_stage_starts_from_a_bundle_and_joins_another_runs(run, dataset, clips, folder, capsys):
    flags = as_flags(["video.training.steps=1", "video.training.learning_rate=1e-9"])
    hoi("train", dataset, "--out", folder / "tuned", "--stage", "video", "--init", run / "bundle", *flags)

    early = run / "keyframe" / "checkpoints" / "step-00000003"
    hoi("export", "--keyframe", early, "--video", folder / "tuned", "--out", folder / "bundle")
    assert [origin["step"] for origin in Bundle.open(folder / "bundle").stages.values()] == [3, 1]
    before, after = (
        load_file(next((root / "bundle" / "video" / "transformer").glob("*.safetensors"))) for root in (run, folder)
    )
    assert before["proj_out.weight"].abs().max() > 1e-4  # a new model's is zero
    torch.testing.assert_close(after, before, atol=1e-6, rtol=0)
    reenacted(clips, folder / "bundle", folder)
    hoi("export", "--keyframe", run, "--video", run, "--out", folder / "bundle", status=2)
    assert "already holds another bundle" in capsys.readouterr().err


@pytest.mark.full
def test_a_run_that_diverges_fails_and_leaves_no_model(dataset, folder, capsys):
    flags = as_flags([*for_both("training.learning_rate=1e30"), "upkeep.max_skipped_steps=2"])
    hoi("train", dataset, "--out", folder, "--register", "diverged", *flags, status=1)
    assert "gradients were not finite for 2 steps" in capsys.readouterr().err
    assert connect()[0].get_run(read_run_config(folder / "video")["run_id"]).info.status == "FAILED"
    assert not (folder / "bundle").exists()
    assert not connect()[0].search_model_versions("name='diverged'")


@pytest.mark.full
def test_a_killed_worker_is_replaced_in_the_same_mlflow_run(dataset, folder):
    killed = []

    def kill_the_worker():
        wait_for(lambda: any(folder.glob("broken/video/checkpoints/*/checkpoint.json")))
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "TrainWork" in process.name():
                    process.kill()
                    killed.append(Checkpoint.latest(folder / "broken" / "video").meta.step)

    flags = ["--stage", "video", "--set", "video.training.steps=150"]
    hoi("train", dataset, "--out", folder / "steady", *flags)
    threading.Thread(target=kill_the_worker, daemon=True).start()
    hoi("train", dataset, "--out", folder / "broken", *flags)
    assert 0 < max(killed) < 150
    assert history(folder / "broken" / "video") == history(folder / "steady" / "video")


@pytest.mark.parametrize(
    "name",
    [
        "wan14b-lora",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("wan14b", "wan14b-apache", "wan14b-klein", "wan1.3b", "paper")
        ),
    ],
)
def test_a_full_size_recipe_runs_on_tiny_checkpoints(name, hub, clips, folder, capsys):
    hoi("prepare", clips, "--out", folder / "dataset", "--recipe", name, *as_flags(on_tiny_hub(name, hub)))
    hoi("train", folder / "dataset", "--out", folder / "run")
    printed, bundle = capsys.readouterr().err, folder / "run" / "bundle"
    for stage in STAGES:
        licence = recipe_of(name).model_of(stage).base.licence
        assert printed.index(licence) < printed.index("step 1 of")
        assert json.loads((bundle / "bundle.json").read_text())["stages"][stage]["licence"] == licence
    assert not any(bundle.glob("*/text_encoder*"))
    reenacted(clips, bundle, folder)
