"""Finds the held object without a prompt: what looks held on several frames of a shot."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch

from hoi_core.arrays import Frame
from hoi_core.media.shots import split_frames
from hoi_core.media.video import Video
from hoi_core.progress import progress
from hoi_core.recipe import Tracking
from hoi_core.tracking.detector import PEOPLE, Detector
from hoi_core.tracking.evidence import Evidence, score_objects
from hoi_core.tracking.sam import Sam
from hoi_core.tracking.target import Candidate, Finding

SIDE = 1344  # pixels; detectors see no more
MOTION_SECONDS = 0.3
FRAMES_A_LOOK = 8  # at the least: closer frames add nothing
MAX_CANDIDATES = 5
SAME_COLOURS, SAME_SIZE = 0.75, 3  # the least likeness and the largest ratio of areas of one object on two frames

Looks = dict[int, list[Evidence]]  # the scored objects on each sampled frame


class Finder:
    def __init__(self, settings: Tracking, sam: Sam, device: torch.device) -> None:
        self.sam, self.looks = sam, settings.looks
        self.detector = Detector(settings.detector, "tracking.detector", device)
        self.text_detector = Detector(settings.text_detector, "tracking.text_detector", device)

    def search(self, video: Video, shots: list[range], text: str | None, only: int | None = None) -> list[Finding]:
        """Ranks the candidates of each shot. With `only`, no other frame is sampled."""
        findings, reach = [], max(round(MOTION_SECONDS * video.timeline.fps), 1)
        for shot, frames in progress(split_frames(video.frames(SIDE), shots), len(shots), "searching shots"):
            count = min(self.looks, math.ceil(len(shot) / FRAMES_A_LOOK))
            chosen = [shot[look * len(shot) // count] for look in range(count)] if only is None else [only]
            around = {at: sorted({max(at - reach, shot[0]), min(at + reach, shot[-1])} - {at}) for at in chosen}
            wanted = set(chosen).union(*around.values())
            seen = {index: frame for index, frame in zip(shot, frames, strict=True) if index in wanted}
            looks = {at: self._score_frame(seen[at], [seen[index] for index in around[at]], text) for at in chosen}
            scale = np.tile(np.divide((video.width, video.height), seen[chosen[0]].shape[1::-1]), 2)
            candidates = [
                Candidate(frame=at, box=tuple(np.rint(scale * e.detection.box)), label=e.detection.label, score=score)
                for at, e, score in islice(rank(looks), MAX_CANDIDATES)
            ]
            findings.append(Finding(candidates=candidates))
        return findings

    def _score_frame(self, frame: Frame, neighbours: list[Frame], text: str | None) -> list[Evidence]:
        detections = self.detector.detect(frame)
        people = [detection for detection in detections if detection.label in PEOPLE]
        people = [person for person in people if person.score >= 0.4 * people[0].score]
        if text:
            objects = (self.detector if self.detector.takes_text else self.text_detector).find(frame, text)
        else:
            objects = [detection for detection in detections if detection.label not in PEOPLE]
        return score_objects(self.sam, frame, neighbours, objects, people, is_named=bool(text))


def rank(looks: Looks) -> Iterator[tuple[int, Evidence, float]]:
    """Yields distinct objects, best first: the frame and box to track each from, and its score over the samples."""
    counted = math.ceil(0.6 * len(looks))  # an object may be out of view, or missed, on the others

    def support(views: dict[int, Evidence]) -> float:
        return sum(sorted(view.score for view in views.values())[-counted:]) / counted

    while any(looks.values()):
        views = max((_match(one, at, looks) for at in looks for one in looks[at]), key=support)
        # The earliest view that shows the whole of it. Among equal objects, the one that is held first.
        best, largest = (max(getattr(view, name) for view in views.values()) for name in ("score", "area"))
        held = [at for at, view in views.items() if view.score >= 0.2 * best]
        has_lookalike = any(_alike(view, e) and not _covers(view, e) for at, view in views.items() for e in looks[at])
        anchor = min(held) if has_lookalike else max(held, key=lambda at: (min(views[at].area / largest, 0.65), -at))
        yield anchor, views[anchor], round(support(views), 3)
        looks = {at: [e for e in seen if at not in views or not _covers(views[at], e)] for at, seen in looks.items()}


def _match(one: Evidence, frame: int, looks: Looks) -> dict[int, Evidence]:
    """The best match for `one` on each sampled frame that has it."""
    views = {frame: one}
    for at in looks.keys() - {frame}:
        if alike := [other for other in looks[at] if _alike(one, other)]:
            views[at] = max(alike, key=lambda other: other.score * other.area)
    return views


def _alike(one: Evidence, other: Evidence) -> bool:
    """Compares colours and size, since labels change from frame to frame."""
    return bool(one.palette @ other.palette >= SAME_COLOURS and 1 / SAME_SIZE < other.area / one.area < SAME_SIZE)


def _covers(one: Evidence, other: Evidence) -> bool:
    """Whether they are one object, or a part and its whole."""
    boxes = [one.detection.box, other.detection.box]
    shared = np.maximum(np.min(boxes, axis=0)[2:] - np.max(boxes, axis=0)[:2], 0).prod()
    smaller, larger = sorted((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in boxes)
    return bool(shared > 0.6 * smaller and (one.area >= other.area or larger < 4 * smaller))
