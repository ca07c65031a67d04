"""Product photos with transparency or a mask, as background removers and shops leave them."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from hoi_core.errors import InputError
from hoi_core.layout.product import Product
from hoi_core.studio.products import make_product
from hoi_core.tables.rows import ProductRow
from hoi_core.tracking.cutout import cut_out, given_outline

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
        assert (image.shape, box) == ((300, 220, 3), (70, 80, 150, 220))
        assert image[..., 0].min() > 250
        return image[..., 1] < 128

    product = cut_out(framed("white", (40, 0, 259, 299), 30), SimpleNamespace(segment=segment), (110, 80, 190, 220))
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
