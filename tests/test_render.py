"""Both renderers, on studio swaps whose true result is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from hoi_core.layout.placement import plan_swap
from hoi_core.layout.product import Product
from hoi_core.layout.view import View, chain_windows, plan_views
from hoi_core.media.morphology import dilate
from hoi_core.metrics.pixels import psnr
from hoi_core.models.architecture import blank_prompts, config_of, transformer_class
from hoi_core.models.conditioning import Conditioner
from hoi_core.models.denoisers import make_denoiser
from hoi_core.recipe import STAGES, Paste
from hoi_core.render.dit import DitRenderer
from hoi_core.render.draft import DraftRenderer
from hoi_core.render.finish import finish
from hoi_core.render.swap import swap_frames
from hoi_core.studio.scene import FPS
from hoi_core.studio.swaps import StudioSwap
from hoi_core.tracking.boxes import fit_boxes
from support import QUICK, recipe_of

RECIPE = recipe_of("small", *QUICK)


@pytest.fixture(scope="module")
def dits():
    torch.manual_seed(0)
    denoisers = {}
    for stage in STAGES:
        config = config_of(stage, RECIPE)
        transformer, prompts = transformer_class(stage)(**config), blank_prompts(stage, RECIPE, config)
        denoisers[stage] = make_denoiser(stage, RECIPE, transformer, prompts, torch.float32)
    return DitRenderer(Conditioner(RECIPE, dict.fromkeys(STAGES), torch.device("cpu")), denoisers, seed=0)


def draft_for(shots):
    masks = [shot.product for shot in shots]
    return DraftRenderer(masks, [shot.fingers for shot in shots], fit_boxes(masks, FPS), RECIPE.hole)


def calls_of(dits, monkeypatch):
    """Fills up with the stage and first frame of every generation."""
    calls, pose = [], dits.pose
    monkeypatch.setattr(
        dits, "pose", lambda step, *rest: calls.append((step.stage, step.frames[0])) or pose(step, *rest)
    )
    return calls


@pytest.mark.parametrize("frames", [1, 2, 4, 5, 6, 9, 10])
def test_each_frame_comes_once_and_changes_only_in_its_hole(dits, frames):
    swap = StudioSwap(0, frames, 160, 120)
    layout, source = swap.layout(RECIPE), np.stack([shot.frame for shot in swap.source])
    for renderer in (dits, draft_for(swap.source)):
        changed = (swap.render(layout, renderer) != source).any(axis=-1)
        assert not changed[swap.holes(layout) == 0].any()
        assert changed.any(axis=(1, 2)).all()


def test_frames_without_the_object_pass_and_its_return_gets_a_new_key_frame(dits, monkeypatch):
    swap, calls = StudioSwap(0, 14, 160, 120), calls_of(dits, monkeypatch)
    absent = [0, 8, 9, 13]
    boxes = fit_boxes((shot.product & (frame not in absent) for frame, shot in enumerate(swap.source)), FPS)
    result = swap.render(plan_swap(boxes, swap.product, (120, 160), RECIPE), dits)
    assert [frame for frame, shot in enumerate(swap.source) if np.array_equal(shot.frame, result[frame])] == absent
    assert calls == [("keyframe", 1), ("video", 1), ("video", 5), ("keyframe", 10), ("video", 10)]


def test_a_cut_gets_a_new_key_frame_and_boxes_of_its_own(dits, monkeypatch):
    swap, calls = StudioSwap(0, 8, 160, 120), calls_of(dits, monkeypatch)
    masks = [np.roll(shot.product, 30 * (frame >= 3), axis=1) for frame, shot in enumerate(swap.source)]
    boxes = fit_boxes(masks, FPS, cuts=[3])
    assert np.allclose(boxes.smoothed[3:], fit_boxes(masks[3:], FPS).smoothed)
    swap.render(plan_swap(boxes, swap.product, (120, 160), RECIPE), dits)
    assert calls == [("keyframe", 0), ("video", 0), ("keyframe", 3), ("video", 3)]


def test_each_window_opens_with_the_last_finished_frame(dits, monkeypatch):
    swap, openers, video = StudioSwap(0, 9, 160, 120), [], dits.conditioner.video
    monkeypatch.setattr(dits.conditioner, "video", lambda window, key: openers.append(key) or video(window, key))
    layout = swap.layout(RECIPE)
    result = swap.render(layout, dits)
    windows = chain_windows(range(9), 5)
    views = plan_views(layout.holes.bounds, windows, (120, 160), RECIPE.views)
    for window, view, opener in zip(windows, views, openers, strict=True):
        assert np.array_equal(opener, view.crop(result[window.start]))


@pytest.mark.parametrize(("frames", "starts"), [(1, [0]), (5, [0]), (6, [0, 4])])
def test_without_the_key_frame_stage_the_video_dit_makes_frame_zero(dits, monkeypatch, frames, starts):
    monkeypatch.setattr(dits.conditioner, "recipe", recipe_of("small", *QUICK, "use_keyframe=false"))
    swap, calls = StudioSwap(0, frames, 160, 120), calls_of(dits, monkeypatch)
    result = swap.render(swap.layout(RECIPE), dits)
    assert calls == [("video", start) for start in starts]
    assert not any(np.array_equal(frame, shot.frame) for frame, shot in zip(result, swap.source, strict=True))


@pytest.mark.parametrize("number", range(3))
def test_finishing_restores_the_label_and_the_wall_but_neither_covers_fingers_nor_brings_back_the_old_object(number):
    swap = StudioSwap(number, 1)
    (source,), (truth,) = swap.source, swap.truth
    layout = replace(swap.layout(RECIPE), boxes=swap.scene.boxes(swap.product))
    view = View(0, 0, 384, 288, (128, 96))
    plain, fine = (
        finish(source.frame, view.crop(truth.frame), view, layout, 0, way) for way in (Paste(), RECIPE.paste)
    )

    def gain(where):
        return psnr(fine, truth.frame, where) - psnr(plain, truth.frame, where)

    hole = swap.holes(layout)[0]
    assert gain(dilate(truth.product, -4)) > 3
    assert gain((hole > 0.5) & ~dilate(truth.product | source.product | truth.hand | source.hand, 4)) > 0
    assert psnr(fine, truth.frame, dilate(truth.fingers & truth.hand & source.fingers, -3)) > 22
    assert psnr(fine, truth.frame, dilate(source.product & ~truth.product, -1) & ~truth.hand) > 25
    assert np.array_equal(fine[hole == 0], source.frame[hole == 0])


def test_the_seed_decides_the_result(dits):
    swap = StudioSwap(0, 5, 160, 120)
    first, again, other = (swap.render(swap.layout(RECIPE), replace(dits, seed=seed)) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("number", range(3))
def test_a_draft_leaves_nothing_of_the_old_object_and_keeps_the_fingers(number):
    swap, magenta = StudioSwap(number, 5), (255, 0, 255)
    shots = list(swap.scene.film(Product(Image.new("RGBA", (90, 60), magenta))))
    renderer = draft_for(shots)
    green = Product(Image.new("RGBA", (40, 90), (0, 255, 0)))
    layout = plan_swap(renderer.boxes, green, (288, 384), RECIPE)
    for shot, frame in zip(shots, swap_frames((shot.frame for shot in shots), layout, renderer), strict=True):
        assert np.abs(frame.astype(int) - magenta).sum(axis=-1).min() > 120
        assert psnr(frame, shot.frame, dilate(shot.fingers, -4)) > 40
        assert (frame == (0, 255, 0)).all(axis=-1).sum() > 0.4 * shot.product.sum()
