"""A close hole keeps the hands, hides all of the old object, and tells nothing of a training pair's answer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from hoi_core.dataset.pairs import TrainingClip, draw_pairs
from hoi_core.layout.geometry import BoxTrack
from hoi_core.layout.hole import Keep
from hoi_core.layout.product import Product
from hoi_core.layout.view import View
from hoi_core.media.morphology import convex_hull, dilate
from hoi_core.models.conditioning import Conditioner, Window, to_frames
from hoi_core.recipe import Recipe
from hoi_core.studio.swaps import StudioSwap, inputs_of
from hoi_jobs.resolve import open_recipe
from support import recipe_of

RECIPE = recipe_of("small")
JITTERED = recipe_of("small", "views.window=5", "pairs={variants: 12, scale_jitter: 0.08, angle_jitter: 6}")
WHOLE = View.native(0, 0, 200, 200)
Y, X = np.mgrid[:200, :200] - 99.5
SILHOUETTES = {  # in one box of 60x80
    "carton": (np.abs(X) < 30) & (np.abs(Y) < 40),
    "egg": np.hypot(X / 30, Y / 40) < 1,
    "diamond": np.abs(X / 30) + np.abs(Y / 40) < 1,
}
PALM, FINGER = (X > 0) & (X < 70) & (np.abs(Y) < 36), (X < -8) & (X > -70) & (np.abs(Y) < 7)  # behind it; in front


def pairs_of(silhouette, recipe=JITTERED):
    """The first frame's hole and layout in each training pair of a still clip."""
    boxes = np.tile([100.0, 100, 60, 80, 0], (5, 1))
    keep = Keep(np.zeros((5, 0, 4)), hands=[FINGER | PALM & ~silhouette] * 5, held=[silhouette & ~FINGER] * 5)
    photo = Product(Image.new("RGBA", (60, 80), "red"))
    clip = TrainingClip((200, 200), BoxTrack(boxes, boxes, np.ones(5), ()), keep, None, lambda _: photo)
    return [(draw.layout.holes.weights(0, WHOLE), draw.layout) for draw in draw_pairs(clip, recipe, seed=0)]


@pytest.mark.parametrize("name", ["egg", "diamond"])
def test_answers_of_other_shapes_get_the_same_hole_though_the_palm_behind_them_traces_their_outline(name):
    traced = PALM & SILHOUETTES["carton"] & ~SILHOUETTES[name]
    assert traced.sum() > 300
    for (hole, _), (cartons, _) in zip(pairs_of(SILHOUETTES[name]), pairs_of(SILHOUETTES["carton"]), strict=True):
        assert (hole[traced] == 1).all()
        assert np.abs(hole - cartons).sum() < 0.02 * traced.sum()


@pytest.mark.parametrize("name", SILHOUETTES)
def test_a_training_hole_covers_the_answer_and_keeps_the_finger_in_front_of_it(name):
    for hole, _ in pairs_of(SILHOUETTES[name]):
        assert (hole[dilate(SILHOUETTES[name] & ~FINGER, 1)] == 1).all()
        assert not hole[dilate(FINGER, -2)].any()


def test_a_training_hole_follows_the_jittered_reference_and_a_decoy_not_the_answers_box():
    layouts = [layout for _, layout in pairs_of(SILHOUETTES["egg"])]
    decoys, around = np.stack([layout.holes.objects[0] for layout in layouts], axis=1)
    assert around[:, 4] == pytest.approx([layout.boxes[0, 4] for layout in layouts])
    assert np.degrees(np.ptp(around[:, 4])) > 6
    assert np.ptp(decoys[:, :2], axis=0).min() > 10
    assert np.ptp(np.log(decoys[:, 2] * decoys[:, 3])) > 0.5


def test_without_keep_hands_the_finger_is_regenerated():
    recipe = recipe_of("small", "views.window=5", "hole.keep_hands=false")
    for hole, _ in pairs_of(SILHOUETTES["egg"], recipe):
        assert (hole[SILHOUETTES["egg"]] == 1).all()


@pytest.mark.parametrize("size", [(384, 288), (128, 96)])
@pytest.mark.parametrize("number", range(4))
def test_the_dits_see_the_fingers_and_nothing_of_the_old_object(number, size):
    swap, view, seen = StudioSwap(number, 1), View(0, 0, 384, 288, size), []
    layout = swap.inputs(RECIPE).layout
    for colour in ("magenta", "lime"):
        painted = Image.new("RGBA", swap.old.image.size, colour)
        painted.putalpha(swap.old.image.getchannel("A"))
        (shot,) = swap.scene.film(Product(painted))
        window = Window.from_crops(view.crop(shot.frame)[None], [0], layout, view, RECIPE.hole)
        seen.append(to_frames(window.masked).astype(int))
    tint = np.abs(seen[0] - seen[1]).max(axis=-1) / 255  # some shines through slits between fingers that no mask has
    assert tint.max() < 0.25
    assert (tint > 0.05).sum() < 0.003 * shot.product.sum() / view.pixel.prod()
    fingers = dilate(shot.fingers, -3) & convex_hull(shot.product)
    assert (layout.holes.weights(0, swap.scene.view)[fingers] == 0).mean() > 0.9


def test_the_condition_has_a_finger_on_the_product_and_no_skin_in_the_fill():
    swap, skin, wall = StudioSwap(0, 1, 192, 144), (250, 200, 150), (0, 0, 90)
    (shot,), view = swap.source, swap.scene.view
    frame = np.where(shot.hand[..., None], np.uint8(skin), np.uint8(wall))
    layout = inputs_of([replace(shot, frame=frame)], Product(Image.new("RGBA", (40, 40), "lime")), RECIPE).layout
    window = Window.from_crops(frame[None], [0], layout, view, RECIPE.hole)
    hole = window.hole[0, 0, 0].numpy()
    assert np.abs(to_frames(window.fill)[0, hole > 0].astype(int) - wall).max() <= 3

    lossless = recipe_of("small", "video.codec.channels=192")
    conditioner = Conditioner(lossless, {"video": None}, torch.device("cpu"))
    (told,) = to_frames(conditioner.autoencoders["video"].decode(conditioner.video(window, None)["condition"]))
    on_product = layout.product.draw(layout.boxes[0], view)[..., 3] > 0.99
    assert (on_product & (hole == 0)).sum() > 20
    assert np.abs(told[on_product & (hole == 0)].astype(int) - skin).max() <= 1
    assert np.abs(told[on_product & (hole == 1)].astype(int) - (0, 255, 0)).max() <= 3


def test_it_needs_the_hands_and_what_was_stored_before_it_keeps_the_union():
    assert recipe_of("small", "placement={rigid: false, grip: false}").uses_hands
    assert not recipe_of("paper").uses_hands
    earlier = open_recipe("small", stored={"seed": 0})
    assert earlier.hole.kind == Recipe.from_stored(earlier.dump()).hole.kind == "union"
    assert not earlier.uses_hands
    assert Recipe.from_stored(RECIPE.dump()) == RECIPE
