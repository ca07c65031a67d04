"""Scores how likely each proposed object on a frame is to be held: by contact with a hand, and by moving with it."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame, Mask
from hoi_core.media.morphology import convex_hull, dilate, fill_holes
from hoi_core.tracking.detector import Detection
from hoi_core.tracking.proposals import Proposals
from hoi_core.tracking.rects import box_iou, box_side, enclosing, share_inside
from hoi_core.tracking.reid import palette
from hoi_core.tracking.sam import Prompt, Sam, bounding_rect, box_fits, full_mask, square_around, without_specks
from hoi_core.tracking.target import SURE_SCORE, Box

SIDE = 512  # pixels at which contact and motion are measured
CLEAR_MOTION = 0.08  # of a hand's side, between neighbouring frames
CLEAR_FIT = 0.7  # SAM's masks fit worse where a box holds bits of several things
OTHER_TO_SAME_CLOTH = (0.7, 0.95)  # likeness of colours
WHOLE_OVER_PART = 0.6  # of a part's quality, which the whole needs to stand for it
WITHOUT_A_HAND = 0.8 * SURE_SCORE  # the most that an object scores by moving before a person


@dataclass(frozen=True, eq=False)
class Evidence:
    detection: Detection
    score: float  # from 0 to 1
    area: float  # share of the frame
    palette: Array
    fit: float = 1  # how surely SAM outlines all that the box holds, from 0 to 1

    @property
    def quality(self) -> float:
        return self.score * self.fit**2


@dataclass(frozen=True, eq=False)
class _Hand:
    mask: Mask
    side: float  # pixels
    score: float


def score_objects(sam: Sam, frame: Frame, neighbours: list[Frame], seen: Proposals, is_named: bool) -> list[Evidence]:
    """Scores `seen.objects`. `neighbours` are frames shortly before and after; `is_named`: a text found them."""
    if not seen.objects:
        return []
    small = _downscale(frame)
    scale = small.shape[1] / frame.shape[1]
    outlines = iter(_outline(sam, frame, small, [hit.box for hit in (*seen.objects, *seen.hands)], seen.clothes))
    objects = [(hit, *next(outlines)) for hit in seen.objects]
    hands = [_Hand(next(outlines)[0], scale * box_side(hit.box), hit.score) for hit in seen.hands]
    hands = [hand for hand in hands if hand.mask.any()]
    garments = [mask for mask, _ in outlines]
    skin = np.zeros(small.shape[:2], bool)
    for hand in hands:
        if hand.score == hands[0].score:  # a weaker one may be a part of the object
            skin |= hand.mask
    # A patterned object before a plain wall would otherwise pass for the background.
    background = ~np.logical_or.reduce([skin, *(mask for _, mask, _ in objects)])
    for person in seen.people:
        x0, y0, x1, y1 = (round(scale * edge) for edge in person.box)
        background[y0:y1, x0:x1] = False
    flows = [_residual_flow(small, _downscale(other), background) for other in neighbours]

    scored = []
    for hit, mask, fit in objects:
        if not mask.any():
            continue
        if hands:
            held = _held(mask, hands, flows)
        else:
            before_person = max((share_inside(hit.box, person.box) for person in seen.people), default=0)
            held = WITHOUT_A_HAND * before_person * _saturate(_speed(mask, flows) / np.sqrt(mask.sum()), CLEAR_MOTION)
        if is_named:
            score = hit.score * (0.28 + 0.72 * held)
        else:
            score = hit.score * held * _plausibility(mask, hands, skin) * (1 - 0.8 * _worn(small, mask, garments))
            score *= _saturate(fit, CLEAR_FIT) ** 2
        x0, y0, x1, y1 = (edge / scale for edge in bounding_rect(mask))
        box = (x0, y0, x1, y1) if box_iou((x0, y0, x1, y1), hit.box) >= 0.75 else hit.box
        scored.append((mask, Evidence(replace(hit, box=box), score, float(mask.mean()), palette(small, mask), fit)))
    return _merge_parts(scored)


def _outline(
    sam: Sam, frame: Frame, small: Frame, boxes: list[Box], clothes: list[Detection]
) -> list[tuple[Mask, float]]:
    """SAM's mask at the size of `small`, and its fit, for each box and then each garment, on a crop of `boxes`."""
    x0, y0, x1, y1 = enclosing(boxes)
    rect = square_around((x0 + x1) / 2, (y0 + y1) / 2, 1.15 * max(x1 - x0, y1 - y0), frame.shape)
    boxes = boxes + [garment.box for garment in clothes]
    logits, ious = sam.propose(frame, rect, [Prompt.box(*box) for box in boxes])
    x0, y0, x1, y1 = np.rint(np.multiply(rect, np.tile(np.divide(small.shape, frame.shape)[1::-1], 2))).astype(int)
    x0, y0 = min(x0, small.shape[1] - 1), min(y0, small.shape[0] - 1)
    in_small, outlines = (x0, y0, max(x1, x0 + 1), max(y1, y0 + 1)), []
    for box, own, own_ious in zip(boxes, logits, ious, strict=True):
        fits = box_fits(own, own_ious, rect, box)
        outlines.append((without_specks(full_mask(own[fits.argmax()], in_small, small.shape)), float(fits.max())))
    return outlines


