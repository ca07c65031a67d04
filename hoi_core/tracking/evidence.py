"""How much each detected object on one frame looks held: by contact with a person, and by motion."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame, Mask
from hoi_core.media.morphology import convex_hull, dilate
from hoi_core.tracking.detector import Detection
from hoi_core.tracking.likeness import palette
from hoi_core.tracking.sam import Prompt, Sam, full_mask

SIDE = 480  # pixels at which contact and motion are measured
MOST_OBJECTS, MOST_PEOPLE = 16, 4
SURE_OF_A_NAME = 0.1  # an open vocabulary's score
# Labels are often wrong, so these only count against a box: they are worn, sat on or stood before, not held.
NOT_HELD = {
    "tie",
    "chair",
    "couch",
    "sofa",
    "bed",
    "bench",
    "dining table",
    "table",
    "tv",
    "refrigerator",
    "oven",
    "sink",
}


@dataclass(frozen=True, eq=False)
class Evidence:
    detection: Detection
    score: float  # from 0 to 1
    area: float  # share of the frame
    palette: Array


def weigh(
    sam: Sam,
    frame: Frame,
    neighbours: Sequence[Frame],
    objects: list[Detection],
    people: list[Detection],
    is_named: bool = False,
) -> list[Evidence]:
    """`neighbours` are frames shortly before and after `frame`. `is_named`: the user's words found the objects."""
    objects, people = _distinct(objects)[:MOST_OBJECTS], _distinct(people)[:MOST_PEOPLE]
    if not objects:
        return []
    small = _shrunk(frame)
    prompts = [Prompt.box(*detection.box) for detection in (*objects, *people)]
    logits, ratings = sam.propose(frame, (0, 0, frame.shape[1], frame.shape[0]), prompts)
    rect, nothing = (0, 0, small.shape[1], small.shape[0]), np.zeros(small.shape[:2], bool)
    masks = [full_mask(own[rating.argmax()], rect, small.shape) for own, rating in zip(logits, ratings, strict=True)]
    person = np.logical_or.reduce([nothing, *masks[len(objects) :]])
    skin = person & _skin_coloured(small)
    outlined = [(detection, mask) for detection, mask in zip(objects, masks, strict=False) if mask.any()]
    # A patterned object before a plain wall would otherwise pass for the background.
    movable = [mask for detection, mask in outlined if detection.label not in NOT_HELD]
    flows = [_own_motion(small, _shrunk(other), ~np.logical_or.reduce([person, *movable])) for other in neighbours]

    weighed = []
    for detection, mask in outlined:
        held = _contact(mask, person, skin) * _motion(mask, flows)
        if is_named:
            score = _saturated(detection.score, SURE_OF_A_NAME) * (0.28 + 0.72 * held)
        else:
            score = held * _plausibility(detection, mask, skin)
        weighed.append((mask, Evidence(detection, score, float(mask.mean()), palette(small, mask))))
    # A label or a screen looks as held as the thing that it is on.
    return [
        part
        for mask, part in weighed
        if not any(
            whole.area > 1.2 * part.area and whole.score > 0.6 * part.score and _share(around, mask) > 0.8
            for around, whole in weighed
        )
    ]


def _contact(mask: Mask, person: Mask, skin: Mask) -> float:
    """A person must touch it. Skin around it and fingers across it count for more, but a hand may be gloved."""
    rim = dilate(mask, 1)
    ring = dilate(mask, 2 + 0.15 * np.sqrt(mask.sum())) & ~rim
    touch, hand, grip = _share(person, ring), _share(skin, ring), _share(skin & ~rim, convex_hull(mask))
    return _saturated(touch, 0.15) * (0.25 + 0.45 * _saturated(hand, 0.12) + 0.3 * _saturated(grip, 0.03))


def _motion(mask: Mask, flows: list[Array]) -> float:
    """Never 0, since a hand may hold still."""
    sides_moved = max((float(np.median(flow[mask]) / np.sqrt(mask.sum())) for flow in flows), default=0)
    return 0.3 + 0.7 * _saturated(sides_moved, 0.08)


def _plausibility(detection: Detection, mask: Mask, skin: Mask) -> float:
    """Low for a wristwatch, for furniture, and for a box that holds only the arm."""
    size = _saturated(mask.mean(), 0.008) ** 0.5 * float(np.clip(2 - mask.mean() / 0.3, 0.05, 1))
    kind = 0.25 if detection.label in NOT_HELD else 1
    return float(size * kind * (1 - 0.6 * _share(skin, mask)) * detection.score**0.3)


def _distinct(detections: list[Detection]) -> list[Detection]:
    """Detectors repeat a box under several labels; the best of them stays."""
    kept: list[Detection] = []
    for detection in detections:
        x0, y0, x1, y1 = detection.box
        slack = 0.08 * (x1 - x0 + y1 - y0)
        if all(np.abs(np.subtract(detection.box, other.box)).max() > slack for other in kept):
            kept.append(detection)
    return kept


def _own_motion(frame: Frame, other: Frame, background: Mask) -> Array:
    """(h, w) how far each pixel moves, less what the camera's motion explains."""
    greys = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (frame, other)]
    flow = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(*greys, None)  # (h, w, 2)
    points = np.moveaxis(np.indices(background.shape)[::-1], 0, -1).astype(np.float32, order="C")
    corners = cv2.goodFeaturesToTrack(greys[0], 400, 0.003, 12, mask=dilate(background, -4).astype(np.uint8))
    if corners is not None and len(corners) >= 12:
        x, y = corners[:, 0].astype(int).T
        camera, _ = cv2.estimateAffinePartial2D(points[y, x], (points + flow)[y, x], ransacReprojThreshold=1.5)
        if camera is not None:
            flow -= cv2.transform(points, camera) - points
    distance: Array = np.linalg.norm(flow, axis=2)
    return distance


def _skin_coloured(frame: Frame) -> Mask:
    """Skin of every tone shares this range of chroma, and so do wood and cardboard."""
    _, red, blue = np.moveaxis(cv2.cvtColor(frame, cv2.COLOR_RGB2YCrCb), 2, 0)
    skin: Mask = (red >= 133) & (red <= 177) & (blue >= 80) & (blue <= 130)
    return skin


def _shrunk(frame: Frame) -> Frame:
    scale = SIDE / max(frame.shape)
    size = [max(round(scale * side), 32) for side in frame.shape[1::-1]]
    shrunk: Frame = cv2.resize(frame, size, interpolation=cv2.INTER_AREA)
    return shrunk


def _share(mask: Mask, region: Mask) -> float:
    return float((mask & region).sum() / max(region.sum(), 1))


def _saturated(value: float, enough: float) -> float:
    return float(min(value / enough, 1))
