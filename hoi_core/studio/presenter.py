"""The presenter behind the product: a torso, a talking face and, if one hand is free, that hand.

Lengths are in centimetres from the middle of the face.
"""

import cv2
import numpy as np
from PIL import Image, ImageDraw

from hoi_core.arrays import Array
from hoi_core.studio.hand import Hand
from hoi_core.studio.shading import HandPose, paint

FACE = np.array([-7, -9, 7, 9])  # x0, y0, x1, y1
MOUTH = np.array([-2.6, 3.6, 2.6, 6.2])  # wide open
HAND_UNIT = 11.0
SUPERSAMPLING = 3
HAIR = np.array([(0.1, 0.08, 0.07), (0.3, 0.18, 0.1), (0.7, 0.55, 0.3), (0.5, 0.22, 0.1), (0.65, 0.65, 0.66)])


class Presenter:
    """Drawn once and moved as a whole, so that filming stays cheap. Only the mouth is drawn on every frame."""

    def __init__(
        self,
        rng: np.random.Generator,
        hand: Hand,
        middles: Array,
        pixels_per_cm: float,
        size: tuple[int, int],
        free_side: int | None,
    ) -> None:
        """`middles` (N, 2) follow the face, in pixels. `free_side` is -1 or 1: where a hand holds nothing."""
        self.faces, self.mouths = (np.tile(middles, 2) + box * pixels_per_cm for box in (FACE, MOUTH))
        self._shifts, self._lips = middles - middles[0], hand.skin * (0.85, 0.5, 0.52)
        self._openings = np.square(np.sin(rng.uniform(0, np.pi) + rng.uniform(0.3, 0.5) * np.arange(len(middles))))
        body = _draw_body(rng, hand, middles[0], pixels_per_cm, size)
        colour, alpha, free_hand = body[..., :3], body[..., 3], np.zeros(size[::-1], np.float32)
        if free_side:
            origin = np.array([size[0] / 2 + free_side * 24 * pixels_per_cm, size[1] - 7 * pixels_per_cm])
            pose = HandPose(origin, HAND_UNIT * pixels_per_cm, free_side * rng.uniform(0.9, 1.4), free_side)
            open_hand = Hand(hand.skin, hand.sleeve, False, 0.2, hand.girth)
            parts = open_hand.parts(lambda _: (0, 0.25), np.zeros(5), 0)
            for part in parts.behind + parts.in_front:
                paint(colour, part, pose, free_hand, shaded=free_hand)
        self._body, self._free_hand = np.dstack([colour, np.maximum(alpha, free_hand)]), free_hand

    def draw(self, backdrop: Array, index: int) -> tuple[Array, Array]:
        """The presenter before `backdrop`, (H, W, 3) in [0, 1], and the free hand's coverage (H, W)."""
        move, size = np.column_stack([np.eye(2), self._shifts[index]]), backdrop.shape[1::-1]
        body, free_hand = (
            cv2.warpAffine(layer, move, size, borderMode=cv2.BORDER_REPLICATE)
            for layer in (self._body, self._free_hand)
        )
        image = body[..., :3] + (1 - body[..., 3:]) * backdrop
        low, high = self.mouths[index].reshape(2, 2)
        (x0, y0), (x1, y1) = np.floor(low).astype(int).clip(0, size), np.ceil(high).astype(int).clip(0, size)
        offsets = np.dstack(np.meshgrid(np.arange(x0, x1), np.arange(y0, y1))) + 0.5 - (low + high) / 2
        opening, region = self._openings[index], image[y0:y1, x0:x1]
        for colour, shares in (
            (self._lips, (1, 0.55 + 0.45 * opening)),
            ((0.2, 0.05, 0.06), (0.75, 0.1 + opening / 2)),
        ):
            radii = (high - low) / 2 * shares
            alpha = ((1 - np.linalg.norm(offsets / radii, axis=-1)) * radii[1] + 0.3).clip(0, 1)
            region += alpha[..., None] * (colour - region)
        return image, free_hand


def _draw_body(rng: np.random.Generator, hand: Hand, middle: Array, scale: float, size: tuple[int, int]) -> Array:
    """(H, W, 4) float32, premultiplied: all but the mouth and the hands. `scale` is in pixels a centimetre."""
    canvas = Image.new("RGBA", (SUPERSAMPLING * size[0], SUPERSAMPLING * size[1]))
    draw = ImageDraw.Draw(canvas)

    def rounded(colour: Array, x: float, y: float, half_width: float, half_height: float, radius: float = 0) -> None:
        """An ellipse, or with `radius` a rounded rectangle."""
        corners = middle + scale * np.array([(x - half_width, y - half_height), (x + half_width, y + half_height)])
        box, fill = (SUPERSAMPLING * corners).ravel().tolist(), tuple(int(255 * min(part, 1)) for part in colour)
        if radius:
            draw.rounded_rectangle(box, SUPERSAMPLING * scale * radius, fill)
        else:
            draw.ellipse(box, fill)

    skin, hair, shoulders = hand.skin, HAIR[rng.integers(len(HAIR))], rng.uniform(17, 21)
    shirt, trim, hair_length = (
        hand.sleeve * 0.85,
        rng.uniform(0.2, 0.95) + rng.uniform(-0.15, 0.15, 3),
        rng.uniform(0, 6),
    )
    rounded(hair, 0, hair_length - 3.5, 8.6, 8.5 + hair_length, 8.4)
    rounded(shirt, 0, 52, shoulders, 40, 9)
    pattern = rng.choice(["plain", "stripes", "buttons"])
    for y in np.arange(22, 60, 5).tolist():
        if pattern == "stripes":
            rounded(0.6 * shirt + 0.4 * trim, 0, y, shoulders, 0.7, 0.2)
        elif pattern == "buttons":
            rounded(trim, 0, y, 0.6, 0.6)
    neckline = rng.uniform(2.5, 5)
    rounded(trim, 0, 12.8, 6, neckline + 0.8)
    rounded(0.86 * skin, 0, 12.6, 5, neckline)
    rounded(0.8 * skin, 0, 9, 4, 4, 1)
    rounded(0.88 * skin, 0, 0, 7.9, 2.6, 1.2)
    rounded(0.97 * skin, 0, 0, *FACE[2:])
    rounded(0.86 * skin, 0.2, 0.4, 0.7, 2)
    rounded(0.76 * skin, 0, 2, 1.4, 0.6)
    for side in (-1, 1):
        rounded(0.8 * hair, 3 * side, -3.4, 1.7, 0.35)
        rounded(np.full(3, 0.93), 3 * side, -1.7, 1.4, 0.65)
        rounded(np.array([0.16, 0.11, 0.08]), 3 * side, -1.7, 0.62, 0.62)

    body = np.asarray(canvas.convert("RGBa").reduce(SUPERSAMPLING), np.float32) / 255
    folds = cv2.resize(rng.standard_normal((5, 12)).astype(np.float32), size, interpolation=cv2.INTER_CUBIC)
    body[..., :3] *= (1 + 0.03 * folds - 0.004 * (np.arange(size[0]) - middle[0]) / scale)[..., None]
    return body
