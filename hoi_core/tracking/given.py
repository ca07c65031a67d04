"""Cleans the masks that a user gives for the held object, and refuses those that cannot be of one."""

import logging
from collections.abc import Iterator, Sequence
from itertools import pairwise

import cv2
import numpy as np
from upath import UPath

from hoi_core.arrays import Array, Mask
from hoi_core.errors import InputError
from hoi_core.media.masks import Masks, read_masks
from hoi_core.media.morphology import convex_hull, strays
from hoi_core.media.video import Video
from hoi_core.tracking.sam import bounding_rect, without_specks

log = logging.getLogger(__name__)

SPECK = 0.005  # of the mask's area, as for SAM's
STRETCH = 1.1  # times the area of the box, up to which specks are harmless
LEAST_AREA = 1e-4  # of the frame: 14 pixels square in 1080p
REMNANT = 0.02  # of the object's usual area: what a tracker leaves when the object is gone
LARGEST_REMNANT = 0.002  # of the frame
FLOODED = 0.8  # of the frame
LEAST_FILL = 0.45  # of the hull around its pieces; an object that a hand parts fills more
LEAP = 2  # times the area of the mask's rectangle, from one frame to the next
GLITCH_SECONDS, GLITCH_FRAMES = 0.2, 3  # the longer of these


def read_object_masks(path: UPath, video: Video, cuts: Sequence[int]) -> Masks:
    """The masks without specks, remnants and short glitches. Each kind of repair is logged as a warning."""
    name, count = f"mask {path}", len(video)
    areas, rects = np.zeros(count), np.zeros((count, 4))
    has_strays, is_scattered = np.zeros((2, count), bool)

    def cleaned() -> Iterator[Mask]:
        for index, given in enumerate(read_masks(path, video, "object")):
            mask, has_strays[index], is_scattered[index] = clean_mask(given)
            areas[index], rects[index] = np.count_nonzero(mask), bounding_rect(mask)
            yield mask

    masks = Masks.of(cleaned())
    areas /= video.width * video.height
    is_flooded = areas > FLOODED
    _check(name, areas, is_flooded, is_scattered)
    remnants = _remnants(areas, rects, (video.width, video.height))
    areas[remnants] = 0
    longest = max(round(GLITCH_SECONDS * video.timeline.fps), GLITCH_FRAMES)
    stand_ins = _glitches(name, areas > 0, rects, is_flooded, cuts, longest)
    if speckled := int((has_strays | remnants).sum()):
        log.warning(
            "%s has stray pixels away from the object on %d of %d frames: they are ignored", name, speckled, count
        )
    if stand_ins:
        frames = f"{len(stand_ins)} of {count} frames, first at {video.time_of(min(stand_ins)):.2f} s"
        log.warning("%s leaps off the object on %s: the nearest good frame's mask is used there", name, frames)
    if not stand_ins and not remnants.any():
        return masks

    def repaired(index: int) -> Mask:
        if index not in stand_ins:
            return masks[index] & ~remnants[index]
        source, (right, down) = stand_ins[index]
        shift = np.array([[1, 0, round(right)], [0, 1, round(down)]], np.float32)
        return cv2.warpAffine(masks[source].astype(np.uint8), shift, (video.width, video.height)) > 0

    return Masks.of(map(repaired, range(count)))


def clean_mask(mask: Mask) -> tuple[Mask, bool, bool]:
    """The object's pieces; whether others were dropped; and whether the mask looks like several objects."""
    count, labels, stats, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    if count <= 2:
        return mask, False, False
    kept = without_specks(mask & ~strays(mask), SPECK)
    areas = stats[:, cv2.CC_STAT_AREA]
    major = 1 + np.flatnonzero(areas[1:] >= areas[1:].max() / 3)
    is_scattered = len(major) > 8 or not kept.any()
    if len(major) > 1 and not is_scattered:
        hulls = sum(np.count_nonzero(convex_hull(labels == label)) for label in major)
        is_scattered = bool(hulls < LEAST_FILL * np.count_nonzero(convex_hull(np.isin(labels, major))))
    if _box_area(mask) <= STRETCH * _box_area(kept):  # slivers between the fingers
        return mask, False, is_scattered
    return kept, True, is_scattered


def _box_area(mask: Mask) -> float:
    if not mask.any():
        return 0
    width, height = cv2.minAreaRect(cv2.findNonZero(mask.astype(np.uint8)))[1]
    return float((width + 1) * (height + 1))


