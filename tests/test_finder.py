"""Finding the held object with the real OWL-ViT, DETR and SAM 2.1, which are downloaded on first use."""

import re

import numpy as np
import pytest
import torch
from PIL import Image

from hoi_core.errors import ModelError
from hoi_core.media.video import Video
from hoi_core.recipe import Tracking
from hoi_core.studio.swaps import StudioSwap
from hoi_core.tracking.detector import Detection, Detector
from hoi_core.tracking.evidence import Evidence
from hoi_core.tracking.finder import Finder, rank
from hoi_core.tracking.rects import box_iou
from hoi_core.tracking.sam import Sam, bounding_rect, box_fits
from hoi_core.tracking.target import Target
from hoi_core.tracking.track import Track
from hoi_core.tracking.tracker import Tracker
from hoi_jobs.cli import main
from scenes import presenter, square_shot, write_masks
from support import QUICK, as_flags, prepare_here, recipe_of
from videos import write_video

SETTINGS = ["tracking.size=256", "tracking.looks=1"]
SHOWN = (130, 300, 6)


def overlap(one, other):
    return (one & other).sum() / (one | other).sum()


def seen(x, score, colour, area=0.02):
    return Evidence(Detection((x, 0, x + 10, 10), "cup", 1), score, area, np.eye(3)[colour])


def test_an_object_held_on_most_looks_beats_one_strong_look_and_is_tracked_from_its_first_whole_view():
    looks = {0: [seen(0, 0.6, 0, area=0.01), seen(50, 1, 1)], 10: [seen(5, 0.5, 0)], 20: [seen(9, 0.7, 0)], 30: []}
    assert [(at, view.detection.box[0], score) for at, view, score in rank(looks)] == [(10, 5, 0.6), (0, 50, 0.333)]


def test_an_object_that_turns_its_back_is_not_its_own_rival():
    looks = {at: [seen(at // 10, 0.6, colour=int(at >= 30))] for at in range(0, 60, 10)}
    assert [(at, score) for at, _, score in rank(looks)] == [(0, 0.6)]


def test_an_object_is_tracked_from_its_whole_and_not_from_a_part_that_looks_like_its_edge_on_view():
    whole, part = seen(0, 0.6, 1, area=0.05), seen(2, 0.3, 0, area=0.01)
    looks = {0: [whole, part], 10: [seen(0, 0.9, 0, area=0.01)], 20: [seen(0, 0.9, 0, area=0.01)]}
    assert [(at, view) for at, view, _ in rank(looks)] == [(0, whole)]


def test_a_box_prompt_prefers_a_stable_mask_that_spans_the_box_and_stays_in_it():
    logits = np.full((4, 64, 64), -9.0)
    logits[0, 8:56, 8:56] = 9
    logits[1, 8:56, 8:56] = np.random.default_rng(0).normal(0.5, 1, (48, 48))
    logits[2, 8:24, 8:56] = 9
    logits[3] = -logits[0]
    whole, *others = box_fits(logits, np.array([0.8, 0.95, 0.95, 0.95]), (0, 0, 128, 128), (16, 16, 112, 112))
    assert whole > max(others) + 0.1


def test_two_objects_that_are_held_in_turn_are_rivals():
    looks = {at: [seen(50 * (at >= 30), 0.6, colour=int(at >= 30))] for at in range(0, 60, 10)}
    assert [(at, score) for at, _, score in rank(looks)] == [(0, 0.45), (30, 0.45)]


@pytest.mark.slow
def test_the_hand_decides_which_of_two_products_is_held(folder):
    swap, cpu = StudioSwap(2, 8), torch.device("cpu")
    frames, held = np.stack([shot.frame for shot in swap.source]), bounding_rect(swap.source[0].product)
    other = StudioSwap(0, 1).source[0]
    rows, columns = np.nonzero(other.product)
    frames[:, rows - rows.min() + 20, columns - columns.min() + 290] = other.frame[rows, columns]
    finder = Finder(Tracking(), Sam(Tracking(), cpu), cpu)
    (finding,) = finder.search(Video(write_video(folder / "in.mp4", frames)), [range(8)], None)
    assert box_iou(finding.held.box, held) > 0.85
    assert not finding.is_doubtful


@pytest.mark.slow
def test_a_folder_needs_no_prompt_and_a_clip_with_nothing_held_is_rejected(folder):
    (folder / "raw").mkdir()
    shots = StudioSwap(1, 6).source
    frames, held = np.stack([shot.frame for shot in shots]), [shot.product for shot in shots]
    write_video(folder / "raw" / "shows.mp4", frames)
    write_video(folder / "raw" / "nobody.mp4", square_shot(0, 6)[0])
    manifest = prepare_here(folder / "raw", recipe_of("small", *QUICK, *SETTINGS), folder / "dataset").manifest
    assert [clip.id for clip in manifest.clips] == ["shows"]
    assert [(rejection.id, rejection.kind) for rejection in manifest.rejected] == [("nobody", "no held object")]
    cache = folder / "dataset" / "cache"
    keys = {file.stem for file in cache.glob("tracks/*")}
    tracker = Tracker(Tracking(size=256), cache, torch.device("cpu"))
    (track,) = [Track.load(cache, key) for key in keys if tracker.hands_key(key) in keys]
    assert min(map(overlap, track.masks, held)) > 0.7
    assert track.faces.shape[1] >= 1


@pytest.mark.slow
def test_in_doubt_reenact_shows_the_candidates_and_each_can_be_given_back(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    frames, masks = presenter((110, 270, -6), (220, 270, 6), count=4)
    write_video("in.mp4", frames)
    write_masks("none.mp4", masks[0] & False)
    photo = Image.new("RGBA", (60, 60))
    photo.paste((0, 200, 0, 255), (5, 5, 55, 55))
    photo.save("product.png")
    command = ["reenact", "in.mp4", "product.png", "--model", "draft", "--fingers", "none.mp4", "--out", "out.mp4"]
    assert main([*command, *as_flags(SETTINGS)]) == 2
    printed = capsys.readouterr().err
    assert "not clear which object is held" in printed
    assert (folder / "out.candidates.png").exists()
    assert not (folder / "out.mp4").exists()

    choices = sorted(re.findall(r"--box ([\d,]+) --at ([\d.]*\d)", printed)[:2], key=lambda c: int(c[0].split(",")[0]))
    assert main([*command, *as_flags(SETTINGS), "--box", choices[1][0], "--at", choices[1][1]]) == 0
    is_green = np.abs(next(Video(folder / "out.mp4").frames()).astype(int) - (0, 200, 0)).max(axis=2) < 30
    assert is_green[masks[0, 0]].mean() == 0
    assert is_green[masks[1, 0]].mean() > 0.8


@pytest.mark.full
def test_text_names_the_object_and_one_that_is_not_there_is_not_guessed(folder):
    frames, (held,) = presenter(SHOWN, count=4)
    video, tracker = (
        Video(write_video(folder / "in.mp4", frames)),
        Tracker(Tracking(size=256), folder, torch.device("cpu")),
    )
    assert overlap(tracker.track(video, Target(text="a cup of coffee")).masks[3], held[3]) > 0.7
    assert tracker.track(video, Target(text="a black helmet")).masks[3][420, 400]
    assert not tracker.track(video, Target(text="a banana")).notes.findings[0].held


@pytest.mark.slow
def test_a_fixed_vocabulary_refuses_text():
    detector = Detector(Tracking().detector, "tracking.text_detector", torch.device("cpu"))
    with pytest.raises(ModelError, match="has a fixed vocabulary"):
        detector.find(np.zeros((64, 64, 3), np.uint8), "a cup")
