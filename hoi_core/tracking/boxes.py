"""Fits temporally smooth oriented boxes to masks.

A mask's smallest rectangle jumps: its angle is only defined up to a quarter turn, a round object has none, and
fingers or the frame's edge eat into its sides. So each quantity is fitted over time, weighted by visibility.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.linalg import spsolve

from hoi_core.arrays import Array, Boxes, Mask
from hoi_core.layout.geometry import BoxTrack, rotate_points
from hoi_core.media.morphology import dilate
from hoi_core.tracking.rigid import agreed_angles, fuse_nearness, fuse_roll, resolve_quarter_turns

FACE_ON = 0.75  # the quantile of the areas that it shows
OVAL_TRUST = 12  # against 1 for a boxy outline: a curved surface's texture turns when it turns in depth
QUARTER = 90  # candidate angles, a degree apart
OCCLUSION_SECONDS = 1.5  # a dip in area that is shorter than this is occlusion, not distance
THIN = 0.3  # of the thickest part
TURN_COST = 0.004  # for a degree, against one frame of worst fit at 30 frames a second


@dataclass(frozen=True)
class _Outline:
    hull: Array  # (P, 2) pixel corners
    body: Array  # (Q, 2) the same without handles and straps, which do not show which way is up
    area: float
    on_edge: Array  # (P,) bool: cut off by the frame


def fit_boxes(masks: Iterable[Mask], fps: float, cuts: Sequence[int] = (), motion: Array | None = None) -> BoxTrack:
    """Fits a box to each mask. Each appearance starts with the side nearest to upright as the box's `height`.

    Given the texture's `motion` (N, 2, 2), the box is rigid: it has the object's face-on size, scaled by distance.
    """
    outlines = [_outline(mask) for mask in masks]
    smoothed, cover = np.full((2, len(outlines), 5), np.nan)
    visibility = np.zeros(len(outlines))
    seen = np.flatnonzero([outline is not None for outline in outlines])
    # An object that is hidden for a moment comes back turned as it was.
    was_away = np.diff(seen) > max(OCCLUSION_SECONDS * fps, 1)
    in_new_shot = np.diff(np.searchsorted(cuts, seen, side="right")) > 0
    for frames in np.split(seen, 1 + np.flatnonzero(was_away | in_new_shot)):
        if shown := [outline for index in frames if (outline := outlines[index])]:
            moves = None if motion is None else motion[frames]
            smoothed[frames], cover[frames], visibility[frames] = _fit(shown, frames, fps, moves)
    return BoxTrack(smoothed, cover, visibility, cuts)


def _outline(mask: Mask) -> _Outline | None:
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    if not width:
        return None
    crop = np.pad(mask[y : y + height, x : x + width], 1)
    depth = cv2.distanceTransform(crop.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
    thin = THIN * depth.max()
    hull, body = _hull(crop) + np.array([x - 1, y - 1]), _hull(dilate(depth > thin, 1.5 * thin) & crop)
    on_edge = ((hull <= 1) | (hull >= np.array(mask.shape[::-1]) - 1)).any(axis=1)
    return _Outline(hull, body, float(np.count_nonzero(crop)), on_edge)


def _hull(mask: Mask) -> Array:
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    pixels = cv2.convexHull(np.concatenate(contours))
    corners = (pixels + np.array([(0, 0), (1, 0), (0, 1), (1, 1)], np.int32)).reshape(-1, 2)
    return cv2.convexHull(corners)[:, 0].astype(float)


def _fit(outlines: list[_Outline], frames: Array, fps: float, motion: Array | None) -> tuple[Boxes, Boxes, Array]:
    areas = np.array([outline.area for outline in outlines])
    whole_areas = ndimage.grey_closing(areas, size=round(OCCLUSION_SECONDS * fps) | 1, mode="reflect")
    is_clipped = np.array([outline.on_edge.any() for outline in outlines])
    confidence = (areas / whole_areas) ** 6 * np.where(is_clipped, 0.05, 1)

    angles = _angles(outlines, confidence * 30 / fps)
    if motion is None:
        angles = _smooth(angles, np.sqrt(confidence), frames, 0.08 * fps)
    else:
        angles = _smooth(_roll(outlines, angles, confidence, motion, fps), np.ones(len(frames)), frames, 0.05 * fps)
    local = [rotate_points(outline.hull, -angle) for outline, angle in zip(outlines, angles, strict=True)]
    low, high = np.array([p.min(axis=0) for p in local]), np.array([p.max(axis=0) for p in local])  # (N, 2)
    sizes = np.exp(_smooth(np.log(high - low), confidence, frames, 0.2 * fps))

    # What is hidden could lie on either side, except that the frame's edge says which.
    hidden = np.maximum(sizes - (high - low), 0)
    towards_edge = np.array([_clipped_side(p, o.on_edge) for p, o in zip(local, outlines, strict=True)])
    middle = (low + high) / 2
    certainty = 1 / (1 + (15 * (hidden / sizes).max(axis=1)) ** 4)
    centres = _smooth(rotate_points(middle + towards_edge * hidden / 2, angles), certainty, frames, 0.04 * fps)
    # Smoothing must not let the box lag behind a fast hand.
    slack = hidden / 2 + 0.02 * sizes
    local_centres = np.clip(rotate_points(centres, -angles), middle - slack, middle + slack)
    centres = rotate_points(local_centres, angles)

    needed = np.maximum(2 * np.maximum(high - local_centres, local_centres - low), sizes)
    growth = ndimage.uniform_filter1d(ndimage.maximum_filter1d(needed - sizes, 5, axis=0), 5, axis=0)
    cover = np.maximum(sizes + growth, needed)
    if motion is not None:
        nearness = fuse_nearness(sizes, confidence, motion, fps)[:, None]
        at_one_distance = sizes / nearness
        face_on = np.argsort(at_one_distance.prod(axis=1))[round(FACE_ON * (len(sizes) - 1))]
        sizes = at_one_distance[face_on] * nearness
    visibility = areas / sizes.prod(axis=1) * confidence
    return np.column_stack([centres, sizes, angles]), np.column_stack([centres, cover, angles]), visibility


def _roll(outlines: list[_Outline], angles: Array, confidence: Array, motion: Array, fps: float) -> Array:
    """The outline's `angles`, corrected by the texture. An outline is trusted as far as it is boxy or long."""

    def extents(angles: Array) -> Array:
        return np.array([np.ptp(rotate_points(o.body, -a), axis=0) for o, a in zip(outlines, angles, strict=True)])

    sizes = extents(angles := resolve_quarter_turns(angles, extents(angles)))
    moments = [cv2.moments(one.body.astype(np.float32)) for one in outlines]
    fill = np.array([one["m00"] for one in moments]) / sizes.prod(axis=1)
    has_an_axis = np.maximum((fill - 0.8) / 0.1, (sizes.max(axis=1) / sizes.min(axis=1) - 1.5) / 0.5).clip(0, 1)
    # Twice the principal axis' angle, with the eccentricity as its length.
    axes = np.array([complex(m["mu20"] - m["mu02"], 2 * m["mu11"]) / (m["mu20"] + m["mu02"]) for m in moments])
    is_oval = (1 - has_an_axis) * ((np.abs(axes) - 0.2) / 0.1).clip(0, 1)
    levels = angles + is_oval * (agreed_angles(angles, np.angle(axes) / 2) - angles)
    roll = fuse_roll(angles, levels, sizes, (has_an_axis + OVAL_TRUST * is_oval) * confidence, motion, fps)
    if np.median(has_an_axis) < 0.5:  # its shape does not say which way is up, and things are mostly held upright
        roll -= (np.median(roll) + np.pi / 4) % (np.pi / 2) - np.pi / 4
    return roll


