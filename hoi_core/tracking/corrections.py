"""Corrects a track by further prompts. Each is followed both ways until it rejoins the track, so the rest stays."""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from hoi_core.arrays import Frame, Mask
from hoi_core.errors import InputError
from hoi_core.media.masks import Masks
from hoi_core.media.morphology import deepest_point, dilate
from hoi_core.media.shots import shots_of
from hoi_core.media.video import Video
from hoi_core.progress import progress
from hoi_core.tables.values import Correction
from hoi_core.tracking.sam import (
    INSIDE,
    OUTSIDE,
    Prompt,
    Sam,
    bounding_rect,
    full_mask,
    square_around,
    stability,
    without_specks,
)
from hoi_core.tracking.target import Box

log = logging.getLogger(__name__)
Points = Sequence[tuple[float, float]]
REJOIN_SECONDS = 0.5  # of agreement with the track, after which a correction ends
AGREEMENT = (0.05, 0.15)  # the range of 1 - IoU that counts as agreement: a third of what the correction changed
BLOCK = 24  # frames that are decoded together, to be followed backwards


def apply_corrections(
    sam: Sam, video: Video, masks: Masks, cuts: Sequence[int], corrections: Sequence[Correction]
) -> Masks:
    """The corrected masks. A correction stays in its shot, and never reaches past another's frame."""
    by_frame = {video.frame_at(one.at): one for one in sorted(corrections, key=lambda one: one.at)}
    for anchor, correction in by_frame.items():
        shot = next(shot for shot in shots_of(len(video), cuts) if anchor in shot)
        first = max([shot.start, *(other + 1 for other in by_frame if other < anchor)])
        stop = min([shot.stop, *(other for other in by_frame if other > anchor)])
        (frame,) = video.frames(span=range(anchor, anchor + 1))
        start = _outline(sam, frame, masks[anchor], correction)
        backwards = chain([frame], _reversed_frames(video, range(first, anchor)))
        behind = Masks.of(_until_rejoined(sam, backwards, start, masks, range(anchor, first - 1, -1), video))
        forwards = video.frames(span=range(anchor, stop))
        ahead = Masks.of(_until_rejoined(sam, forwards, start, masks, range(anchor, stop), video))
        changed = range(anchor - len(behind) + 1, anchor + len(ahead))
        times = (video.time_of(changed[0]), video.time_of(changed[-1]))
        log.info("the correction at %g s replaced the track from %.2f s to %.2f s", correction.at, *times)
        masks = Masks(
            (ahead if index >= anchor else behind).png(abs(index - anchor)) if index in changed else masks.png(index)
            for index in range(len(masks))
        )
    return masks


def _reversed_frames(video: Video, span: range) -> Iterator[Frame]:
    for stop in range(span.stop, span.start, -BLOCK):
        yield from reversed([*video.frames(span=range(max(stop - BLOCK, span.start), stop))])


def _until_rejoined(
    sam: Sam, frames: Iterator[Frame], start: Mask, old: Masks, indices: range, video: Video
) -> Iterator[Mask]:
    """Follows `start` through `frames`, which have these `indices`, until it has agreed with `old` for a while."""
    tolerance, agreed = np.clip((1 - _iou(start, old[indices[0]])) / 3, *AGREEMENT), 0
    for index, mask in zip(indices, progress(sam.follow(frames, start), len(indices), "correcting"), strict=False):
        yield mask
        agreed = agreed + 1 if 1 - _iou(mask, old[index]) <= tolerance else 0
        if agreed > REJOIN_SECONDS * video.timeline.fps:
            return


def _outline(sam: Sam, frame: Frame, old: Mask, correction: Correction) -> Mask:
    """The object as the correction has it. Negative points alone trim `old`, the track's mask on this frame."""
    box, points, negatives = correction.box, correction.points, correction.negatives
    if not box and not points:
        trimmed = _trimmed(sam, frame, old, negatives)
        proposals = _proposals(sam, frame, old, bounding_rect(trimmed), (), negatives) if trimmed.any() else []
        proposals = [*sorted(proposals, key=lambda mask: -_iou(mask, trimmed)), trimmed]
    elif box and not points and not negatives:
        proposals = [sam.segment(frame, box)]
    elif not box and len(points) == 1 and not negatives:
        proposals = [sam.segment_at(frame, *points[0])]
    else:
        proposals = _proposals(sam, frame, old, box, points, negatives)
    for mask in proposals:
        if mask.any() and all(_holds(mask, at) for at in points) and not any(_holds(mask, at) for at in negatives):
            return mask
    raise InputError(f"SAM found no object that fits the correction at {correction.at:g} s: give a box, or more points")


def _trimmed(sam: Sam, frame: Frame, old: Mask, negatives: Points) -> Mask:
    """`old` without the things under the negative points. What lies furthest from them is taken for the object."""
    rows, columns = np.nonzero(old)
    if not len(rows):
        return old
    distances, far = np.min([np.hypot(columns - x, rows - y) for x, y in negatives], axis=0), np.zeros_like(old)
    far[rows, columns] = distances >= np.quantile(distances, 0.7)
    kept, trimmed = deepest_point(far), old
    for point in negatives:
        things = (mask for mask in _proposals(sam, frame, old, None, [point], [kept]) if not _holds(mask, kept))
        trimmed = trimmed & ~dilate(next(things, np.zeros_like(old)), 2)
    return without_specks(trimmed)


def _proposals(sam: Sam, frame: Frame, old: Mask, box: Box | None, points: Points, negatives: Points) -> list[Mask]:
    """SAM's masks for all the prompts at once, best first: stable and large, so that it is the whole and not a part."""
    corners = Prompt.box(*box) if box else Prompt((), ())
    labels = (*corners.labels, *[INSIDE] * len(points), *[OUTSIDE] * len(negatives))
    prompt = Prompt((*corners.points, *points, *negatives), labels)
    spots = np.array(prompt.points)
    if not box:  # the object may reach far past its points
        spots = np.r_[spots, np.reshape(bounding_rect(old) if old.any() else (0, 0, *frame.shape[1::-1]), (2, 2))]
    (x, y), side = (spots.min(axis=0) + spots.max(axis=0)) / 2, np.ptp(spots, axis=0).max()
    rect = square_around(x, y, 1.5 * side + 16, frame.shape)
    (logits,), (ious,) = sam.propose(frame, rect, [prompt])
    best_first = np.argsort(-ious * stability(logits) * (logits > 0).sum(axis=(1, 2)))
    return [without_specks(full_mask(logits[index], rect, frame.shape), 0.005) for index in best_first]


def _holds(mask: Mask, point: tuple[float, float]) -> bool:
    return bool(mask[int(point[1]), int(point[0])])


def _iou(one: Mask, other: Mask) -> float:
    union = np.count_nonzero(one | other)
    return np.count_nonzero(one & other) / union if union else 1
