"""Finds the hand in front of the object from the deepest gaps in the object's outline, and tracks it with SAM."""

from collections.abc import Iterator
from itertools import repeat

import cv2
import numpy as np

from hoi_core.arrays import Array, Frame, Mask
from hoi_core.layout.geometry import BoxTrack, side
from hoi_core.media.masks import Masks
from hoi_core.media.morphology import convex_hull, dilate
from hoi_core.media.shots import shots_of, split_frames
from hoi_core.media.video import Video
from hoi_core.tracking.propagate import TrackPrompt, follow_both_ways
from hoi_core.tracking.sam import CONTEXT, INSIDE, OUTSIDE, Prompt, Rect, Sam, full_mask, square_around, without_specks

FRAMES_TRIED = 5
MIN_HIDDEN = (0, 0.03)  # share of the object, for the first hand and for a second, which must be worth its time
PAIR_CHROMA = 10  # the most that two hands differ, in Lab's a and b
MIN_GAP = 0.025  # radius of the gap, over the object's side


def track_fingers(sam: Sam, video: Video, masks: Masks, boxes: BoxTrack) -> Masks:
    """Masks of up to two hands. They are empty if nothing that could be a hand ever occludes the object."""
    shape = (video.height, video.width)
    present = np.flatnonzero(boxes.present)
    x, y, extent = (
        np.interp(np.arange(len(video)), present, values[present])
        for values in (*boxes.smoothed[:, :2].T, boxes.cover[:, 2:4].max(axis=1))
    )
    rects = [square_around(*square, shape) for square in zip(x, y, CONTEXT * extent, strict=True)]
    hands = Masks(repeat(Masks.of([np.zeros(shape, bool)]).png(0), len(video)))
    shots = [shot for shot in shots_of(len(video), boxes.cuts) if boxes.present[shot].any()]
    for min_hidden in MIN_HIDDEN:
        prompts = (
            _find_hand(sam, shot, frames, masks, hands, side(boxes.smoothed), rects, min_hidden)
            for shot, frames in split_frames(video.frames(), shots)
        )
        hand = Masks.of(follow_both_ways(sam, video, filter(None, prompts), "following a hand", rects=rects))
        if not any(mask.any() for mask in hand):
            break
        hands = Masks.of(map(np.logical_or, hands, hand))
    return hands


def _find_hand(
    sam: Sam,
    shot: range,
    frames: Iterator[Frame],
    masks: Masks,
    hands: Masks,
    sides: Array,
    rects: list[Rect],
    min_hidden: float,
) -> TrackPrompt | None:
    """A frame of `shot` and the mask on it that best explain the gaps that `hands` leave."""

    def gaps(index: int) -> Mask:
        return convex_hull(masks[index]) & ~masks[index] & ~hands[index]

    present = shot.start + np.flatnonzero(~np.isnan(sides[shot]))
    tried = {
        max(span[:: len(span) // 12 + 1].tolist(), key=lambda index: _largest_disc(gaps(index))[0] / sides[index])
        for span in np.array_split(present, min(FRAMES_TRIED, len(present)))
    }
    candidates = (
        (score, index, hand)
        for index, frame in enumerate(frames, shot.start)
        if index in tried
        for score, hand in _candidates(sam, frame, masks[index], gaps(index), rects[index], sides[index], min_hidden)
        if _could_be_a_pair(frame, hand, hands[index])
    )
    best = max(candidates, key=lambda candidate: candidate[0], default=None)
    return TrackPrompt(shot, best[1], lambda _: best[2]) if best else None


def _could_be_a_pair(frame: Frame, hand: Mask, first_hand: Mask) -> bool:
    """Whether `hand` has the first hand's chroma. Hands match, gloved or not; what shows through a handle does not."""
    if not first_hand.any():
        return True
    chroma = cv2.cvtColor(frame, cv2.COLOR_RGB2Lab)[..., 1:]
    return bool(np.linalg.norm(np.median(chroma[hand], axis=0) - np.median(chroma[first_hand], axis=0)) < PAIR_CHROMA)


def _largest_disc(region: Mask) -> tuple[float, tuple[float, float]]:
    """The radius and centre of the largest disc in `region`."""
    depth: Array = cv2.distanceTransform(np.pad(region, 1).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
    _, radius, _, (x, y) = cv2.minMaxLoc(depth)
    return radius, (x - 0.5, y - 0.5)


def _candidates(
    sam: Sam, frame: Frame, mask: Mask, gaps: Mask, rect: Rect, object_side: float, min_hidden: float
) -> Iterator[tuple[float, Mask]]:
    """SAM's masks for the gaps in the object's outline, scored; a gap may as well show the background."""
    hull = convex_hull(mask)
    count, labels = cv2.connectedComponents(dilate(gaps, -max(MIN_GAP * object_side, 1)).astype(np.uint8))
    discs = sorted((_largest_disc(labels == label) for label in range(1, count)), reverse=True)[:4]
    if not discs:
        return
    on_object = _largest_disc(mask)[1]
    logits, ious = sam.propose(frame, rect, [Prompt((centre, on_object), (INSIDE, OUTSIDE)) for _, centre in discs])
    ring = dilate(hull, 0.15 * object_side) & ~dilate(hull, 0.03 * object_side)
    well_inside = dilate(hull, -0.03 * object_side)
    for candidate, iou in zip(logits.reshape(-1, *logits.shape[2:]), ious.ravel(), strict=True):
        hand = without_specks(full_mask(candidate, rect, frame.shape))
        is_apart = (hand & mask).sum() < 0.1 * min(hand.sum(), mask.sum())
        # A hand comes in from one side. A wall lies all round, and a handle's hole stays inside.
        comes_from_one_side = 0.03 < (hand & ring).sum() / max(ring.sum(), 1) < 0.45
        # An arm leaves the crop at one narrow place. A desk lies along whole edges.
        seen = hand[rect[1] : rect[3], rect[0] : rect[2]]
        is_narrow = np.concatenate([seen[2], seen[-3], seen[:, 2], seen[:, -3]]).mean() < 0.25
        hidden = (hand & well_inside & gaps).sum() / hull.sum()
        if is_apart and comes_from_one_side and is_narrow and hidden > min_hidden:
            yield float(iou**2 * np.sqrt(hidden * min(hand.sum() / hull.sum(), 0.6))), hand & ~mask
