"""What is loaded, exported and evaluated is what was named: bundles, starting weights, checkpoints and footage."""

import json
import os
import shutil
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist

from factories import RECIPE, write_random_bundle
from hoi_core.bundle import Bundle
from hoi_core.dataset.shards import Dataset
from hoi_core.errors import InputError, ModelError, RunFailed
from hoi_core.listing import files_under
from hoi_core.models.tensor_files import TensorFiles, TensorShard, header_digest, write_tensor_files
from hoi_core.recipe import STAGES
from hoi_core.render.dit import VideoGenerator
from hoi_core.store import home, locate
from hoi_core.training import trainer
from hoi_core.training.checkpoint import Checkpoint, CheckpointWriter
from hoi_core.training.job import check_run_config, read_run_config, write_run_config
from hoi_jobs import api
from hoi_pipelines.mlflow_runs import connect
from hoi_pipelines.registry import register_bundle, registered_bundle, trained_on
from ranks import job_for
from scenes import square_shot, write_row, write_table
from support import QUICK, for_both, prepare_here, recipe_of

pytestmark = pytest.mark.usefixtures("in_this_process")
CPU = torch.device("cpu")
LORA = recipe_of(
    "small",
    *QUICK,
    *for_both("training={lora: {rank: 2, alpha: 2}, muon: null, steps: 2}"),
    "upkeep.checkpoint_every=1",
)


