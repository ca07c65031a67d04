"""`--model vace`, through the real pipeline on a tiny random checkpoint."""

import av
import diffusers
import numpy as np
import pytest

from factories import GREEN, pixels_of, write_photo
from hoi_jobs.cli import main
from scenes import square_shot, write_row
from support import as_flags

MAGENTA = (255, 0, 255)


@pytest.fixture
def flags(hub):
    tiny = [f"vace.base.model={hub['vace']}", "vace.steps=2", "views={window: 5, buckets: [[64, 48]]}"]
    return ["--model", "vace", *as_flags(tiny)]


def test_it_is_shown_the_photo_and_grey_for_the_old_object(folder, flags, monkeypatch):
    frames, masks = square_shot(0, 8, colour=MAGENTA)
    row, calls, call = write_row(folder, "in", frames, masks), [], diffusers.WanVACEPipeline.__call__
    monkeypatch.setattr(
        diffusers.WanVACEPipeline, "__call__", lambda p, **given: calls.append(given) or call(p, **given)
    )
    inputs = [row.video, str(write_photo(folder / "photo.png")), "--mask", row.mask, "--fingers", row.fingers]
    assert main(["reenact", *inputs, "--out", str(folder / "out.mp4"), *flags]) == 0

    first, second = calls
    assert (np.array(first["video"])[masks[:5]] == 128).all()
    assert (np.array(first["mask"])[masks[:5]] == 255).all()
    assert (np.array(second["video"])[1:4][masks[5:]] == 128).all()
    assert not np.any(second["mask"][0])  # the first window's end opens the second
    assert np.abs(np.array(second["video"][0], int)[masks[4]] - MAGENTA).sum(axis=-1).min() > 60
    photo = np.array(first["reference_images"][0])
    assert (tuple(photo[24, 32]), tuple(photo[0, 0])) == (GREEN, (255, 255, 255))

    result = pixels_of(folder / "out.mp4")
    assert result.shape == frames.shape
    assert np.abs(result[masks] - MAGENTA).sum(axis=-1).min() > 60
    with av.open(str(folder / "out.mp4")) as container:
        assert "VACE" in container.metadata["comment"]


def test_a_catalog_estimates_its_hours(folder, flags, capsys):
    row, hours = write_row(folder, "in", *square_shot(0, 8)), []
    for steps in (2, 4):
        inputs = [row.video, str(write_photo(folder / "photo.png")), "--out", str(folder / "out")]
        assert main(["catalog", *inputs, "--dry-run", *flags, "--set", f"vace.steps={steps}"]) == 0
        hours.append(float(capsys.readouterr().out.partition("1 pairs in ")[2].split()[0]))
    assert hours[1] == pytest.approx(2 * hours[0], rel=0.01) != 0


def test_missing_weights_are_an_error_and_no_draft(folder, flags, capsys):
    row = write_row(folder, "in", *square_shot(0, 2))
    inputs = [
        row.video,
        str(write_photo(folder / "photo.png")),
        "--mask",
        row.mask,
        "--fingers",
        row.fingers,
        "--out",
        str(folder / "out.mp4"),
    ]
    assert main(["reenact", *inputs, *flags, "--set", f"vace.base.model={folder}"]) == 2
    assert "has no tokenizer/ folder" in capsys.readouterr().err
    assert not (folder / "out.mp4").exists()
