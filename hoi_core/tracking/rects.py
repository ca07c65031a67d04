"""Arithmetic on upright boxes, given as x0, y0, x1, y1."""

import math
from collections.abc import Sequence

from hoi_core.tracking.target import Box


def box_area(box: Box) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def box_side(box: Box) -> float:
    """The side of a square of the same area."""
    return math.sqrt(box_area(box))


def box_iou(one: Box, other: Box) -> float:
    shared = _shared_area(one, other)
    return shared / max(box_area(one) + box_area(other) - shared, 1e-9)


def share_inside(part: Box, whole: Box) -> float:
    return _shared_area(part, whole) / max(box_area(part), 1e-9)


def grown(box: Box, share: float) -> Box:
    """The box with a margin of `share` of its side."""
    margin = share * box_side(box)
    return box[0] - margin, box[1] - margin, box[2] + margin, box[3] + margin


def enclosing(boxes: Sequence[Box]) -> Box:
    x0, y0, x1, y1 = zip(*boxes, strict=True)
    return min(x0), min(y0), max(x1), max(y1)


def _shared_area(one: Box, other: Box) -> float:
    return box_area((max(one[0], other[0]), max(one[1], other[1]), min(one[2], other[2]), min(one[3], other[3])))
