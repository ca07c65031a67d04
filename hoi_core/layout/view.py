"""Windows and views: which frames are denoised together, and which rectangle of them the model sees."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from hoi_core.arrays import Array, Frame
from hoi_core.recipe import Views

KEYFRAME_CONTEXT = 1.5  # its view's side over the hole's, so that the model sees the hands and the light


@dataclass(frozen=True)
class View:
    """A rectangle of the frame (it may reach past the edges), sampled at `size` = (width, height)."""

    x: int
    y: int
    width: int
    height: int
    size: tuple[int, int]

    @classmethod
    def native(cls, x: int, y: int, width: int, height: int) -> "View":
        return cls(x, y, width, height, (width, height))

    @property
    def pixel(self) -> Array:
        """(2,) the size of one of the view's pixels in the frame's."""
        return np.array([self.width, self.height]) / self.size

    def within(self, shape: tuple[int, ...]) -> "View":
        """The part that lies inside a frame of `shape`, at the frame's resolution."""
        x0, x1 = np.clip((self.x, self.x + self.width), 0, shape[1]).tolist()
        y0, y1 = np.clip((self.y, self.y + self.height), 0, shape[0]).tolist()
        return View.native(x0, y0, x1 - x0, y1 - y0)

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    def crop(self, frame: Frame) -> Frame:
        """(h, w, 3) at `size`. Past the frame's edge its last pixels repeat; see `Holes.weights`."""
        inner = self.within(frame.shape)
        top, left = inner.y - self.y, inner.x - self.x
        padding = ((top, self.height - inner.height - top), (left, self.width - inner.width - left), (0, 0))
        return resize(np.pad(frame[inner.slices], padding, mode="edge"), self.size, Image.Resampling.HAMMING)

    def uncrop(self, patch: Frame, shape: tuple[int, ...]) -> Frame:
        """The inverse of `crop`: the pixels of `self.within(shape)`."""
        inner = self.within(shape)
        full = resize(patch, (self.width, self.height), Image.Resampling.LANCZOS)
        return full[inner.y - self.y :, inner.x - self.x :][: inner.height, : inner.width]


def resize(image: Frame, size: tuple[int, int], method: Image.Resampling) -> Frame:
    return np.asarray(Image.fromarray(image).resize(size, method))


def chain_windows(frames: range, length: int) -> list[range]:
    """Splits `frames` into windows that overlap by one frame. Only the final one may be short."""
    starts = range(frames.start, max(frames.stop - 1, frames.start + 1), length - 1)
    return [range(start, min(start + length, frames.stop)) for start in starts]


def plan_views(bounds: Array, windows: list[range], shape: tuple[int, ...], settings: Views) -> list[View]:
    """One view for each of the successive `windows`. `bounds` is `Holes.bounds`."""
    low, high = _needed_rects(bounds, windows, shape, settings)
    buckets, scale = _snap_to_buckets(high - low, shape, settings)
    extents = np.ceil(buckets / scale - 1e-6).astype(int)
    room = np.array([shape[1], shape[0]]) - extents  # negative where the view is larger than the frame
    corners = np.clip((low + high - extents) // 2, np.minimum(room, 0), np.maximum(room, 0)).astype(int)
    return [View(x, y, w, h, (u, v)) for x, y, w, h, u, v in np.hstack([corners, extents, buckets]).tolist()]


def plan_buckets(bounds: Array, windows: list[range], shape: tuple[int, ...], settings: Views) -> Array:
    """(windows, 2) the sizes of `plan_views`' views, quickly enough for a whole catalog."""
    low, high = _needed_rects(bounds, windows, shape, settings)
    return _snap_to_buckets(high - low, shape, settings)[0]


def keyframe_view(bounds: Array, shape: tuple[int, ...], side: int) -> View:
    """A square around one frame's hole, `bounds` (4,), with its surroundings, sampled at `side` pixels."""
    frame_size = np.array([shape[1], shape[0]])
    low, high = bounds.reshape(2, 2).clip(0, frame_size)
    needed = max((high - low).max(), 1)
    extent = math.ceil(max(min(KEYFRAME_CONTEXT * needed, frame_size.min()), needed + 1))
    room = frame_size - extent
    x, y = np.clip((low + high - extent) // 2, np.minimum(room, 0), np.maximum(room, 0)).astype(int).tolist()
    return View(x, y, extent, extent, (side, side))


def _needed_rects(bounds: Array, windows: list[range], shape: tuple[int, ...], settings: Views) -> tuple[Array, Array]:
    """Two (windows, 2): the corners of what each view must show."""
    frame_size = np.array([shape[1], shape[0]])
    if not settings.crop:
        return np.zeros((len(windows), 2)), np.tile(frame_size, (len(windows), 1))
    firsts, lasts = np.array([window.start for window in windows]), [window[-1] for window in windows]
    covered = bounds[firsts[0] : lasts[-1] + 1]
    low = np.minimum(np.minimum.reduceat(covered[:, :2], firsts - firsts[0]), bounds[lasts, :2])
    high = np.maximum(np.maximum.reduceat(covered[:, 2:], firsts - firsts[0]), bounds[lasts, 2:])
    margin = settings.margin * np.sqrt((high - low).prod(axis=1, keepdims=True))
    return np.floor(low - margin).clip(0, frame_size), np.ceil(high + margin).clip(0, frame_size)


def _snap_to_buckets(sizes: Array, shape: tuple[int, ...], settings: Views) -> tuple[Array, Array]:
    """For each of `sizes` (windows, 2) the smallest bucket that holds it, and (windows, 1) its scale."""
    buckets = np.array(settings.buckets)  # (B, 2)
    fits = (buckets / np.maximum(sizes, 1)[:, None]).min(axis=2)  # (windows, B) the largest scale that fits
    scales = np.minimum(fits.max(axis=1, keepdims=True), min(1.0, (settings.short_side or np.inf) / min(shape[:2])))
    costs = buckets.prod(axis=1)
    if settings.own_scale:  # what lies past the frame's edge is streaks, so it counts thrice
        costs = 3 * costs - 2 * np.minimum(buckets, scales[..., None] * shape[1::-1]).prod(axis=2)
    else:
        scales[:] = scales.min()
    return buckets[np.lexsort((-fits, np.where(fits >= scales, costs, np.inf)))[:, 0]], scales
