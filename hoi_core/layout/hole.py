"""The hole: the soft region to regenerate (section 3.5 of the paper), and pasting back through it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.ndimage import distance_transform_edt

from hoi_core.arrays import Array, Boxes, Frame, Mask, MaskSequence
from hoi_core.layout.geometry import corners, resized, rotate_points, side
from hoi_core.layout.hands import KnownHands
from hoi_core.layout.view import View
from hoi_core.recipe import Hole

SQRT2 = np.sqrt(2)  # the ellipse through a box's corners has axes this much longer than its sides
RIM = 0.2  # of the feather: the soft edge where an object's box overlaps what is kept


@dataclass(frozen=True)
class Keep:
    """What the hole must leave alone: faces, a user's mask and, if it is close, the hands."""

    faces: Array  # (N, F, 4) x0, y0, x1, y1; NaN where a frame has fewer than F
    mask_on: Callable[[int], Mask] | None = None
    hands: MaskSequence | None = None
    held: MaskSequence | None = None  # the object in those hands, which tells in front from behind

    def distance(self, frame: int, x: Array, y: Array, pixel: Array) -> Array | None:
        """(h, w) pixels from the grid of `x` (w,) and `y` (h,) to a face or the mask; None if there is neither."""
        distances = [
            np.hypot(np.maximum(np.maximum(x0 - x, x - x1), 0), np.maximum(np.maximum(y0 - y, y - y1), 0)[:, None])
            for x0, y0, x1, y1 in self.faces[frame]
            if not np.isnan(x0)
        ]
        if self.mask_on and (kept := self.mask_on(frame)[np.ix_(y.astype(int), x.astype(int))]).any():
            distances.append(distance_transform_edt(~kept, sampling=pixel[::-1]))
        return np.minimum.reduce(distances) if distances else None


@dataclass(frozen=True)
class Holes:
    """The hole on each of N frames. Ellipses are stored as the boxes that they are inscribed in."""

    ellipses: Boxes | None  # (N, K, 5) weight 1 inside. A close hole has none: it is the boxes in `objects`.
    feather: Array  # (N,) pixels outside those over which the weight falls to 0
    shape: tuple[int, ...]  # of the frames
    objects: Boxes  # (N, 2, 5) the old object and the product, with their margins: only hands are kept there
    keep: Keep | None
    hands: KnownHands | None = None

    @cached_property
    def bounds(self) -> Array:
        """(N, 4) x0, y0, x1, y1 around every pixel of non-zero weight."""
        if self.ellipses is None:
            points, feather = corners(self.objects), self.feather[:, None]
            return np.concatenate([points.min(axis=(1, 2)) - feather, points.max(axis=(1, 2)) + feather], axis=-1)
        a, b = np.moveaxis(self.ellipses[..., 2:4] / 2 + self.feather[:, None, None], -1, 0)
        cos, sin = np.cos(self.ellipses[..., 4]), np.sin(self.ellipses[..., 4])
        reach = np.stack([np.hypot(a * cos, b * sin), np.hypot(a * sin, b * cos)], axis=-1)
        centres = self.ellipses[..., :2]
        return np.concatenate([(centres - reach).min(axis=1), (centres + reach).max(axis=1)], axis=-1)

    def around(self, frame: int, room: int = 0) -> View:
        """The rectangle of the frame's own pixels that holds the hole, and `room` more on each side."""
        x0, y0 = np.floor(self.bounds[frame, :2] - room).astype(int).tolist()
        x1, y1 = np.ceil(self.bounds[frame, 2:] + room).astype(int).tolist()
        return View.native(x0, y0, x1 - x0, y1 - y0).within(self.shape)

    def weights(self, frame: int, view: View) -> Array:
        """Rasterises the hole as (h, w) float32 on the view's pixels; 1 = generate."""
        x, y = self._grid(view)
        blur, feather = float(view.pixel.max() - 1), float(self.feather[frame])  # scaling down smears an edge by `blur`
        past_sides = [_past_sides(box, x, y, blur) for box in self.objects[frame]]
        if self.ellipses is None:
            distance = np.minimum(*(np.hypot(np.maximum(u, 0), np.maximum(v, 0)) for u, v in past_sides))
            ramp = (1 - distance / feather).clip(0, 1)
        else:
            ramp = np.maximum.reduce([_ellipse_ramp(one, x, y, blur, feather) for one in self.ellipses[frame]])
        weights: Array = ramp * ramp * (3 - 2 * ramp)
        in_a_box = (1 - np.minimum(*(np.maximum(u, v) for u, v in past_sides)) / (RIM * feather)).clip(0, 1)
        if self.keep and (from_kept := self.keep.distance(frame, x, y, view.pixel)) is not None:
            weights *= np.maximum((from_kept / feather).clip(0, 1), in_a_box).astype(np.float32)
        if self.hands:
            hands = self.hands.sample(frame, x, y)
            weights *= 1 - (hands.depth - blur).clip(0, 1) * (1 - hands.behind * in_a_box)
        return weights

    def on_hands(self, frame: int, view: View) -> Array:
        """(h, w) float32, 1 on the hands with their edges, in front or behind; 0 throughout unless they are known."""
        if not self.hands:
            return np.zeros(view.size[::-1], np.float32)
        return self.hands.sample(frame, *self._grid(view)).cover

    def _grid(self, view: View) -> tuple[Array, Array]:
        """The centres of the view's pixels, x (w,) and y (h,). Past the frame's edge the last repeat, as in a crop."""
        x = (view.x + (np.arange(view.size[0]) + 0.5) * view.pixel[0]).clip(0.5, self.shape[1] - 0.5)
        y = (view.y + (np.arange(view.size[1]) + 0.5) * view.pixel[1]).clip(0.5, self.shape[0] - 0.5)
        return x, y


