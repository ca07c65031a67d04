"""Seeded things to hold: cans, bottles, jars, tubes, cartons and balls, each with its own label, and plush toys."""

import colorsys

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from hoi_core.arrays import Array

Colour = tuple[int, int, int]

# Kind: range of width over height, the outline as (height from the top, share of the full width), the cap's height.
SHAPES = {
    "can": ((0.48, 0.66), [(0, 0.8), (0.025, 0.82), (0.09, 1), (0.94, 1), (1, 0.82)], 0.04),
    "bottle": ((0.34, 0.46), [(0, 0.4), (0.1, 0.42), (0.11, 0.34), (0.19, 0.4), (0.34, 1), (0.97, 1), (1, 0.85)], 0.1),
    "jar": ((0.75, 1.1), [(0, 0.86), (0.02, 0.9), (0.18, 0.9), (0.19, 0.84), (0.27, 1), (0.93, 1), (1, 0.86)], 0.18),
    "tube": ((0.38, 0.5), [(0, 0.62), (0.02, 0.66), (0.16, 0.66), (0.17, 0.72), (0.94, 1), (1, 1)], 0.16),
    "carton": ((0.55, 1.3), [(0, 0.98), (0.01, 1), (0.99, 1), (1, 0.98)], 0),
    "ball": ((1, 1), [(y, 2 * np.sqrt(y * (1 - y))) for y in np.linspace(0, 1, 65)], 0),
}
SYLLABLES = ("ka", "lo", "mi", "zu", "ve", "ra", "no", "fi", "so", "ti", "bu", "ne", "xo", "pa", "qi", "da")
CONTENTS = ("sparkling", "cold brew", "original", "citrus", "daily care", "no. 7", "berry mix", "sea salt", "250 ml")


def make_product(seed: int, height: int = 320) -> Image.Image:
    """The product's photo, RGBA."""
    rng = np.random.default_rng([seed, 1])
    kind = str(rng.choice(list(SHAPES), p=[0.24, 0.22, 0.16, 0.14, 0.18, 0.06]))
    aspects, outline, cap_height = SHAPES[kind]
    width = round(height * rng.uniform(*aspects))
    body, band, accent = _palette(rng)
    label = _label(rng, (round(width * 1.15), height), body, band, accent, top=0.36 if kind == "bottle" else 0.27)

    y = (np.arange(height, dtype=np.float32) + 0.5) / height
    radius = np.interp(y, *np.transpose(outline)).astype(np.float32)
    radius = cv2.GaussianBlur(radius[:, None], (1, 0), height / 200, sigmaY=height / 200)  # (H, 1)
    x = (np.arange(width, dtype=np.float32)[None] + 0.5) / width * 2 - 1
    across = (x / np.maximum(radius, 1e-3)).clip(-1, 1)  # (H, W) -1 to 1 over the product
    alpha = ((radius - np.abs(x)) * width / 2 + 0.5).clip(0, 1)

    if kind == "carton":
        wrapped, gloss = across, np.zeros_like(across)
        light = np.where(across > 0.74, 0.68, 1 - 0.08 * across) - 0.1 * y[:, None]
    else:
        wrapped = 0.55 * across + 0.45 * np.arcsin(across) * 2 / np.pi
        light = 0.5 + 0.55 * (0.88 * np.sqrt(1 - across**2) - 0.4 * across).clip(0)
        gloss = rng.uniform(0.15, 0.4) * np.exp(-(((across + 0.5) / 0.11) ** 2)) + 0.1 * across.clip(0) ** 8
    columns = ((wrapped + 1) / 2 * (label.shape[1] - 1)).astype(np.float32)
    rows = np.broadcast_to(y[:, None] * height - 0.5, columns.shape).copy()
    colour = cv2.remap(label, columns, rows, cv2.INTER_LINEAR)
    cap = y < cap_height
    colour[cap] = (205, 208, 214) if kind == "can" else accent
    light[cap] *= 1 + 0.06 * np.sin(wrapped[cap] * 40)
    if kind == "can":
        colour[y > 0.965] = (180, 184, 190)
    shaded = colour * light[..., None] + 255 * gloss[..., None]
    return Image.fromarray(np.dstack([shaded, 255 * alpha]).clip(0, 255).astype(np.uint8))


