"""A seeded scene: a backdrop, a hand and its motion. Filming it with another product gives the true swap."""

import colorsys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np

from hoi_core.arrays import Array, Boxes, Frame, Mask
from hoi_core.layout.geometry import rotate_points
from hoi_core.layout.placement import with_aspect
from hoi_core.layout.product import Product
from hoi_core.layout.view import View
from hoi_core.studio.hand import Hand, HandPart

FPS = 24


@dataclass(frozen=True)
class FilmedFrame:
    frame: Frame
    product: Mask  # its visible pixels
    fingers: Mask  # the parts of the hand in front of it
    hand: Mask  # all that shows of the hand and the arm


class Scene:
    def __init__(self, seed: int, frames: int, width: int, height: int) -> None:
        rng = np.random.default_rng([seed, 3])
        self.view = View.native(0, 0, width, height)
        self._backdrop = make_backdrop(seed, width, height)
        self._hand = Hand.random(rng)
        self._handedness = int(rng.choice([-1, 1]))
        seconds = np.arange(frames)[:, None] / FPS

        def sway(count: int) -> Array:
            """(frames, count) smooth curves within -1 to 1."""
            rates, phases = rng.uniform(0.2, 0.55, count), rng.random((2, count))
            slow, fast = (np.sin(2 * np.pi * (k * rates * seconds + phases[k - 1])) for k in (1, 2))
            return 0.8 * slow + 0.2 * fast

        centres = (width / 2, height * 0.47) + sway(2) * (0.11 * width, 0.06 * height)
        sides = height * rng.uniform(0.29, 0.38) * (1 + 0.06 * sway(1))
        self._grips = np.column_stack([centres, sides, sides, rng.uniform(0.15, 0.5) * sway(1)])
        self._flex = sway(5)

    def boxes(self, product: Product) -> Boxes:
        """(N, 5) the product's boxes. Every product takes the same area, as it does in a swap."""
        return with_aspect(self._grips, product.aspect)

    def film(self, product: Product) -> Iterator[FilmedFrame]:
        alpha = np.asarray(product.image.getchannel("A")) / 255
        half_widths = alpha.mean(axis=1) * np.sqrt(product.aspect) / 2
        heights = np.linspace(-0.5, 0.5, len(alpha)) / np.sqrt(product.aspect)

        def edge(y: float) -> float:
            return float(np.interp(y, heights, half_widths))

        for grip, box, flex in zip(self._grips, self.boxes(product), self._flex, strict=True):
            behind, in_front = self._hand.pose(edge, flex, self._handedness * grip[4])
            image = self._backdrop.copy()
            solid, fingers = np.zeros((2, *image.shape[:2]), np.float32)
            for part in behind:
                self._paint(image, solid, part, grip, shaded=solid)
            drawn = product.draw(box, self.view)
            image += drawn[..., :3] - drawn[..., 3:] * image
            for part in in_front:
                self._paint(image, fingers, part, grip, shaded=drawn[..., 3])
            frame = np.rint(255 * image.clip(0, 1)).astype(np.uint8)
            hand = np.maximum(fingers, solid * (1 - drawn[..., 3]))
            yield FilmedFrame(frame, drawn[..., 3] * (1 - fingers) > 0.5, fingers > 0.5, hand > 0.5)

    def _paint(self, image: Array, coverage: Array, part: HandPart, grip: Boxes, shaded: Array) -> None:
        """Draws `part` on `image` and into `coverage`; it casts a contact shadow where `shaded` (H, W) is 1."""
        unit = grip[2]
        bones = np.array([pair for chain in part.chains for pair in pairwise(chain)])  # (K, 2, 3)
        ends = (grip[:2] + rotate_points(bones[..., :2] * (self._handedness, 1), grip[4]) * unit).astype(np.float32)
        radii = (bones[..., 2] * unit).astype(np.float32)
        reach = radii.max() + 0.1 * unit
        x0, y0 = (ends.min(axis=(0, 1)) - reach).astype(int).clip(0, self.view.size)
        x1, y1 = (ends.max(axis=(0, 1)) + reach).astype(int).clip(0, self.view.size)
        region = np.s_[y0:y1, x0:x1]

        def per_bone(values: Array) -> Array:
            return values[:, None, None]

        # Each pixel's offset from the nearest point of each bone: (K, h, w).
        dx = np.arange(x0, x1, dtype=np.float32) + 0.5 - per_bone(ends[:, 0, 0])
        dy = np.arange(y0, y1, dtype=np.float32)[:, None] + 0.5 - per_bone(ends[:, 0, 1])
        run_x, run_y = map(per_bone, (ends[:, 1] - ends[:, 0]).T)
        along = ((dx * run_x + dy * run_y) / (run_x**2 + run_y**2)).clip(0, 1)
        dx, dy = dx - along * run_x, dy - along * run_y
        radius = per_bone(radii[:, 0]) + along * per_bone(radii[:, 1] - radii[:, 0])
        distances = np.sqrt(dx * dx + dy * dy) - radius

        # A smooth minimum joins the bones; the same weights blend their surface normals.
        blend, nearest = np.float32(part.blend * unit), distances.min(axis=0)
        weights = np.exp(np.maximum((nearest - distances) / blend, -30))
        distance = nearest - 0.5 * blend * np.log(weights.sum(axis=0))
        weights = np.sqrt(np.sqrt(weights))
        normal_x, normal_y = ((weights * offset / radius).sum(axis=0) / weights.sum(axis=0) for offset in (dx, dy))
        facing = np.sqrt((1 - normal_x**2 - normal_y**2).clip(0))
        light = (0.78 * facing - 0.3 * normal_x - 0.42 * normal_y).clip(0, 1)[..., None]

        alpha = (0.5 - distance).clip(0, 1)
        if part.is_flat:
            colour = part.colour * (0.85 + 0.15 * light)
        else:
            colour = part.colour * (np.array([0.66, 0.55, 0.52]) * (1 - light) + 1.06 * light)  # shade stays warm
            shadow = 0.35 * np.exp(-distance.clip(0) / (0.025 * unit)) * shaded[region]
            image[region] *= 1 - shadow[..., None]
        image[region] += alpha[..., None] * (colour - image[region])
        coverage[region] = np.maximum(coverage[region], alpha)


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
