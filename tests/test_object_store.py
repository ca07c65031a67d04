"""Clips, dataset, checkpoints, bundle and result, all on an S3 server."""

import os
from functools import partial

import pytest
import s3fs

import support
from client import serving
from factories import write_photo
from hoi_core.dataset.encoding import encoding_of
from hoi_core.dataset.shards import Dataset
from hoi_core.errors import InputError
from hoi_core.lease import lease
from hoi_core.listing import sizes_under
from hoi_core.media.video import Video
from hoi_core.preparation.items import Workspace
from hoi_core.preparation.ledger import Ledger
from hoi_core.studio.products import make_product
from hoi_core.tables.sources import list_videos
from nodes import wait_for
from support import QUICK, as_flags, recipe_of, run_stages


def test_a_bucket_is_listed_prepared_and_read_and_its_changes_are_seen(bucket):
    (bucket / "raw" / "Tag 1" / "手 #2?.MP4").write_text("")
    assert [row.id for row in list_videos(bucket / "raw")] == ["Tag 1/手 #2?"]
    assert len(list_videos(bucket / "clips" / "*" / "video.mp4")) == 6

    rows, recipe = list_videos(bucket / "clips" / "clips.csv")[:2], recipe_of("small", *QUICK)
    workspace = Workspace(recipe, encoding_of(recipe), bucket / "data", bucket / "cache")
    Ledger(workspace, rows).save(run_stages(rows, workspace))
    assert list(Ledger(workspace, rows).known) == ["00000", "00001"]
    (bucket / "clips" / "00001" / "video.mp4").write_bytes(
        (bucket / "clips" / "00001" / "video.mp4").read_bytes()[::-1]
    )
    assert list(Ledger(workspace, rows).known) == ["00000"]


def test_a_listing_does_not_hide_what_another_worker_writes_later(bucket):
    assert "00000/video.mp4" in sizes_under(bucket / "clips")
    s3fs.S3FileSystem(skip_instance_cache=True).pipe((bucket / "clips/00000/later").path, b"x")
    assert (bucket / "clips" / "00000" / "later").exists()


def test_a_lease_keeps_a_second_run_out_and_lapses_with_a_killed_holder(bucket, monkeypatch):
    monkeypatch.setattr("hoi_core.lease.BEAT_SECONDS", 0.3)
    (bucket / "lease").write_text("of a holder that was killed")
    with lease(bucket / "lease", ""), pytest.raises(InputError, match="taken"), lease(bucket / "lease", "taken"):
        pass
    assert not (bucket / "lease").exists()


@pytest.mark.full
def test_a_catalog_on_s3_grows_and_is_pruned(bucket, bundle, folder):
    bucket.fs.put(f"{bundle}/", (bucket / "bundle").path, recursive=True)
    (bucket / "photos" / "tea.png").write_bytes(write_photo(folder / "tea.png").read_bytes())
    header, *rows = (bucket / "clips" / "clips.csv").read_text().splitlines()
    table, out = bucket / "clips" / "some.csv", bucket / "out"
    for listed, rendered in ((rows[:1], 1), (rows[:3], 2), (rows[1:3], 0)):
        table.write_text("\n".join([header, *listed]))
        command = ["catalog", table, bucket / "photos", "--model", bucket / "bundle", "--out", out, "--prune"]
        assert f"this run rendered {rendered} pairs" in support.hoi(*command, env=os.environ).stderr
    assert [name for name in sizes_under(out) if name.endswith(".mp4") or "/work/" in name] == [
        "00001/tea.mp4",
        "00002/tea.mp4",
    ]
    assert len(Video(out / "00002" / "tea.mp4")) == 12


@pytest.mark.full
def test_everything_runs_on_s3(bucket, folder):
    hoi = partial(support.hoi, env=os.environ, cwd=folder)
    with (bucket / "product.png").open("wb") as photo:
        make_product(99).save(photo, "PNG")
    settings = as_flags([*QUICK, "upkeep.checkpoint_every=2"])
    prepare = ["prepare", bucket / "clips" / "clips.csv", "--out", bucket / "data", *settings]
    assert "6 of 6 clips; this run tracked 6 and encoded 6" in hoi(*prepare).stderr
    assert "new or changed" not in hoi(*prepare).stderr
    assert Dataset(bucket / "data").version in (bucket / "data" / "report.html").read_text()

    train = ["train", bucket / "data", "--out", bucket / "run", "--register", "remote", "--set", "cluster.workers=2"]
    hoi(*train)
    checkpoints = bucket / "run" / "video" / "checkpoints"
    assert sorted(step.name for step in checkpoints.iterdir()) == ["step-00000004", "step-00000006"]
    (checkpoints / "step-00000006" / "checkpoint.json").unlink()
    assert "video: 4 of 6 steps are already done" in hoi(*train).stderr

    clip = bucket / "clips" / "00005"
    files = [clip / "video.mp4", bucket / "product.png", "--mask", clip / "mask.mp4", "--out", bucket / "out.mp4"]
    files += ["--fingers", clip / "fingers.mp4"]
    hoi("reenact", *files, "--model", "models:/remote@candidate")
    assert len(Video(bucket / "out.mp4")) == 12
    assert not any(folder.iterdir())


@pytest.mark.full
def test_a_service_that_has_lost_its_lease_stops(bucket, folder):
    with serving(folder, "draft", "--store", bucket / "store") as (process, client):
        assert client.get("/health").ok
        wait_for(lambda: (bucket / "store/lease").write_text("of a successor") and process.poll() is not None)
    assert process.returncode == 1
    assert "another job has taken over" in (folder / "log").read_text()
