"""No-reference checks on a result. They order a catalog for review, and `evaluate` reports them.

Pixels are compared on a small square that travels and turns with the product, in Lab with lightness at half weight,
since a model relights the product.
"""

from collections import deque
from functools import cached_property
from statistics import fmean

import cv2
import numpy as np
from PIL import Image, ImageOps

from hoi_core.arrays import Array, Boxes, Frame, MaskSequence
from hoi_core.layout.geometry import rotate_points
from hoi_core.layout.placement import Layout
from hoi_core.layout.product import Product
from hoi_core.layout.view import View
from hoi_core.media.morphology import dilate, inpaint
from hoi_core.metrics import extractors
from hoi_core.metrics.scores import Scores

SIDE, OVERSAMPLING = 64, 3
SAME_COLOUR = 15  # delta E
MIN_MOTION, STILL_SHARE = 1.5, 0.2  # delta E from frame to frame in the source; the share of it that counts as none
DRIFT_FRAMES = 8  # frames whose colours are averaged for drift
BY_FRAME = ("product", "leftover", "flicker", "frozen")
CLOSE_UP = 1.15  # of the product's longer side


class Checker:
    """Accumulates the checks over the frames that show the object, which it must see in order."""

    def __init__(
        self, layout: Layout, old_boxes: Boxes, old_masks: MaskSequence, dino: extractors.Dino | None = None
    ) -> None:
        self._layout, self._old_boxes, self._old_masks, self._dino = layout, old_boxes, old_masks, dino
        self._starts = {frames.start for frames in layout.appearances}
        self._previous: tuple[Frame, Frame] | None = None
        self._recent: deque[Array] = deque(maxlen=3)  # (2, SIDE, SIDE, 3): source and result
        self._by_frame: dict[str, dict[int, float]] = {name: {} for name in BY_FRAME}
        self._casts: list[list[Array]] = [[]]  # for each appearance, each frame's mean colour less the photo's
        self._embeddings: list[Array] = []

    @property
    def scores(self) -> Scores:
        """The means over the frames seen. A product that is never in the frame scores 0."""
        product, leftover, flicker, frozen = (fmean(values.values() or [0]) for values in self._by_frame.values())
        fidelity = None if self.look is None else float(self.look @ self.photo)
        return Scores(product=product, fidelity=fidelity, leftover=leftover, flicker=max(flicker, 0), frozen=frozen)

    @property
    def worst_frames(self) -> dict[str, int]:
        """For each score, the frame on which it was worst."""
        return {
            name: (min if name == "product" else max)(values, key=values.__getitem__)
            for name, values in self._by_frame.items()
            if values
        }

    @property
    def drift(self) -> float | None:
        """The furthest that the product's colour drifts from its start, in delta E. None for too few frames."""
        drifts = []
        for casts in self._casts:
            if (count := len(casts) // DRIFT_FRAMES) > 1:
                means = np.reshape(casts[: count * DRIFT_FRAMES], (count, DRIFT_FRAMES, 3)).mean(axis=1) * (2, 1, 1)
                drifts.append(float(_delta_e(means, means[0]).max()))
        return max(drifts, default=None)

    @property
    def look(self) -> Array | None:
        """(D,) the mean unit embedding of the close-ups. Its dot product with `photo` is their mean cosine."""
        return np.mean(self._embeddings, axis=0) if self._embeddings else None

    @cached_property
    def photo(self) -> Array:
        assert self._dino
        return embed_photo(self._dino, self._layout.product)

    def embed(self, index: int, result: Frame) -> None:
        if self._dino:
            self._embeddings.append(embed_close_up(self._dino, result, self._layout.boxes[index]))

    def update(self, index: int, source: Frame, result: Frame) -> None:
        if index in self._starts:
            self._previous = None
            self._recent.clear()
            self._casts.append([])
        box = self._layout.boxes[index]
        pixel = 1.2 * max(*box[2:4], *self._old_boxes[index, 2:4]) / SIDE
        grid = np.stack(np.meshgrid(range(SIDE), range(SIDE)), axis=-1) + 0.5 - SIDE / 2
        x, y = np.moveaxis(np.floor(box[:2] + rotate_points(pixel * grid, box[4])).astype(int), -1, 0)
        inside = (x >= 0) & (y >= 0) & (x < source.shape[1]) & (y < source.shape[0])
        old = inside & self._old_masks[index][y * inside, x * inside]
        own_box = np.array([SIDE / 2, SIDE / 2, *box[2:4] / pixel, 0])
        drawn = self._layout.product.draw(own_box, View.native(0, 0, SIDE, SIDE))
        before, after = (_crop_square(frame, box, pixel) for frame in (source, result))
        shown = inside & (drawn[..., 3] > 0.5)

        if shown.any():
            expected = 255 * drawn[..., :3] + (1 - drawn[..., 3:]) * after
            found, wanted = (_lab(cv2.GaussianBlur(image, (0, 0), 1)) for image in (after, expected))
            self._by_frame["product"][index] = float((_delta_e(found, wanted)[shown] < SAME_COLOUR).mean())
            self._casts[-1].append((found - wanted)[shown].mean(axis=0))
        self._recent.append(labs := np.stack([_lab(before), _lab(after)]))
        if old.any():
            # Where the old object looks like its surroundings, nobody could tell whether it is gone.
            background = _lab(inpaint(before, ~dilate(old, 2)))
            stands_out = _delta_e(labs[0], background) > SAME_COLOUR
            stays = _delta_e(*labs) < np.minimum(_delta_e(labs[1], background), SAME_COLOUR)
            uncovered = old & ~dilate(drawn[..., 3] > 0.1, 1)
            self._by_frame["leftover"][index] = float((uncovered & stands_out & stays).sum() / old.sum())
        if len(self._recent) == 3 and (old | shown).any():
            jitter = _delta_e(self._recent[1], (self._recent[0] + self._recent[2]) / 2)[:, old | shown].mean(axis=1)
            self._by_frame["flicker"][index - 1] = float(jitter[1] - jitter[0])
        if self._previous and (old | shown).any():
            earlier = np.stack([_lab(_crop_square(frame, box, pixel)) for frame in self._previous])  # at the same spot
            source_motion, result_motion = _delta_e(labs, earlier)[:, old | shown].mean(axis=1)
            if source_motion > MIN_MOTION:
                self._by_frame["frozen"][index] = float(result_motion < STILL_SHARE * source_motion)
        self._previous = source, result


def embed_close_up(dino: extractors.Dino, frame: Frame, box: Boxes) -> Array:
    """(D,) of the whole square around the product: masked by the photo's outline, anything would have its shape."""
    return _embed(dino, _crop_square(frame, box, CLOSE_UP * max(box[2:4]) / extractors.SIDE, extractors.SIDE))


def embed_photo(dino: extractors.Dino, product: Product) -> Array:
    """(D,) of the cut-out on grey, framed like a close-up."""
    fitted = ImageOps.contain(product.image, (round(extractors.SIDE / CLOSE_UP),) * 2)
    canvas = Image.new("RGB", (extractors.SIDE, extractors.SIDE), "grey")
    canvas.paste(fitted, ((canvas.width - fitted.width) // 2, (canvas.height - fitted.height) // 2), fitted)
    return _embed(dino, np.asarray(canvas))


def changed_outside(layout: Layout, index: int, source: Frame, result: Frame) -> float:
    """The share of the frame that differs from the source outside the hole, where the next frame will not."""
    height, width = source.shape[:2]
    whole = View(0, 0, width, height, (4 * SIDE, 4 * SIDE))
    differs = _delta_e(_lab(whole.crop(source)), _lab(whole.crop(result))) > SAME_COLOUR / 2
    return float((differs & (layout.holes.weights(index, whole) == 0)).mean())


def _embed(dino: extractors.Dino, image: Frame) -> Array:
    embedding = dino(image)
    return embedding / np.linalg.norm(embedding)


def _crop_square(frame: Frame, box: Boxes, pixel: float, size: int = SIDE) -> Frame:
    """(size, size, 3) around the centre of `box`, turned with it."""
    side = size * OVERSAMPLING
    axes = rotate_points(np.eye(2) * pixel / OVERSAMPLING, box[4]).T
    origin = box[:2] - 0.5 - axes @ np.full(2, (side - 1) / 2)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warp = np.column_stack([axes, origin])
    large = cv2.warpAffine(frame, warp, (side, side), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return cv2.resize(large, (size, size), interpolation=cv2.INTER_AREA)


def _lab(rgb: Array) -> Array:
    lab: Array = cv2.cvtColor((rgb / 255).astype(np.float32), cv2.COLOR_RGB2Lab)
    lab[..., 0] /= 2
    return lab


def _delta_e(one: Array, other: Array) -> Array:
    return np.linalg.norm(one - other, axis=-1)
