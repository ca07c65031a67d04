"""Properties of holes, placement, views and paste-back, over random boxes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hoi_core.layout.adjustment import Adjustment
from hoi_core.layout.hole import anchor_colour, paste_back
from hoi_core.layout.placement import plan_swap
from hoi_core.layout.product import Product
from hoi_core.layout.view import View, chain_windows, keyframe_view, plan_views
from hoi_core.recipe import Views
from hoi_core.tracking.boxes import fit_boxes
from support import box_mask, recipe_of

SHAPE = (150, 200)
WHOLE = View.native(0, 0, 200, 150)
OURS = recipe_of("small")
UNION = recipe_of("small", "hole.kind=union")
PAPERS = recipe_of("small", "hole.kind=paper", "placement={turn: false, size: hole}")

boxes = st.tuples(st.floats(5, 195), st.floats(5, 145), st.floats(6, 90), st.floats(6, 90), st.floats(-4, 4))
products = st.builds(
    lambda width, height: Product(Image.new("RGBA", (width, height), "red")), st.integers(12, 99), st.integers(12, 99)
)
recipes = st.sampled_from([OURS, UNION, PAPERS])


def layout_of(masks, product, recipe, **placement):
    track = fit_boxes(masks, fps=30)
    return plan_swap(track, product, SHAPE, recipe, Adjustment(**placement))


@given(st.lists(boxes, min_size=1, max_size=5), products, recipes, st.floats(0.3, 2), st.floats(-180, 180))
def test_the_hole_has_weight_one_on_the_old_object_and_the_product(old, product, recipe, scale, rotate):
    masks = [box_mask(box, SHAPE) for box in old]
    layout = layout_of(masks, product, recipe, scale=scale, rotate=rotate)
    for frame, mask in enumerate(masks):
        weights = layout.holes.weights(frame, WHOLE)
        assert (weights[mask] == 1).all()
        assert (weights[layout.product.draw(layout.boxes[frame], WHOLE)[..., 3] > 0] == 1).all()


@given(boxes, products, st.floats(-180, 180))
def test_the_papers_ellipse_has_the_products_aspect_ratio(box, product, rotate):
    ((ellipse,),) = layout_of([box_mask(box, SHAPE)], product, PAPERS, rotate=rotate).holes.ellipses
    assert ellipse[2] / ellipse[3] == pytest.approx(product.aspect)


@given(boxes, products, st.floats(0.3, 2))
def test_the_product_keeps_its_shape_and_takes_the_old_area(box, product, scale):
    track = fit_boxes([box_mask(box, SHAPE)], fps=30)
    (placed,) = plan_swap(track, product, SHAPE, OURS, Adjustment(scale=scale)).boxes
    assert placed[2] / placed[3] == pytest.approx(product.aspect)
    assert placed[2] * placed[3] == pytest.approx(track.smoothed[0, 2] * track.smoothed[0, 3] * scale**2)


@given(st.floats(20, 60), st.floats(20, 90), st.integers(40, 120), st.sampled_from([-1, 1]), st.floats(-0.5, 0.5))
def test_a_full_turn_never_flips_the_product(width, height, frames, direction, start):
    angles = start + direction * np.linspace(0, 2 * np.pi, frames)
    masks = [box_mask((100, 75, width, height, angle), SHAPE) for angle in angles]
    placed = layout_of(masks, Product(Image.new("RGBA", (20, 50), "red")), OURS).boxes
    assert np.degrees(np.abs(placed[:, 4] - angles)).max() < 15  # a flip would be 90 or 180


@given(boxes, products, recipes, st.integers(0, 99))
def test_pixels_outside_the_hole_equal_the_source(box, product, recipe, seed):
    holes, rng = layout_of([box_mask(box, SHAPE)], product, recipe).holes, np.random.default_rng(seed)
    (view,) = plan_views(holes.bounds, [range(1)], SHAPE, recipe.views)
    source = rng.integers(0, 100, (*SHAPE, 3), np.uint8)
    result = paste_back(source, np.full((*view.size[::-1], 3), 255, np.uint8), view, holes, 0)
    weights = holes.weights(0, WHOLE)
    assert np.array_equal(result[weights == 0], source[weights == 0])
    assert (result[weights == 1] == 255).all()


@given(st.lists(boxes, min_size=1, max_size=12), products, st.booleans(), st.booleans())
def test_views_hold_their_holes_and_never_enlarge(old, product, crop, own_scale):
    holes = layout_of([box_mask(box, SHAPE) for box in old], product, OURS).holes
    settings = Views(window=5, buckets=[(32, 32), (48, 96), (96, 64)], crop=crop, own_scale=own_scale)
    windows = chain_windows(range(len(old)), 5)
    views = plan_views(holes.bounds, windows, SHAPE, settings)
    for window, view in zip(windows, views, strict=True):
        assert view.size in settings.buckets
        assert own_scale or view.pixel == pytest.approx(views[0].pixel, abs=1 / 32)
        assert view.pixel.min() >= 1
        for frame in window:
            outside = holes.weights(frame, WHOLE)
            outside[view.within(SHAPE).slices] = 0
            assert not outside.any()


@given(st.integers(0, 9), st.integers(1, 60), st.sampled_from([5, 9, 17]))
def test_windows_cover_every_frame_and_share_one(start, count, length):
    windows = chain_windows(range(start, start + count), length)
    assert [start, *(frame for window in windows for frame in window[1:])] == list(range(start, start + count))
    assert all(len(window) == length for window in windows[:-1])


def test_our_holes_are_far_smaller_when_a_wide_object_becomes_a_tall_one():
    umbrella, can = [box_mask((100, 75, 80, 16, 0), SHAPE)], Product(Image.new("RGBA", (20, 50), "red"))
    close, union, papers = (
        layout_of(umbrella, can, one).holes.weights(0, WHOLE).mean() for one in (OURS, UNION, PAPERS)
    )
    assert close < 0.8 * union
    assert union < papers / 3


def test_a_turned_product_has_its_top_where_its_box_does():
    image = Image.new("RGBA", (20, 40), "blue")
    image.paste("red", (0, 0, 20, 20))
    drawn = Product(image).draw(np.array([100, 75, 20, 40, np.pi / 2]), WHOLE)  # clockwise, so the top points right
    assert drawn[75, 112].tolist() == [1, 0, 0, 1]
    assert drawn[75, 88].tolist() == [0, 0, 1, 1]


def test_the_colour_anchor_removes_a_cast_but_not_the_product():
    sources = np.full((2, 10, 10, 3), 100, np.uint8)
    weights = np.zeros((2, 10, 10))
    weights[:, :5] = 1
    wanted = np.where(weights[..., None] > 0, 200, sources).astype(np.uint8)
    assert np.array_equal(anchor_colour(wanted + np.uint8([9, 0, 4]), sources, weights), wanted)


def test_one_wide_gesture_shrinks_only_its_own_window_and_a_view_stays_in_the_frame_if_it_can():
    bounds = np.tile([100.0, 300, 300, 450], (13, 1))
    bounds[6] = 0, 0, 576, 1024
    settings = Views(window=5, buckets=[(640, 480), (480, 640)])
    views = plan_views(bounds, chain_windows(range(13), 5), (1024, 576), settings)
    assert [float(view.pixel.max()) for view in views] == pytest.approx([1, 1.6, 1])
    assert views[0].size == (480, 640)


@given(boxes)
def test_a_key_frames_view_holds_its_hole_at_full_size(box):
    holes = layout_of([box_mask(box, SHAPE)], Product(Image.new("RGBA", (9, 9), "red")), OURS).holes
    view, outside = keyframe_view(holes.bounds[0], SHAPE, 768), holes.weights(0, WHOLE).copy()
    outside[view.within(SHAPE).slices] = 0
    assert view.size == (768, 768) and not outside.any()
