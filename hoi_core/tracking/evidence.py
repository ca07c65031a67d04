"""Scores how likely each detected object on a frame is to be held: by contact with a person, and by motion."""

from dataclasses import dataclass

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame, Mask
from hoi_core.media.morphology import convex_hull, dilate
from hoi_core.tracking.detector import Detection
from hoi_core.tracking.reid import palette
from hoi_core.tracking.sam import Prompt, Sam, full_mask

SIDE = 480  # pixels at which contact and motion are measured
MAX_OBJECTS, MAX_PEOPLE = 16, 4
SURE_TEXT_SCORE = 0.1  # an open vocabulary's score
# Labels are often wrong, so these only count against a box: they are worn, sat on or stood before, not held.
FURNITURE = {"chair", "couch", "sofa", "bed", "bench", "dining table", "table", "tv", "refrigerator", "oven", "sink"}
NOT_HELD = {"tie", *FURNITURE}


@dataclass(frozen=True, eq=False)
class Evidence:
    detection: Detection
    score: float  # from 0 to 1
    area: float  # share of the frame
    palette: Array


def score_objects(
    sam: Sam, frame: Frame, neighbours: list[Frame], objects: list[Detection], people: list[Detection], is_named: bool
) -> list[Evidence]:
    """Scores `objects`. `neighbours` are frames shortly before and after; `is_named`: the user's text found them."""
    objects, people = _suppress_duplicates(objects)[:MAX_OBJECTS], _suppress_duplicates(people)[:MAX_PEOPLE]
    if not objects:
        return []
    small = _downscale(frame)
    prompts = [Prompt.box(*detection.box) for detection in (*objects, *people)]
    logits, ious = sam.propose(frame, (0, 0, frame.shape[1], frame.shape[0]), prompts)
    rect, blank = (0, 0, small.shape[1], small.shape[0]), np.zeros(small.shape[:2], bool)
    masks = [full_mask(own[iou.argmax()], rect, small.shape) for own, iou in zip(logits, ious, strict=True)]
    person = np.logical_or.reduce([blank, *masks[len(objects) :]])
    skin = person & _skin_coloured(small)
    outlined = [(detection, mask) for detection, mask in zip(objects, masks, strict=False) if mask.any()]
    # A patterned object before a plain wall would otherwise pass for the background.
    movable = [mask for detection, mask in outlined if detection.label not in NOT_HELD]
    background = ~np.logical_or.reduce([person, *movable])
    flows = [_residual_flow(small, _downscale(other), background) for other in neighbours]

    scored = []
    for detection, mask in outlined:
        held = _contact(mask, person, skin) * _motion(mask, flows)
        if is_named:
            score = _saturate(detection.score, SURE_TEXT_SCORE) * (0.28 + 0.72 * held)
        else:
            score = held * _plausibility(detection, mask, skin)
        scored.append((mask, Evidence(detection, score, float(mask.mean()), palette(small, mask))))
    # A label or a screen looks as held as the thing that it is on.
    return [
        part
        for mask, part in scored
        if not any(
            whole.area > 1.2 * part.area and whole.score > 0.6 * part.score and _share(around, mask) > 0.8
            for around, whole in scored
        )
    ]


def _contact(mask: Mask, person: Mask, skin: Mask) -> float:
    """Scores contact with a person. Skin around it and fingers across it count for more, but a hand may be gloved."""
    rim = dilate(mask, 1)
    ring = dilate(mask, 2 + 0.15 * np.sqrt(mask.sum())) & ~rim
    touch, hand, grip = _share(person, ring), _share(skin, ring), _share(skin & ~rim, convex_hull(mask))
    return _saturate(touch, 0.15) * (0.25 + 0.45 * _saturate(hand, 0.12) + 0.3 * _saturate(grip, 0.03))


def _motion(mask: Mask, flows: list[Array]) -> float:
    """Scores the object's own motion. It is never 0, since a hand may hold still."""
    sides_moved = max((float(np.median(flow[mask]) / np.sqrt(mask.sum())) for flow in flows), default=0)
    return 0.3 + 0.7 * _saturate(sides_moved, 0.08)


def _plausibility(detection: Detection, mask: Mask, skin: Mask) -> float:
    """A prior on the object: low for a wristwatch, for furniture, and for a box that holds only the arm."""
    size = _saturate(mask.mean(), 0.008) ** 0.5 * float(np.clip(2 - mask.mean() / 0.3, 0.05, 1))
    kind = 0.25 if detection.label in NOT_HELD else 1
    return float(size * kind * (1 - 0.6 * _share(skin, mask)) * detection.score**0.3)


def _suppress_duplicates(detections: list[Detection]) -> list[Detection]:
    """Non-maximum suppression across labels, since detectors repeat a box under several."""
    kept: list[Detection] = []
    for detection in detections:
        x0, y0, x1, y1 = detection.box
        slack = 0.08 * (x1 - x0 + y1 - y0)
        if all(np.abs(np.subtract(detection.box, other.box)).max() > slack for other in kept):
            kept.append(detection)
    return kept


def _residual_flow(frame: Frame, other: Frame, background: Mask) -> Array:
    """(h, w) the magnitude of the optical flow, less what the camera's motion explains."""
    greys = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (frame, other)]
    flow = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(*greys, None)  # (h, w, 2)
    points = np.moveaxis(np.indices(background.shape)[::-1], 0, -1).astype(np.float32, order="C")
    corners = cv2.goodFeaturesToTrack(greys[0], 400, 0.003, 12, mask=dilate(background, -4).astype(np.uint8))
    if corners is not None and len(corners) >= 12:
        x, y = corners[:, 0].astype(int).T
        camera, _ = cv2.estimateAffinePartial2D(points[y, x], (points + flow)[y, x], ransacReprojThreshold=1.5)
        if camera is not None:
            flow -= cv2.transform(points, camera) - points
    return np.linalg.norm(flow, axis=2)


def _skin_coloured(frame: Frame) -> Mask:
    """Thresholds chroma to the range of skin of every tone, which wood and cardboard share."""
    _, red, blue = np.moveaxis(cv2.cvtColor(frame, cv2.COLOR_RGB2YCrCb), 2, 0)
    return (red >= 133) & (red <= 177) & (blue >= 80) & (blue <= 130)


def _downscale(frame: Frame) -> Frame:
    scale = SIDE / max(frame.shape)
    size = [max(round(scale * side), 32) for side in frame.shape[1::-1]]
    return cv2.resize(frame, size, interpolation=cv2.INTER_AREA)


def _share(mask: Mask, region: Mask) -> float:
    return float((mask & region).sum() / max(region.sum(), 1))


def _saturate(value: float, enough: float) -> float:
    return float(min(value / enough, 1))
