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
from hoi_core.tracking.detector import Detector
from hoi_core.tracking.evidence import Evidence, score_objects
from hoi_core.tracking.proposals import Proposals, add_fixed_vocabulary, propose
from hoi_core.tracking.rects import box_area, share_inside
from hoi_core.tracking.sam import Sam
from hoi_core.tracking.target import Candidate, Finding

SIDE = 1344  # pixels; detectors see no more
MOTION_SECONDS = 0.3
FRAMES_A_LOOK = 8  # at the least: closer frames add nothing
MAX_CANDIDATES = 5
SAME_COLOURS, SAME_SIZE = 0.75, 3  # the least likeness and the largest ratio of areas of one object on two frames
CLEAR_VIEW, WHOLE_VIEW = 0.3, 0.8  # of an object's best quality, and of its full area

Samples = dict[int, tuple[Frame, list[Frame]]]  # each sampled frame, with those shortly before and after it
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
            samples = {at: (seen[at], [seen[index] for index in around[at]]) for at in chosen}
            findings.append(self._find(samples, text, (video.width, video.height)))
        return findings

    def _find(self, samples: Samples, text: str | None, size: tuple[int, int]) -> Finding:
        """Ranks what the open vocabulary proposes. Only if that settles nothing is the slower, fixed one asked too."""
        is_open = self.detector.takes_text
        open_detector = self.detector if is_open else self.text_detector
        proposals = {at: propose(frame, open_detector, text) for at, (frame, _) in samples.items()}
        finding = self._judge(samples, proposals, text, size)
        if text or is_open or (finding.held and not finding.is_doubtful):
            return finding
        proposals = {at: add_fixed_vocabulary(seen, samples[at][0], self.detector) for at, seen in proposals.items()}
        return self._judge(samples, proposals, text, size)

    def _judge(
        self, samples: Samples, proposals: dict[int, Proposals], text: str | None, size: tuple[int, int]
    ) -> Finding:
        """Scores and ranks the proposals, and scales their boxes to a video of `size`."""
        looks = {at: score_objects(self.sam, *samples[at], seen, is_named=bool(text)) for at, seen in proposals.items()}
        candidates = []
        for at, view, score in islice(rank(looks), MAX_CANDIDATES):
            box = np.rint(np.tile(np.divide(size, samples[at][0].shape[1::-1]), 2) * view.detection.box)
            candidates.append(Candidate(frame=at, box=tuple(box), label=view.detection.label, score=score))
        return Finding(candidates=candidates)


def rank(looks: Looks) -> Iterator[tuple[int, Evidence, float]]:
    """Yields distinct objects, best first: the frame and box to track each from, and its score over the samples."""
    counted = math.ceil(0.6 * len(looks))  # an object may be out of view, or missed, on the others

    def support(views: dict[int, Evidence]) -> float:
        return sum(sorted(view.score for view in views.values())[-counted:]) / counted

    while any(looks.values()):
        views = max((_match(one, at, looks) for at in looks for one in looks[at]), key=support)
        views |= _turned(views, looks, 0.5 * support(views))
        has_lookalike = any(_alike(view, e) and not _covers(view, e) for at, view in views.items() for e in looks[at])
        anchor = _anchor(views, has_lookalike)
        yield anchor, views[anchor], round(support(views), 3)
        looks = {at: [e for e in seen if at not in views or not _covers(views[at], e)] for at, seen in looks.items()}


def _anchor(views: dict[int, Evidence], has_lookalike: bool) -> int:
    """The frame to track from: the earliest clear view of the whole object, or among equal objects the first held."""
    best = max(view.quality for view in views.values())
    clear = {at: view.area for at, view in views.items() if view.quality >= CLEAR_VIEW * best}
    whole = sorted(clear.values())[-2 if len(clear) > 2 else -1]  # the largest of many may take in something else
    return min(at for at, area in clear.items() if has_lookalike or area >= WHOLE_VIEW * whole)


def _match(one: Evidence, frame: int, looks: Looks) -> dict[int, Evidence]:
    """The best match for `one` on each sampled frame that has it."""
    views = {frame: one}
    for at in looks.keys() - {frame}:
        if alike := [other for other in looks[at] if _alike(one, other)]:
            views[at] = max(alike, key=lambda other: other.score * other.area)
    return views


def _turned(views: dict[int, Evidence], looks: Looks, min_score: float) -> dict[int, Evidence]:
    """Views of an object's other sides, unlike in colour or size: what is best held in its place, or around a part."""
    turned = {}
    for at, seen in looks.items():
        best = max(seen, key=lambda other: other.score, default=None)
        if best and best.score >= min_score and (at not in views or best.area > WHOLE_VIEW * views[at].area):
            nearest = views[min((abs(frame - at), frame) for frame in views)[1]]
            if share_inside(*sorted((best.detection.box, nearest.detection.box), key=box_area)) > 0.5:
                turned[at] = best
    return turned


def _alike(one: Evidence, other: Evidence) -> bool:
    """Compares colours and size, since labels change from frame to frame."""
    return bool(one.palette @ other.palette >= SAME_COLOURS and 1 / SAME_SIZE < other.area / one.area < SAME_SIZE)


def _covers(one: Evidence, other: Evidence) -> bool:
    """Whether they are one object, or a part and its whole."""
    small, large = sorted((one.detection.box, other.detection.box), key=box_area)
    return share_inside(small, large) > 0.6 and (one.area >= other.area or box_area(large) < 4 * box_area(small))
