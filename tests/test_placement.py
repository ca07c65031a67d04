"""The product's pose, grip and size against the studio's truth, and the checks that judge them."""

import re
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from factories import as_arguments, write_photo, write_source
from hoi_core.errors import InputError
from hoi_core.layout.adjustment import Adjustment
from hoi_core.layout.geometry import BoxTrack, side
from hoi_core.layout.hole import Keep
from hoi_core.layout.placement import plan_swap
from hoi_core.layout.product import Product
from hoi_core.media.video import Video
from hoi_core.metrics.layout_checks import check_layout
from hoi_core.metrics.scores import scores_with
from hoi_core.studio.products import make_product
from hoi_core.studio.scene import FPS, Scene
from hoi_core.tracking.boxes import fit_boxes
from hoi_core.tracking.faces import REACH
from hoi_core.tracking.grip import with_grips
from hoi_core.tracking.motion import texture_motion
from hoi_jobs import api
from hoi_jobs.cli import main
from scenes import square_shot, write_masks, write_row, write_table
from support import recipe_of

FRAMES, SHAPE = 48, (240, 320)
OURS = recipe_of("small")
BY_OUTLINE = recipe_of("small", "placement={rigid: false, grip: false, avoid_mouth: false}")
CAN, POLE = (Product(Image.new("RGBA", size, "red")) for size in ((55, 100), (10, 100)))


@dataclass(frozen=True)
class Filmed:
    scene: Scene
    old: Product
    masks: list
    hands: list
    rigid: BoxTrack
    outline: BoxTrack
    faces: np.ndarray

    def layout(self, product=CAN, recipe=OURS, track=None, **adjustment):
        track = track or (self.rigid if recipe.placement.rigid else self.outline)
        keep = Keep(self.faces)
        return plan_swap(track, product, SHAPE, recipe, Adjustment(**adjustment), keep, self.masks, self.hands), track

    def flags(self, *arguments, **named):
        peaks = check_layout(*self.layout(*arguments, **named), range(FRAMES), FPS)
        return [flag for name, peak in peaks.items() for flag in scores_with(name, peak.value).flags]


@cache
def filmed(seed, turn, hands, aspect=None):
    scene, photo = Scene(seed, FRAMES, *SHAPE[::-1], hands, turn), make_product(seed)
    old = Product(photo.resize((round(200 * aspect), 200)) if aspect else photo)
    film = list(scene.film(old))
    masks, hand_masks = [one.product for one in film], [one.hand for one in film]
    motion = texture_motion((one.frame for one in film), masks)
    hand_sides = np.where(np.arange(FRAMES) % 8, np.nan, 13 * scene.pixels_per_cm * scene.nearness)
    rigid, outline = (
        with_grips(replace(fit_boxes(masks, FPS, (), moves), hand_sides=hand_sides), masks, hand_masks, FPS)
        for moves in (motion, None)
    )
    # As a detector's box around the face would be widened.
    middles, sizes = (scene.faces[:, :2] + scene.faces[:, 2:]) / 2, scene.faces[:, 2:] - scene.faces[:, :2]
    faces = np.tile(middles, 2) + REACH * np.sqrt(sizes.prod(axis=1, keepdims=True))
    return Filmed(scene, old, masks, hand_masks, rigid, outline, faces[:, None])


def size_spread(boxes, scene):
    at_one_distance = side(boxes) / scene.nearness
    return at_one_distance.max() / at_one_distance.min()


@pytest.mark.parametrize(("seed", "turn", "hands"), [(0, 0, 1), (7, 80, 1), (8, -75, 2), (1, 0, 1)])
def test_the_product_has_the_objects_roll_and_distance_and_raises_no_flag(seed, turn, hands):
    film = filmed(seed, turn, hands)
    boxes = film.layout()[0].boxes
    assert size_spread(boxes, film.scene) < 1.15
    assert np.degrees(np.abs(boxes[:, 4] - film.scene.roll)).max() < 15
    assert film.flags() == []


def test_following_the_outline_of_an_object_that_turns_in_depth_is_flagged():
    film = filmed(7, 80, 1)
    assert size_spread(film.layout(recipe=BY_OUTLINE)[0].boxes, film.scene) > 1.25
    assert "size" in film.flags(recipe=BY_OUTLINE)


def test_a_small_product_stays_in_the_hand_that_held_the_end_of_a_long_object():
    film = filmed(2, 0, 2, aspect=4)
    assert film.flags(height_cm=9) == []
    assert film.flags(recipe=BY_OUTLINE, height_cm=9) == ["not_held"]


