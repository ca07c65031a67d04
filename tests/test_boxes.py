"""Boxes stay steady where a mask's smallest rectangle would not."""

import numpy as np
import pytest

from hoi_core.layout.geometry import BoxTrack
from hoi_core.layout.product import Product
from hoi_core.studio.products import make_product
from hoi_core.studio.scene import FPS, Scene
from hoi_core.tracking.boxes import fit_boxes
from hoi_core.tracking.cutout import cut_reference, least_occluded_frame
from support import box_mask

SHAPE = (150, 200)
CAN = (100, 75, 30, 80, 0.2)


def test_a_ragged_disc_does_not_spin():
    rng, (y, x) = np.random.default_rng(0), np.indices(SHAPE)
    discs = [np.hypot(x - 60 - frame, y - 75) < 30 + rng.normal(0, 0.5, SHAPE) for frame in range(60)]
    assert np.degrees(np.abs(fit_boxes(discs, fps=30).smoothed[:, 4])).max() < 3


def test_a_handle_does_not_tilt_the_box():
    handle = box_mask((128, 55, 36, 36, 0.6), SHAPE) & ~box_mask((128, 55, 26, 26, 0.6), SHAPE)
    mug = box_mask((90, 75, 56, 64, 0), SHAPE) | handle
    assert abs(np.degrees(fit_boxes([mug] * 20, fps=30).smoothed[0, 4])) < 3


def test_a_passing_hand_neither_shrinks_nor_moves_the_box():
    masks = [box_mask(CAN, SHAPE) for _ in range(60)]
    for mask in masks[25:35]:
        mask[80:] = False
    smoothed = fit_boxes(masks, fps=30).smoothed
    assert np.abs(smoothed[:, :4] - smoothed[0, :4]).max() < 4
    assert np.degrees(np.abs(smoothed[:, 4] - CAN[4])).max() < 3


def test_the_box_follows_an_object_that_comes_closer():
    heights = np.linspace(40, 110, 60)
    smoothed = fit_boxes([box_mask((100, 75, height / 2, height, 0), SHAPE) for height in heights], fps=30).smoothed
    assert smoothed[:, 3] == pytest.approx(heights, rel=0.12)


def test_an_object_hidden_for_a_moment_comes_back_turned_as_it_was():
    angles = np.linspace(0, 2, 60)
    masks = [box_mask((*CAN[:4], angle), SHAPE) & (not 40 <= frame < 44) for frame, angle in enumerate(angles)]
    track = fit_boxes(masks, fps=30)
    assert np.flatnonzero(~track.present).tolist() == [40, 41, 42, 43]
    assert track.smoothed[44:, 4] == pytest.approx(angles[44:], abs=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_studio_boxes_are_found_again_under_the_fingers(seed):
    scene, product = Scene(seed, 30, 256, 192), Product(make_product(seed))
    smoothed, true = fit_boxes((shot.product for shot in scene.film(product)), FPS).smoothed, scene.boxes(product)
    assert np.abs(smoothed[:, :4] - true[:, :4]).mean() < 4
    assert np.degrees(np.abs(smoothed[:, 4] - true[:, 4])).mean() < 6


def test_the_reference_comes_from_outside_the_window_unless_that_hides_the_object():
    def clearest(*visibility, cuts=()):
        return least_occluded_frame(BoxTrack(np.ones((4, 5)), np.ones((4, 5)), np.array(visibility), cuts), range(1, 3))

    assert clearest(0.8, 1, 1, 0.9) == 3
    assert clearest(0.2, 1, 0.9, 0.3) == 1
    assert clearest(0.8, 1, 1, 0.9, cuts=[3]) == 0


def test_the_reference_is_upright_and_has_no_finger_shaped_gap():
    mask, frame = box_mask(CAN, SHAPE), np.zeros((*SHAPE, 3), np.uint8)
    mask[70:80, 100:] = False
    frame[mask] = (0, 200, 0)
    reference = cut_reference(frame, mask, np.array(CAN))
    pixels = np.asarray(reference.image)
    assert reference.aspect == pytest.approx(30 / 80, abs=0.04)
    assert (pixels[3:-3, 3:-3, 3] == 255).all()
    assert pixels[3:-3, 3:-3, 1].min() > 170
