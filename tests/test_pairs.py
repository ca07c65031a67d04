"""A training pair closes each way of rebuilding a clip without learning to swap."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from hoi_core.dataset.pairs import TrainingClip, draw_pairs, encode_pair
from hoi_core.layout.view import View
from hoi_core.models.conditioning import Conditioner
from hoi_core.recipe import STAGES
from hoi_core.tracking.boxes import fit_boxes
from hoi_core.tracking.cutout import cut_reference, least_occluded_frame
from scenes import square_shot
from support import QUICK, recipe_of

RECIPE = recipe_of("small", *QUICK, "pairs={variants: 8, colour_jitter: 0.1, scale_jitter: 0.08, angle_jitter: 6}")
SKIN = (255, 0, 255)


@pytest.fixture(scope="module")
def clip():
    """A finger hides a notch of the square on every frame, and much more of it on all but frames 2 and 12."""
    frames, masks = square_shot(0, 15, side=20, colour=(40, 160, 90))
    for index, (frame, mask) in enumerate(zip(frames, masks, strict=True)):
        left = np.flatnonzero(mask.any(axis=0))[0]
        finger = np.s_[24 : 27 if index in (2, 12) else 31, left : left + 9]
        frame[finger], mask[finger] = SKIN, False
    boxes = fit_boxes(masks, 25)

    def reference_for(window):
        index = least_occluded_frame(boxes, window)
        return cut_reference(frames[index], masks[index], boxes.smoothed[index])

    return TrainingClip((48, 64), boxes, None, lambda window: iter(frames[window]), reference_for)


def test_the_reference_is_the_clearest_frame_outside_the_window_with_its_gaps_filled(clip):
    assert [least_occluded_frame(clip.boxes, window) for window in (range(5), range(10, 15))] == [12, 2]
    assert (
        least_occluded_frame(replace(clip.boxes, cuts=[10]), range(10, 15)) == 12
    )  # after a cut it may be another product
    inside = np.asarray(clip.reference_for(range(5)).image)[3:-3, 3:-3].astype(int)
    assert np.abs(inside - (40, 160, 90, 255)).max() < 20


def test_a_hand_that_parts_the_object_leaves_no_waist():
    mask = np.zeros((60, 120), bool)
    mask[20:40, 10:50] = mask[20:40, 70:110] = True
    reference = cut_reference(np.zeros((60, 120, 3), np.uint8), mask, np.array([60, 30, 100, 20, 0]))
    assert np.asarray(reference.image)[2:-2, 2:-2, 3].min() == 255


def test_variants_differ_in_hole_colour_size_and_angle(clip):
    layouts = [draw.layout for draw in draw_pairs(clip, RECIPE, seed=0) if draw.frames.start == 0]
    assert len(layouts) == 8
    holes = [layout.holes.weights(0, View.native(0, 0, 64, 48)).sum() for layout in layouts]
    greens = [np.median(np.asarray(layout.product.image)[..., 1]) for layout in layouts]
    boxes = np.array([layout.boxes[0] for layout in layouts])
    assert np.ptp(holes) > 100
    assert np.ptp(greens) > 10
    assert np.ptp(boxes[:, 2]) > 1
    assert np.ptp(np.degrees(boxes[:, 4])) > 4


def test_the_key_frame_is_degraded_and_the_answer_is_not(clip):
    draw, pairs = next(draw_pairs(clip, RECIPE, seed=0)), []
    for blur in (0, 3):
        recipe = recipe_of("small", *QUICK, f"pairs.keyframe_blur={blur}")
        pairs.append(
            encode_pair(clip, draw, Conditioner(recipe, dict.fromkeys(STAGES), torch.device("cpu"))).tensors["video"]
        )
    assert torch.equal(pairs[0]["latents"], pairs[1]["latents"])
    assert not torch.allclose(pairs[0]["condition"][:, :, 0], pairs[1]["condition"][:, :, 0], atol=0.01)
