"""Drawn pack shots with known outlines: products with holes, thin parts, white faces and stickers."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

CANVAS, SIDE = 1200, 600  # drawn large and scaled down, for smooth edges


def _canvas():
    image = Image.new("RGBA", (CANVAS, CANVAS))
    return image, ImageDraw.Draw(image)


def _shaded(image, depth):
    """Darkens a drawing towards its left and right, as light from the front does to a round body."""
    left, _, right, _ = image.getbbox()
    across = (2 * np.arange(CANVAS) - left - right) / (right - left)
    pixels = np.array(image)
    pixels[..., :3] = pixels[..., :3] * (1 - depth * np.minimum(across**2, 1))[:, None]
    return Image.fromarray(pixels)


def headphones():
    """A band over a wide gap, with a thin cable."""
    image, draw = _canvas()
    draw.arc((270, 170, 930, 950), 165, 375, (35, 35, 40), 42)
    for left in (230, 790):
        draw.rounded_rectangle((left, 600, left + 180, 920), 80, (45, 45, 52))
        draw.rounded_rectangle((left + 60, 660, left + 120, 860), 30, (150, 30, 35))
    draw.arc((320, 760, 720, 1060), 40, 180, (30, 30, 30), 7)
    return _shaded(image, 0.2)


def carton(sticker=(255, 220, 30)):
    """A box with white print, and a price sticker at its edge."""
    image, draw = _canvas()
    draw.rectangle((360, 200, 840, 1000), (30, 110, 70))
    draw.text((400, 260), "OATS", "white", font_size=150)
    draw.rectangle((430, 780, 770, 930), "white")
    draw.text((460, 820), "500 g net", "black", font_size=60)
    draw.rectangle((640, 480, 840, 640), sticker)
    draw.text((665, 520), "2.99", "black", font_size=76)
    return image


def white_sticker():
    return carton("white")


def mug(colour=(251, 251, 250)):
    image, draw = _canvas()
    draw.ellipse((660, 440, 1000, 820), None, colour, 56)
    draw.rounded_rectangle((260, 330, 780, 940), 60, colour)
    draw.ellipse((260, 290, 780, 410), colour)
    draw.ellipse((280, 304, 760, 396), tuple(round(0.88 * level) for level in colour))
    return _shaded(image, 0.1)


def basket():
    """Thin bars around many holes."""
    image, draw = _canvas()
    draw.arc((380, 220, 820, 760), 180, 360, (150, 95, 45), 14)
    for x in range(260, 941, 85):
        draw.line((x, 490, x, 940), (150, 95, 45), 16)
    for y, width in ((490, 36), (710, 16), (940, 50)):
        draw.line((250, y, 950, y), (130, 80, 40), width)
    return _shaded(image, 0.2)


def pack_shot(product, top=255, bottom=255, shadow=0.0, quality=90):
    """A JPEG of the product before a backdrop that runs from grey level `top` to `bottom`, and its true mask."""
    left, _, right, foot = product.getbbox()
    shade = Image.new("L", product.size)
    ImageDraw.Draw(shade).ellipse((left - 30, foot - 70, right + 90, foot + 40), 255)
    light = 1 - shadow * np.asarray(shade.filter(ImageFilter.GaussianBlur(28))) / 255
    backdrop = np.linspace(top, bottom, CANVAS)[:, None] * light
    photo = Image.fromarray(np.rint(backdrop).astype(np.uint8)).convert("RGBA")
    photo.alpha_composite(product)
    file = io.BytesIO()
    photo.convert("RGB").reduce(CANVAS // SIDE).save(file, "JPEG", quality=quality)
    return Image.open(file).convert("RGBA"), np.asarray(product.getchannel("A").reduce(CANVAS // SIDE)) >= 128
