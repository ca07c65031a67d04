"""Oriented boxes: plane geometry, and the held object's box on every frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from hoi_core.arrays import Array, Boxes


def rotate_points(points: Array, angles: Array | float) -> Array:
    """(..., 2) points turned clockwise about the origin; `angles` broadcasts against (...)."""
    cos, sin = np.cos(angles), np.sin(angles)
    x, y = points[..., 0], points[..., 1]
    return np.stack([x * cos - y * sin, x * sin + y * cos], axis=-1)


def corners(boxes: Boxes) -> Array:
    """(..., 4, 2), clockwise from the box's own top left."""
    offsets = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * boxes[..., None, 2:4] / 2
    return boxes[..., None, :2] + rotate_points(offsets, boxes[..., None, 4])


def side(boxes: Boxes) -> Array:
    """(...,) the side of the square of equal area: the unit for margins."""
    return np.sqrt(boxes[..., 2] * boxes[..., 3])


def resized(boxes: Boxes, sizes: Array) -> Boxes:
    result = boxes.copy()
    result[..., 2:4] = sizes
    return result


def runs(flags: Array, cuts: Sequence[int] = ()) -> list[range]:
    """The runs of consecutive true values. A new one also begins at each of `cuts`."""
    changes = np.flatnonzero(np.diff(flags.astype(np.int8), prepend=0, append=0)).tolist()
    return [range(start, stop) for start, stop in pairwise(sorted({*changes, *cuts})) if flags[start]]


@dataclass(frozen=True)
class BoxTrack:
    """The held object's oriented box on each of N frames."""

    smoothed: Boxes  # (N, 5) the object as it probably is, hidden parts included
    cover: Boxes  # (N, 5) the same, grown smoothly until it holds every pixel of the mask
    visibility: Array  # (N,) higher where less of the object is hidden; 0 without it
    cuts: Sequence[int]
    grips: Array | None = None  # (N, 3) x, y and the side of the patch by which a hand holds it; NaN without a hand
    hand_sides: Array | None = None  # (N,) of a hand's box, on the frames where the detector saw one

    @cached_property
    def present(self) -> Array:
        return ~np.isnan(self.smoothed[:, 0])

    @property
    def appearances(self) -> list[range]:
        """The runs of frames that show the object without a break or a cut."""
        return runs(self.present, self.cuts)
