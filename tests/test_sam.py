"""Tracking and cutting out with the real SAM 2.1, which is downloaded on first use."""

import numpy as np
import pytest
import torch
from PIL import Image

from hoi_core.media.video import Video
from hoi_core.recipe import Tracking
from hoi_core.store import locate
from hoi_core.studio.files import write_clip
from hoi_core.studio.products import make_product
from hoi_core.studio.scene import make_backdrop
from hoi_core.studio.swaps import StudioSwap
from hoi_core.tracking.cutout import cut_out
from hoi_core.tracking.sam import bounding_rect
from hoi_core.tracking.target import Target
from hoi_core.tracking.track import Track
from hoi_core.tracking.tracker import Tracker

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tracker(tmp_path_factory):
    return Tracker(Tracking(), locate(tmp_path_factory.mktemp("cache")), torch.device("cpu"))


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    shots, folder = StudioSwap(0, 24).source[::4], locate(tmp_path_factory.mktemp("clip"))
    write_clip(shots, folder)
    return shots, Video(folder / "video.mp4")


def overlap(one, other):
    return (one & other).sum() / (one | other).sum()


def test_a_box_in_the_middle_of_a_clip_is_followed_both_ways_once(tracker, filmed, monkeypatch):
    shots, video = filmed
    target = Target(box=bounding_rect(shots[3].product), at=3 / 24)
    track = tracker.track(video, target)
    assert min(overlap(mask, shot.product) for mask, shot in zip(track.masks, shots, strict=True)) > 0.85

    tracker.follow_hands(video, track)
    fingers = Track.load(tracker.cache, tracker.hands_key(track.key)).masks
    for found, shot in zip(fingers, shots, strict=True):
        assert (found & shot.fingers).sum() > 0.3 * shot.fingers.sum()
        assert (found & shot.product).sum() < 0.05 * shot.product.sum()

    monkeypatch.setattr(tracker.sam, "segment", None)
    assert np.array_equal(list(tracker.track(video, target).masks), list(track.masks))


def test_the_object_is_found_again_after_a_cut_and_nothing_takes_its_place_where_it_is_gone(tracker, folder):
    first, other = StudioSwap(0, 3), StudioSwap(1, 3)
    shots = [*first.source, *other.source, *StudioSwap(2, 3).scene.film(first.old)]
    write_clip(shots, folder)
    track = tracker.track(Video(folder / "video.mp4"), Target(box=bounding_rect(shots[0].product)))
    assert track.boxes.appearances == [range(3), range(6, 9)]
    assert min(overlap(track.masks[index], shots[index].product) for index in (2, 6, 8)) > 0.8


def test_a_point_finds_the_whole_object(tracker, filmed):
    shots, video = filmed
    rows, columns = np.nonzero(shots[0].product)
    track = tracker.track(video, Target(point=(float(columns.mean()), float(rows.mean()))))
    assert overlap(track.masks[5], shots[5].product) > 0.85


def test_a_product_is_cut_out_of_a_photo_with_a_background(tracker):
    product = make_product(5, height=260)
    photo = Image.fromarray((255 * make_backdrop(3, 480, 400).clip(0, 1)).astype(np.uint8)).convert("RGBA")
    photo.alpha_composite(product, (150, 70))
    found, true = cut_out(photo, tracker.sam).image, product.crop(product.getbbox())
    assert found.size == pytest.approx(true.size, abs=8)
    assert overlap(*(np.asarray(image.resize((64, 64)))[..., 3] > 128 for image in (found, true))) > 0.93
