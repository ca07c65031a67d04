"""Key frames that people control: given ones, and `catalog --keyframes-only`."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from factories import pixels_of, write_photo, write_source
from hoi_core.render.dit import KeyframeGenerator, VideoGenerator
from hoi_jobs import api
from scenes import square_shot, write_row, write_table

pytestmark = pytest.mark.usefixtures("in_this_process")
RED, NO_JUDGES = (230, 20, 20), ["judges={dinov2: null, dino: null, inception: null, amt: null}"]


@pytest.fixture
def calls(monkeypatch):
    """The stage of each load and of each generated window."""
    seen = []

    def spy(kind, name):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda self, *rest: seen.append(f"{name} {self.stage}") or method(self, *rest))

    for kind in (KeyframeGenerator, VideoGenerator):
        spy(kind, "load"), spy(kind, "generate")
    return seen


def write_keyframe(path, frame, mask, colour=RED, scale=1):
    image = Image.fromarray(np.where(mask[..., None], np.uint8(colour), frame))
    image.resize((scale * image.width, scale * image.height), Image.Resampling.NEAREST).save(path)
    return np.asarray(image).astype(int)


@pytest.mark.parametrize(("model", "scale"), [("bundle", 1), ("bundle", 3), ("draft", 1)])
def test_a_given_key_frame_is_the_first_frame(bundle, folder, calls, caplog, model, scale):
    source, (frames, masks) = write_source(folder, "clip", 8, 6), square_shot(0, 8)
    wanted = write_keyframe(folder / "key.png", frames[0], masks[0], scale=scale)
    swap = source | {"product": write_photo(folder / "tea.png"), "model": bundle if model == "bundle" else model}
    api.reenact(**swap, keyframe=folder / "key.png", out=folder / "given.mp4", overrides=["rendering.crf=1"])
    given = pixels_of(folder / "given.mp4")
    assert np.abs(given[0] - wanted).mean() < 3
    assert "the picture jumps" not in caplog.text
    if model == "bundle":
        assert calls.count("generate keyframe") == 1  # for the second shot
        api.reenact(**swap, out=folder / "own.mp4", overrides=["rendering.crf=1"])
        assert [(one != other).any() for one, other in zip(given, pixels_of(folder / "own.mp4"), strict=True)][1:9] == [
            *[True] * 7,
            False,
        ]


def test_an_unfit_key_frame_is_refused_and_one_of_another_scene_is_warned_of(folder, caplog):
    swap = write_source(folder, "clip", 4) | {"product": write_photo(folder / "tea.png"), "model": "draft"}
    for image, cause in (
        (Image.new("RGB", (48, 48)), "is 48x48, but the video"),
        (Image.new("RGBA", (64, 48)), "transp"),
    ):
        image.save(folder / "key.png")
        with pytest.raises(api.InputError, match=cause):
            api.reenact(**swap, keyframe=folder / "key.png", out=folder / "out.mp4")
    Image.fromarray(square_shot(5)[0][0]).save(folder / "key.png")
    api.reenact(**swap, keyframe=folder / "key.png", out=folder / "out.mp4")
    assert "the picture jumps" in caplog.text


@pytest.fixture
def catalog(bundle, folder):
    rows = [write_row(folder, name, *square_shot(seed, 8)) for seed, name in enumerate("ab")]
    tables = write_table(folder / "videos.csv", rows), write_photo(folder / "tea.png")

    def run(out="out", **options):
        return api.catalog(*tables, model=bundle, out=folder / out, overrides=NO_JUDGES, **options)

    return run


def rows_of(folder):
    return {row["video_id"]: row for row in pq.read_table(folder / "out" / "results.parquet").to_pylist()}


def test_key_frames_alone_cost_little_and_the_full_run_reuses_them(catalog, folder, calls):
    assert catalog(keyframes_only=True, dry_run=True).gpu_hours < catalog(dry_run=True).gpu_hours / 2
    assert (catalog(keyframes_only=True).pairs, catalog(keyframes_only=True).pairs) == (2, 0)
    assert calls == ["load keyframe", "generate keyframe", "generate keyframe"]
    assert [(row["status"], row["keyframe"]) for row in rows_of(folder).values()] == [
        ("pending", "a/tea.keyframe.png"),
        ("pending", "b/tea.keyframe.png"),
    ]
    assert catalog().counts["done"] == 2
    assert calls.count("generate keyframe") == 2
    catalog("undisturbed")
    assert (pixels_of(folder / "out/a/tea.mp4") == pixels_of(folder / "undisturbed/a/tea.mp4")).all()
    assert np.abs(pixels_of(folder / "out/a/tea.mp4")[0] - Image.open(folder / "out/a/tea.keyframe.png")).mean() < 6


def test_a_picture_that_is_retouched_in_place_becomes_the_key_frame_and_is_never_replaced(catalog, folder):
    (frames, masks), picture = square_shot(0, 8), folder / "out/a/tea.keyframe.png"
    catalog(keyframes_only=True)
    wanted, retouched = write_keyframe(picture, frames[0], masks[0]), picture.read_bytes()
    assert (catalog(keyframes_only=True).pairs, catalog().pairs, catalog().pairs) == (0, 2, 0)
    assert np.abs(pixels_of(folder / "out/a/tea.mp4")[0] - wanted).mean() < 6

    (folder / "pairs.csv").write_text("video,product,seed\na,tea,1\nb,tea,1")
    assert catalog(pairs=folder / "pairs.csv", keyframes_only=True).pairs == 1
    assert "was retouched for other inputs" in rows_of(folder)["a"]["reason"]
    assert picture.read_bytes() == retouched


def test_changing_a_key_frame_redoes_only_its_pair(catalog, folder):
    (frames, masks), picture, pairs = square_shot(0, 8), folder / "key.png", folder / "pairs.csv"
    write_keyframe(picture, frames[0], masks[0])
    pairs.write_text("video,product,keyframe\na,tea,key.png\nb,tea,")
    assert (catalog(pairs=pairs).pairs, catalog(pairs=pairs).pairs) == (2, 0)
    wanted = write_keyframe(picture, frames[0], masks[0], colour=(20, 20, 230))
    assert catalog(pairs=pairs).pairs == 1
    assert np.abs(pixels_of(folder / "out/a/tea.mp4")[0] - wanted).mean() < 6
    picture.unlink()
    assert catalog(pairs=pairs).counts["failed"] == 1
    assert "key frame" in rows_of(folder)["a"]["reason"] and (folder / "out/a/tea.mp4").exists()


def test_an_evaluation_can_be_given_the_true_first_frame(bundle, folder, calls):
    rows = [write_row(folder, name, *square_shot(seed, 8)) for seed, name in enumerate("ab")]
    videos, options = write_table(folder / "videos.csv", rows), {"model": bundle, "out": folder / "out"}
    assert not api.evaluate(videos, **options, true_keyframe=True, overrides=NO_JUDGES).not_scored
    assert "generate keyframe" not in calls
    assert np.abs(pixels_of(folder / "out/model/a/own a.mp4")[0] - square_shot(0)[0][0]).mean() < 5
    with pytest.raises(api.InputError, match="needs a truth"):
        api.evaluate(videos, **options, products=write_photo(folder / "tea.png"), true_keyframe=True)
