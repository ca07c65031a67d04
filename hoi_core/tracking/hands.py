"""Tracks the hands on the held object: SAM outlines the detector's boxes, and follows them for a few seconds."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

import numpy as np

from hoi_core.arrays import Frame, Mask
from hoi_core.layout.geometry import BoxTrack
from hoi_core.media.masks import Masks
from hoi_core.media.morphology import deepest_point, dilate
from hoi_core.media.video import Video
from hoi_core.tracking.people import HandSighting
from hoi_core.tracking.propagate import TrackPrompt, follow_both_ways
from hoi_core.tracking.sam import (
    BOTTOM_RIGHT,
    OUTSIDE,
    TOP_LEFT,
    Prompt,
    Rect,
    Sam,
    full_mask,
    square_around,
    stability,
    without_specks,
)

STRETCH_SECONDS = 2.5  # after this the hands are outlined anew, before a mask can creep onto a sleeve or a neck
NEAR = 0.25  # of a hand's side: how far its box may be from the object that it holds
FRAMES_TRIED = 3
# SAM's predicted IoU times its stability. Below the first, a mask may be of a sleeve or a neck. The second is for a
# stretch that would else have no hand at all.
MIN_QUALITY, LAST_RESORT = 0.35, 0.2
MIN_DROPPED = 0.06  # of a hand's box, near the object
MIN_COVERED = 0.2  # of a hand's box, beside the object: with less of it tracked, that hand was missed


def track_hands(sam: Sam, video: Video, masks: Masks, boxes: BoxTrack, sightings: Sequence[HandSighting]) -> Masks:
    """Masks of the hands that touch the object, without the object's own pixels."""
    touching: dict[int, list[HandSighting]] = defaultdict(list)
    for seen in sightings:
        if _window(masks[seen.frame], seen, NEAR).any():
            touching[seen.frame].append(seen)
    if not touching:
        return Masks.of(mask & False for mask in masks)
    rects = _crops(boxes, touching, (video.height, video.width))
    stretches = [part for frames in boxes.appearances for part in _split(frames, STRETCH_SECONDS * video.timeline.fps)]

    usual_side = float(np.median([seen.side for own in touching.values() for seen in own]))

    def prompt(frames: range, wanted: dict[int, list[HandSighting]], least: float) -> TrackPrompt | None:
        """Of the frames with the surest hands, the one on which SAM outlines them best."""
        sampled = [index for index in frames if wanted.get(index)]
        best, best_quality = None, 0.0
        for index in sorted(sampled, key=lambda index: -sum(seen.score for seen in wanted[index][:2]))[:FRAMES_TRIED]:
            (frame,) = video.frames(span=range(index, index + 1))
            outlined = _outline(sam, wanted[index][:2], masks[index], rects[index], frame, usual_side, least)
            if (quality := sum(own for _, own in outlined)) > best_quality:
                best, best_quality = (index, np.stack([mask for mask, _ in outlined])), quality
        return best and TrackPrompt(frames, best[0], lambda _: best[1])

    def follow(wanted: dict[int, list[HandSighting]], *qualities: float) -> Masks:
        tries = ((prompt(frames, wanted, least) for least in qualities) for frames in stretches)
        prompts = filter(None, (next(filter(None, own), None) for own in tries))
        return Masks.of(follow_both_ways(sam, video, prompts, "following the hands", rects=rects))

    hands = Masks.of(
        _carried_over(
            sam, video, follow(touching, MIN_QUALITY, LAST_RESORT), masks, stretches, rects, usual_side, boxes.cuts
        )
    )
    # A hand that joins in later, or that SAM lost, gets a second pass.
    missed = {
        index: [one for one in seen if _window(hands[index], one)[~_window(masks[index], one)].mean() < MIN_COVERED]
        for index, seen in touching.items()
    }
    late = follow(missed, MIN_QUALITY)
    return Masks.of((first | second) & ~held for first, second, held in zip(hands, late, masks, strict=True))


def _carried_over(
    sam: Sam,
    video: Video,
    hands: Masks,
    masks: Masks,
    stretches: list[range],
    rects: list[Rect],
    hand_side: float,
    cuts: Sequence[int],
) -> Iterator[Mask]:
    """Yields `hands`, with any hand that one stretch ends with and the next lacks followed through that one too."""
    done = 0
    for before, frames in pairwise(stretches):
        if before.stop != frames.start or frames.start in cuts:
            continue
        last = before[-1]
        dropped = without_specks(hands[last] & ~dilate(hands[frames.start], 0.08 * hand_side), 0.5)
        if np.count_nonzero(dropped & dilate(masks[last], 0.5 * hand_side)) > MIN_DROPPED * hand_side**2:
            yield from (hands[index] for index in range(done, frames.start))
            followed = sam.follow(video.frames(span=range(last, frames.stop)), dropped, rects=rects[last:])
            yield from (hands[index] | mask for index, mask in zip(frames, islice(followed, 1, None), strict=True))
            done = frames.stop
    yield from (hands[index] for index in range(done, len(hands)))


def _window(mask: Mask, hand: HandSighting, margin: float = 0) -> Mask:
    """The part of `mask` under a hand's box, widened by `margin` of its side."""
    x0, y0, x1, y1 = (np.array(hand.box) + margin * hand.side * np.array([-1, -1, 1, 1])).clip(0).astype(int)
    return mask[y0:y1, x0:x1]


def _split(frames: range, longest: float) -> list[range]:
    return [range(part[0], part[-1] + 1) for part in np.array_split(frames, math.ceil(len(frames) / max(longest, 1)))]


def _crops(boxes: BoxTrack, touching: dict[int, list[HandSighting]], shape: tuple[int, int]) -> list[Rect]:
    """On each frame, a square around the object with room for a hand on every side."""
    frames, present, sampled = np.arange(len(boxes.present)), np.flatnonzero(boxes.present), sorted(touching)
    x, y, extent = (
        np.interp(frames, present, values[present])
        for values in (*boxes.smoothed[:, :2].T, boxes.cover[:, 2:4].max(axis=1))
    )
    hand = np.interp(frames, sampled, [max(seen.side for seen in touching[index]) for index in sampled])
    return [square_around(*square, shape) for square in zip(x, y, extent + 2.2 * hand, strict=True)]


def _outline(
    sam: Sam, hands: list[HandSighting], held: Mask, rect: Rect, frame: Frame, usual_side: float, least: float
) -> list[tuple[Mask, float]]:
    """The mask and quality of each hand that SAM is sure of: the proposal that best fills its box, off the object."""
    on_object, labels = deepest_point(held), (TOP_LEFT, BOTTOM_RIGHT, OUTSIDE)
    prompts = [Prompt((hand.box[:2], hand.box[2:], on_object), labels) for hand in hands]
    outlined = []
    for hand, logits, ious in zip(hands, *sam.propose(frame, rect, prompts), strict=True):
        proposals, qualities = [full_mask(one, rect, frame.shape) for one in logits], ious * stability(logits)
        inside = np.array([_window(mask & ~held, hand, 0.1).sum() for mask in proposals])
        purity = inside / np.maximum([mask.sum() for mask in proposals], 1)
        if qualities[best := (qualities * purity**2 * np.sqrt(inside)).argmax()] >= least and inside[best]:
            tightness = min(usual_side / hand.side, 1) ** 2  # a larger box takes in an arm
            outlined.append((without_specks(proposals[best] & ~held), float(qualities[best] * tightness)))
    return outlined
