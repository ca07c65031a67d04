"""Pictures and videos for people to check: thumbnails, previews and side-by-side comparisons."""

import math
from functools import partial
from itertools import islice

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from upath import UPath

from hoi_core.arrays import Array, Boxes, Frame, Mask
from hoi_core.layout.geometry import corners
from hoi_core.layout.placement import Layout
from hoi_core.layout.product import Product
from hoi_core.layout.view import View, resize
from hoi_core.media.mp4 import write_mp4
from hoi_core.media.video import Timeline, Video
from hoi_core.store import atomic_write

SIDE = 256  # pixels, of a panel's longer side
MASK, BOX, HOLE, VIEW, BACKDROP = (255, 0, 200), (255, 230, 0), (0, 70, 255), (0, 220, 255), (128, 128, 128)
PAPER, INK, HIGHLIGHT = (244, 242, 238), (36, 38, 46), (255, 255, 255)
CAPTION_HEIGHT, GAP = 34, 4
HEIGHT, MAX_FRAMES = 288, 162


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


def track_frame(frame: Frame, mask: Mask, hands: Mask | None, seconds: float) -> Frame:
    """A frame with its masks tinted, and with the time and the pixel scales by which a correction names a spot."""
    shown = _tinted(frame, 0.45 * mask, MASK)
    image = Image.fromarray(shown if hands is None else _tinted(shown, 0.35 * hands, VIEW))
    size = max(image.size) // 60 + 6
    draw, font, step = ImageDraw.Draw(image), ImageFont.load_default(size), 100 * math.ceil(size / 25)
    write = partial(draw.text, fill=HIGHLIGHT, font=font, stroke_width=2, stroke_fill=INK)
    for at in range(step, max(image.size), step):
        write((at, 0), f"|\n{at}", anchor="ma", align="center")
        write((0, at), f"- {at}", anchor="lm")
    write((image.width - size, image.height - size), f"{math.ceil(1000 * seconds) / 1000:.3f} s", anchor="rs")
    return np.asarray(image)


def _write_with_photo(path: UPath, panels: list[Frame], layout: Layout, size: tuple[int, int]) -> None:
    photo = ImageOps.pad(layout.product.image, size)
    on_grey = Image.alpha_composite(Image.new("RGBA", photo.size, BACKDROP), photo).convert("RGB")
    with atomic_write(path) as file:
        Image.fromarray(np.hstack([*panels, np.asarray(on_grey)])).save(file, "JPEG", quality=80)


def _tinted(frame: Frame, weights: Array, colour: tuple[int, int, int]) -> Frame:
    return (frame + weights[..., None] * (np.array(colour) - frame)).astype(np.uint8)


def _outline(frame: Frame, points: Array, colour: tuple[int, int, int]) -> None:
    cv2.polylines(frame, [np.rint(points).astype(np.int32)], True, colour, 1, cv2.LINE_AA)


def product_panel(product: Product, like: Frame) -> Frame:
    """The photo as a still video as long and as high as `like` (F, H, W, 3)."""
    height = like.shape[1]
    width = height * 2 // 3 // 2 * 2
    fitted = 0.8 * min(height, width / product.aspect)
    box = np.array([width / 2, height / 2, fitted * product.aspect, fitted, 0])
    drawn = product.draw(box, View.native(0, 0, width, height))
    still = (255 * drawn[..., :3] + (1 - drawn[..., 3:]) * np.array((222, 220, 215))).clip(0, 255).astype(np.uint8)
    return np.broadcast_to(still, (len(like), *still.shape))


def hole_panel(source: Frame, holes: Array) -> Frame:
    return (source + 0.6 * holes[..., None] * (np.array(HIGHLIGHT, np.float32) - source)).astype(np.uint8)


def write_comparison(source: Video, layout: Layout, others: dict[str, Video], path: UPath) -> None:
    """Writes the start of each video side by side, cropped to where the hole goes."""
    bounds = layout.holes.bounds[: layout.appearances[0].start + MAX_FRAMES]
    size = np.array([source.width, source.height])
    low, high = np.nanmin(bounds[:, :2], axis=0), np.nanmax(bounds[:, 2:], axis=0)
    reach = 0.6 * (high - low).max()
    low, high = (((low + high) / 2 + side * reach).clip(0, size) / size for side in (-1, 1))
    width = 2 * round(HEIGHT / 2 * np.divide(*((high - low) * size)))

    def panel(video: Video) -> Frame:
        (x0, y0), (x1, y1) = (np.rint(corner * (video.width, video.height)).astype(int) for corner in (low, high))
        shown = islice(video.frames(), layout.appearances[0].start, len(bounds))
        return np.stack([resize(frame[y0:y1, x0:x1], (width, HEIGHT), Image.Resampling.LANCZOS) for frame in shown])

    before = panel(source)
    panels = {"source": before, "photo": product_panel(layout.product, before)}
    write_side_by_side(panels | {name: panel(video) for name, video in others.items()}, path, source.timeline.fps)


def write_side_by_side(panels: dict[str, Frame], path: UPath, fps: float) -> None:
    """Writes captioned panels (F, H, w, 3) as one video, so that they stay in step, and its first frame as a poster."""
    font, columns = ImageFont.load_default(17), []
    for caption, frames in panels.items():
        strip = Image.new("RGB", (frames.shape[2], CAPTION_HEIGHT), PAPER)
        ImageDraw.Draw(strip).text((strip.width / 2, CAPTION_HEIGHT / 2), caption, INK, font, anchor="mm")
        strips = np.broadcast_to(np.asarray(strip), (len(frames), *strip.size[::-1], 3))
        column = np.concatenate([strips, frames], axis=1)
        columns += [column, np.full((*column.shape[:2], GAP, 3), PAPER, np.uint8)]
    video = np.concatenate(columns[:-1], axis=2)
    write_mp4(path, video, Timeline.constant(len(video), max(round(fps), 1)))
    with atomic_write(path.with_suffix(".png")) as poster:
        Image.fromarray(video[0]).save(poster, "PNG")