def _held(mask: Mask, hands: list[_Hand], flows: list[Array]) -> float:
    """Scores how firmly the hands hold the object. One hand is enough, and a second adds a little."""
    grips = sorted((hand.score * _contact(mask, hand) * _motion(mask, hand, flows) for hand in hands), reverse=True)
    return 0.85 * grips[0] + 0.15 * min(sum(grips[1:]), 1)


def _contact(mask: Mask, hand: _Hand) -> float:
    """Scores how much of the hand lies against the object. Fingers across its outline count for more."""
    beside = hand.mask & ~mask
    touch = _share(dilate(mask, 2 + 0.08 * hand.side) & beside, hand.mask)
    across = _share(convex_hull(mask) & beside, hand.mask)
    return _saturate(touch, 0.06) * (0.7 + 0.3 * _saturate(across, 0.03))


def _motion(mask: Mask, hand: _Hand, flows: list[Array]) -> float:
    """1 if the object moves, a half if it and the hand keep still, and less if the hand moves without it."""
    own, hands = _speed(mask, flows) / hand.side, _speed(hand.mask, flows) / hand.side
    moves = _saturate(own, max(CLEAR_MOTION, hands / 2))
    is_left = _saturate(max(hands - 3 * own, 0), CLEAR_MOTION)
    return (0.5 + 0.5 * moves) * (1 - 0.7 * is_left)


def _speed(mask: Mask, flows: list[Array]) -> float:
    return max((float(np.median(flow[mask])) for flow in flows), default=0)


def _plausibility(mask: Mask, hands: list[_Hand], skin: Mask) -> float:
    """A prior on the object: low for a ring or a button, for what fills the frame, and for the hand itself."""
    size = _saturate(np.sqrt(mask.sum()) / min(hand.side for hand in hands), 0.45) if hands else 1
    return float(size * np.clip(2 - mask.mean() / 0.3, 0.05, 1) * (1 - _share(skin, mask)))


def _worn(frame: Frame, mask: Mask, garments: list[Mask]) -> float:
    """Scores how surely the object is a garment or a piece of one, which shares the colours of the rest.

    Lying within it is not enough: SAM's mask of a shirt often takes in what is held before it.
    """
    scores = [0.0]
    for garment in garments:
        if (inside := _share(garment, mask)) > 0.1:
            rest = garment & ~dilate(mask, 2)
            likeness = palette(frame, mask) @ palette(frame, rest) if _share(rest, garment) > 0.3 else 1
            scores.append(inside * float(np.interp(likeness, OTHER_TO_SAME_CLOTH, (0, 1))))
    return max(scores)


def _merge_parts(scored: list[tuple[Mask, Evidence]]) -> list[Evidence]:
    """Drops each part of a plausible whole, which takes its score: a label looks as held as the thing that it is on."""
    masks: list[Mask] = []
    wholes: list[Evidence] = []
    for mask, part in sorted(scored, key=lambda pair: -pair[1].area):
        for index, (around, whole) in enumerate(zip(masks, wholes, strict=True)):
            if _share(around, mask) > 0.7 and whole.quality > WHOLE_OVER_PART * part.quality:
                wholes[index] = replace(whole, score=max(whole.score, part.score))
                break
        else:
            masks.append(fill_holes(mask))
            wholes.append(part)
    return wholes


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


def _downscale(frame: Frame) -> Frame:
    scale = SIDE / max(frame.shape)
    size = [max(round(scale * side), 32) for side in frame.shape[1::-1]]
    return cv2.resize(frame, size, interpolation=cv2.INTER_AREA)


def _share(mask: Mask, region: Mask) -> float:
    return float((mask & region).sum() / max(region.sum(), 1))


def _saturate(value: float, enough: float) -> float:
    return float(min(value / enough, 1))
