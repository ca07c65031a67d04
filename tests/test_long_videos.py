"""A video in windows and chunks: every frame once, the same result as in one piece, and no window made twice."""

import av
import numpy as np
import pytest

from factories import RECIPE, as_arguments, write_photo, write_source
from hoi_core.bundle import Bundle
from hoi_core.layout.placement import plan_swap
from hoi_core.layout.product import Product
from hoi_core.media import video as reader
from hoi_core.media.mp4 import write_mp4
from hoi_core.media.photo import read_photo
from hoi_core.media.video import Video
from hoi_core.recipe import build_recipe
from hoi_core.render.dit import BundleDit
from hoi_core.render.generator import SwapInputs
from hoi_core.render.renderer import Renderer
from hoi_core.render.worker import WindowWorker
from hoi_core.studio.swaps import render_frames
from hoi_core.tracking.boxes import fit_boxes
from hoi_core.tracking.motion import texture_motion
from hoi_jobs.cli import main
from scenes import joined, square_shot, write_masks
from videos import noisy, numbered, numbers_of, sound_packets, times_of, write_video

WINDOW = RECIPE.views.window


def reenact(source, folder, model, *flags):
    video, *masks = as_arguments(source)
    photo, out = write_photo(folder / "photo.png"), folder / "out.mp4"
    arguments = [video, photo, *masks, "--model", model, "--out", out, "--cache", folder / "cache", *flags]
    return main(["reenact", *map(str, arguments)])


@pytest.fixture
def started(monkeypatch):
    """Fills up with the first frame that each window task makes."""
    calls, run = [], WindowWorker.run
    monkeypatch.setattr(WindowWorker, "run", lambda self, todo: calls.append(todo[0][1].outputs[0]) or run(self, todo))
    return calls


@pytest.mark.parametrize("count", [1, 2, WINDOW - 1, WINDOW, WINDOW + 1, 2 * WINDOW - 1, 2 * WINDOW + 1])
@pytest.mark.parametrize("renderer", ["draft", "dits"])
def test_each_frame_comes_once_in_order_with_its_time_and_sound(folder, bundle, renderer, count):
    masks = np.zeros((count, 48, 64), bool)
    masks[:, 4:12, 50:58] = True  # far from the middle, whose grey is the frame's number
    stamps = np.cumsum([0, *np.random.default_rng(count).integers(20, 90, count - 1)]).tolist()
    source = {
        "video": write_video(folder / "in.mp4", numbered(count), stamps, sound="aac"),
        "mask": write_masks(folder / "mask.mkv", masks),
        "fingers": write_masks(folder / "fingers.mkv", masks & False),
    }
    assert reenact(source, folder, bundle if renderer == "dits" else "draft", "--set", "rendering.chunk=3") == 0
    frames = list(Video(folder / "out.mp4").frames())
    assert numbers_of(frames) == list(range(count))
    assert all(frame[8, 54, 1] > int(frame[8, 54, 0]) + 80 for frame in frames)
    assert times_of(folder / "out.mp4") == times_of(source["video"])
    assert sound_packets(folder / "out.mp4") == sound_packets(source["video"])
    assert Video(folder / "out.mp4").timeline.end == Video(source["video"]).timeline.end


def test_windows_and_chunks_give_the_pixels_of_one_pass_across_cuts_and_absences(folder, bundle, monkeypatch, started):
    absent, chunks = [0, 12, 13, 33], {}
    source = write_source(folder, "in", 20, 14, absent=absent)

    def watched(path, frames, *rest, span, **options):
        chunks[span.start] = list(frames)
        write_mp4(path, chunks[span.start], *rest, span=span, **options)

    monkeypatch.setattr("hoi_core.render.chunks.write_mp4", watched)
    assert reenact(source, folder, bundle, "--seed", 5) == 0
    assert started == [1, 2, 6, 10, 14, 15, 19, 20, 21, 25, 29]

    video, masks = Video(source["video"]), joined(square_shot(0, 20), square_shot(1, 14))[1]
    masks[absent] = False
    boxes, product = (
        fit_boxes(masks, 25, [20], texture_motion(video.frames(), masks)),
        Product(read_photo(folder / "photo.png")),
    )
    inputs = SwapInputs(
        lambda span: video.frames(span=span),
        boxes,
        plan_swap(boxes, product, (48, 64), RECIPE, old=masks, hands=masks & False),
    )
    in_one_piece = Renderer.of(
        "", build_recipe(RECIPE.dump(), ["rendering.chunk=99"], RECIPE.dump()), Bundle.open(bundle)
    )
    in_chunks = [frame for start in sorted(chunks) for frame in chunks[start]]
    assert np.array_equal(in_chunks, render_frames(WindowWorker(in_one_piece, "cpu"), inputs, seed=5))
    with av.open(str(folder / "out.mp4")) as container:
        digest = Renderer.of("", RECIPE, Bundle.open(bundle)).digest
        assert container.metadata["comment"] == f"Synthetically edited by idit-hoi (both DiTs, model {digest}, seed 5)"


def test_an_interrupted_video_resumes_at_the_window_that_was_lost(folder, bundle, monkeypatch, started):
    source, generate = write_source(folder, "in", 30), BundleDit.generate

    def interrupted(self, *batch):
        if len(started) == 5:
            raise KeyboardInterrupt
        return generate(self, *batch)

    monkeypatch.setattr(BundleDit, "generate", interrupted)
    assert reenact(source, folder, bundle) == 130
    assert not (folder / "out.mp4").exists()
    assert reenact(source, folder, bundle) == 0
    assert started == [0, 1, 5, 9, 13, 13, 17, 21, 25, 29]
    assert not list(folder.glob("cache/work/*"))
    resumed = (folder / "out.mp4").read_bytes()
    assert reenact(source, folder, bundle) == 0
    assert (folder / "out.mp4").read_bytes() == resumed


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("in.mp4", "libx264", {}),
        ("in.ts", "libx264", {}),
        ("in.flv", "libx264", {}),
        ("in.avi", "libx264", {}),
        ("in.mkv", "libx265", {"options": {"x265-params": "keyint=6:open-gop=1:log-level=none"}}),
        ("in.webm", "libvpx-vp9", {}),
        ("in.mov", "mpeg4", {"max_b_frames": 2}),
    ],
)
@pytest.mark.parametrize("start", [0, 17])
def test_any_stretch_is_read_exactly_from_a_kept_index(folder, monkeypatch, name, codec, options, start):
    path = write_video(folder / name, noisy(30), range(0, 30_000, 1000), codec, gop_size=6, **options)
    scanned = Video(path, start)
    whole, video = list(scanned.frames()), Video(path, start, index=scanned.index)
    for first in range(len(whole)):
        assert np.array_equal(list(video.frames(span=range(len(whole))[first : first + 3])), whole[first : first + 3])

    decoded, decode = [], reader.Video._decode
    monkeypatch.setattr(reader.Video, "_decode", lambda self, packet: decoded.append(1) or decode(self, packet))
    next(video.frames(span=range(len(whole) - 1, len(whole))))
    assert len(decoded) < 30  # it did not begin at the first