def _check(name: str, areas: Array, is_flooded: Array, is_scattered: Array) -> None:
    marked = np.count_nonzero(areas)
    if not marked:
        raise InputError(f"{name} is empty on every frame")
    if areas.max() < LEAST_AREA:
        raise InputError(f"{name} marks only specks, of at most {areas.max():.4%} of the frame")
    if is_flooded.sum() > marked / 2:
        raise InputError(f"{name} covers nearly the whole frame: it must show only the held object, white on black")
    if is_scattered[areas >= LEAST_AREA].mean() > 0.5:
        raise InputError(f"{name} marks several objects that lie far apart: keep only the held one, or give a box")


def _remnants(areas: Array, rects: Array, size: tuple[int, int]) -> Array:
    """(N,) bool: tiny masks that neither enter at the frame's edge nor continue a neighbouring frame's object."""
    is_tiny = (areas > 0) & (areas < min(REMNANT * np.percentile(areas[areas > 0], 90), LARGEST_REMNANT))
    is_at_edge = (rects[:, :2] == 0).any(axis=1) | (rects[:, 2:] == size).any(axis=1)
    is_object = (areas > 0) & ~is_tiny
    for order in (range(len(areas)), reversed(range(len(areas)))):
        for before, index in pairwise(order):
            if is_tiny[index] and is_object[before]:
                reach = 0.5 if is_at_edge[index] else 0.1
                is_object[index] |= _gap(rects[before], rects[index]) <= reach * _side(rects[before])
    return is_tiny & ~is_object


def _glitches(
    name: str, is_seen: Array, rects: Array, is_flooded: Array, cuts: Sequence[int], longest: int
) -> dict[int, tuple[int, Array]]:
    """Finds short runs where the mask swells or jumps, and then comes back. Raises for a long one.

    Maps each of their frames to the frame whose mask stands in for it, and to that mask's shift (2,).
    """
    stand_ins: dict[int, tuple[int, Array]] = {}
    centres = (rects[:, :2] + rects[:, 2:]) / 2
    for first, stop in pairwise([0, *cuts, len(rects)]):
        edges = [
            at
            for at in range(first + 1, stop)
            if _leaps(rects[at - 1], rects[at]) or not is_seen[at - 1 : at + 1].all()
        ]
        runs = [range(*ends) for ends in pairwise([first, *edges, stop])]
        for position, run in enumerate(runs):
            neighbours = [runs[at] for at in (position - 1, position + 1) if 0 <= at < len(runs)]
            neighbours = [each for each in neighbours if is_seen[each.start] and each.start not in stand_ins]
            ends = [each[-1] if each.start < run.start else each[0] for each in neighbours]
            if not is_seen[run.start] or not ends:
                continue
            growth = min(_area(rects[min(max(end, run[0]), run[-1])]) / _area(rects[end]) for end in ends)
            if len(ends) == 2:
                has_left = all(_gap(rects[end], rects[run.start]) > 0 for end in ends)
                # A hand that opens for a while may uncover twice as much.
                has_swollen = growth > (LEAP if len(run) <= longest else 2 * LEAP)
                is_glitch = (has_swollen or has_left) and not _leaps(*rects[ends])
            else:
                is_glitch = growth > 2 * LEAP and len(run) <= longest and len(run) < len(neighbours[0])
            if not is_glitch and not (is_flooded[run].all() and growth > LEAP):
                continue
            if len(run) > longest:
                raise InputError(
                    f"{name} leaps off the object from frame {run[0]} to {run[-1]}: mend it, or give a box"
                )
            for index in run:
                source = min(ends, key=lambda end: abs(end - index))
                centre = [np.interp(index, ends, centres[ends, axis]) for axis in (0, 1)]
                stand_ins[index] = source, centre - centres[source]
    return stand_ins


def _leaps(one: Array, other: Array) -> bool:
    small, large = sorted((_area(one), _area(other)))
    return large > LEAP * small or _gap(one, other) > 0.25 * max(_side(one), _side(other))


def _area(rect: Array) -> float:
    return float((rect[2] - rect[0]) * (rect[3] - rect[1]))


def _side(rect: Array) -> float:
    return float(max(rect[2] - rect[0], rect[3] - rect[1]))


def _gap(one: Array, other: Array) -> float:
    """The distance between two rectangles along the axis that parts them most; 0 if they touch."""
    return float(max(*(one[:2] - other[2:]), *(other[:2] - one[2:]), 0))