def train_here(job, scratch):
    write_run_config(job)
    dist.init_process_group("gloo", scratch.as_uri(), world_size=1, rank=0)
    try:
        with patch.dict(os.environ, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1"):
            trainer.train(job, CPU, lambda _: None)
    finally:
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A LoRA run on the clips a and b, from the bundle `init`."""
    root = locate(tmp_path_factory.mktemp("pins"))
    table = write_table(root / "clips.csv", [write_row(root, name, *square_shot(ord(name))) for name in "ab"])
    dataset = prepare_here(
        table,
        LORA.model_copy(update={"pairs": LORA.pairs.model_copy(update={"validation_share": 0})}),
        root / "dataset",
    )
    write_random_bundle(root / "init", 1)
    for stage in STAGES:
        train_here(job_for(stage, LORA, dataset, root / "run", root / "init"), root / f"{stage}.store")
    api.export(keyframe=root / "run", video=root / "run", out=root / "bundle")
    return root


def loaded(generator):
    generator.load(CPU)
    return generator.denoiser.transformer.proj_out.weight


def test_a_replaced_bundle_is_refused_and_a_moved_link_is_not_followed(root, bundle, folder):
    bundle.copy(folder / "a")
    (folder / "current").symlink_to(folder / "a")
    generator = VideoGenerator(RECIPE, Bundle.open(folder / "current"))
    first = loaded(generator)
    (folder / "current").unlink()
    (folder / "current").symlink_to(root / "init")
    assert loaded(generator).equal(first)
    shutil.copytree(str(root / "init"), str(folder / "a"), dirs_exist_ok=True)
    with pytest.raises(ModelError, match="has changed since this job began"):
        loaded(generator)


def test_a_nodes_wrong_copy_is_downloaded_again(root, bundle):
    remote = locate("memory://pins/run[1]/bundle")
    for name in files_under(bundle):
        (remote / name).write_bytes((bundle / name).read_bytes())
    opened = Bundle.open(remote)
    shutil.copytree(str(root / "init"), str(home() / "bundles" / opened.digest))
    assert loaded(VideoGenerator(RECIPE, opened)).equal(loaded(VideoGenerator(RECIPE, Bundle.open(bundle))))


def zero_the_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def test_a_damaged_bundle_is_refused(root, folder):
    (root / "bundle").copy(folder / "bundle")
    zero_the_second_half(next(folder.glob("bundle/video/transformer/*.safetensors")))
    with pytest.raises(ModelError, match="fails its checksum"):
        loaded(VideoGenerator(RECIPE, Bundle.open(folder / "bundle")))


def test_a_range_read_checks_only_its_own_blocks(folder):
    values = torch.arange(1.0, 300_001)
    (name,) = write_tensor_files(folder, "rank", [("w", TensorShard(0, values))], header_digest).digests
    assert TensorFiles([folder / name]).read("w", 70_001, 229_999).equal(values[70_001:])
    zero_the_second_half(folder / name)
    assert TensorFiles([folder / name]).read("w", 5, 70_000).equal(values[5:70_005])
    with pytest.raises(InputError, match="w fails its checksum"):
        TensorFiles([folder / name]).read("w", 299_000, 1)


def test_a_lora_is_merged_only_into_the_weights_that_it_was_trained_on(root, bundle, folder):
    (root / "init").rename(folder / "first")
    try:
        bundle.copy(root / "init")
        with pytest.raises(InputError, match="no longer has the weights that this run started from"):
            api.export(keyframe=root / "run", video=root / "run", out=folder / "bundle")
        with pytest.raises(InputError, match="no longer has the weights"):
            check_run_config(root / "run", read_run_config(root / "run" / "video"), "video", LORA, root / "init")
    finally:
        shutil.rmtree(str(root / "init"))
        (folder / "first").rename(root / "init")


def test_a_half_zeroed_checkpoint_is_neither_exported_nor_resumed(root, folder):
    (root / "run").copy(run := folder / "run")
    (file,) = run.glob("video/checkpoints/step-00000002/rank*")
    content = file.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    file.write_bytes(content[:start].ljust(len(content), b"\0"))
    with pytest.raises(InputError, match=r"fails its checksum\. Restore it, or delete"):
        api.export(keyframe=run, video=run, out=folder / "bundle")
    with pytest.raises(trainer.Refused, match="fails its checksum"):
        train_here(job_for("video", LORA, Dataset(root / "dataset"), run, root / "init"), folder / "store")

    shutil.rmtree(str(file.parent))
    for given in ({"out": folder / "bundle", "register": "hands"}, {"out": run / "bundle"}):
        with pytest.raises(InputError, match="video DiT has done only 1 of its 2 steps"):
            api.export(keyframe=run, video=run, **given)
    api.export(keyframe=run, video=run / "video/checkpoints/step-00000001", out=folder / "bundle")


def test_an_evaluation_leaves_out_what_was_trained_on_and_a_users_files_alone(root, folder):
    larger = [pictures.repeat(2, 1).repeat(2, 2) for pictures in square_shot(ord("b"))]
    rows = [write_row(folder, "same", *square_shot(ord("a"))), write_row(folder, "copy", *larger)]
    table = write_table(folder / "clips.csv", [*rows, write_row(folder, "new", *square_shot(7))])
    (folder / "photos").mkdir()
    for name in ("index.html", "photos/new.png"):
        (folder / name).write_text("mine")
    with pytest.raises(InputError, match=r"index\.html is not this command's own"):
        api.evaluate(table, model=root / "bundle", out=folder)
    (folder / "index.html").unlink()
    for _ in range(2):
        result = api.evaluate(table, model=root / "bundle", out=folder, frames=5)
    assert {clip: reason[-1] for clip, reason in result.left_out.items()} == {"copy": "b", "same": "a"}
    assert {row["clips"] for row in result.summary if "mean" in row} == {1}
    assert "2 clips left out" in (folder / "index.html").read_text()
    assert (folder / "photos/new.png").read_text() == "mine"


def test_a_run_inherits_the_footage_of_its_init(root, folder):
    dataset = prepare_here(write_table(folder / "c.csv", [write_row(folder, "c", *square_shot(3))]), LORA, folder / "d")
    train_here(job_for("video", LORA, dataset, folder / "run", root / "bundle"), folder / "store")
    api.export(keyframe=root / "run", video=folder / "run", out=folder / "bundle")
    assert {part.clip for part in trained_on(Bundle.open(folder / "bundle"), "video").parts} == {"a", "b", "c"}


def test_a_checkpoint_without_checksums_exports_and_mlflow_leads_to_its_footage(root, folder):
    (root / "run").copy(run := folder / "run")
    client, experiment = connect()
    tags = {"dataset": str(root / "dataset"), "folder": str(run / "video")}
    marker = run / "video/checkpoints/step-00000002/checkpoint.json"
    earlier = {
        name: value for name, value in json.loads(marker.read_text()).items() if name not in ("origin", "checksums")
    }
    marker.write_text(json.dumps(earlier | {"run_id": client.create_run(experiment, tags=tags).info.run_id}))
    api.export(keyframe=run, video=run, out=folder / "bundle")
    footage = trained_on(Bundle.open(folder / "bundle"), "video")
    assert ([part.clip for part in footage.parts], footage.unrecorded) == (["a", "b"], [])


def test_a_registered_bundle_that_was_replaced_in_its_place_is_refused(root, bundle):
    remote = locate("memory://pins/registered")
    remote.fs.put(f"{bundle}/", remote.path, recursive=True)
    address, _ = register_bundle(Bundle.open(remote), "pinned")
    assert registered_bundle(address).digest == Bundle.open(bundle).digest
    with pytest.raises(InputError, match="the registry has no"):
        registered_bundle("models:/pinned@other")
    remote.fs.put(f"{root / 'init'}/", remote.path, recursive=True)
    with pytest.raises(ModelError, match="no longer holds the bundle that was registered"):
        registered_bundle(address)


def test_pruning_takes_brackets_literally_and_a_failed_listing_is_no_empty_run(monkeypatch):
    store = locate("memory://pins/runs")
    for name in ("run[1]/checkpoints/step-1", "run[1]/checkpoints/step-2", "run1/checkpoints/step-1"):
        for file in ("checkpoint.json", "rank0"):
            (store / name / file).write_text("{}")
    CheckpointWriter(store / "run[1]", 1, None)._prune(store / "run[1]/checkpoints/step-2")
    left = {name.removeprefix(f"{store.path}/").rpartition("/")[0] for name in store.fs.find(store.path)}
    assert left == {"run[1]/checkpoints/step-2", "run1/checkpoints/step-1"}
    monkeypatch.setattr("hoi_core.training.checkpoint.files_under", Mock(side_effect=OSError("503")))
    with pytest.raises(OSError, match="503"):
        Checkpoint.latest(store / "run1")


def test_a_report_has_the_inputs_warnings_and_is_not_written_without_the_lease(folder, monkeypatch):
    table = write_table(folder / "clips.csv", [write_row(folder, "a", *square_shot(0))])
    (folder / "results").mkdir()
    (folder / "a.mp4").copy(folder / "results" / "a.mp4")
    monkeypatch.setattr("hoi_core.inputs.cache.InputCache.warnings", lambda *_: ["3 frames are damaged"])
    api.evaluate(table, results=folder / "results", out=folder / "first", overrides=QUICK)
    assert "3 frames are damaged" in (folder / "first" / "index.html").read_text()
    monkeypatch.setattr("hoi_core.lease.Lease.check", Mock(side_effect=RunFailed("taken over")))
    with pytest.raises(RunFailed, match="taken over"):
        api.evaluate(table, results=folder / "results", out=folder / "out", overrides=QUICK)
    assert not (folder / "out" / "index.html").exists()
