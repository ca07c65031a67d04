"""Faces and given masks leave the hole."""

import numpy as np
import pytest
from PIL import Image

from hoi_core.media.mp4 import write_mp4
from hoi_core.media.video import Video
from hoi_core.tracking.faces import Sighting, smooth_faces
from hoi_jobs.cli import main
from scenes import FACE, presenter, write_masks
from videos import write_video

UNION = ("--set", "hole.kind=union")


@pytest.fixture
def changed_by(folder, monkeypatch):
    """Runs `reenact` with a renderer that changes all that it may, and gives the changed pixels before encoding."""
    monkeypatch.chdir(folder)
    frames, (masks,) = presenter((170, 215, 1), count=6)
    source = np.stack(list(Video(write_video(folder / "in.mp4", frames)).frames()))
    write_masks("mask.mp4", masks)
    write_masks("none.mp4", masks & False)
    photo = Image.new("RGBA", (120, 60))
    photo.paste("green", (5, 5, 115, 55))
    photo.save("product.png")
    written = []
    monkeypatch.setattr("hoi_core.render.draft._swap", lambda source, *_: source ^ 128)

    def watched(out, frames, *rest, **options):
        written.append(np.stack(list(frames)))
        write_mp4(out, written[-1], *rest, **options)

    monkeypatch.setattr("hoi_core.render.chunks.write_mp4", watched)

    def run(*flags):
        files = ["in.mp4", "product.png", "--mask", "mask.mp4", "--fingers", "none.mp4", "--out", "out.mp4"]
        assert main(["reenact", *files, "--model", "draft", "--scale", "2", *flags]) == 0
        changed = (written[-1] != source).any(axis=-1)
        assert changed[masks].all()
        return changed

    return run


@pytest.mark.parametrize("wide", [UNION, ("--set", "hole.feather=0.8")])
def test_a_face_that_the_hole_reaches_stays_unchanged(changed_by, wide):
    assert changed_by(*wide, "--set", "hole.keep_faces=false")[:, *FACE].any(axis=(1, 2)).all()
    assert not changed_by(*wide)[:, *FACE].any()


def test_the_product_itself_may_cover_a_face(changed_by):
    assert changed_by("--rotate", "90")[:, 160:170, 200:250].all()


def test_a_given_mask_is_kept_except_under_the_objects(changed_by):
    kept = np.zeros((6, 512, 512), bool)
    kept[:, 260:] = True
    write_masks("keep.mp4", kept)
    assert changed_by(*UNION)[:, 360:365, 200:250].all()
    assert not changed_by(*UNION, "--keep", "keep.mp4")[:, 360:].any()


def test_faces_are_steady_bridge_misses_stop_at_cuts_and_ignore_a_stray_hit():
    rng = np.random.default_rng(0)
    seen = [Sighting(frame, *rng.normal((200, 100, 80), 4)) for frame in (6, 18, 31, 118, 131, 143)]
    faces = smooth_faces([*seen, Sighting(160, 500, 300, 40)], count=300, fps=25, cuts=[175])
    assert faces.shape == (300, 1, 4)
    assert np.array_equal(~np.isnan(faces[:, 0, 0]), np.arange(300) < 175)
    assert np.abs(np.diff(faces[:175], axis=0)).max() < 1
    for frame, x, y, side in seen:
        assert (faces[frame, 0] * (-1, -1, 1, 1) > np.array([-x, -y, x, y]) + side / 2).all()
