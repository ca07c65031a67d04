"""The studio's truth agrees with its pixels."""

import cv2
import numpy as np
import pytest
from PIL import Image

from hoi_core.layout.geometry import rotate_points, side
from hoi_core.layout.product import Product
from hoi_core.media.morphology import dilate
from hoi_core.studio.products import make_plush
from hoi_core.studio.scene import SIDE_CM, Scene
from support import box_mask

WIDE, TALL = (Product(Image.new("RGBA", size, "green")) for size in ((90, 70), (30, 80)))


def test_every_product_has_the_same_area_and_its_grip_at_the_same_place_in_its_box():
    scene = Scene(1, 9, 160, 120)
    for product in (WIDE, TALL):
        boxes = scene.boxes(product)
        assert side(boxes) == pytest.approx(SIDE_CM * scene.pixels_per_cm * scene.nearness)
        assert np.allclose(rotate_points(scene.grips - boxes[:, :2], -scene.roll) / boxes[:, 2:4], scene.grip_in_box)


def test_a_turn_in_depth_narrows_what_is_seen_and_not_the_rigid_box():
    scene = Scene(2, 36, 160, 120, turn=80)
    *_, last = scene.film(WIDE)
    outline, box = scene.outlines(WIDE)[-1], scene.boxes(WIDE)[-1]
    assert outline[2] < 0.6 * box[2]
    assert box[2] / box[3] == pytest.approx(WIDE.aspect)
    filled = box_mask(outline, (120, 160))
    assert not (last.product & ~dilate(filled, 1.5)).any()
    assert not (dilate(filled, -1.5) & ~last.product & ~last.hand).any()


@pytest.mark.parametrize(("seed", "hands"), [(0, 1), (1, 1), (2, 1), (3, 2)])
def test_two_hands_show_and_the_grip_is_where_they_touch_the_product(seed, hands):
    scene = Scene(seed, 1, 256, 192, hands=hands)
    (filmed,), box = scene.film(WIDE), scene.boxes(WIDE)[0]
    rows, columns = np.nonzero(filmed.fingers & box_mask(box, (192, 256)))
    assert np.hypot(*(scene.grips[0] - (columns.mean(), rows.mean()))) < 0.2 * side(box)
    assert cv2.connectedComponents(filmed.hand.astype(np.uint8))[0] > 2
    assert not (filmed.hand & filmed.product).any()


def test_the_mouth_is_in_the_face_and_talks():
    scene = Scene(0, 9, 256, 192)
    assert (scene.faces[:, :2] < scene.mouths[:, :2]).all() and (scene.mouths[:, 2:] < scene.faces[:, 2:]).all()
    assert scene.faces[:, 3] - scene.faces[:, 1] == pytest.approx(18 * scene.pixels_per_cm)
    mouths = zip(scene.film(WIDE), scene.mouths.astype(int), strict=True)
    assert np.ptp([filmed.frame[y0:y1, x0:x1].mean() for filmed, (x0, y0, x1, y1) in mouths]) > 10


def test_a_plush_toy_has_a_soft_edge_and_does_not_fill_its_box():
    alpha = np.asarray(Product(make_plush(0)).image)[..., 3]
    assert np.mean((alpha > 20) & (alpha < 235)) > 0.05
    assert np.mean(alpha > 128) < 0.75
