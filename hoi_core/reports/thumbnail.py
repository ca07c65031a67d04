"""Small pictures for the pages: of a training pair, and of a result."""

import cv2
import numpy as np
from PIL import Image, ImageOps
from upath import UPath

from hoi_core.arrays import Array, Boxes, Frame, Mask
from hoi_core.layout.geometry import corners
from hoi_core.layout.placement import Layout
from hoi_core.layout.view import View
from hoi_core.store import atomic_write

SIDE = 256  # pixels, of a panel's longer side
MASK, BOX, HOLE, VIEW, BACKDROP = (255, 0, 200), (255, 230, 0), (0, 70, 255), (0, 220, 255), (128, 128, 128)


def write_thumbnail(path: UPath, frame: Frame, mask: Mask, box: Boxes, layout: Layout, view: View, index: int) -> None:
    """Writes three panels of a training pair: the mask and box, the hole and view, and the reference."""
    height, width = frame.shape[:2]
    scale = min(SIDE / max(height, width), 2)
    whole = View(0, 0, width, height, (max(round(width * scale), 1), max(round(height * scale), 1)))
    small = whole.crop(frame)
    tracked = _tinted(small, 0.45 * cv2.resize(mask.astype(np.float32), whole.size, interpolation=cv2.INTER_AREA), MASK)
    _outline(tracked, scale * corners(box), BOX)
    holed = _tinted(small, 0.5 * layout.holes.weights(index, whole), HOLE)
    seen = np.array([view.x + view.width / 2, view.y + view.height / 2, view.width, view.height, 0])
    _outline(holed, scale * corners(seen), VIEW)
    _write_with_photo(path, [tracked, holed], layout, (min(whole.size), whole.size[1]))


def write_preview(path: UPath, source: Frame, result: Frame, layout: Layout, index: int) -> None:
    """Writes three panels of a result: the hole before and after, and the product."""
    low, high = layout.holes.bounds[index].reshape(2, 2)
    frame_size = np.array(source.shape[1::-1])
    side = round(min((high - low).max(), frame_size.min()))
    x, y = ((low + high - side) / 2).clip(0, frame_size - side).astype(int).tolist()
    view = View(x, y, side, side, (SIDE, SIDE))
    _write_with_photo(path, [view.crop(source), view.crop(result)], layout, view.size)


def _write_with_photo(path: UPath, panels: list[Frame], layout: Layout, size: tuple[int, int]) -> None:
    photo = ImageOps.pad(layout.product.image, size)
    on_grey = Image.alpha_composite(Image.new("RGBA", photo.size, BACKDROP), photo).convert("RGB")
    with atomic_write(path) as partial:
        Image.fromarray(np.hstack([*panels, np.asarray(on_grey)])).save(partial, "JPEG", quality=80)


def _tinted(frame: Frame, weights: Array, colour: tuple[int, int, int]) -> Frame:
    return (frame + weights[..., None] * (np.array(colour) - frame)).astype(np.uint8)


def _outline(frame: Frame, points: Array, colour: tuple[int, int, int]) -> None:
    cv2.polylines(frame, [np.rint(points).astype(np.int32)], True, colour, 1, cv2.LINE_AA)
