"""Clips, dataset, checkpoints, bundle and result, all on an S3 server."""

import os
import subprocess

import pytest
from moto.server import ThreadedMotoServer
from upath import UPath

from hoi_core.media.video import Video
from hoi_core.studio.products import make_product
from nodes import free_port
from support import QUICK, as_flags, command_line


@pytest.mark.full
def test_everything_runs_on_s3(clips, folder):
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    endpoint = f"http://127.0.0.1:{port}"
    environment = os.environ | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
    }

    def hoi(*arguments):
        finished = subprocess.run(command_line(*arguments), env=environment, cwd=folder, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr
        return finished.stderr

    server.start()
    try:
        bucket = UPath("s3://team", endpoint_url=endpoint, key="test", secret="test", use_listings_cache=False)
        bucket.fs.mkdir("team")
        bucket.fs.put(f"{clips.parent}/", "team/clips", recursive=True)
        with (bucket / "product.png").open("wb") as photo:
            make_product(99).save(photo, "PNG")
        hoi(
            "prepare",
            "s3://team/clips/clips.csv",
            "--out",
            "s3://team/data",
            *as_flags([*QUICK, "upkeep.checkpoint_every=2"]),
        )
        train = [
            "train",
            "s3://team/data",
            "--out",
            "s3://team/run",
            "--register",
            "remote",
            "--set",
            "cluster.workers=2",
        ]
        hoi(*train)
        checkpoints = bucket / "run" / "video" / "checkpoints"
        assert sorted(step.name for step in checkpoints.iterdir()) == ["step-00000004", "step-00000006"]

        (checkpoints / "step-00000006" / "checkpoint.json").unlink()
        assert "video: 4 of 6 steps are already done" in hoi(*train)

        clip = ["s3://team/clips/00005/video.mp4", "s3://team/product.png", "--mask", "s3://team/clips/00005/mask.mp4"]
        hoi("reenact", *clip, "--model", "models:/remote@candidate", "--out", "s3://team/out.mp4")
        assert len(Video(bucket / "out.mp4")) == 12
        assert not any(folder.iterdir())
    finally:
        server.stop()