def _ellipse_ramp(ellipse: Boxes, x: Array, y: Array, blur: float, feather: float) -> Array:
    """(h, w) 1 inside the ellipse grown by `blur`, falling to 0 over `feather` pixels."""
    (u, v), (a, b) = _to_box_coordinates(ellipse, x, y), (ellipse[2:4] / 2 + blur).tolist()
    past_inner = np.maximum(np.hypot(u / a, v / b) - 1, 0)
    before_outer = np.maximum(1 - np.hypot(u / (a + feather), v / (b + feather)), 0)
    ramp: Array = before_outer / (before_outer + past_inner)
    return ramp


def _past_sides(box: Boxes, x: Array, y: Array, blur: float) -> tuple[Array, Array]:
    """Two (h, w): pixels past the left or right and the top or bottom of the box grown by `blur`; negative within."""
    (u, v), (a, b) = _to_box_coordinates(box, x, y), (box[2:4] / 2 + blur).tolist()
    return np.abs(u) - a, np.abs(v) - b


def _to_box_coordinates(box: Boxes, x: Array, y: Array) -> tuple[Array, Array]:
    """Two (h, w) float32 arrays: the grid of `x` (w,) and `y` (h,) in the box's own coordinates."""
    dx, dy = (x - box[0]).astype(np.float32)[None], (y - box[1]).astype(np.float32)[:, None]
    cos, sin = float(np.cos(box[4])), float(np.sin(box[4]))
    return dx * cos + dy * sin, dy * cos - dx * sin


def margin(boxes: Boxes, settings: Hole) -> Array:
    """(N,) pixels added all round a box, for blurred edges and masks that are slightly off."""
    return np.maximum(settings.margin * side(boxes), 2)


def plan_holes(old: Boxes, product: Boxes, shape: tuple[int, ...], settings: Hole, keep: Keep | None = None) -> Holes:
    """Plans holes with weight 1 on the whole of both boxes, but for the hands that a close hole keeps."""
    padded = [resized(boxes, boxes[:, 2:4] + 2 * margin(boxes, settings)[:, None]) for boxes in (old, product)]
    around_old, around_product = (resized(boxes, SQRT2 * boxes[:, 2:4]) for boxes in padded)
    ellipses = None
    if settings.kind == "union":
        ellipses = np.stack([around_old, around_product], axis=1)
    elif settings.kind == "paper":
        ellipse = grow_to_aspect(around_old, product)
        ellipses = resized(ellipse, ellipse[:, 2:4] * np.maximum(reach(padded[1], ellipse), 1)[:, None])[:, None]
    holes = Holes(ellipses, np.maximum(settings.feather * side(old), 1), shape, np.stack(padded, axis=1), keep)
    if settings.uses_hands and keep and keep.hands is not None and keep.held is not None:
        return replace(holes, hands=KnownHands(keep.hands, keep.held, old, holes.bounds))
    return holes


def grow_to_aspect(ellipses: Boxes, like: Boxes) -> Boxes:
    """The smallest ellipses with the proportions and angle of `like` that hold `ellipses`."""
    axes = rotate_points(ellipses[:, None, 2:4] * np.eye(2), (ellipses[:, 4] - like[:, 4])[:, None])  # (N, 2, 2)
    growth = np.linalg.norm(np.nan_to_num(axes / like[:, None, 2:4]), ord=2, axis=(1, 2))
    return np.column_stack([ellipses[:, :2], like[:, 2:4] * growth[:, None], like[:, 4]])


def reach(boxes: Boxes, ellipses: Boxes) -> Array:
    """(N,) how far each box's corners reach, where 1 is the ellipse's rim."""
    local = rotate_points(corners(boxes) - ellipses[:, None, :2], -ellipses[:, None, 4])
    return np.linalg.norm(2 * local / ellipses[:, None, 2:4], axis=-1).max(axis=1)


def paste_back(source: Frame, patch: Frame, view: View, holes: Holes, frame: int) -> Frame:
    """`source` with `patch` (the view's pixels) blended in by the hole. Where its weight is 0, nothing changes."""
    inner = view.within(source.shape)
    weights = holes.weights(frame, inner)[..., None]
    result = source.copy()
    around = source[inner.slices].astype(np.float32)
    result[inner.slices] = np.rint(around + weights * (view.uncrop(patch, source.shape) - around))
    return result


def anchor_colour(patches: Frame, sources: Frame, weights: Array) -> Frame:
    """Removes the colour cast that `patches` (F, h, w, 3) show around the hole, where the answer is known."""
    known = weights < 0.5  # (F, h, w)
    if known.mean() < 0.02:
        return patches
    cast = (patches[known].astype(np.float32) - sources[known]).mean(axis=0)
    return np.rint(patches - cast).clip(0, 255).astype(np.uint8)
