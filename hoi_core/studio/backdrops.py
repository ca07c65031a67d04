"""Seeded, textured backgrounds: a wall, often with a table in front."""

import colorsys

import cv2
import numpy as np

from hoi_core.arrays import Array


def make_backdrop(seed: int, width: int, height: int) -> Array:
    """(H, W, 3) float32 in [0, 1]."""
    rng = np.random.default_rng([seed, 2])
    y, x = np.mgrid[:height, :width].astype(np.float32) / height

    def colour(hue: float, saturation: float, value: float) -> Array:
        return np.array(colorsys.hsv_to_rgb(hue % 1, saturation, min(value, 1)), np.float32)

    def noise(rows: int, columns: int) -> Array:
        coarse = rng.standard_normal((rows, columns)).astype(np.float32)
        return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)

    hue, saturation = rng.random(), rng.uniform(0.02, 0.5)
    value = rng.uniform(0.65, 0.97) if rng.random() < 0.7 else rng.uniform(0.15, 0.55)
    near, far = colour(hue, saturation, value), colour(hue + rng.uniform(-0.1, 0.1), saturation * 1.3, value * 0.8)
    image = near + (far - near) * (0.5 + 0.3 * noise(2, 3) + 0.4 * (y - 0.5)).clip(0, 1)[..., None]

    wall, pitch = rng.choice(["plaster", "panels", "tiles", "lights"]), rng.uniform(4, 8)
    relief = 1 + 0.012 * noise(12, 16) + 0.008 * noise(48, 64)
    if wall in ("panels", "tiles"):
        relief -= 0.13 * np.cos(np.pi * x * pitch) ** 60
    if wall == "tiles":
        relief -= 0.13 * np.cos(np.pi * y * pitch) ** 60
    image *= relief[..., None]
    if wall == "lights":
        for _ in range(16):
            distance = np.hypot(x - rng.uniform(0, width / height), y - rng.uniform(0, 0.8)) / rng.uniform(0.04, 0.11)
            glow = ((1 - distance) * 5).clip(0, 1)[..., None] * rng.uniform(0.1, 0.4)
            image += glow * (colour(hue + rng.uniform(-0.2, 0.2), 0.3, 1) - image)

    if rng.random() < 0.65:
        below = y - rng.uniform(0.62, 0.85)
        grain = 1 + 0.04 * noise(70, 4) + 0.03 * noise(20, 3) + 0.5 * below
        wood = colour(rng.uniform(0.06, 0.11), rng.uniform(0.05, 0.55), rng.uniform(0.45, 0.9))
        image *= (1 - 0.15 * np.exp(-np.abs(below) * 25))[..., None]
        image += (below * 90).clip(0, 1)[..., None] * (wood * grain[..., None] - image)
    vignette = 1 - 0.18 * ((x * height / width - 0.45) ** 2 + (y - 0.4) ** 2)
    return (image * vignette[..., None]).clip(0, 1).astype(np.float32)
