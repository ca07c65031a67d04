"""A cut-out product, and drawing it into a box."""

import math

import numpy as np
from PIL import Image, ImageOps

from hoi_core.arrays import Array, Boxes
from hoi_core.errors import InputError
from hoi_core.layout.geometry import rotate_points
from hoi_core.layout.view import View

BORDER = 2  # transparent pixels, so that edges along the photo's border are smoothed too
TALLEST = 4096  # rows
FAINT = 32  # alpha up to this is dust from a background remover, which would shrink the product in its box


class Product:
    """An RGBA image trimmed to its object. `doubt` rates the cut-out: 0 is sure, and above 1 it is flagged."""

    def __init__(self, image: Image.Image, doubt: float = 0.0) -> None:
        outline = image.getchannel("A").point(lambda alpha: 255 if alpha > FAINT else 0).getbbox()
        if outline is None:
            raise InputError("the product photo is fully transparent")
        self.image, self.doubt = image.crop(outline), doubt
        self._scaled: dict[int, Image.Image] = {}

    @property
    def aspect(self) -> float:
        return self.image.width / self.image.height

    def draw(self, box: Boxes, view: View) -> Array:
        """(h, w, 4) float32 in [0, 1], premultiplied by alpha: the product filling `box` (5,), seen in `view`."""
        sprite = self._sprite(box[3] / view.pixel[1])
        sprite_size = np.array(sprite.size) - 2 * BORDER
        # Where the view's origin and its two unit steps land in the sprite.
        in_frame = np.array([view.x, view.y]) + np.array([(0, 0), (1, 0), (0, 1)]) * view.pixel
        origin, right, down = (rotate_points(in_frame - box[:2], -box[4]) / box[2:4] + 0.5) * sprite_size + BORDER
        affine = np.column_stack([right - origin, down - origin, origin]).ravel().tolist()
        drawn = sprite.transform(view.size, Image.Transform.AFFINE, affine, Image.Resampling.BICUBIC)
        return np.asarray(drawn, np.float32) / 255

    def _sprite(self, height: float) -> Image.Image:
        """The cached mipmap nearest above `height`: an affine warp would alias when shrinking, bleed when enlarging."""
        level = math.ceil(4 * math.log2(min(max(height, 1), TALLEST)))
        if level not in self._scaled:
            rows = round(2 ** (level / 4))
            columns = max(round(rows * self.aspect), 1)
            scaled = self.image.convert("RGBa").resize((columns, rows), Image.Resampling.LANCZOS)
            self._scaled[level] = ImageOps.expand(scaled, BORDER, fill=0)
        return self._scaled[level]