def make_plush(seed: int, height: int = 320) -> Image.Image:
    """A plush toy's photo, RGBA. Its outline is soft, lopsided and has no straight side."""
    rng = np.random.default_rng([seed, 4])
    y, x = (np.mgrid[:height, :height].astype(np.float32) + 0.5) / height

    def depth_in(cx: float, cy: float, rx: float, ry: float) -> Array:
        """(H, W) about the distance inside an ellipse, in heights; negative outside it."""
        depth: Array = (1 - np.hypot((x - cx) / rx, (y - cy) / ry)) * min(rx, ry)
        return depth

    def noise(cells: int) -> Array:
        return cv2.resize(rng.standard_normal((cells, cells)).astype(np.float32), (height, height))

    girth, head = rng.uniform(0.2, 0.28), 0.5 + rng.uniform(-0.04, 0.04)
    blobs = [depth_in(0.5, 0.66, girth, 0.28), depth_in(head, 0.3, rng.uniform(0.17, 0.23), 0.18)]
    for side in (-1, 1):
        ear = depth_in(head + side * 0.15, rng.uniform(0.13, 0.18), 0.065, rng.uniform(0.06, 0.1))
        arm = depth_in(0.5 + side * girth, rng.uniform(0.48, 0.62), 0.09, 0.08)
        blobs += [ear, arm, depth_in(0.5 + side * 0.7 * girth, rng.uniform(0.85, 0.89), 0.1, 0.08)]
    depth = np.maximum.reduce(blobs) + 0.006 * noise(9) + 0.003 * noise(60)

    fur, belly, _ = _palette(rng)
    colour = np.full((height, height, 3), fur, np.float32)
    eyes = np.maximum(depth_in(head - 0.075, 0.26, 0.02, 0.02), depth_in(head + 0.075, 0.26, 0.02, 0.02))
    patches = np.maximum(depth_in(0.5, 0.68, 0.6 * girth, 0.17), depth_in(head, 0.36, 0.08, 0.06))
    for where, paint in ((patches, belly), (np.maximum(eyes, depth_in(head, 0.34, 0.03, 0.02)), (25, 20, 20))):
        colour += (where / 0.01 + 0.5).clip(0, 1)[..., None] * (np.array(paint, np.float32) - colour)
    light = 0.7 + 0.3 * np.sqrt((depth / 0.12).clip(0, 1)) + 0.03 * noise(80)
    alpha = (depth / 0.025 + 0.5).clip(0, 1)
    return Image.fromarray(np.dstack([colour * light[..., None], 255 * alpha]).clip(0, 255).astype(np.uint8))


def make_object(seed: int, height: int = 320) -> Image.Image:
    """What a scene's presenter holds: a plush toy for every fifth seed, else a product."""
    return make_plush(seed, height) if seed % 5 == 4 else make_product(seed, height)


def _palette(rng: np.random.Generator) -> tuple[Colour, Colour, Colour]:
    def colour(hue: float, saturation: float, value: float) -> Colour:
        red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(hue % 1, saturation, value))
        return red, green, blue

    hue = rng.random()
    vivid = colour(hue, rng.uniform(0.5, 0.95), rng.uniform(0.65, 1))
    pale, dark = colour(hue + 0.1, rng.uniform(0, 0.2), 0.97), colour(hue + 0.5, 0.6, rng.uniform(0.1, 0.3))
    accent = colour(hue + rng.uniform(0.25, 0.6), rng.uniform(0.6, 0.9), rng.uniform(0.75, 1))
    body, band = [(vivid, pale), (vivid, pale), (vivid, dark), (pale, vivid), (dark, vivid)][rng.integers(5)]
    return body, band, accent


def _label(
    rng: np.random.Generator, size: tuple[int, int], body: Colour, band: Colour, accent: Colour, top: float
) -> Array:
    """(H, W, 3) uint8: the wrapper, flat."""
    width, height = size
    image = Image.new("RGB", size, body)
    draw = ImageDraw.Draw(image)
    name_top, name_bottom = top * height, (top + 0.19) * height
    slant = rng.choice([0, 0, 0.04]) * height
    quad = [(0, name_top + slant), (width, name_top - slant), (width, name_bottom - slant), (0, name_bottom + slant)]
    draw.polygon(quad, band)
    for stripe in range(rng.integers(0, 4)):
        y = (0.9 - 0.035 * stripe) * height
        wave = [(x, y + 0.012 * height * np.sin(x / width * 12)) for x in np.linspace(0, width, 40)]
        draw.line(wave, accent if stripe % 2 else band, width=round(0.018 * height))

    radius = min(0.11 * height, 0.25 * width)
    centre = (width / 2, name_bottom + 0.15 * height)
    sides = int(rng.choice([3, 4, 6, 48, 48]))
    draw.regular_polygon((centre, radius), sides, rotation=45 if sides == 4 else 0, fill=accent)
    draw.circle(centre, radius * rng.uniform(0.2, 0.45), fill=band)

    name = "".join(rng.choice(SYLLABLES, 2)).upper()
    font = ImageFont.load_default(min(0.14 * height, 0.24 * width))
    ink = "white" if np.dot(band, (0.3, 0.6, 0.1)) < 150 else (30, 30, 40)
    middle = (width / 2, (name_top + name_bottom) / 2)
    draw.text(middle, name, ink, font, anchor="mm", stroke_width=height / 220, stroke_fill=ink)
    small = ImageFont.load_default(0.048 * height)
    draw.text((width / 2, name_top - 0.045 * height), str(rng.choice(CONTENTS)), band, small, anchor="mm")
    return np.asarray(image)
