"""Detects hands and faces twice a second, with the open-vocabulary detector."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hoi_core.arrays import MaskSequence
from hoi_core.media.video import Video
from hoi_core.progress import progress
from hoi_core.tracking.detector import Detection, Detector
from hoi_core.tracking.faces import Sighting, sampled_frames
from hoi_core.tracking.target import Box

HAND, FACE = "a photo of a human hand", "a photo of a human face"
MIN_HAND, MIN_FACE = 0.07, 0.2  # the detector's scores
MIN_SHARE_OF_BEST = 0.55  # weaker boxes are fingers, arms, or both hands at once
SIDE = 1344  # pixels; the detector sees no more


class HandSighting(NamedTuple):
    frame: int
    box: Box
    score: float

    @property
    def side(self) -> float:
        x0, y0, x1, y1 = self.box
        return math.sqrt((x1 - x0) * (y1 - y0))


def find_people(
    detector: Detector, video: Video, cuts: Sequence[int], objects: MaskSequence
) -> tuple[list[Sighting], list[HandSighting]]:
    """The faces and the hands on the sampled frames. A face on the held object, as a doll's, is left out."""
    faces, hands = [], []
    for index, frame in progress(*sampled_frames(video, cuts, SIDE), "finding hands and faces"):
        if not (held := objects[index]).any():
            continue
        found, scale = detector.detect(frame, (HAND, FACE)), video.width / frame.shape[1]
        for face in _distinct(found, FACE, MIN_FACE):
            x0, y0, x1, y1 = (scale * edge for edge in face.box)
            if held[int(y0) : int(y1), int(x0) : int(x1)].mean() < 0.6:
                side = ((x1 - x0) * (y1 - y0)) ** 0.5
                faces.append(Sighting(index, *(round(value, 1) for value in ((x0 + x1) / 2, (y0 + y1) / 2, side))))
        for hand in _distinct(found, HAND, MIN_HAND):
            x0, y0, x1, y1 = (round(scale * edge, 1) for edge in hand.box)
            hands.append(HandSighting(index, (x0, y0, x1, y1), round(hand.score, 3)))
    return faces, hands


def _distinct(found: list[Detection], label: str, min_score: float) -> list[Detection]:
    """Non-maximum suppression of one label's boxes, which come best first."""
    kept: list[Detection] = []
    for one in found:
        least = max(min_score, MIN_SHARE_OF_BEST * kept[0].score) if kept else min_score
        if one.label == label and one.score >= least and all(_overlap(one.box, other.box) < 0.75 for other in kept):
            kept.append(one)
    return kept


def _overlap(one: Box, other: Box) -> float:
    """The share of the smaller box that lies in the larger."""
    boxes = np.array([one, other])
    shared = np.maximum(boxes[:, 2:].min(axis=0) - boxes[:, :2].max(axis=0), 0).prod()
    return float(shared / (boxes[:, 2:] - boxes[:, :2]).prod(axis=1).min())