def _angles(outlines: list[_Outline], confidence: Array) -> Array:
    """The unwrapped path of angles that best trades tight boxes against turning (Viterbi)."""
    degrees = np.arange(QUARTER)
    steps = (degrees[:, None] - degrees + 45) % QUARTER - 45  # (to, from)
    turning = TURN_COST * np.abs(steps) * (1 + np.abs(steps) / 30)
    total = 2 * TURN_COST * np.abs(steps[:, 0])  # without evidence, start upright
    came_from = np.empty((len(outlines), QUARTER), np.uint8)
    angularity = np.empty(len(outlines))
    for index, outline in enumerate(outlines):
        box_areas = np.ptp(rotate_points(outline.body[:, None], -np.radians(degrees)), axis=0).prod(axis=1)  # (90,)
        misfit = box_areas / box_areas.min() - 1
        # Every box fits a round outline about equally, so such a frame gets no weight.
        angularity[index] = misfit.max()
        weight = np.clip((angularity[index] - 0.08) / 0.2, 0, 1) * confidence[index]
        options = total + turning
        came_from[index] = options.argmin(axis=1)
        total = options.min(axis=1) + weight * misfit / max(misfit.max(), 1e-9)
    path = [int(total.argmin())]
    for choices in came_from[:0:-1]:
        path.append(int(choices[path[-1]]))
    angles: Array = np.radians(np.unwrap(steps[path[::-1], 0], period=QUARTER))
    # A ball's only straight side is where the hand occludes it: that shows how it turns, but not which way is up.
    return angles - angles[0] if np.median(angularity) < 0.22 else angles


def _clipped_side(points: Array, on_edge: Array) -> Array:
    """(2,) from -1 to 1: the end of each box axis at which the frame cuts the outline; 0 if it does not."""
    if not on_edge.any():
        return np.zeros(2)
    position = (points - points.min(axis=0)) / np.ptp(points, axis=0)
    return (position[on_edge].max(axis=0) > 0.97).astype(float) - (position[on_edge].min(axis=0) < 0.03)


def _smooth(values: Array, weights: Array, frames: Array, span: float) -> Array:
    """Whittaker's smoother: near `values` (N, ...) where `weights` are high, with little bending over `span` frames."""
    if len(frames) < 3:
        return values
    slopes = sparse.diags(1 / np.diff(frames)) @ _difference(len(frames))
    bends = _difference(len(frames) - 1) @ slopes
    weights = weights / weights.max() + 1e-6
    system = sparse.diags(weights) + span**4 * (bends.T @ bends)
    smoothed = spsolve(system.tocsc(), (values.T * weights).T).reshape(values.shape)
    return np.clip(smoothed, values.min(axis=0), values.max(axis=0))  # no overshoot past unclear ends


def _difference(count: int) -> sparse.spmatrix:
    return sparse.diags([-1.0, 1.0], [0, 1], shape=(count - 1, count))
