"""Detects the hands on a frame, and proposes boxes for what they may hold."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from hoi_core.arrays import Frame
from hoi_core.tracking.detector import Detection, Detector
from hoi_core.tracking.people import FACE, HAND, MIN_HAND, MIN_SHARE_OF_BEST
from hoi_core.tracking.rects import box_iou, box_side, enclosing, grown, share_inside
from hoi_core.tracking.sam import Rect, square_around

PREFIX = "a photo of a "
# OWL-ViT has no objectness score, so the best of many kinds stands in for one.
PRODUCTS = (
    *("product", "gadget", "toy", "tool", "ornament", "figurine", "container", "package", "household item"),
    *("box", "bottle", "cup", "bowl", "vase", "bag", "book", "shoe", "fruit", "stuffed animal", "kitchen utensil"),
)
# A box that fits one of these as well as it fits a product is the presenter, or what they wear or sit at.
CLOTHES = ("shirt", "jacket", "dress", "trousers", "human hair")
NOT_PRODUCTS = (*CLOTHES, "person", "human arm", "wristwatch", "table", "chair")
PHRASES = (HAND, FACE, *(PREFIX + kind for kind in (*PRODUCTS, *NOT_PRODUCTS)))
# The same among a fixed vocabulary's labels.
NOT_HELD = {
    *("person", "hand", "tie", "chair", "couch", "sofa", "bed", "bench", "dining table", "table"),
    *("tv", "refrigerator", "oven", "sink"),
}
SURE_HAND_SCORE, SURE_PRODUCT_SCORE, SURE_TEXT_SCORE = 0.12, 0.3, 0.1  # an open vocabulary's
FIXED_VOCABULARY_WEIGHT = 0.5  # it boxes a part of a product that it has no label for, and is sure of that
SAME_BOX = 0.7  # IoU
MAX_HANDS, MAX_CLOTHES, MAX_OBJECTS = 4, 5, 12


@dataclass(frozen=True)
class Proposals:
    """What the detectors see on one frame, best first, with scores rescaled to run from 0 to 1."""

    hands: list[Detection]
    people: list[Detection]
    clothes: list[Detection]
    objects: list[Detection]


def propose(frame: Frame, detector: Detector, text: str | None) -> Proposals:
    """Finds hands, people, clothes and objects with an open vocabulary: those that fit `text`, or else any product."""
    found = detector.find(frame, *PHRASES)
    if not text and (hands := _hands(found)):
        found += _detect_within(detector, frame, _around(hands, frame))
    hands, people = _hands(found), [hit for hit in found if hit.label == PREFIX + "person"][:1]
    if text:
        named = [_rescaled(hit, SURE_TEXT_SCORE) for hit in detector.find(frame, text)]
        return Proposals(hands, people, [], _suppress_duplicates(named)[:MAX_OBJECTS])

    products = _best_labels(hit for hit in found if hit.label.removeprefix(PREFIX) in PRODUCTS)
    others = [hit for hit in found if hit.label.removeprefix(PREFIX) not in PRODUCTS]
    worn = _best_labels(hit for hit in others if hit.label.removeprefix(PREFIX) in CLOTHES)
    clothes = _suppress_duplicates(hit for hit in worn if hit.score > _best_score(hit, products))
    rivals = _best_labels(others)
    objects = _shortlist((_objectness(hit, rivals) for hit in products), hands)
    return Proposals(hands, people, clothes[:MAX_CLOTHES], objects)


def add_fixed_vocabulary(seen: Proposals, frame: Frame, detector: Detector) -> Proposals:
    """Adds the people and objects that a fixed-vocabulary detector finds. Its labels are too often wrong for more."""
    found = detector.detect(frame, ())
    people = [hit for hit in found if hit.label == "person"]
    objects = [replace(hit, score=FIXED_VOCABULARY_WEIGHT * hit.score) for hit in found if hit.label not in NOT_HELD]
    return replace(seen, people=seen.people + people, objects=_shortlist(seen.objects + objects, seen.hands))


def _shortlist(objects: Iterable[Detection], hands: list[Detection]) -> list[Detection]:
    """The best distinct objects, those within reach of a hand first."""
    distinct = _suppress_duplicates(objects)
    distinct.sort(key=lambda hit: not any(share_inside(grown(hand.box, 0.25), hit.box) for hand in hands))
    return distinct[:MAX_OBJECTS]


def _hands(found: list[Detection]) -> list[Detection]:
    """The distinct hands among the detections. A weak one stays, since the hand that holds may be half hidden."""
    hands: list[Detection] = []
    for hit in sorted(found, key=lambda hit: -hit.score):
        is_hand = hit.label == HAND and hit.score >= MIN_HAND
        if is_hand and all(max(share_inside(hit.box, h.box), share_inside(h.box, hit.box)) < 0.7 for h in hands):
            hands.append(hit)
    return [_rescaled(hand, max(SURE_HAND_SCORE, MIN_SHARE_OF_BEST * hands[0].score)) for hand in hands[:MAX_HANDS]]


def _around(hands: list[Detection], frame: Frame) -> Rect:
    """A square with the hands and what they can hold."""
    sure = [hand.box for hand in hands if hand.score >= 0.6 * hands[0].score]
    x0, y0, x1, y1 = enclosing(sure)
    side = max(x1 - x0, y1 - y0) + 3 * max(map(box_side, sure))
    return square_around((x0 + x1) / 2, (y0 + y1) / 2, side, frame.shape)


def _detect_within(detector: Detector, frame: Frame, rect: Rect) -> list[Detection]:
    """Detects on a crop, where small objects show better. Boxes that the crop cuts off are left out."""
    x0, y0, x1, y1 = rect
    height, width = frame.shape[:2]
    if (x1 - x0) * (y1 - y0) > 0.8 * width * height:
        return []
    is_cut = np.not_equal(rect, (0, 0, width, height))
    found = []
    for hit in detector.detect(frame[y0:y1, x0:x1], PHRASES):
        box = np.add(hit.box, (x0, y0, x0, y0))
        if not (is_cut & (np.abs(box - rect) < 0.02 * box_side(rect))).any():
            found.append(replace(hit, box=tuple(box.tolist())))
    return found


def _best_labels(found: Iterable[Detection]) -> list[Detection]:
    """Each box once, under the label that it fits best."""
    return list({hit.box: hit for hit in sorted(found, key=lambda hit: hit.score)}.values())


def _objectness(hit: Detection, others: list[Detection]) -> Detection:
    """Rescales a product's score, and lowers it as far as its box also fits something else, such as a shirt."""
    rival = _best_score(hit, others)
    score = min(hit.score / SURE_PRODUCT_SCORE, 1) ** 0.5 * hit.score**2 / (hit.score**2 + rival**2)
    return Detection(hit.box, hit.label.removeprefix(PREFIX), score)


def _best_score(hit: Detection, among: list[Detection]) -> float:
    """The best score of the detections that have about the same box as `hit`."""
    return max((other.score for other in among if box_iou(hit.box, other.box) >= SAME_BOX), default=0)


def _rescaled(hit: Detection, sure: float) -> Detection:
    return replace(hit, score=min(hit.score / sure, 1))


def _suppress_duplicates(detections: Iterable[Detection]) -> list[Detection]:
    """Non-maximum suppression across labels, since detectors repeat a box under several."""
    kept: list[Detection] = []
    for detection in sorted(detections, key=lambda hit: -hit.score):
        if all(box_iou(detection.box, other.box) < 0.8 for other in kept):
            kept.append(detection)
    return kept
