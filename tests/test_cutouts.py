"""Cutting out product photos: pack shots, and those with transparency or a mask as background removers leave them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps
from skimage import data

from hoi_core.errors import InputError
from hoi_core.layout.product import Product
from hoi_core.media.morphology import dilate, fill_holes
from hoi_core.recipe import Tracking
from hoi_core.studio.products import make_product
from hoi_core.tables.rows import ProductRow
from hoi_core.tracking.backdrop import fit_backdrop
from hoi_core.tracking.cutout import cut_out, given_outline
from hoi_core.tracking.gaps import foreign_gaps
from hoi_core.tracking.packshot import matte, separate
from hoi_core.tracking.sam import Sam, bounding_rect
from packshots import basket, carton, headphones, mug, pack_shot, white_sticker

ROW, CAN = ProductRow(id="", image="a.png"), (120, 90, 180, 210)


def cut_out_with(colour=None, place=None):
    photo = Image.new("RGBA", (300, 300))
    if colour:
        photo.paste(colour, place)
    photo.paste("red", CAN)
    return photo


@pytest.mark.parametrize(
    ("colour", "place"),
    [
        ((200, 200, 200, 255), (5, 5, 8, 8)),
        ((200, 200, 200, 255), (250, 280, 285, 295)),
        ((200, 200, 200, 50), (230, 20, 280, 60)),
        ((200, 200, 200, 45), (0, 0, 300, 300)),
        ((0, 0, 0, 80), (100, 200, 260, 230)),
        ((200, 200, 200, 255), (0, 0, 300, 1)),
    ],
    ids=["crumb", "watermark", "faint patch", "veil", "shadow", "line"],
)
def test_debris_does_not_shrink_the_product(colour, place, caplog):
    assert given_outline(cut_out_with(colour, place), ROW).image.size == pytest.approx((60, 120), abs=2)
    assert "crumbs, haze or a shadow" in caplog.text


@pytest.mark.parametrize(
    ("colour", "place", "size"),
    [
        ((0, 0, 200, 255), (230, 90, 290, 210), (170, 120)),
        ((0, 0, 200, 255), (140, 70, 160, 85), (60, 140)),
        ((220, 230, 240, 70), (120, 20, 180, 90), (60, 190)),
    ],
    ids=["a pair", "a lid", "glass"],
)
def test_parts_of_the_product_stay(colour, place, size, caplog):
    assert given_outline(cut_out_with(colour, place), ROW).image.size == size
    assert not caplog.messages


@pytest.mark.parametrize("margin", [0, 2, 20])
def test_clean_cut_outs_are_taken_as_they_are(margin):
    for seed in range(12):
        product = make_product(seed, height=(128, 320)[seed % 2])
        photo = Image.new("RGBA", (product.width + 2 * margin, product.height + 2 * margin))
        photo.paste(product, (margin, margin))
        if (np.asarray(photo)[..., 3] < 128).mean() > 0.002:
            assert given_outline(photo, ROW).image == Product(photo).image


def framed(backdrop, opaque, radius):
    photo = Image.new("RGBA", (300, 300), "white")
    if backdrop == "scene":
        photo = Image.radial_gradient("L").resize(photo.size).convert("RGBA")
    photo.paste("red", CAN)
    alpha = Image.new("L", photo.size)
    ImageDraw.Draw(alpha).rounded_rectangle(opaque, radius, 255)
    return Image.composite(photo, Image.new("RGBA", photo.size), alpha)


@pytest.mark.parametrize("backdrop", ["white", "scene"])
@pytest.mark.parametrize(
    ("opaque", "radius"),
    [((1, 1, 298, 298), 0), ((0, 0, 299, 299), 30), ((40, 0, 259, 299), 0), ((12, 12, 287, 287), 20)],
    ids=["rim", "corners", "padding", "card"],
)
def test_transparency_that_only_frames_a_photo_is_no_outline(backdrop, opaque, radius):
    photo = framed(backdrop, opaque, radius)
    assert given_outline(photo, ROW) is None
    assert given_outline(photo, ROW.model_copy(update={"box": (110, 80, 190, 220)})) is None
    whole = given_outline(photo, ROW.model_copy(update={"box": (0, 0, 300, 300)}))
    assert whole.image.width == opaque[2] - opaque[0] + 1


def test_a_photo_with_an_erased_corner_is_no_cut_out():
    photo = framed("scene", (0, 0, 299, 299), 0)
    photo.paste(0, (220, 270, 300, 300))
    assert given_outline(photo, ROW) is None


def test_sam_sees_a_framed_photo_without_what_lies_under_its_frame():
    def segment(image, box):
        assert image[..., 0].min() > 250
        x0, y0, x1, y1 = bounding_rect(mask := image[..., 1] < 128)
        assert box == (x0 - 10, y0 - 10, x1 + 10, y1 + 10)
        return mask, 1

    sam = SimpleNamespace(segment_rated=segment)
    product = cut_out(framed("white", (40, 0, 259, 299), 30), sam, (110, 80, 190, 220))
    assert product.image.size == pytest.approx((60, 120), abs=2)


@pytest.mark.parametrize(("inside", "outside"), [(255, 0), (0, 255), (1, 0)])
def test_a_product_mask_is_read_and_cleaned_too(folder, inside, outside):
    mask = Image.new("L", (300, 300), outside)
    for place in (CAN, (5, 5, 8, 8)):
        mask.paste(inside, place)
    mask.save(folder / "mask.png")
    row = ROW.model_copy(update={"mask": str(folder / "mask.png")})
    assert given_outline(Image.new("RGBA", mask.size, "red"), row).image.size == (60, 120)


def test_a_photo_is_no_product_mask(folder):
    Image.radial_gradient("L").save(folder / "mask.png")
    with pytest.raises(InputError, match="is a picture, not a mask"):
        given_outline(Image.new("RGBA", (256, 256), "red"), ROW.model_copy(update={"mask": str(folder / "mask.png")}))


BACKDROPS = {
    "white": {},
    "shadow": {"shadow": 0.35},
    "gradient": {"top": 235, "bottom": 190, "shadow": 0.3},
    "coarse JPEG": {"top": 246, "bottom": 246, "quality": 55},
}


def separated(photo, outline, true):
    image = np.asarray(photo.convert("RGB"))
    backdrop = fit_backdrop(image)
    return matte(image, backdrop, separate(image, backdrop, outline, bounding_rect(true)).mask)


def assert_matches(mask, true, slack=0.005):
    assert (true & ~dilate(mask, 2)).sum() <= slack * true.sum(), "a part is lost"
    assert (mask & ~dilate(true, 2)).sum() <= slack * true.sum(), "background is left"


@pytest.mark.parametrize("backdrop", BACKDROPS)
def test_holes_that_an_outline_covers_are_opened_and_leave_no_pale_fringe(backdrop):
    photo, true = pack_shot(basket(), **BACKDROPS[backdrop])
    rgba = separated(photo, fill_holes(dilate(true, 2)), true)
    assert_matches(rgba[..., 3] > 127, true, slack=0.02)
    on_black = rgba[..., 2] * (rgba[..., 3] / 255)
    assert (on_black > 130).sum() < 0.02 * true.sum()


@pytest.mark.parametrize("backdrop", BACKDROPS)
def test_a_cable_that_an_outline_misses_is_added_and_the_shadow_is_not(backdrop):
    photo, true = pack_shot(headphones(), **BACKDROPS[backdrop])
    assert_matches(separated(photo, dilate(dilate(true, -4), 4), true)[..., 3] > 127, true)


@pytest.mark.parametrize("product", [carton, white_sticker])
def test_a_sticker_leaves_no_notch_and_white_print_no_hole(product):
    photo, true = pack_shot(product(), shadow=0.3)
    notched = true.copy()
    notched[240:320, 320:] = False
    assert_matches(separated(photo, notched, true)[..., 3] > 127, true)


def test_a_highlight_as_white_as_the_backdrop_is_no_hole():
    photo, true = pack_shot(mug((120, 130, 150)))
    y, x = np.indices(true.shape)
    shine = np.minimum(1.6 * np.exp(-(((x - 200) / 25) ** 2) - ((y - 320) / 70) ** 2), 1)
    photo = Image.composite(Image.new("RGBA", photo.size, "white"), photo, Image.fromarray(np.uint8(255 * shine)))
    assert_matches(separated(photo, true, true)[..., 3] > 127, true)


def in_a_scene(product):
    photo = Image.fromarray(data.gravel()).convert("RGBA").resize(product.size)
    photo.alpha_composite(product)
    return photo.reduce(2), pack_shot(product)[1]


def test_in_a_scene_a_sticker_is_filled_in_and_the_hole_of_a_handle_is_not():
    photo, true = in_a_scene(carton())
    notched = true.copy()
    notched[240:320, 320:] = False
    assert fit_backdrop(np.asarray(photo.convert("RGB"))) is None
    assert_matches(notched | foreign_gaps(notched, np.asarray(photo.convert("RGB"))), true)
    photo, true = in_a_scene(mug((200, 40, 40)))
    assert not foreign_gaps(true, np.asarray(photo.convert("RGB"))).any()


@pytest.fixture(scope="module")
def sam():
    return Sam(Tracking(), torch.device("cpu"))


def assert_is_cut_out(product, true):
    x0, y0, x1, y1 = bounding_rect(true)
    assert product.image.size == pytest.approx((x1 - x0, y1 - y0), abs=4)
    alpha = np.asarray(product.image.getchannel("A").resize((x1 - x0, y1 - y0)))
    assert_matches(alpha > 127, true[y0:y1, x0:x1], slack=0.01)
    assert product.doubt < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("product", "backdrop"), [(headphones, "white"), (carton, "gradient"), (mug, "shadow"), (basket, "coarse JPEG")]
)
def test_a_pack_shot_is_cut_out_whole_and_not_flagged(sam, product, backdrop, caplog):
    photo, true = pack_shot(product(), **BACKDROPS[backdrop])
    assert_is_cut_out(cut_out(photo, sam), true)
    assert "doubtful" not in caplog.text


@pytest.mark.slow
def test_a_reflection_and_a_watermark_are_left_out(sam):
    product = carton()
    mirrored = np.array(ImageOps.flip(product.crop((0, 820, 1200, 1000))))
    mirrored[..., 3] = mirrored[..., 3] * np.linspace(0.4, 0, 180)[:, None]
    staged = product.copy()
    staged.alpha_composite(Image.fromarray(mirrored), (0, 1002))
    ImageDraw.Draw(staged).text((30, 30), "a shop", "grey", font_size=60)
    assert_is_cut_out(cut_out(pack_shot(staged)[0], sam), pack_shot(product)[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_photo", "cause"),
    [
        (lambda: pack_shot(mug(), **BACKDROPS["coarse JPEG"])[0], "follows no edge"),
        (lambda: pack_shot(carton())[0].crop((0, 0, 600, 350)), "border cuts it off"),
        (lambda: in_a_scene(basket())[0], "colours of the scene"),
    ],
    ids=["as pale as the backdrop", "cut off", "holes in a scene"],
)
def test_a_bad_cut_out_is_flagged_with_its_cause(sam, make_photo, cause, caplog):
    assert cut_out(make_photo(), sam).doubt > 1
    assert cause in caplog.text


def test_an_empty_backdrop_is_refused(sam):
    with pytest.raises(InputError, match="found no object"):
        cut_out(Image.new("RGBA", (200, 200), "white"), sam)
