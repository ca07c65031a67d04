"""Finds where a hand grips the object: the one contact, of all on each frame, that the product will follow."""

from collections.abc import Iterable
from dataclasses import replace

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from hoi_core.arrays import Array, Mask
from hoi_core.layout.geometry import BoxTrack, side
from hoi_core.media.morphology import convex_hull, dilate

GRID = 48  # cells along the object's side, at which contact is measured
REACH = 0.07  # of the object's side: a hand this near touches it
ONE_HAND = 0.08  # likewise: contacts that are closer than twice this are fingers of one hand
SWITCH_SECONDS = 1.2  # of the best hold: what it costs to move the grip by the object's side
SMOOTH_SECONDS = 0.15


def with_grips(boxes: BoxTrack, masks: Iterable[Mask], hands: Iterable[Mask], fps: float) -> BoxTrack:
    """The track with its `grips`, which are NaN throughout an appearance that no hand touches."""
    sides, centres = side(boxes.smoothed), boxes.smoothed[:, :2]
    contacts = [_contacts(*shown) for shown in zip(masks, hands, sides, strict=True)]
    grips = np.full((len(contacts), 3), np.nan)
    for frames in boxes.appearances:
        if touched := [index for index in frames if len(contacts[index])]:
            # Relative to the object, so that the grip travels with it over the frames where no hand is seen.
            relative = [(contacts[index] - (*centres[index], 0)) / sides[index] for index in touched]
            path = _steadiest_path(relative, SWITCH_SECONDS * fps)
            filled = np.column_stack([np.interp(frames, touched, values) for values in path.T])
            grips[frames] = (
                gaussian_filter1d(filled, SMOOTH_SECONDS * fps, axis=0, mode="nearest") * sides[frames, None]
            )
            grips[frames, :2] += centres[frames]
    return replace(boxes, grips=grips)


def _contacts(mask: Mask, hands: Mask, object_side: float) -> Array:
    """(K, 3) the middle and the side of each patch of hand that lies on the object or against it."""
    if np.isnan(object_side) or not hands.any():
        return np.zeros((0, 3))
    step = max(round(object_side / GRID), 1)
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    pad, unit = round(0.3 * object_side), object_side / step
    x0, y0 = max(x - pad, 0), max(y - pad, 0)
    around = np.s_[y0 : y + height + pad : step, x0 : x + width + pad : step]
    touching = hands[around] & dilate(convex_hull(mask[around]), REACH * unit)
    count, labels = cv2.connectedComponents(dilate(touching, ONE_HAND * unit).astype(np.uint8))
    patches = [np.argwhere(touching & (labels == label))[:, ::-1] for label in range(1, count)]
    found = [(*((x0, y0) + step * cells.mean(axis=0)), step * np.sqrt(len(cells))) for cells in patches if len(cells)]
    return np.array(found).reshape(-1, 3)


def _steadiest_path(contacts: list[Array], switch_frames: float) -> Array:
    """(N, 3) one of each frame's contacts: the path that best trades large contacts against moving (Viterbi).

    A hand that strokes or points at the object has a large contact, but the one that carries it stays where it is.
    """
    total, came_from = np.zeros(len(contacts[0])), []
    for before, now in zip([contacts[0], *contacts], contacts, strict=False):
        options = total + switch_frames * np.linalg.norm(now[:, None, :2] - before[:, :2], axis=-1)  # (to, from)
        came_from.append(options.argmin(axis=1))
        total = options.min(axis=1) - np.sqrt(now[:, 2] / now[:, 2].max())
    chosen = [int(total.argmin())]
    for choices in came_from[:0:-1]:
        chosen.append(int(choices[chosen[-1]]))
    return np.array([now[choice] for now, choice in zip(contacts, reversed(chosen), strict=True)])
