"""A seeded scene: a backdrop, a presenter, and how they hold a product. Filming it with another gives the true swap."""

import colorsys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from hoi_core.arrays import Array, Boxes, Frame, Mask
from hoi_core.layout.geometry import rotate_points
from hoi_core.layout.product import Product
from hoi_core.layout.view import View
from hoi_core.studio.hand import Hand, HandParts
from hoi_core.studio.presenter import Presenter
from hoi_core.studio.shading import HandPose, paint

FPS = 24
SIDE_CM = 11  # the root of a held object's area, face-on
THICKNESS = 0.25  # of its width


@dataclass(frozen=True)
class FilmedFrame:
    frame: Frame
    product: Mask  # its visible pixels
    fingers: Mask  # the holding hands' parts that are in front of it, up to the sleeve
    hand: Mask  # all that shows of both hands, up to the sleeve


class Scene:
    """A presenter who holds something, with the truth about each of the N frames as attributes."""

    hands: int  # how many hold the object
    pixels_per_cm: float  # at the face's distance
    nearness: Array  # (N,) how many times larger the object looks than it would at the face's distance
    roll: Array  # (N,) its turn in the image: radians, clockwise
    yaw: Array  # (N,) its turn about its upright axis: radians from face-on, towards the viewer's right
    grips: Array  # (N, 2) the middle of where it is touched, in pixels
    grip_in_box: Array  # (2,) the same from the box's centre, in shares of its width and height, for every product
    faces: Array  # (N, 4) x0, y0, x1, y1, from the hairline to the chin
    mouths: Array  # (N, 4)

    def __init__(
        self, seed: int, frames: int, width: int, height: int, hands: int | None = None, turn: float | None = None
    ) -> None:
        """`hands`, and `turn` (the largest yaw, in degrees), replace what the seed would choose."""
        rng = np.random.default_rng([seed, 3])
        self.view = View.native(0, 0, width, height)
        self._backdrop = make_backdrop(seed, width, height)
        seconds = np.arange(frames) / FPS

        def sway(count: int) -> Array:
            """(N, count) smooth curves within -1 to 1."""
            rates, phases = rng.uniform(0.2, 0.55, count), rng.random((2, count))
            slow, fast = (np.sin(2 * np.pi * (k * rates * seconds[:, None] + phases[k - 1])) for k in (1, 2))
            return 0.8 * slow + 0.2 * fast

        def there_and_back() -> Array:
            """(N,) from 0 to 1 and back, every 2.5 to 3.5 s."""
            return np.square(np.sin(np.pi * seconds / rng.uniform(2.5, 3.5)))

        style = rng.choice(["wraps", "crosses", "both"], p=[0.4, 0.35, 0.25])
        self.hands = hands or (2 if style == "both" else 1)
        self._hand = Hand.random(rng, wraps=style == "wraps" and self.hands == 1)
        self._side = int(rng.choice([-1, 1]))
        is_centred = self._hand.wraps or self.hands == 2
        self.grip_in_box = np.array([0 if is_centred else 0.3 * self._side, rng.uniform(0.05, 0.25)])
        self._flex = sway(5)

        self.pixels_per_cm = height / rng.uniform(44, 54)
        approach = rng.choice([0, 0.3], p=[0.7, 0.3]) * there_and_back()
        self.nearness = rng.uniform(1.1, 1.3) * (1 + 0.03 * sway(1)[:, 0] + approach)
        self.roll = rng.uniform(0.1, 0.5) / self.hands * sway(1)[:, 0]
        usual_turn = rng.choice([0, -1, 1], p=[0.7, 0.15, 0.15]) * rng.uniform(50, 80)
        self.yaw = np.radians(usual_turn if turn is None else turn) * there_and_back()
        self._sides = SIDE_CM * self.pixels_per_cm * self.nearness
        middles = (width / 2, 0.66 * height) + sway(2) * (0.11 * width, 0.04 * height)
        self.grips = middles + self.grip_in_box * self._sides.mean()

        noses = (width * rng.uniform(0.38, 0.62), 9 * self.pixels_per_cm) + sway(2) * (0.012 * width, 0.004 * height)
        free_side = -self._side if self.hands == 1 else None
        self._presenter = Presenter(rng, self._hand, noses, self.pixels_per_cm, self.view.size, free_side)
        self.faces, self.mouths = self._presenter.faces, self._presenter.mouths

    def boxes(self, product: Product) -> Boxes:
        """(N, 5) the product's rigid boxes: its size face-on at its distance, and its roll.

        Every product takes the same area, and has the grip at the same place in its box.
        """
        return self._boxes(product, np.ones_like(self.yaw))

    def outlines(self, product: Product) -> Boxes:
        """(N, 5) the boxes that the product fills in the image: narrower than `boxes` when it is turned in depth."""
        return self._boxes(product, np.cos(self.yaw) + THICKNESS * np.abs(np.sin(self.yaw)))

    def film(self, product: Product) -> Iterator[FilmedFrame]:
        pixels = np.asarray(product.image, np.float32) / 255
        profile = pixels[..., 3].mean(axis=1)
        flank = 0.6 * pixels[pixels[..., 3] > 0][:, :3].mean(axis=0)
        for index, outline in enumerate(self.outlines(product)):
            image, behind = self._presenter.draw(self._backdrop, index)
            drawn = self._draw_turned(product, outline, self.yaw[index], flank)
            alpha, (in_front, sleeves) = drawn[..., 3], np.zeros((2, *behind.shape), np.float32)
            hands = list(self._close_hands(index, outline, profile))
            for pose, parts in hands:
                for part in parts.behind:
                    paint(image, part, pose, behind, shaded=behind)
            image += drawn[..., :3] - drawn[..., 3:] * image
            for pose, parts in hands:
                for part in parts.in_front:
                    paint(image, part, pose, in_front, shaded=alpha)
                for part in parts.sleeve:
                    paint(image, part, pose, sleeves, shaded=alpha)
            frame = np.rint(255 * image.clip(0, 1)).astype(np.uint8)
            layers = alpha * (1 - in_front), in_front, np.maximum(in_front, behind * (1 - alpha))
            yield FilmedFrame(frame, *(layer * (1 - sleeves) > 0.5 for layer in layers))

    def _boxes(self, product: Product, widths: Array) -> Boxes:
        """`widths` (N,) are shares of the product's own."""
        sizes = np.column_stack([widths * product.aspect, np.ones_like(widths)])
        sizes *= self._sides[:, None] / np.sqrt(product.aspect)
        return np.column_stack([self.grips - rotate_points(self.grip_in_box * sizes, self.roll), sizes, self.roll])

    def _draw_turned(self, product: Product, outline: Boxes, yaw: float, flank: Array) -> Array:
        """(H, W, 4) premultiplied: the foreshortened front, beside a side of the colour `flank` (3,)."""
        whole = product.draw(outline, self.view)
        if yaw == 0:
            return whole
        front, shift = outline.copy(), THICKNESS * np.sin(yaw) / (np.cos(yaw) + THICKNESS * abs(np.sin(yaw)))
        front[:2] += rotate_points(np.array([shift * outline[2] / 2, 0]), outline[4])
        front[2] *= 1 - abs(shift)
        drawn = product.draw(front, self.view)
        drawn += np.maximum(whole[..., 3:] - drawn[..., 3:], 0) * np.append(flank, np.float32(1))
        return drawn

    def _close_hands(self, index: int, outline: Boxes, profile: Array) -> Iterator[tuple[HandPose, HandParts]]:
        """Poses each holding hand. `profile` (rows,) is the share of the outline's width that the product fills."""
        unit, roll = float(self._sides[index]), float(self.roll[index])
        size, down = outline[2:4] / unit, self.grip_in_box[1]
        heights = (np.linspace(-0.5, 0.5, len(profile)) - down) * size[1]

        def edges(middle: float, y: float) -> tuple[float, float]:
            half = float(np.interp(y, heights, profile)) * size[0] / 2
            return middle - half, middle + half

        across = abs(self.grip_in_box[0]) * size[0] if self.hands == 1 else size[0] / 2 + 0.03
        for side in (self._side, -self._side)[: self.hands]:
            origin = outline[:2] + unit * rotate_points(np.array([side * across, down * size[1]]), roll)
            parts = self._hand.parts(partial(edges, -across), self._flex[index], side * roll)
            yield HandPose(origin, unit, roll, side), parts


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