@pytest.mark.parametrize("height_cm", [5, 12, 30])
def test_a_real_height_goes_by_the_object_else_the_face_else_the_hand(height_cm):
    film = filmed(0, 0, 1)
    by_face = height_cm * film.scene.pixels_per_cm
    assert np.median(film.layout(height_cm=height_cm)[0].boxes[:, 3]) == pytest.approx(by_face, rel=0.2)
    faceless = replace(film, faces=film.faces[:, :0])
    by_hand = by_face * film.scene.nearness
    assert faceless.layout(height_cm=height_cm)[0].boxes[:, 3] == pytest.approx(by_hand, rel=0.25)
    by_object = film.scene.boxes(film.old)[:, 3] * height_cm / 20
    assert film.layout(height_cm=height_cm, object_height_cm=20)[0].boxes[:, 3] == pytest.approx(by_object, rel=0.12)
    with pytest.raises(InputError, match="object_height_cm"):
        faceless.layout(track=replace(film.rigid, hand_sides=None), height_cm=height_cm)


def test_an_appearance_without_a_ruler_goes_by_the_others():
    film = filmed(0, 0, 1)
    track, faces = replace(film.rigid, cuts=[40], hand_sides=None), film.faces.copy()
    faces[40:] = np.nan
    heights = replace(film, faces=faces).layout(track=track, height_cm=12)[0].boxes[:, 3]
    assert heights[40] == pytest.approx(heights[39], rel=0.03)


def test_a_tall_product_stays_off_the_mouth_at_one_size_unless_it_is_shifted_there():
    film = filmed(0, 0, 1)
    assert film.flags(POLE) == []
    assert size_spread(film.layout(POLE)[0].boxes, film.scene) < 1.15
    layout, _ = film.layout()
    towards_the_mouth = np.median((layout.mouths[:, :2] - layout.boxes[:, :2]) / layout.boxes[:, 2:4], axis=0)
    assert "mouth" in film.flags(shift=tuple(towards_the_mouth))


def test_a_product_that_would_reach_the_mouth_gives_way():
    film = filmed(0, 0, 1)
    x, y = np.median(film.rigid.smoothed[:, :2], axis=0)
    chin = y - 0.55 * np.median(film.rigid.smoothed[:, 3])
    close = replace(film, faces=np.tile([x - 45, chin - 100, x + 45, chin], (FRAMES, 1, 1)))
    assert "mouth" in close.flags(POLE, recipe_of("small", "placement.avoid_mouth=false"), rotate=0)
    assert close.flags(POLE) == []


def test_a_product_behind_the_hand_or_outside_the_frame_is_hidden():
    film = filmed(0, 0, 1)
    assert "hidden" in film.flags(shift=(0, 2.5))
    assert "hidden" in film.flags(height_cm=2)


def test_an_object_that_no_hand_touches_is_flagged():
    film = filmed(0, 0, 1)
    assert film.flags(track=replace(film.rigid, grips=np.full((FRAMES, 3), np.nan))) == ["not_held"]


def test_shift_moves_the_product_by_shares_of_its_own_sides(folder):
    def centre(*flags):
        words = [*as_arguments(source), write_photo(folder / "tea.png"), "--model", "draft", "--out", folder / "o.mp4"]
        assert main(["reenact", *map(str, words), *flags]) == 0
        frame = next(Video(folder / "o.mp4").frames()).astype(int)
        rows, columns = np.nonzero(np.abs(frame - (0, 200, 0)).max(axis=-1) < 40)
        return np.array([columns.mean(), rows.mean()]), np.ptp(rows) + 1

    source = write_source(folder, "clip", 4)
    sized = ("--height-cm", "20", "--object-height-cm", "16")
    (before, height), (after, _) = centre(*sized), centre(*sized, "--shift", "-0.5,0.25")
    assert height == pytest.approx(20, abs=2)
    assert after - before == pytest.approx((-5, 5), abs=1)


@pytest.mark.usefixtures("in_this_process")
def test_a_catalog_names_the_worst_moment_and_reenact_warns_of_it(folder, caplog):
    frames, masks = square_shot(0, 40)
    hands = np.roll(masks, 16, axis=2)
    hands[28:34] = True  # they close over it
    row = write_row(folder, "clip", frames, masks)
    write_masks(folder / "clip.fingers.mkv", hands & ~masks)
    photo = write_photo(folder / "tea.png", size=(20, 20))
    (folder / "products.csv").write_text('id,image,shift\ntea,tea.png,"0,0.8"')
    draft = {"model": "draft", "overrides": ["judges.dinov2=null"]}
    api.catalog(write_table(folder / "videos.csv", [row]), folder / "products.csv", **draft, out=folder / "out")
    (result,) = pq.read_table(folder / "out" / "results.parquet").to_pylist()
    assert "hidden" in result["flags"]
    assert 28 <= round(25 * result["worst_at"]) < 34
    swap = {"mask": row.mask, "fingers": row.fingers, "shift": (0, 0.8)}
    api.reenact(row.video, photo, **swap, **draft, out=folder / "one.mp4")
    assert re.search(r"at 1\.[123] s the product is mostly hidden", caplog.text)
