"""Each check passes the true video, and flags the damage that it is for."""

import numpy as np
import pytest

from hoi_core.metrics.checks import Checker
from hoi_core.studio.scene import FPS
from hoi_core.studio.swaps import StudioSwap
from hoi_core.tracking.boxes import fit_boxes
from shop import RECIPE


@pytest.fixture(scope="module", params=[0, 1, 4])
def swap(request):
    return StudioSwap(request.param, 9)


def scores_of(swap, frames):
    masks = [shot.product for shot in swap.source]
    checker = Checker(swap.layout(RECIPE), fit_boxes(masks, FPS).cover, masks)
    for index, (shot, frame) in enumerate(zip(swap.source, frames, strict=True)):
        checker.see(index, shot.frame, frame)
    return checker.scores


def test_the_true_video_passes(swap):
    assert scores_of(swap, [shot.frame for shot in swap.truth]).flags == []


def test_another_product_is_flagged(swap):
    assert "product" in scores_of(swap, [shot.frame for shot in swap.scene.film(swap.other)]).flags


def test_an_old_object_that_shows_beside_the_product_is_flagged(swap):
    frames = [
        np.where((old.product & ~new.product)[..., None], old.frame, new.frame)
        for old, new in zip(swap.source, swap.truth, strict=True)
    ]
    assert scores_of(swap, frames).flags == ["leftover"]


def test_flicker_is_flagged(swap):
    frames = [
        np.where(shot.product[..., None], shot.frame * (1 - 0.25 * (index % 2)), shot.frame).astype(np.uint8)
        for index, shot in enumerate(swap.truth)
    ]
    assert "flicker" in scores_of(swap, frames).flags
